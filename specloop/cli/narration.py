"""What a command says while it works: its first line, its progress and its warnings."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from specloop import progress
from specloop.compat.hydra import command_line
from specloop.version import __version__

_SLOW_WORK_LOGGERS = ("specloop_kernels", "specloop.drafters.ranking")  # each logs, at INFO, work that is done once
_RECENT_SECONDS = 60
_LONGEST_JOB_NAME = 36  # the progress bar needs the rest of the line


def is_first_rank() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or os.environ.get("RANK") == "0"


@contextmanager
def announced() -> Iterator[None]:
    """Around a command: one line at once, before torch is imported."""
    given = command_line()
    only_prints = any((given.help, given.hydra_help, given.cfg, given.info, given.shell_completion))
    if is_first_rank() and not only_prints:
        progress.say(f"Starting specloop {__version__}")
    yield


@contextmanager
def narrated(folder: Path | None = None, *, aloud: bool, job: str = "") -> Iterator[None]:
    """Around a part of a job. One rank narrates `aloud`, and the others are left as they are."""
    with ExitStack() as stack:
        if aloud:
            stack.enter_context(progress.narrating(folder, job))
            for name in _SLOW_WORK_LOGGERS:
                stack.enter_context(_said(logging.getLogger(name)))
            for handler in logging.getLogger().handlers:
                if type(handler) is logging.StreamHandler:  # the console's: the log file keeps its format
                    stack.callback(handler.setFormatter, handler.formatter)
                    handler.setFormatter(_WrappedWarnings(handler.formatter or logging.Formatter()))
        yield


def job_name(is_swept: Callable[[str], bool]) -> str:
    """The running job's name within its sweep: its folder's, or its number and swept overrides. Empty in one run."""
    setup = HydraConfig.get()
    if setup.mode is not RunMode.MULTIRUN:
        return ""
    name, number = str(setup.sweep.subdir), f"#{setup.job.num}"
    if name == str(setup.job.num):
        name = " ".join([number, *filter(is_swept, setup.overrides.task)])
    return name if len(name) <= _LONGEST_JOB_NAME else number


def download_watcher() -> Callable[[], str]:
    """A function that says how much the hub's client has fetched of the files that it is downloading."""
    from huggingface_hub.constants import HF_HUB_CACHE

    def downloaded() -> str:
        size = 0
        for file in Path(HF_HUB_CACHE).glob("*/blobs/*.incomplete"):
            with suppress(OSError):  # it has just been completed
                status = file.stat()
                if time.time() - status.st_mtime < _RECENT_SECONDS:
                    size += status.st_size
        return f"{size / 1e6:,.0f} MB downloaded" if size else ""

    return downloaded


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            progress.say(record.getMessage())


@contextmanager
def _said(logger: logging.Logger) -> Iterator[None]:
    """Its INFO records become progress lines. Hydra's handlers would print them again, so they get only warnings."""

    def is_for_hydra(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or not record.name.startswith(logger.name)

    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        logger.addHandler(saying := _Saying())
        stack.callback(logger.removeHandler, saying)
        for handler in logging.getLogger().handlers:
            handler.addFilter(is_for_hydra)
            stack.callback(handler.removeFilter, is_for_hydra)
        yield


class WrappedLines(logging.Formatter):
    """For the lines of Hydra's launcher, which list each job's overrides. The primary configs name this class."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(progress.wrapped(line.lstrip("\t")) for line in super().format(record).split("\n"))


class _WrappedWarnings(logging.Formatter):
    """specloop's own warnings as wrapped sentences. Every other record keeps the `usual` format."""

    def __init__(self, usual: logging.Formatter) -> None:
        super().__init__()
        self._usual = usual

    def format(self, record: logging.LogRecord) -> str:
        if record.name.startswith("specloop") and record.levelno == logging.WARNING and not record.exc_info:
            return progress.wrapped(f"Warning: {record.getMessage()}")
        return self._usual.format(record)
