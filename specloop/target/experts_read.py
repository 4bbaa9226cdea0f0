"""Counting the distinct experts that passes read. Only the native kernels count: on a GPU it would take a host read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Self


class ExpertsRead(NamedTuple):
    """Sums over routed matmuls: of the distinct experts that each read, and of the experts that each holds."""

    matmuls: int = 0
    read: int = 0
    held: int = 0

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))


class ExpertsCounter:
    def __init__(self) -> None:
        self._total = ExpertsRead()

    @contextmanager
    def counting(self) -> Iterator[None]:
        token = _counter.set(self)
        try:
            yield
        finally:
            _counter.reset(token)

    def add(self, read: int, held: int) -> None:
        total = self._total
        self._total = ExpertsRead(total.matmuls + 1, total.read + read, total.held + held)

    def take(self) -> ExpertsRead:
        """What has been counted since the last call."""
        total, self._total = self._total, ExpertsRead()
        return total


_counter: ContextVar[ExpertsCounter | None] = ContextVar("experts_counter", default=None)


def note_experts_read(read: int, held: int) -> None:
    if counter := _counter.get():
        counter.add(read, held)
