"""Runs as a pandas DataFrame."""

import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from specloop.compare.runs import find_runs, names_of
from specloop.errors import require_choice
from specloop.reporting.stored import Results, Row, flattened
from specloop.reporting.text import printable

if TYPE_CHECKING:
    from pandas import DataFrame

_Path = str | os.PathLike[str]


def load_results(*paths: _Path | Iterable[_Path], per: str = "run") -> "DataFrame":
    """A row for each run in these folders of runs or sweeps; with `per="turn"`, for each turn of each run.

    A job that failed, or a sweep's run that is damaged, is left out with a warning that names it.
    """
    import pandas as pd  # the command line has no need of it

    require_choice("per", per, ["run", "turn"])
    found, left_out = find_runs(
        path for given in paths for path in ([given] if isinstance(given, str | os.PathLike) else given)
    )
    for reason in left_out:
        warnings.warn(reason, stacklevel=2)
    runs = list({run.folder.resolve(): run for run in found}.values())
    records = []
    for name, run in zip(names_of(runs), runs, strict=True):
        about = {"run": name, "folder": str(run.folder), "mode": run.results.mode, "fidelity": run.results.fidelity}
        figures = [_run_figures(run.results)] if per == "run" else map(_turn_figures, run.rows)
        settings = _cells(run.results.settings.items())
        records += [{**settings, **about, **each} for each in figures]
    first = {**about, **{key: None for record in records for key in record if "." not in key}}
    frame = pd.DataFrame(records)
    return frame[[*first, *(column for column in frame if column not in first)]]


def _run_figures(results: Results) -> dict[str, Any]:
    figures: dict[str, Any] = {key: float("nan") if value is None else value for key, value in results.metrics.items()}
    for key, interval in results.intervals.items():
        figures[f"{key}_low"], figures[f"{key}_high"] = interval or [float("nan")] * 2
    counts = {f"counts.{key}": value for key, value in results.counts.model_dump().items()}
    return {**figures, "faults": results.faults, **counts, **_cells(flattened(results.environment, "environment."))}


def _turn_figures(row: Row) -> dict[str, Any]:
    steps, emitted = len(row.emitted_per_step), sum(row.emitted_per_step)
    return {
        **{key: getattr(row, key) for key in ("id", "turn", "category", "prompt", "text", "finish_reason")},
        "prompt_tokens": len(row.prompt_ids),
        "new_tokens": len(row.token_ids),
        "steps": steps,
        "emitted": emitted,
        "proposed": sum(row.proposed_per_step),
        "accepted": sum(row.accepted_per_step),
        "acceptance_length": emitted / steps if steps else float("nan"),
    }


def _cells(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Lists become JSON, so that pandas can group by them."""
    return {key: printable(value) if isinstance(value, list | dict) else value for key, value in items}
