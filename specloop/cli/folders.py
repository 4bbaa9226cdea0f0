"""An output folder that is used again: finished results are kept, and two sweeps are never mixed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from specloop.errors import SpecloopError
from specloop.storage import replacing

# What each command leaves, as patterns. The first marks a finished job.
RESULT_FILES = {
    "config": ("results.json", "outputs.jsonl", "report.html", "trace.json"),
    "audit": ("audit.json",),
    "planning": ("plan.json", "costs.json", "conf/tree/best_*.yaml"),
}
_EARLIER = ".earlier"  # hidden, so that `compare` passes over it
_SWEEP_FILES = ("multirun.yaml", "optimization_results.yaml")
# What experiment=baselines ends with. An earlier sweep's table must not pass for the next one's.
_COMPARISON_FILES = tuple(f"comparison.{kind}" for kind in ("csv", "md", "tex", "png", "pdf"))
_COMPARISON_FILES += ("quality.png", "quality.pdf")


@contextmanager
def held(folder: Path, command: str) -> Iterator[None]:
    """Two commands at once would overwrite each other's results."""
    path = folder / f".{command}.lock"
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        with suppress(NotImplementedError):  # a file system without flock
            lock.acquire(timeout=0)
    except Timeout:
        raise SpecloopError(
            f"another command is writing in {folder}; give each its own hydra.run.dir or hydra.sweep.dir"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


def keep_earlier_results(folder: Path, command: str, *, sweep: bool) -> Path | None:
    """Copy the finished results under `.earlier/`, and return the copy's folder. Unfinished work stays, to be resumed.

    A sweep also retires every earlier job at once, since it may have fewer jobs, or stop before it reaches them.
    """
    groups = list(RESULT_FILES.values()) if sweep else [RESULT_FILES[command]]  # a sweep retires any command's jobs
    patterns, markers = tuple(each for group in groups for each in group), tuple(group[0] for group in groups)
    jobs = [folder, *_sweep_jobs(folder)] if sweep else [folder]
    finished = [job for job in jobs if _matching(job, markers)]
    summaries = _matching(folder, (*_SWEEP_FILES, *_COMPARISON_FILES)) if sweep else []
    copy = None
    if finished or summaries:
        kept = (*patterns, ".hydra/*")
        if not (folder / _EARLIER).exists():  # later ones are copied before they are renamed
            kept += tuple(_previous(Path(pattern)).as_posix() for pattern in patterns)
        results = [file for job in finished for file in _matching(job, markers)] or summaries
        ended = max(file.stat().st_mtime for file in results)
        copy = folder / _EARLIER / f"{datetime.fromtimestamp(ended):%Y-%m-%d_%H-%M-%S_%f}"
        files = [file for job in finished for file in _matching(job, kept)]
        copy = _copy([*files, *summaries], results, folder, copy)
    if sweep:
        for job in jobs:
            for file in _matching(job, patterns):
                file.replace(_previous(file))
            shutil.rmtree(job / ".hydra", ignore_errors=True)  # by which `compare` would list it as a failed job
        for file in summaries:
            file.unlink()
    return copy


def _copy(files: list[Path], results: list[Path], folder: Path, copy: Path) -> Path:
    """A rerun that was refused has made the copy already. Other results of the same time get a folder of their own."""
    while copy.exists():
        if all(_same(file, copy / file.relative_to(folder)) for file in results):
            return copy
        copy = copy.with_name(f"{copy.name}+")
    with replacing(copy) as scratch:
        for file in files:
            place = scratch / file.relative_to(folder)
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, place)
    return copy


def _same(file: Path, other: Path) -> bool:
    return other.is_file() and file.read_bytes() == other.read_bytes()


def _matching(job: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [file for pattern in patterns for file in job.glob(pattern) if file.is_file()]


def _previous(file: Path) -> Path:
    return file.with_stem(f"{file.stem}.previous")


def _sweep_jobs(folder: Path) -> Iterator[Path]:
    """However `hydra.sweep.subdir` named them. Single runs and other sweeps in the folder are left out."""
    for place, inside, files in os.walk(folder):
        path = Path(place)
        inside[:] = [name for name in inside if not name.startswith(".")]
        if path == folder:
            continue
        record = path / ".hydra" / "hydra.yaml"
        if not set(_SWEEP_FILES).isdisjoint(files):
            inside.clear()
        elif record.is_file():
            inside.clear()
            if _is_job_of(record, path, folder):
                yield path
        elif path.parent == folder and path.name.isdigit():
            inside.clear()
            yield path


def _is_job_of(record: Path, job: Path, folder: Path) -> bool:
    """`record` is the job's hydra.yaml. An interrupt may have cut it short."""
    try:
        settings = OmegaConf.load(record).hydra
        numbered = OmegaConf.to_container(settings.sweep)["subdir"] == "${hydra.job.num}"  # type: ignore[index, call-overload]
        return settings.mode == "MULTIRUN" and (job.parent == folder or not numbered)
    except Exception:
        return job.parent == folder and job.name.isdigit()
