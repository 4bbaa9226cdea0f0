"""How the processes that hold one target stay in step."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Agreement:
    """For a target in one process, which agrees with itself. A split target's `Replica` asks the other ranks."""

    is_split = False

    def decide(self, culprit: str, work: Callable[[], T]) -> T:
        """The leader's result of `work`. An error names the culprit."""
        return work()

    def each(self, culprit: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`."""
        return [work()]

    def require_same(self, **values: object) -> None:
        """Refuse if the ranks were given different values."""
