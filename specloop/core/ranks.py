"""A group of ranks that fail together: a whole job, a target's copies, or the stages and shards of one copy."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from specloop.errors import SpecloopError
from specloop.progress import say

T = TypeVar("T")


class RankLost(SpecloopError):
    """Raised when another rank has ended, or has been silent for longer than the timeout."""


class Ranks:
    """Every rank makes the same calls in the same order. Without a group, it is a lone process.

    `timeout` is the group's, in seconds, for messages to quote.
    """

    def __init__(self, group: "distributed.ProcessGroup | None" = None, *, timeout: float | None = None) -> None:
        self.group, self._timeout = group, timeout
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def share(self, items: Sequence[T]) -> slice:
        """This rank's slice of the items. Slices differ in length by one at most, and may be empty."""
        return slice(len(items) * self.rank // self.size, len(items) * (self.rank + 1) // self.size)

    def own(self, work: Callable[..., T], *arguments: Any) -> T:
        """What the work gives on this rank. If it fails on one rank it fails on all, so that none is left waiting."""
        try:
            result = work(*arguments)
        except RankLost:
            raise  # telling the others would wait for the lost one again
        except Exception as error:
            if self.size > 1:
                self._all_gather(f"rank {distributed.get_rank()}: {_describe(error)}")
            raise
        if failure := next(filter(None, self._all_gather(None)), None):
            raise SpecloopError(failure)
        return result

    def each(self, work: Callable[..., T], *arguments: Any) -> list[T]:
        """What the work gives on every rank."""
        return self._all_gather(self.own(work, *arguments))

    def on_rank(self, rank: int, work: Callable[..., T], *arguments: Any) -> T:
        """One rank does the work. Every rank returns its result, or raises its error."""
        result: Any = None
        try:
            if rank == self.rank:
                result = work(*arguments)
        except RankLost:
            raise
        except Exception as error:
            self._broadcast_objects([None, _describe(error)], rank)
            raise
        result, failure = self._broadcast_objects([result, None], rank)
        if failure is not None:
            raise SpecloopError(failure)
        return result

    def first(self, work: Callable[..., T], *arguments: Any) -> T:
        return self.on_rank(0, work, *arguments)

    def say(self, message: str) -> None:
        """Print a line of progress, on rank 0 alone."""
        if self.rank == 0:
            say(message)

    def require_same(self, settings: Mapping[str, object]) -> None:
        """Values are compared by a checksum of their `repr`, so prompts need not travel."""
        own = {name: zlib.crc32(repr(value).encode()) for name, value in settings.items()}
        gathered = self._all_gather(own)
        names = dict.fromkeys(name for each in gathered for name in each)
        if differing := [name for name in names if any(each.get(name) != own.get(name) for each in gathered)]:
            raise SpecloopError(
                f"the ranks differ in {', '.join(differing)}; give each the same command, files and calls"
            )

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A rank may have none. A parameter that no rank used keeps none, so that the optimiser passes over it.

        `DistributedDataParallel` would need a backward pass on every rank, and would wait for one that has failed.
        """
        used = self._all_gather([weight.grad is not None for weight in parameters])
        for weight, users in zip(parameters, zip(*used, strict=True), strict=True):
            if self.size > 1 and any(users):
                weight.grad = (torch.zeros_like(weight) if weight.grad is None else weight.grad).contiguous()
                with watch_for_lost_ranks(self._timeout):
                    distributed.all_reduce(weight.grad, group=self.group)

    def broadcast(self, tensor: Tensor, rank: int) -> Tensor:
        """Return that rank's tensor on every rank. The other ranks pass a tensor of the same shape and dtype."""
        tensor = tensor.contiguous()
        if self.size > 1 and tensor.numel():
            with watch_for_lost_ranks(self._timeout):
                distributed.broadcast(tensor, group=self.group, group_src=rank)
        return tensor

    @torch.no_grad()
    def copy_from_first(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        for tensor in tensors if self.size > 1 else ():
            if (sent := self.broadcast(tensor.to(device), 0)) is not tensor:
                tensor.copy_(sent)

    def _all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with watch_for_lost_ranks(self._timeout):
                distributed.all_gather_object(values, value, group=self.group)
        return values

    def _broadcast_objects(self, values: list[Any], rank: int) -> list[Any]:
        if self.size > 1:
            with watch_for_lost_ranks(self._timeout):
                distributed.broadcast_object_list(values, group=self.group, group_src=rank)
        return values


ALONE = Ranks()


@contextmanager
def watch_for_lost_ranks(timeout: float | None) -> Iterator[None]:
    """Turn a failure of torch.distributed into `RankLost`. gloo raises a plain RuntimeError that names its source."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
            raise
        cause = str(error).strip().partition("\n")[0].split("] ", 1)[-1].partition(". ")[0]
        limit = "longer than the timeout" if timeout is None else f"parallel.timeout={timeout:g} seconds"
        raise RankLost(
            f"lost contact with another rank, which has ended or has been silent for {limit} ({cause}). That rank's "
            "own output says why, and the same command resumes from the saved work"
        ) from error


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, SpecloopError) else repr(error)
