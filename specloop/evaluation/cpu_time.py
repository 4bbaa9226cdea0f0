"""Measuring where the machine's CPU time goes while a round is timed. Another job on the same GPU does not show."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from psutil import Process

# The file, the key and the unit of the time for which a container was held to its CPU quota: cgroup v2, then v1.
_THROTTLING = (
    ("/sys/fs/cgroup/cpu.stat", "throttled_usec", 1e-6),
    ("/sys/fs/cgroup/cpu/cpu.stat", "throttled_time", 1e-9),
)


class CpuTime(NamedTuple):
    """A round's CPU-seconds, on the cores that the run may use.

    seconds    by the clock.
    needed     the run's threads, times `seconds`.
    spare      the cores beyond those threads, times `seconds`. Other work that fits there delays nothing.
    own        used by this process and by the job's other ranks on this machine.
    others     used by all else. Coarse counters can make it negative in one round, which evens out over many.
    stolen     taken by the hypervisor.
    throttled  withheld by a container's quota.
    """

    seconds: float
    needed: float
    spare: float
    own: float
    others: float
    stolen: float
    throttled: float


class Reading(NamedTuple):
    clock: float
    own: float
    used: float
    stolen: float
    throttled: float


class LoadMeter:
    """Reads the system's counters before and after a round, so that nothing runs beside the timed code.

    threads  how many threads one rank keeps busy.
    """

    def __init__(self, threads: int) -> None:
        self._ranks: list[Process] = []
        self._cpus: set[int] = set()
        self._threads, self._spare = 0, 0.0
        try:
            import psutil
        except ImportError:  # the GPU tests and benchmark run from a checkout that is not installed
            return
        with suppress(psutil.Error, OSError):
            ranks = _local_ranks()
            every = range(len(psutil.cpu_times(percpu=True)))
            allowed = {cpu for rank in ranks for cpu in getattr(rank, "cpu_affinity", lambda: every)()}
            # Some containers list their own cores alone, under other numbers than the affinity's.
            self._ranks, self._cpus = ranks, allowed if allowed <= set(every) else set(every)
        logical = psutil.cpu_count() or 1
        cores = len(self._cpus) * (psutil.cpu_count(logical=False) or logical) / logical  # hyperthreads share a core
        self._threads = min(threads * len(self._ranks), len(self._cpus))
        self._spare = max(cores - self._threads, 0)

    def read(self) -> Reading | None:
        """None where the system does not tell."""
        if not self._cpus:
            return None
        import psutil

        with suppress(psutil.Error, OSError):
            cpus = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
            return Reading(
                clock=time.monotonic(),
                own=sum(sum(rank.cpu_times()[:2]) for rank in self._ranks),
                used=sum(times.user + times.system + getattr(times, "nice", 0) for times in cpus),
                stolen=sum(getattr(times, "steal", 0) for times in cpus),
                throttled=_throttled_seconds(),
            )
        return None

    def since(self, start: Reading | None) -> CpuTime | None:
        end = self.read()
        if start is None or end is None:
            return None
        seconds, own, used, stolen, throttled = (after - before for before, after in zip(start, end, strict=True))
        return CpuTime(seconds, self._threads * seconds, self._spare * seconds, own, used - own, stolen, throttled)


def _local_ranks() -> list["Process"]:
    """This process, and under torchrun the others that its parent started with the same command."""
    import psutil

    own = psutil.Process()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or (parent := own.parent()) is None:
        return [own]
    ranks = []
    for process in parent.children():
        with suppress(psutil.Error):
            if process.cmdline() == own.cmdline():
                ranks.append(process)
    return ranks or [own]


def _throttled_seconds() -> float:
    for path, key, unit in _THROTTLING:
        with suppress(OSError, ValueError, KeyError):
            return unit * int(dict(line.split() for line in Path(path).read_text().splitlines())[key])
    return 0.0
