"""The files of a run's folder. docs/metrics.md describes them."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from specloop.errors import SpecloopError
from specloop.evaluation.metrics import is_loop
from specloop.evaluation.results import FORMAT
from specloop.evaluation.rounds import Turn
from specloop.reporting.token_text import text_fields
from specloop.storage import append_lines, remove_leftovers, replacing

_OPTIONAL = (
    "trees",
    "logged",
    "logprobs",
    "top_logprobs",
    "seed",
    "prompt_logprobs",
    "prompt_top_logprobs",
    "accepted_past_stop",
)


def output_row(turn: Turn, tokenizer: Any = None) -> dict[str, Any]:
    row = {"format": FORMAT, "fidelity": turn.fidelity, "turn": turn.number, **asdict(turn.output)}
    del row["cache_revision"]  # it means nothing outside the process
    row = {key: value for key, value in row.items() if key not in _OPTIONAL or value not in (None, {})}
    if turn.has_baseline:
        row["baseline_text"] = turn.baseline.text
    row |= {"loop": is_loop(turn.output.token_ids), **turn.findings}
    if turn.repeat:
        row["repeat"] = True
    if tokenizer is not None:
        row |= text_fields(turn.output, tokenizer)
    if turn.has_baseline and turn.output.token_ids != turn.baseline.token_ids:
        row["baseline_token_ids"] = turn.baseline.token_ids
    for key, value in (
        ("log_likelihood_sum", turn.log_likelihood),
        ("baseline_log_likelihood_sum", turn.baseline_log_likelihood),
    ):
        if value is not None:
            row[key] = value if math.isfinite(value) else None  # JSON has no infinity
    return row


def set_results_aside(folder: Path) -> None:
    """If this run fails, an earlier one's figures must not pass for its own."""
    for name in ("results.json", "outputs.jsonl", "report.html", "trace.json"):
        remove_leftovers(folder, name)
        if (earlier := folder / name).exists():
            earlier.replace(earlier.with_stem(f"{earlier.stem}.previous"))


class RunFolder:
    """Finished turns can be read as they come; the final files appear whole, and results.json last."""

    def __init__(self, path: Path) -> None:
        self.path, self.journal = path, path / "rounds.journal"
        self._partial = path / "outputs.partial.jsonl"
        self._partial.unlink(missing_ok=True)
        remove_leftovers(path, self.journal.name)
        set_results_aside(path)

    def save_progress(self, turns: Iterable[Turn]) -> None:
        try:
            append_lines(self._partial, _json_lines(map(output_row, turns)).encode())
        except OSError as error:
            raise SpecloopError(f"cannot write {self._partial}: {error}") from error

    def save(self, results: Mapping[str, Any], turns: Iterable[Turn], tokenizer: Any = None) -> list[dict[str, Any]]:
        """Returns the rows of outputs.jsonl."""
        rows = [output_row(turn, tokenizer) for turn in turns]
        _replace(self.path / "outputs.jsonl", _json_lines(rows))
        _replace(self.path / "results.json", json.dumps({"format": FORMAT, **results}, indent=1, default=str) + "\n")
        for temporary in (self._partial, self.journal):
            temporary.unlink(missing_ok=True)
        return rows


def _json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    # ASCII escapes keep a U+2028 in a text from ending a line for readers that split on it.
    return "".join(json.dumps(row) + "\n" for row in rows)


def _replace(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text)
