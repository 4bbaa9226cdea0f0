"""How a job's processes divide the work."""

import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh, ProcessGroup

from specloop.core.ranks import ALONE, Ranks, watch_for_lost_ranks
from specloop.engine import Engine
from specloop.errors import SpecloopError, require_int, require_number
from specloop.parallel.engine import SplitEngine
from specloop.parallel.replica import Replica
from specloop.parallel.target import SplitTarget
from specloop.target import Target
from specloop.target.loading import resolve_device

T = TypeVar("T")


class Parallel:
    """Arranges torchrun's processes as `data` replicas of a target, each with `pipeline` stages of `tensor` shards.

    Every rank runs the same script and makes the same calls. With all sizes 1 it needs no torchrun.

    device      "auto", "cpu" or "cuda". On GPUs each rank takes the one numbered by its local rank.
    timeout     the seconds that a rank waits for another before it raises `RankLost`.

    leads       whether this rank has its replica's drafter, verifier and logits: the last shard of the last stage.
    writes      whether this rank should write the job's results. True only on the first replica's leader.
    data_rank   the index of this rank's replica.
    data_group  the process group of this rank and its counterparts in the other replicas. None for one replica.
    copies      `data_group` as `Ranks`.
    world       all of the job's ranks, as `Ranks`.
    """

    def __init__(
        self,
        *,
        pipeline: int = 1,
        tensor: int = 1,
        data: int = 1,
        device: str | torch.device = "auto",
        timeout: float = 600,
    ) -> None:
        sizes = {"data": data, "pipeline": pipeline, "tensor": tensor}
        for name, size in sizes.items():
            require_int(f"parallel.{name}", size, 1)
        require_number("parallel.timeout", timeout, 0.001, math.inf, "a positive number of seconds")
        self.pipeline, self.tensor, self.data, self.timeout = pipeline, tensor, data, timeout
        self.rank, world_size = _place()
        if world_size != (needed := data * pipeline * tensor):
            raise SpecloopError(
                f"parallel.data={data} × parallel.pipeline={pipeline} × parallel.tensor={tensor} is {needed}, but the "
                f"job's world size is {world_size}; start it with torchrun --nproc-per-node {needed}, or change them"
            )
        self.device = resolve_device(device) if world_size == 1 else _own_device(device)
        self.data_rank, place = divmod(self.rank, pipeline * tensor)
        self.leads = place == pipeline * tensor - 1
        self.writes = self.leads and self.data_rank == 0
        self.data_group: ProcessGroup | None = None
        self.world = self.copies = ALONE
        self._replica: Replica | None = None
        self._owns_world = world_size > 1 and not dist.is_initialized()
        if world_size > 1:
            with watch_for_lost_ranks(timeout):
                self._connect(sizes)

    def _connect(self, sizes: dict[str, int]) -> None:
        # A group does not inherit the world's timeout, so the mesh is built from groups that state it.
        timeout = timedelta(seconds=self.timeout)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self._owns_world:
            dist.init_process_group(backend, timeout=timeout)

        def own_row(rows: Tensor, backend: str = backend) -> ProcessGroup:
            return dist.new_subgroups_by_enumeration(rows.tolist(), timeout=timeout, backend=backend)[0]

        ranks = torch.arange(dist.get_world_size()).view(*sizes.values())
        groups = [own_row(ranks.movedim(axis, -1).flatten(0, 1)) for axis in range(ranks.ndim)]
        mesh = DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(sizes))
        self.world = Ranks(dist.group.WORLD, timeout=self.timeout)
        if self.data > 1:
            self.data_group = mesh.get_group("data")
            self.copies = Ranks(self.data_group, timeout=self.timeout)
        if self.pipeline * self.tensor > 1:
            devices, hosts = (
                Ranks(own_row(ranks.flatten(1), kind), timeout=self.timeout) for kind in (backend, "gloo")
            )
            self._replica = Replica(mesh, ranks=hosts, devices=devices, timeout=self.timeout)

    def on_writer(self, work: Callable[[], T]) -> T:
        """Run `work` on the rank that `writes`. Every rank returns its result, or raises its error."""
        return self.world.on_rank(self.pipeline * self.tensor - 1, work)

    def load_target(self, name: str | os.PathLike[str], **options: Any) -> Target:
        """Load this rank's part of a target, with the options of `Target.from_pretrained` except `device`."""
        if "device" in options:
            raise SpecloopError("each rank has its own device; choose the kind with Parallel(device=...)")
        if self._replica is None:
            return Target.from_pretrained(name, device=self.device, **options)
        return SplitTarget.load(self._replica, name, device=self.device, **options)

    def engine(self, target: Target, **options: Any) -> Engine:
        """Build an engine with the options of `Engine`, which must be the same on every rank.

        Only a replica's leader loads and runs the drafter, the verifier and the policy.
        """
        return SplitEngine(target, **options) if isinstance(target, SplitTarget) else Engine(target, **options)

    def close(self) -> None:
        """Leave the process group, if this object created it. A `with` block calls this on exit."""
        if self._owns_world:
            self._owns_world = False
            dist.destroy_process_group()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()


def _place() -> tuple[int, int]:
    """This process's rank, and the world size."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _own_device(name: str | torch.device) -> torch.device:
    device = resolve_device(name)
    if device.index is not None:
        raise SpecloopError(f"device {name} would put every rank on one GPU; use cuda, and CUDA_VISIBLE_DEVICES")
    return resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}") if device.type == "cuda" else device
