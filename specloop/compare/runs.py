"""Finding the runs under some folders, and loading them as a pandas DataFrame."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specloop.errors import SpecloopError, require_choice
from specloop.evaluation.findings import codes
from specloop.evaluation.results import Results, flattened
from specloop.reporting.stored import Row, StoredRun, Trial, printable, read_run

if TYPE_CHECKING:
    from pandas import DataFrame

_Path = str | os.PathLike[str]
_SIGNS_OF_A_JOB = ("results.json", "outputs.jsonl", "outputs.partial.jsonl", "rounds.journal", ".hydra")
_SWEEP_FILES = ("multirun.yaml", "optimization_results.yaml")  # which `sweep/*` also matches


def load_results(*paths: _Path | Iterable[_Path], per: str = "run") -> "DataFrame":
    """Load finished runs as a pandas DataFrame, with a row for each run, turn or step.

    `paths` are folders of runs or sweeps. `per` is "run", "turn" or "step".
    A job that failed, or a sweep's run that is damaged, is left out with a warning that names it.
    """
    import pandas as pd  # the command line has no need of it

    require_choice("per", per, ["run", "turn", "step"])
    found, left_out = find_runs(
        path for given in paths for path in ([given] if isinstance(given, str | os.PathLike) else given)
    )
    for reason in left_out:
        warnings.warn(reason, stacklevel=2)
    runs = list({run.folder.resolve(): run for run in found}.values())
    records = []
    for name, run in zip(names_of(runs), runs, strict=True):
        about = {"run": name, "folder": str(run.folder), "mode": run.results.mode, "fidelity": run.results.fidelity}
        figures: Iterable[dict[str, Any]]
        if per == "step":
            figures = chain.from_iterable(map(_steps, run.rows))
        else:
            figures = [_run_figures(run.results)] if per == "run" else map(_turn_figures, run.rows)
        settings = _cells(run.results.settings.items())
        records += [{**settings, **about, **each} for each in figures]
    first = {**about, **{key: None for record in records for key in record if "." not in key}}
    frame = pd.DataFrame(records, columns=None if records else list(first))
    return frame[[*first, *(column for column in frame if column not in first)]]


def _run_figures(results: Results) -> dict[str, Any]:
    figures: dict[str, Any] = {key: float("nan") if value is None else value for key, value in results.metrics.items()}
    for key, interval in results.intervals.items():
        figures[f"{key}_low"], figures[f"{key}_high"] = interval or [float("nan")] * 2
    counts = {f"counts.{key}": value for key, value in results.counts.contents().items()}
    treatment = {name: side.model_dump() for name, side in results.treatment.items()}
    return {
        **figures,
        "faults": results.faults,
        "findings": codes(results.findings),
        **counts,
        **dict(flattened(treatment, "treatment.")),
        **_cells(flattened(results.environment, "environment.")),
    }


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
        **row.model_dump(include={"baseline_text", "reference", "loop", "repeat"}),
        **row.scores,
        **{f"baseline_{name}": score for name, score in row.baseline_scores.items()},
    }


def _steps(row: Row) -> Iterator[dict[str, Any]]:
    """A traced step that ended in a rejection has that trial's figures."""
    done, pieces = 1, row.tree_pieces or {}
    for step, (emitted, accepted) in enumerate(zip(row.emitted_per_step, row.accepted_per_step, strict=True)):
        trials = row.trials[step] if row.trials else None
        last = trials[-1] if trials and len(trials) > accepted else None
        yield {
            **{key: getattr(row, key) for key in ("id", "turn", "category", "repeat")},
            **dict(step=step, position=done, emitted=emitted, accepted=accepted, proposed=row.proposed_per_step[step]),
            "rejected": None if trials is None else last is not None,
            **(last.model_dump() if last else dict.fromkeys(Trial.model_fields)),
            "draft_text": last and pieces.get(str(last.draft_token)),
            "right_text": row.pieces[done + accepted] if last and row.pieces else None,
            **{f"logged.{name}": values[step] for name, values in row.logged.items() if step < len(values)},
        }
        done += emitted


def _cells(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Lists become JSON, so that pandas can group by them."""
    return {key: printable(value) if isinstance(value, list | dict) else value for key, value in items}


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> tuple[list[StoredRun], list[str]]:
    """The readable runs, and why each other job was left out. A damaged run that is itself in `paths` is refused."""
    runs, left_out = [], []
    for path in (Path(path).expanduser() for path in paths):
        if path.name in _SWEEP_FILES:
            continue
        if path.name == "results.json":
            path = path.parent
        if not path.is_dir():
            raise SpecloopError(f"{path} is not a folder; give the folder of a run or of a sweep")
        jobs = list(_jobs(path))
        if not jobs:
            left_out.append(f"{path} holds no results.json, nor does any folder in it.")
        for job in jobs:
            if not (job / "results.json").exists():
                left_out.append(f"{job}{_overrides(job)} failed or has not finished: it has no results.json.")
                continue
            try:
                runs.append(read_run(job))
            except SpecloopError as error:
                if job == path:
                    raise
                left_out.append(f"{job} is left out: {error}")
    if not runs:
        raise SpecloopError(" ".join(["found no finished run.", *left_out]))
    return runs, left_out


def names_of(runs: Sequence[StoredRun]) -> list[str]:
    """Each folder's path, less what they all share."""
    folders = [Path(os.path.abspath(run.folder)) for run in runs]  # noqa: PTH100 (a link keeps its own name)
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(shared).as_posix() for folder in folders]


def _jobs(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    try:
        if any((folder / sign).exists() for sign in _SIGNS_OF_A_JOB):
            yield folder
            return
        inside = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    except OSError as error:
        raise SpecloopError(f"cannot read {folder}: {error.strerror}") from error
    above = (*above, folder.resolve())
    for path in sorted(inside, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)):
        if path.resolve() not in above:  # a link may lead back up
            yield from _jobs(path, above)


def _overrides(job: Path) -> str:
    try:
        lines = (job / ".hydra" / "overrides.yaml").read_text(errors="replace").splitlines()
    except OSError:
        return ""
    return f" ({' '.join(line.removeprefix('- ') for line in lines)})" if lines and lines != ["[]"] else ""
