"""What an engine holds between calls, and the order in which it and its drafter take that up and let it go."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch

from specloop.core.user_code import blamed_on
from specloop.drafters import Drafter
from specloop.engine.stream import Stream
from specloop.engine.workspace import Workspace
from specloop.errors import SpecloopError


class Lifecycle:
    def __init__(self, drafter: Drafter | None) -> None:
        self.drafter, self._workspace = drafter, Workspace()
        self.startup_seconds = {"drafter": 0.0, "graphs": 0.0}
        self._stream: Stream | None = None
        self._warm = self._asleep = self._closed = False

    def release_graphs(self) -> None:
        """Free the graphs and the target's cache. Graphs hold the parts' settings, so call it after changing one."""
        self._close_stream()
        self._workspace.release()
        self._tell_drafter("release_graphs")

    def sleep(self) -> None:
        """Free every cache and graph, the drafter's too. The weights stay, and the next call wakes the engine."""
        if not self._asleep and not self._closed:
            self._asleep = True
            self._release_then("sleep")

    def wake(self) -> None:
        if self._asleep and not self._closed:
            self._tell_drafter("wake")
            self._asleep = False

    def close(self) -> None:
        """End the engine and its drafter. The target stays usable, and a second call does nothing."""
        if not self._closed:
            self._closed = True
            self._release_then("close")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _begin_call(self) -> None:
        if self._closed:
            raise SpecloopError("this engine is closed; build a new one")
        self._close_stream()
        self.wake()

    def _warm_drafter(self) -> None:
        if self.drafter is not None and not self._warm:
            with self._as_startup():
                self._tell_drafter("warm_up")
            self._warm = True

    @contextmanager
    def _as_startup(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.startup_seconds["drafter"] += time.perf_counter() - started

    def _close_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _release_then(self, hook: str) -> None:
        try:
            self.release_graphs()
        finally:
            self._tell_drafter(hook)
            torch.cuda.empty_cache()  # nothing, where CUDA is not in use

    def _tell_drafter(self, hook: str) -> None:
        if self.drafter is not None:
            with blamed_on(f"drafter {self.drafter.name}"):
                getattr(self.drafter, hook)()
