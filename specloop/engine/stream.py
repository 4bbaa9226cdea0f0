"""Tokens as they come."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from specloop.engine.request import Delta
from specloop.errors import SpecloopError

if TYPE_CHECKING:
    from specloop.engine.engine import Engine


class Stream(Iterator[Delta]):
    """An iterator over the deltas of `Engine.stream`. It decodes only while it is iterated.

    `outputs` has each request's result so far. A delta's `index` is its prompt's place in the list.
    """

    def __init__(self, engine: "Engine", indices: Sequence[int]) -> None:
        """The engine empties `indices` at its next call. It holds no stream, since a cycle would keep its buffers."""
        self.outputs = [engine.output(index) for index in indices]
        self._engine, self._indices = engine, tuple(indices)
        self._deltas = _follow(engine, indices)

    def __next__(self) -> Delta:
        return next(self._deltas)

    def cancel(self, index: int) -> None:
        """Cancel the request for the prompt at `index`. Its output keeps the tokens so far."""
        if not isinstance(index, int) or not 0 <= index < len(self._indices):
            raise SpecloopError(f"there is no request {index!r} to cancel; this stream has {len(self._indices)}")
        self._engine.abort(self._indices[index])

    def close(self) -> None:
        """Cancel every unfinished request of the stream."""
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
