"""Streams and events. Work runs at once, but counts as finished only for whoever has waited for it."""

import time
from typing import NamedTuple

from .state import CUDA, during, thread


class Moment(NamedTuple):
    """A piece of work, by its place in its stream."""

    stream: "Stream"
    place: int


class Progress(dict):
    """How far each stream is known to have come: a vector clock."""

    def includes(self, moment):
        return self.get(moment.stream, 0) >= moment.place

    def merge(self, other):
        for stream, place in list(other.items()):
            self[stream] = max(self.get(stream, 0), place)


class Stream:
    gpu = None  # each simulation has a subclass that sets it
    device, device_index = CUDA, 0

    def __init__(self, device=None, priority=0):
        self.progress = Progress()  # what precedes the next work on this stream
        self._entered = []

    def __enter__(self):
        self._entered.append(during(stream=self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error):
        self._entered.pop().__exit__(None, None, None)

    def advance(self):
        place = self.progress[self] = self.progress.get(self, 0) + 1
        return Moment(self, place)

    def wait_stream(self, other):
        self.progress.merge(other.progress)

    def wait_event(self, event):
        self.progress.merge(event.progress)

    def record_event(self, event=None):
        event = self.gpu.Event() if event is None else event
        event.record(self)
        return event

    def synchronize(self):
        self.gpu.wait("Stream.synchronize", self.progress)

    def query(self):
        self.gpu.refuse_in_capture("Stream.query")
        self.gpu.learn(self.progress)
        return True


class Event:
    gpu = None

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.progress = Progress()
        self._timed, self._seconds, self._asked = enable_timing, None, False

    def record(self, stream=None):
        self.progress = Progress((stream or self.gpu.current_stream()).progress)
        self._seconds, self._asked = time.perf_counter(), False

    def wait(self, stream=None):
        (stream or self.gpu.current_stream()).wait_event(self)

    def synchronize(self):
        self.gpu.wait("Event.synchronize", self.progress, debugged=False)

    def query(self):
        """The device lags: work that nobody has waited for is finished only at the second asking."""
        self.gpu.refuse_in_capture("Event.query")
        if self._asked:
            self.gpu.learn(self.progress)
        self._asked = True
        return self._is_finished()

    def elapsed_time(self, end):
        """Milliseconds on the host's clock."""
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._seconds is None or end._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self._is_finished() and end._is_finished()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._seconds - self._seconds)

    def _is_finished(self):
        return all(self.gpu.finished.includes(Moment(*item)) for item in self.progress.items())


def on_stream(stream):
    """`torch.cuda.stream`, which takes None to mean no change."""
    return during(stream=stream or thread.stream)
