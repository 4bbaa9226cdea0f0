"""Who may use a run folder: one job at a time, and only the drafter that began there."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from specloop.drafters import TrainableDrafter
from specloop.errors import SpecloopError
from specloop.storage import remove_leftovers
from specloop.training.store import digest, weights_digest

STATE = "training_state.pt"


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".training.lock").acquire(timeout=0)
    except Timeout:
        raise SpecloopError(f"another job is training in {folder}; give each its own run folder") from None
    except OSError as error:
        raise SpecloopError(f"cannot use {folder} as a run folder: {error.strerror}") from error
    with held:
        for name in (STATE, "drafter"):
            remove_leftovers(folder, name)
        yield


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
