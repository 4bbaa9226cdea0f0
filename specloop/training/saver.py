"""Writing the training state while training goes on."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from specloop.compat.torch import tree_map_only
from specloop.errors import SpecloopError
from specloop.training.state import TrainingState


class Saver:
    """One save is under way at a time. Leaving the `with` block waits for it, after an error or an interrupt too."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._path, self._device = path, device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="specloop-saver")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, stop: BaseException | None, _traceback: object) -> None:
        self._thread.shutdown()
        try:
            self.wait()
        except Exception as failure:
            if stop is None:
                raise
            raise SpecloopError(f"{failure}. Training had already stopped, with {stop!r}") from failure

    def save(self, state: TrainingState, weights: dict[str, Tensor], optimizer: dict[str, Any]) -> None:
        """Write `state` with these live tensors, as they all are now. Its `best_weights` must not be written to."""
        self.wait()
        weights, optimizer = tree_map_only(Tensor, _host_copy, (weights, optimizer))
        snapshot = replace(state, history=list(state.history), weights=weights, optimizer=optimizer)
        copied = torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        self._pending = self._thread.submit(self._write, snapshot, copied)

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Until the last save is on disk, or has raised its error here."""
        if self._pending is not None:
            failure = self._pending.exception()  # an interrupt here leaves it pending
            self._pending = None
            if failure is not None:
                raise failure

    def _write(self, snapshot: TrainingState, copied: "torch.cuda.Event | None") -> None:
        if copied is not None:
            copied.synchronize()
        snapshot.save(self._path)


def _host_copy(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host.

    From a GPU the copy goes to pinned memory in stream order, so it ends before the next step changes the tensor.
    """
    return tensor.detach().to("cpu", copy=True, non_blocking=True)
