"""The bound on what the server holds for its clients. Only the event loop uses it."""

from collections.abc import Iterator
from contextlib import contextmanager

from specloop.serve.protocol import Refusal

_CONNECTION_BYTES = 40_000  # a socket's buffers, its tasks and their frames


class Room:
    """Counts the answers and the estimated bytes of the requests between their first byte and their reply's last."""

    def __init__(self, max_answers: int, max_bytes: int) -> None:
        self._max_answers, self._max_bytes = max_answers, max_bytes
        self._answers: dict[object, int] = {}
        self._bytes: dict[object, int] = {}
        self._total_answers = self._total_bytes = 0

    @contextmanager
    def place_for(self, holder: object) -> Iterator[None]:
        self._answers[holder] = self._bytes[holder] = 0
        try:
            self.take(holder, _CONNECTION_BYTES)
            yield
        finally:
            self._total_answers -= self._answers.pop(holder)
            self._total_bytes -= self._bytes.pop(holder)

    def take(self, holder: object, size: int, answers: int = 0) -> None:
        """Reserve room for a request that is not yet queued."""
        if self._bytes[holder] + size > self._max_bytes:
            raise Refusal(413, f"the request needs more than the server's {self._max_bytes} bytes (serve.max_memory)")
        if self._total_answers + answers > self._max_answers:
            raise _full(f"the queue of {self._max_answers} requests is full; try again")
        if self._total_bytes + size > self._max_bytes:
            raise _full("the queue's memory is full; try again")
        self._answers[holder] += answers
        self._total_answers += answers
        self._add(holder, size)

    def grow(self, holder: object, size: int) -> None:
        """Reserve room for new tokens. When memory is full, only a request with over an even share is refused.

        So one client's large or unread answer never ends another's small one.
        """
        self._add(holder, size)
        is_full = self._total_bytes > self._max_bytes
        if is_full and self._bytes[holder] > self._max_bytes / len(self._bytes):
            raise _full("the answer outgrew its share of the server's memory; try again, or ask for less")

    def _add(self, holder: object, size: int) -> None:
        self._bytes[holder] += size
        self._total_bytes += size


def _full(message: str) -> Refusal:
    return Refusal(429, message, code="queue_full")
