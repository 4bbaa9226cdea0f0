"""Hydra under torchrun. Every rank runs the whole command, and the user should see one run."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig

from specloop.cli.config import refusals_without_traceback, wants_traceback
from specloop.errors import SpecloopError

if TYPE_CHECKING:
    from torch.distributed import Store

_TIME_TO_SPEAK = timedelta(seconds=5)
_store: "Store | None" = None


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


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
        hydra = HydraConfig.get()
        if not hydra.launcher["_target_"].endswith(".BasicLauncher"):
            raise SpecloopError("a launcher starts processes of its own; under torchrun, sweep with -m alone")
        if hydra.job.chdir:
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
