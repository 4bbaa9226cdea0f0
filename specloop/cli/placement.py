"""Jobs that run side by side on one machine each get their own GPU and cores, or their timings would mean nothing."""

import os
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from specloop.errors import SpecloopError, require_int

_SECONDS_BETWEEN_TRIES = 0.2
# A worker keeps its place until it exits, since CUDA cannot change devices and the target stays loaded.
_held: list[BaseFileLock] = []


class Placement(Callback):
    """The launching process divides the machine into `jobs` places. Each worker takes a free one, or waits for one."""

    def __init__(self, *, jobs: int) -> None:
        require_int("the number of jobs at a time", jobs, 1)
        self._jobs, self._gpus, self._cpus = jobs, _visible_gpus(), _usable_cpus()
        for kind, count in {"GPUs": len(self._gpus), "CPUs": len(self._cpus)}.items():
            if 0 < count < jobs:
                raise SpecloopError(
                    f"{jobs} jobs at a time need as many {kind}, and there are {count}; "
                    "lower hydra.callbacks.placement.jobs"
                )

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        if _held:
            return
        place, size = self._take(Path(config.hydra.sweep.dir, ".places")), len(self._cpus) // self._jobs
        if self._gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = self._gpus[place]
        _confine(self._cpus[place * size : (place + 1) * size])

    def _take(self, folder: Path) -> int:
        folder.mkdir(parents=True, exist_ok=True)
        locks = [FileLock(folder / f"{place}.lock") for place in range(self._jobs)]
        for place in cycle(range(self._jobs)):
            with suppress(Timeout):
                locks[place].acquire(timeout=0)
                break
            time.sleep(_SECONDS_BETWEEN_TRIES / self._jobs)
        _held.append(locks[place])
        return place


def require_places(config: DictConfig) -> None:
    """Refuse a timed sweep whose jobs would run side by side on the same cores and GPU."""
    launcher, callbacks = config.hydra.launcher, config.hydra.callbacks
    name = str(launcher["_target_"]).rpartition(".")[2]
    side_by_side = name == "LocalLauncher" or (name == "JoblibLauncher" and launcher.n_jobs != 1)
    is_timed = "planning" in config or OmegaConf.select(config, "eval.mode") == "live"
    if side_by_side and is_timed and "placement" not in callbacks:
        choice = "joblib" if name == "JoblibLauncher" else "submitit_local"
        raise SpecloopError(
            f"hydra/launcher={choice} would time its jobs on the same cores and GPU; "
            f"use +launcher={choice}, which gives each job its own"
        )


def _visible_gpus() -> list[str]:
    import torch

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else list(map(str, range(count)))


def _usable_cpus() -> list[int]:
    """Those of one core lie together, so that two jobs do not split it."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return sorted(cpus, key=lambda cpu: (_core(cpu), cpu))


def _core(cpu: int) -> int:
    """The first CPU of its core."""
    with suppress(OSError):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").partition(",")[0])
    return cpu


def _confine(cpus: list[int]) -> None:
    import torch

    torch.set_num_threads(min(torch.get_num_threads(), len(set(map(_core, cpus)))))
    if hasattr(os, "sched_setaffinity"):
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)
