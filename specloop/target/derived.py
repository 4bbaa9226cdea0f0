"""The copies that a lowered pass makes of a model's weights, and how to bring them up to date in place."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from specloop.compat.torch import tree_leaves

Value = TypeVar("Value")


class Derived:
    """A list of updates, in the order in which the copies were made. Addresses stay, so CUDA graphs stay valid.

    With `updatable=False` it keeps nothing, and `update` always fails.
    """

    def __init__(self, *, updatable: bool = True) -> None:
        self._updatable = updatable
        self._updates: list[Callable[[], bool]] = []

    def __len__(self) -> int:
        return len(self._updates)

    def add(self, update: Callable[[], bool]) -> None:
        """`update` returns whether its copy could follow the weights."""
        if self._updatable:
            self._updates.append(update)

    def compute(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Call `function` now, and again at each update."""
        result = function(*arguments)
        self.record(result, partial(function, *arguments))
        return result

    def record(self, result: object, compute: Callable[[], object]) -> None:
        """`result` came from `compute`. An update overwrites its tensors, and fails if one of its numbers differs."""
        self.add(partial(_overwrite, result, compute))

    def assume_constant(self, tensor: Tensor) -> None:
        """The pass was built around this tensor's values, so an update fails if they have changed."""
        self.add(partial(torch.equal, tensor, tensor.detach().clone()))

    def truncate(self, length: int) -> None:
        """Forget the updates after the first `length`."""
        del self._updates[length:]

    def give_up(self) -> None:
        """A copy has been made that cannot be written to."""
        self._updatable = False
        self._updates.clear()

    @torch.inference_mode()
    def update(self) -> bool:
        """Whether every copy now follows the weights. If not, the pass must be lowered again."""
        return self._updatable and all(update() for update in self._updates)


def _overwrite(result: object, compute: Callable[[], object]) -> bool:
    old_leaves, new_leaves = tree_leaves(result), tree_leaves(compute())
    if len(old_leaves) != len(new_leaves):
        return False
    for old, new in zip(old_leaves, new_leaves, strict=True):
        if isinstance(old, int | float) and old != new:
            return False
        if not isinstance(old, Tensor) or old is new:
            continue
        if type(old) is not Tensor or old.shape != new.shape:
            return False
        if old.data_ptr() != new.data_ptr():  # a view of a weight has followed it already
            old.copy_(new)
    return True
