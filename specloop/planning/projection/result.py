"""A projection's figures."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from specloop.findings import Finding
from specloop.planning.projection.calibration import Errors
from specloop.reporting.fitted import paragraphs

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Projection:
    """What `project` returns: a drafter's predicted break-even acceptance length and speed on a named GPU.

    Every time and speed is predicted, and counts prefill.

    break_even_acceptance_length  the tokens per step, the bonus token included, at which speculation only matches
                                  plain decoding. A longer acceptance length pays.
    acceptance_length             the one that was given, or replayed on this very model. Without one,
                                  `predicted_speedup` and `predicted_tokens_per_second` are None.
    validation                    the errors on published speed-ups for this device and engine; None if there are none.
    findings                      what qualifies the figures.
    """

    format: int = FORMAT
    model: str
    device: str
    engine: str
    engine_version: str
    tensor_parallel: int
    precision: str
    kv_dtype: str
    overlap: bool
    drafter: str
    tree: str
    batch_size: int
    prompt_tokens: float
    new_tokens: float
    acceptance_length: float | None
    break_even_acceptance_length: float
    predicted_speedup: float | None
    predicted_tokens_per_second: float | None
    predicted_baseline_tokens_per_second: float
    predicted_plain_step_ms: float
    predicted_speculative_step_ms: float
    predicted_draft_kernels_ms: float
    validation: Errors | None
    findings: tuple[Finding, ...]

    def as_json(self) -> dict[str, Any]:
        """The fields as a JSON-ready dict. A break-even that no acceptance length reaches is null."""
        record = asdict(self)
        record["validation"] = None if self.validation is None else self.validation.model_dump()
        record["findings"] = list(record["findings"])
        if math.isinf(self.break_even_acceptance_length):
            record["break_even_acceptance_length"] = None
        return record

    def __str__(self) -> str:
        lines = [
            f"Projection (format {self.format}): {self.drafter}, {self.tree}, for {self.model} on "
            f"{self.tensor_parallel} × {self.device} under {self.engine}, at batch size {self.batch_size}",
            f"Predicted break-even acceptance length: {self.break_even_acceptance_length:.2f}",
        ]
        if self.predicted_speedup is not None:
            lines.append(f"Predicted speed-up at {self.acceptance_length:.2f}: {self.predicted_speedup:.2f}×")
        return paragraphs(*lines, *(f"Note: {finding.message}" for finding in self.findings))
