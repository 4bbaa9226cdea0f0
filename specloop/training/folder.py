"""Who may use a run folder: one job at a time, and only the drafter that began there."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from specloop.core.ranks import Ranks
from specloop.drafters import TrainableDrafter
from specloop.errors import SpecloopError
from specloop.storage import remove_leftovers
from specloop.store import digest, weights_digest

STATE = "training_state.pt"
_LOCK = ".training.lock"


@contextmanager
def alone_in(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Rank 0 holds the folder for all."""
    with ExitStack() as held:
        ranks.first(_take, folder, held)
        if not all(ranks.each((folder / _LOCK).exists)):
            raise SpecloopError(f"the ranks need one run folder, on a file system that all see; this one has {folder}")
        yield


def _take(folder: Path, held: ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(folder / _LOCK).acquire(timeout=0))
    except Timeout:
        raise SpecloopError(f"another job is training in {folder}; give each its own run folder") from None
    except OSError as error:
        raise SpecloopError(f"cannot use {folder} as a run folder: {error.strerror}") from error
    for name in (STATE, "drafter"):
        remove_leftovers(folder, name)
    remove_leftovers(folder / "drafter", "model.safetensors")


def identity(drafter: TrainableDrafter, folder: Path, settings: object) -> str:
    """A user's methods, and the weights that training starts from. An edit to either makes it another run."""
    own = [kind for kind in type(drafter).__mro__ if kind.__module__.partition(".")[0] not in ("specloop", "torch")]
    code = []
    for method in (member for kind in own for member in vars(kind).values() if inspect.isfunction(member)):
        with suppress(OSError):
            code.append(inspect.getsource(method))
    # Remembered, because a second call on this drafter finds it changed by the first.
    origins = vars(drafter).setdefault("_origins", {})
    if folder.resolve() not in origins or not (folder / STATE).exists():
        origins[folder.resolve()] = None if drafter.needs_training else weights_digest(drafter.state_dict())
    return digest(code, settings if code else None, origins[folder.resolve()])
