"""The files of a run's folder. docs/metrics.md describes them."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from specloop.evaluation.live import Turn
from specloop.storage import replacing

FORMAT = 1


def output_row(turn: Turn) -> dict[str, Any]:
    row = {"format": FORMAT, "fidelity": turn.fidelity, "turn": turn.number, **asdict(turn.output)}
    if turn.output.token_ids != turn.baseline.token_ids:
        row["baseline_token_ids"] = turn.baseline.token_ids
    for key, value in (
        ("log_likelihood_sum", turn.log_likelihood),
        ("baseline_log_likelihood_sum", turn.baseline_log_likelihood),
    ):
        if value is not None:
            row[key] = value if math.isfinite(value) else None  # JSON has no infinity
    return row


class RunFolder:
    """Finished turns are saved as they come, so an error part-way loses none; the final files appear whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._partial = path / "outputs.partial.jsonl"
        self._partial.unlink(missing_ok=True)
        # If this run fails, an earlier one's figures must not pass for its own.
        for earlier in (path / "results.json", path / "outputs.jsonl"):
            if earlier.exists():
                earlier.replace(earlier.with_stem(f"{earlier.stem}.previous"))

    def save_progress(self, turns: Iterable[Turn]) -> None:
        with self._partial.open("a") as file:
            file.write(_json_lines(turns))

    def save(self, results: Mapping[str, Any], turns: Iterable[Turn]) -> None:
        _replace(self.path / "outputs.jsonl", _json_lines(turns))
        _replace(self.path / "results.json", json.dumps({"format": FORMAT, **results}, indent=1, default=str) + "\n")
        self._partial.unlink(missing_ok=True)


def _json_lines(turns: Iterable[Turn]) -> str:
    # ASCII escapes keep a U+2028 in a text from ending a line for readers that split on it.
    return "".join(json.dumps(output_row(turn)) + "\n" for turn in turns)


def _replace(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text)
