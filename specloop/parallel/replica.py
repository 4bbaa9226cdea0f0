"""The ranks that hold one copy of the target between them, and all that they say to each other."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh, ProcessGroup

from specloop.core.user_code import blamed_on
from specloop.errors import SpecloopError

T = TypeVar("T")


class RankLost(SpecloopError):
    """Another rank has ended, or has been silent for longer than the timeout. The job cannot go on."""


@contextmanager
def in_contact(rank: int, timeout: float) -> Iterator[None]:
    """Explain a failure of torch.distributed. gloo raises a plain RuntimeError that names its own source file."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        cause = str(error).strip().partition("\n")[0].split("] ", 1)[-1].partition(". ")[0]
        raise RankLost(
            f"rank {rank} lost contact with another rank, which has ended or has been silent for "
            f"parallel.timeout={timeout:g} seconds; that rank's own output says why ({cause})"
        ) from error


class Replica:
    """Its last rank leads: it alone has the logits, the drafter and the verifier. The others follow.

    mesh    (data, pipeline, tensor).
    states  the replica's ranks, for tensors on their devices.
    words   the same ranks over gloo, for what the host decides.
    """

    def __init__(self, mesh: DeviceMesh, *, states: ProcessGroup, words: ProcessGroup, timeout: float) -> None:
        self.shards = mesh["tensor"]
        self._stages, self._states, self._words, self._timeout = mesh.get_group("pipeline"), states, words, timeout
        self.stage, self.stage_count = self._stages.rank(), self._stages.size()
        self._leader = words.size() - 1
        self.leads = words.rank() == self._leader
        self._alone = False

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Around work that every rank of the replica does at once."""
        if self._alone:
            raise SpecloopError("a drafter, verifier or policy runs on one rank, so it cannot call a split target")
        with in_contact(dist.get_rank(), self._timeout):
            yield

    def decide(self, culprit: str, work: Callable[[], T]) -> T:
        """The leader works. Every rank returns its result, or raises its error."""
        message: list[Any] = [None, None]
        failure = None
        if self.leads:
            self._alone = True
            message[0], failure = _attempt(culprit, work)
            message[1], self._alone = failure and str(failure), False
        with self.collective():
            dist.broadcast_object_list(message, group=self._words, group_src=self._leader)
        if message[1] is not None:
            raise failure or SpecloopError(message[1])
        return message[0]

    def together(self, culprit: str, work: Callable[[], T]) -> T:
        """Each rank works on its own. If one fails, all raise."""
        result, failure = _attempt(culprit, work)
        failures = self._gather(failure and str(failure))
        for rank, message in zip(dist.get_process_group_ranks(self._words), failures, strict=True):
            if message is not None:
                raise failure or SpecloopError(f"rank {rank}: {message}")
        return result

    def require_same(self, **values: object) -> None:
        own = {name: zlib.crc32(repr(value).encode()) for name, value in values.items()}
        everyones = self._gather(own)
        if differing := [name for name in own if any(each[name] != own[name] for each in everyones)]:
            raise SpecloopError(f"the ranks differ in their {' and '.join(differing)}; each must make the same calls")

    def share(self, tensor: Tensor) -> Tensor:
        """The leader's values. The others bring a tensor of the same shape and type."""
        tensor = tensor.contiguous()
        if tensor.numel():
            with self.collective():
                dist.broadcast(tensor, group=self._states, group_src=self._leader)
        return tensor

    def send(self, states: Tensor) -> None:
        """To the same shard of the next stage."""
        with self.collective():
            dist.send(states, group=self._stages, group_dst=self.stage + 1)

    def receive(self, states: Tensor) -> Tensor:
        with self.collective():
            dist.recv(states, group=self._stages, group_src=self.stage - 1)
        return states

    def _gather(self, value: T) -> list[T]:
        values = [value] * self._words.size()
        with self.collective():
            dist.all_gather_object(values, value, group=self._words)
        return values


def _attempt(culprit: str, work: Callable[[], Any]) -> tuple[Any, SpecloopError | None]:
    try:
        with blamed_on(culprit):
            return work(), None
    except SpecloopError as error:
        return None, error
