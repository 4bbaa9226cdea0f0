"""An engine's buffers and graphs. Graphs hold the buffers' addresses, so with graphs both outlive a call."""

import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING

from specloop.engine.launcher import Launcher
from specloop.engine.request import Request
from specloop.engine.step import Stepper
from specloop.engine.stopwatch import Stopwatch

if TYPE_CHECKING:
    from specloop.engine.engine import Engine

_LENGTH_STEP = 512  # kept buffers grow by this many positions, so that few calls have to capture again


class Workspace:
    def __init__(self) -> None:
        self._kept: Launcher | None = None
        self._revision: object = None

    def release(self) -> None:
        if self._kept is not None:
            self._kept = None
            gc.collect()  # the graphs refer back to their launcher

    def launcher(self, engine: "Engine", requests: Sequence[Request], stopwatch: Stopwatch) -> Launcher:
        slots, length = min(engine.batch_size, len(requests)), max(request.limit for request in requests)
        if engine._recorder is None:
            return self._build(engine, slots, length, stopwatch)
        if self._kept is not None:
            sequences = self._kept.stepper.sequences
            if slots <= len(sequences) and length <= sequences.max_length and self._is_current(self._kept.stepper):
                self._kept.stepper.stopwatch = stopwatch
                return self._kept
            slots, length = max(slots, len(sequences)), max(length, sequences.max_length)
        self.release()  # before the new buffers are made
        with stopwatch.paused():
            length = min(-(-length // _LENGTH_STEP) * _LENGTH_STEP, engine.target.context_limit)
            self._kept = self._build(engine, slots, length, stopwatch)
        self._revision = engine.drafter and engine.drafter._revision_of_weights()
        return self._kept

    def _build(self, engine: "Engine", slots: int, length: int, stopwatch: Stopwatch) -> Launcher:
        sequences = engine._new_sequences(slots, length)
        stepper = Stepper(engine.target, engine.drafter, engine.tree, engine.verifier, sequences, stopwatch)
        return Launcher(stepper, engine._recorder and engine._recorder(engine.target.device))

    def _is_current(self, stepper: Stepper) -> bool:
        """The drafter may have been trained since, or have served another engine."""
        drafter = stepper.drafter
        return drafter is None or (stepper.has_drafter and drafter._revision_of_weights() == self._revision)
