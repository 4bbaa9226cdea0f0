"""Running a command: `hydra.main`, failures as one message, and one visible run under torchrun."""

import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from specloop.cli.config import CONFIG_DIR, check_overrides
from specloop.errors import SpecloopError

if TYPE_CHECKING:
    from torch.distributed import Store

_TIME_TO_SPEAK = timedelta(seconds=5)
_store: "Store | None" = None


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def command(config_name: str) -> Callable[[Callable[[DictConfig], Any]], Callable[[], Any]]:
    """`hydra.main` over our configs, with the overrides checked first."""

    def decorate(job: Callable[[DictConfig], Any]) -> Callable[[], Any]:
        main = hydra.main(config_path=CONFIG_DIR, config_name=config_name, version_base="1.3")(job)

        @functools.wraps(job)
        def checked() -> Any:
            given = get_args_parser().parse_args()
            if given.overrides and not (given.config_path or given.shell_completion or wants_traceback()):
                try:
                    check_overrides(given.config_name or config_name, given.overrides, given.config_dir)
                except SpecloopError as error:
                    raise SystemExit(f"Error: {error}") from None
            try:
                return main()
            except KeyboardInterrupt:
                if not wants_traceback():  # not an exit: a shell's loop stops only if the signal ends the process
                    sys.excepthook = lambda *_: None
                raise

        return checked

    return decorate


def wants_traceback() -> bool:
    return os.environ.get("HYDRA_FULL_ERROR") == "1"


@contextmanager
def refusals_without_traceback() -> Iterator[None]:
    """A refusal is one message. In a sweep, any failure ends its own job alone."""
    try:
        yield
    except (Exception, SystemExit) as error:
        refusal, sweep = isinstance(error, SpecloopError), HydraConfig.get().mode is RunMode.MULTIRUN
        if not sweep and refusal and not wants_traceback():
            raise SystemExit(f"Error: {error}") from None
        if not sweep:
            raise
        # An exit would end the whole sweep. Hydra reports only its first failure, and only at the end.
        cause = str(error) if refusal else repr(error)
        logging.getLogger(__name__).error("This job failed: %s", cause, exc_info=wants_traceback() or not refusal)
        traceback.clear_frames(error.__traceback__)  # Hydra keeps the error, and its frames would keep the job's memory
        raise CompactHydraException(f"Error: {cause}") from None


@contextmanager
def as_one_run() -> Iterator[None]:
    """Around Hydra. It makes its folders before a job starts, so every rank but the first gives it a scratch one."""
    global _store
    if world_size() == 1:
        yield
        return
    import torch.distributed as dist

    try:
        store, rank, _ = next(dist.rendezvous("env://"))
    except (ValueError, dist.DistError) as error:
        raise SystemExit(f"Error: WORLD_SIZE is {world_size()}, but the ranks cannot meet: {error}") from None
    _store = dist.PrefixStore(f"specloop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    with TemporaryDirectory(prefix="specloop-") as scratch:
        if rank:
            folders = [f"hydra.{mode}.dir='{scratch}'" for mode in ("run", "sweep")]
            _add_overrides([*folders, "++hydra.hydra_logging.root.level=ERROR"])
        yield
    if dist.is_initialized():  # not after a failure, when it may wait for ranks that are elsewhere
        dist.destroy_process_group()


@contextmanager
def failures_reported() -> Iterator[None]:
    """Around a job. Under torchrun a failure ends a sweep too, because the ranks may no longer be in step."""
    if world_size() == 1:
        with refusals_without_traceback():
            yield
        return
    try:
        setup = HydraConfig.get()
        if not setup.launcher["_target_"].endswith(".BasicLauncher"):
            raise SpecloopError("a launcher starts processes of its own; under torchrun, sweep with -m alone")
        if setup.job.chdir:
            raise SpecloopError("hydra.job.chdir would give each rank another working directory; leave it unset")
        yield
    except Exception as error:
        refusal = isinstance(error, SpecloopError) and not wants_traceback()
        with _first_to_fail() as first:
            if first or not refusal:
                print(f"Error: {error}" if refusal else traceback.format_exc(), file=sys.stderr, flush=True)
        raise SystemExit(1) from None


@contextmanager
def _first_to_fail() -> Iterator[bool]:
    """Later failures repeat the first, or follow from it. They wait for its message: one exit stops every rank."""
    first = True
    with suppress(RuntimeError):  # the store may have gone with its machine
        first = _store is None or _store.add("failures", 1) == 1
    yield first
    with suppress(RuntimeError):
        if _store is not None and first:
            _store.set("reported", "")
        elif _store is not None:
            _store.wait(["reported"], _TIME_TO_SPEAK)


def _add_overrides(overrides: list[str]) -> None:
    """Straight after the user's: the last one wins, and no flag may come between two."""
    ends = [index + 1 for index, word in enumerate(sys.argv) if index and "=" in word and not word.startswith("-")]
    end = max(ends, default=len(sys.argv))
    sys.argv[end:end] = overrides
