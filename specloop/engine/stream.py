"""Tokens as they come."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from specloop.engine.request import Delta
from specloop.errors import SpecloopError

if TYPE_CHECKING:
    from specloop.engine.engine import Engine


class Stream(Iterator[Delta]):
    """The deltas of `Engine.stream`. It decodes only while iterated; `outputs` has each request's result so far."""

    def __init__(self, engine: "Engine", indices: Sequence[int]) -> None:
        """The engine empties `indices` at its next call. It holds no stream, since a cycle would keep its buffers."""
        self.outputs = [engine.output(index) for index in indices]
        self._engine, self._indices = engine, tuple(indices)
        self._deltas = _follow(engine, indices)

    def __next__(self) -> Delta:
        return next(self._deltas)

    def cancel(self, index: int) -> None:
        """End one request, running or waiting, with `finish_reason` "cancelled". It keeps the tokens that it has."""
        if not isinstance(index, int) or not 0 <= index < len(self._indices):
            raise SpecloopError(f"there is no request {index!r} to cancel; this stream has {len(self._indices)}")
        self._engine.abort(self._indices[index])

    def close(self) -> None:
        """Cancel every request that is unfinished."""
        for index in self._indices:
            self._engine.abort(index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()


def _follow(engine: "Engine", indices: Sequence[int]) -> Iterator[Delta]:
    places = {index: place for place, index in enumerate(indices)}
    while indices and engine.has_unfinished_requests():
        for delta in engine.step():
            yield replace(delta, index=places[delta.index])
