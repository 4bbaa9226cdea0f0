"""What others measured: published speed-ups, and aiconfigurator-core's serving runs without speculation."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from specloop.compat.aiconfigurator import measured_runs_file
from specloop.core.shapes import Chain, TreeShape
from specloop.drafters.draft_model import DraftModel
from specloop.errors import SpecloopError
from specloop.planning.projection.calibration import DATA
from specloop.planning.projection.deployment import Deployment
from specloop.planning.projection.models import PRECISIONS, ModelSizes, read_model
from specloop.planning.projection.named import trace_named, tree_of
from specloop.planning.projection.serving import KernelTimes, Overheads, kernel_times
from specloop.planning.projection.tracing import DraftWork, trace
from specloop.planning.projection.workload import Workload

_NO_DRAFT = DraftWork(Chain(1), Counter(), Counter())
_COVERED_FAMILIES = ("Llama-3", "Qwen3-")
_read_model = cache(read_model)


@dataclass(frozen=True, kw_only=True)
class PublishedSpeedup:
    """`curve` is the same for the rows of one model, drafter and tree."""

    source: str
    curve: tuple[str, ...]
    deployment: Deployment
    drafter: str
    has_experts: bool
    overlap: bool
    kernels: KernelTimes
    acceptance_length: float
    speedup: float
    plain_tokens_per_second: float | None

    def error(self, overheads: Overheads) -> float:
        times = self.kernels.with_host(overheads, overlap=self.overlap)
        return times.plain_token / times.speculative_token(self.acceptance_length) / self.speedup - 1

    def plain_error(self, overheads: Overheads) -> float:
        assert self.plain_tokens_per_second is not None
        times = self.kernels.with_host(overheads, overlap=self.overlap)
        return 1000 * self.kernels.batch_size / times.plain_token / self.plain_tokens_per_second - 1


@dataclass(frozen=True)
class PlainRun:
    """`token_milliseconds` is a request's whole latency, its prefill included, for each token after the first."""

    deployment: Deployment
    kernels: KernelTimes
    token_milliseconds: float

    def error(self, overheads: Overheads) -> float:
        return self.kernels.with_host(overheads, overlap=True).plain_token / self.token_milliseconds - 1


def published_speedups() -> Iterator[PublishedSpeedup]:
    """data/sources.json says where each row is from."""
    for row in _rows(DATA / "published.csv"):
        model = _read_model(row["model"])
        deployment = Deployment(row["device"], row["engine"], int(row["tensor_parallel"]))
        tree = tree_of(_integer(row["nodes"]), _integer(row["depth"]), _integer(row["top_k"]))
        if row["draft_model"]:
            draft = _trace_draft_model(row["draft_model"], tree, model)
        else:
            draft = trace_named(row["drafter"], _integer(row["layers"]), tree, model)
        workload = Workload.of_lengths(_integer(row["prompt_tokens"]), _integer(row["new_tokens"]))
        yield PublishedSpeedup(
            source=row["source"],
            curve=(row["model"], row["drafter"], row["nodes"]),
            deployment=deployment,
            drafter=row["drafter"],
            has_experts=model.experts > 0,
            overlap=row["overlap"] == "True",
            kernels=kernel_times(deployment, model, draft, workload, int(row["batch_size"])),
            acceptance_length=float(row["acceptance_length"]),
            speedup=float(row["speedup"]),
            plain_tokens_per_second=float(row["plain_tokens_per_second"]) if row["plain_tokens_per_second"] else None,
        )


def plain_runs() -> tuple[list[PlainRun], int]:
    """The measured runs within a projection's scope, and how many more of them `project` would refuse.

    An FP8 run's scales are taken as dynamic unless its model's config says otherwise. That matters, because
    TensorRT-LLM's matmuls are much faster with static scales. The GB200 runs are erratic: at batch size 1, their time
    per token ranges from 8 to 42 ms.
    """
    runs, refused = [], 0
    for row in filter(_is_in_scope, _rows(measured_runs_file())):
        try:
            runs.append(_plain_run(row))
        except SpecloopError:
            refused += 1
    return runs, refused


def _is_in_scope(row: dict[str, str]) -> bool:
    """One server that both prefills and decodes, split by tensor parallelism alone."""
    is_covered = any(family in row["model_path"] for family in _COVERED_FAMILIES)
    other_splits = [_integer(row[key]) or 1 for key in ("pp_size", "attention_dp_size", "moe_ep_size")]
    precision = row["gemm_quant_mode"] or "bfloat16"
    return is_covered and row["mode"] == "agg" and max(other_splits) == 1 and precision in PRECISIONS


def _plain_run(row: dict[str, str]) -> PlainRun:
    model = _read_model(row["model_path"])
    if model.precision == "bfloat16" and row["gemm_quant_mode"]:  # a quantised checkpoint's own config is more exact
        model = _read_model(row["model_path"], row["gemm_quant_mode"])
    kv_dtype = "bfloat16" if model.precision == "bfloat16" else "fp8"  # the file does not say
    deployment = Deployment(row["system"], row["backend"], _integer(row["tp_size"]) or 1, kv_dtype)
    deployment.require_servable(model)
    workload = Workload.of_lengths(_integer(row["isl"]), _integer(row["osl"]))
    batch_size = _integer(row["batch_size"]) or 1
    deployment.require_room(model, batch_size, workload.context)
    kernels = kernel_times(deployment, model, _NO_DRAFT, workload, batch_size)
    # TPOT alone leaves out the prefills that a request waits for before its first token, which a projection counts.
    waiting = float(row["silicon_ttft_ms"]) / (workload.new_tokens - 1)
    return PlainRun(deployment, kernels, float(row["silicon_tpot_ms"]) + waiting)


@cache
def _trace_draft_model(name: str, tree: TreeShape | None, model: ModelSizes) -> DraftWork:
    return trace(DraftModel(name), model, tree)


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def _integer(cell: str) -> int | None:
    return round(float(cell)) if cell else None
