"""The processes that train one drafter together. A lone process is the case of one rank."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from specloop.errors import SpecloopError

T = TypeVar("T")


class Ranks:
    """Every rank makes the same calls in the same order."""

    def __init__(self, group: "distributed.ProcessGroup | None" = None) -> None:
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def share(self, items: Sequence[T]) -> slice:
        """This rank's run of the items. Runs differ in length by one at most, and may be empty."""
        return slice(len(items) * self.rank // self.size, len(items) * (self.rank + 1) // self.size)

    def own(self, work: Callable[..., T], *arguments: Any) -> T:
        """What the work gives on this rank. If it fails on one rank it fails on all, so that none is left waiting."""
        try:
            result = work(*arguments)
        except Exception as error:
            self._gather(str(error) if isinstance(error, SpecloopError) else repr(error))
            raise
        for rank, failure in enumerate(self._gather(None)):
            if failure is not None:
                raise SpecloopError(f"rank {rank} failed: {failure}")
        return result

    def each(self, work: Callable[..., T], *arguments: Any) -> list[T]:
        """What the work gives on every rank."""
        return self._gather(self.own(work, *arguments))

    def first(self, work: Callable[..., T], *arguments: Any) -> T:
        """Rank 0 does the work, and every rank gets its result."""
        results: list[Any] = self.each(lambda: None if self.rank else work(*arguments))
        return results[0]

    def require_same(self, settings: Mapping[str, object]) -> None:
        everyones = self._gather(settings)
        if differing := [key for key in settings if any(each.get(key) != settings[key] for each in everyones)]:
            raise SpecloopError(f"the ranks differ in {', '.join(differing)}; give each the same command and files")

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A rank may have none. A parameter that no rank used keeps none, so that the optimiser passes over it.

        `DistributedDataParallel` would need a backward pass on every rank, and would wait for one that has failed.
        """
        used = self._gather([weight.grad is not None for weight in parameters])
        for weight, users in zip(parameters, zip(*used, strict=True), strict=True):
            if self.size > 1 and any(users):
                weight.grad = (torch.zeros_like(weight) if weight.grad is None else weight.grad).contiguous()
                with _peers_watched():
                    distributed.all_reduce(weight.grad, group=self._group)

    @torch.no_grad()
    def copy_from_first(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        for tensor in tensors if self.size > 1 else ():
            sent = tensor.to(device).contiguous()
            with _peers_watched():
                distributed.broadcast(sent, group_src=0, group=self._group)
            if sent is not tensor:
                tensor.copy_(sent)

    def _gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with _peers_watched():
                distributed.all_gather_object(values, value, group=self._group)
        return values


ALONE = Ranks()


@contextmanager
def _peers_watched() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise SpecloopError(
            f"another rank has stopped or does not answer; the same command carries on from the saved work ({cause})"
        ) from error
