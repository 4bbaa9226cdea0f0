"""The ranks that hold one copy of the target between them, as pipeline stages and tensor shards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh

from specloop.core.agreement import Agreement
from specloop.core.ranks import Ranks, watch_for_lost_ranks
from specloop.core.user_code import blamed_on
from specloop.errors import SpecloopError

T = TypeVar("T")


class Replica(Agreement):
    """The ranks of one copy of the target. The last is the leader, which has the logits, drafter and verifier.

    mesh     (data, pipeline, tensor).
    ranks    the replica's ranks over gloo, for what the host decides.
    devices  the same ranks, for tensors on their devices.
    """

    is_split = True

    def __init__(self, mesh: DeviceMesh, *, ranks: Ranks, devices: Ranks, timeout: float) -> None:
        self.ranks, self.shards = ranks, mesh["tensor"]
        self._stages, self._devices, self._timeout = mesh.get_group("pipeline"), devices, timeout
        self.stage, self.stage_count = self._stages.rank(), self._stages.size()
        self._leader = ranks.size - 1
        self.leads = ranks.rank == self._leader
        self._deciding = False

    @contextmanager
    def collective(self) -> Iterator[None]:
        """A context for work that every rank of the replica does together."""
        if self._deciding:
            raise SpecloopError("a drafter, verifier or policy runs on one rank, so it cannot call a split target")
        with watch_for_lost_ranks(self._timeout):
            yield

    def decide(self, culprit: str, work: Callable[[], T]) -> T:
        """`Ranks.on_rank` for the leader, which may not call the split target meanwhile."""

        def alone() -> T:
            self._deciding = True
            try:
                return _blamed(culprit, work)
            finally:
                self._deciding = False

        with self.collective():
            return self.ranks.on_rank(self._leader, alone)

    def together(self, culprit: str, work: Callable[[], T]) -> T:
        """`Ranks.own`, with an error that names the culprit."""
        with self.collective():
            return self.ranks.own(_blamed, culprit, work)

    def each(self, culprit: str, work: Callable[[], T]) -> list[T]:
        with self.collective():
            return self.ranks.each(_blamed, culprit, work)

    def require_same(self, **values: object) -> None:
        with self.collective():
            self.ranks.require_same(values)

    def share(self, tensor: Tensor) -> Tensor:
        """Broadcast the leader's tensor. The other ranks pass a tensor of the same shape and dtype."""
        with self.collective():
            return self._devices.broadcast(tensor, self._leader)

    def send(self, states: Tensor) -> None:
        """Send a tensor to the same shard of the next stage."""
        with self.collective():
            dist.send(states, group=self._stages, group_dst=self.stage + 1)

    def receive(self, states: Tensor) -> Tensor:
        with self.collective():
            dist.recv(states, group=self._stages, group_src=self.stage - 1)
        return states


def _blamed(culprit: str, work: Callable[[], T]) -> T:
    with blamed_on(culprit):
        return work()
