"""Finding the runs under some folders, and naming those that cannot be used."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from specloop.errors import SpecloopError
from specloop.reporting.stored import StoredRun, read_run

_SIGNS_OF_A_JOB = ("results.json", "outputs.jsonl", "outputs.partial.jsonl", "rounds.journal", ".hydra")
_SWEEP_FILES = ("multirun.yaml", "optimization_results.yaml")  # which `sweep/*` also matches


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
