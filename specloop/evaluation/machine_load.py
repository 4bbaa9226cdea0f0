"""Whether the machine was busy: how much of the CPU time that a run needed went elsewhere. It imports no torch."""

from collections.abc import Iterable, Iterator

from specloop.evaluation.cpu_time import CpuTime
from specloop.evaluation.results import MachineLoad
from specloop.findings import Finding

_FEWEST_SECONDS = 3.0  # the kernel counts CPU time in hundredths of a second, too coarsely for a shorter run
_BURST_SECONDS, _BURST_SHARE = 0.1, 0.1  # of CPU time that one round lost; well above the counters' error


def machine_load(rounds: Iterable[CpuTime | None]) -> MachineLoad | None:
    """Over the rounds that were measured. None if they were too short, or if the counters missed our own work."""
    measured = [each for each in rounds if each is not None]
    if sum(each.seconds for each in measured) < _FEWEST_SECONDS:
        return None
    total = CpuTime(*map(sum, zip(*measured, strict=True)))
    if total.others < -total.own / 2:  # as in a sandbox whose counters stand still
        return None
    # A burst in one round is not made up for by idle cores in another.
    crowding = sum(map(_crowding, measured))

    def share(seconds: float) -> float:
        return min(max(seconds / total.needed, 0.0), 1.0)

    return MachineLoad(
        seconds=total.seconds,
        others=share(crowding),
        stolen=share(_own_steal(total)),
        throttled=share(total.throttled),
        disturbed=sum(each.seconds for each in measured if _is_disturbed(each)) / total.seconds,
    )


def _crowding(round: CpuTime) -> float:
    """The CPU-seconds of other processes that the spare cores could not hold."""
    return max(round.others - round.spare, 0) if round.spare else round.others


def _own_steal(time: CpuTime) -> float:
    """This job's part of what the hypervisor took."""
    used = time.own + max(time.others, 0)
    return time.stolen * time.own / used if used else 0.0


def _is_disturbed(round: CpuTime) -> bool:
    lost = _crowding(round) + _own_steal(round) + round.throttled
    return lost >= max(_BURST_SECONDS, _BURST_SHARE * round.needed)


def describe(load: MachineLoad) -> str:
    """One sentence on whether the machine was busy."""
    if not load.busy:
        return "The machine was not busy."
    if not load.crowded:
        return f"The machine was busy for {load.disturbed:.0%} of the timed seconds."
    causes = {"other processes": load.others, "the hypervisor": load.stolen, "the container's quota": load.throttled}
    cause = max(causes, key=causes.__getitem__)
    return f"The machine was busy: the run lost up to {load.lost:.0%} of its CPU time, most of it to {cause}."


def of_busy_machine(load: MachineLoad | None, interval: list[float] | None) -> Iterator[Finding]:
    """For a clear verdict, with the speed-up's `interval`. An unclear verdict gives the load itself."""
    if load is not None and load.busy and interval is not None and not interval[0] <= 1 <= interval[1]:
        yield Finding("busy_machine", f"{describe(load)} The speed-up may differ on a quiet machine.")
