"""An engine's buffers and graphs. Graphs hold the buffers' addresses, so with graphs both outlive a call."""

import gc
from collections.abc import Callable

from specloop.engine.graphs import Recorder
from specloop.engine.launcher import Launcher
from specloop.engine.step import Stepper
from specloop.engine.stopwatch import Stopwatch

_LENGTH_STEP = 512  # kept buffers grow by this many positions, so that few calls have to capture again


class Workspace:
    def __init__(self) -> None:
        self._kept: Launcher | None = None
        self._revision: object = None
        self._parts: tuple[object, ...] = ()

    def release(self) -> None:
        if self._kept is not None:
            self._kept = None
            gc.collect()  # the graphs refer back to their launcher

    def launcher(
        self,
        new_stepper: Callable[[int, int], Stepper],
        new_recorder: Callable[[], Recorder],
        slots: int,
        length: int,
        stopwatch: Stopwatch,
        parts: tuple[object, ...],
    ) -> Launcher:
        """One with graphs and room for `slots` texts of `length`: the last call's, if that will do."""
        if parts != self._parts:
            self.release()
            self._parts = parts
        if self._kept is not None:
            sequences = self._kept.stepper.sequences
            if slots <= len(sequences) and length <= sequences.max_length and self._is_current(self._kept.stepper):
                self._kept.stepper.stopwatch = stopwatch
                return self._kept
            slots, length = max(slots, len(sequences)), max(length, sequences.max_length)
        with stopwatch.paused():
            self.release()  # before the new buffers are made
            stepper = new_stepper(slots, -(-length // _LENGTH_STEP) * _LENGTH_STEP)
            self._kept = Launcher(stepper, new_recorder())
        self._revision = stepper.drafter and stepper.drafter._revision_of_weights()
        return self._kept

    def _is_current(self, stepper: Stepper) -> bool:
        """The drafter may have been trained since, or have served another engine."""
        drafter = stepper.drafter
        return drafter is None or (stepper.has_drafter and drafter._revision_of_weights() == self._revision)
