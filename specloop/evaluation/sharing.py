"""Copies of a target take one round each, and every copy learns all the results."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from specloop.core.ranks import Ranks

Task = TypeVar("Task")
Result = TypeVar("Result")


def one_each(copies: Ranks, work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """The results, in the tasks' order. There are no more tasks than copies, and the last copies may have none."""
    results = copies.each(lambda: work(tasks[copies.rank]) if copies.rank < len(tasks) else None)
    return cast(list[Result], results[: len(tasks)])
