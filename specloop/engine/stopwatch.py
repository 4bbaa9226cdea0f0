"""Where a call's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

PHASES = ("prompt", "draft", "verify")


class Stopwatch:
    """Times phases without making the host wait: on a GPU it records events and reads them at the end."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._events: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []
        self._started = self._now()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._stream is None:
            started = time.perf_counter()
            yield
            self._seconds[name] += time.perf_counter() - started
        else:
            start = self._stream.record_event(torch.cuda.Event(enable_timing=True))
            yield
            self._events.append((name, start, self._stream.record_event(torch.cuda.Event(enable_timing=True))))
            self._collect()

    def stop(self) -> dict[str, float]:
        """Seconds by phase, with the rest as "other". They sum to the wall time."""
        total = self._now() - self._started
        self._collect()
        return {**self._seconds, "other": total - sum(self._seconds.values())}

    def _collect(self) -> None:
        while self._events and self._events[0][2].query():
            name, start, end = self._events.pop(0)
            self._seconds[name] += start.elapsed_time(end) / 1000

    def _now(self) -> float:
        if self._stream is not None:
            self._stream.synchronize()
        return time.perf_counter()
