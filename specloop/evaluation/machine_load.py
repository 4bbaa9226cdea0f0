"""Whether the machine was busy: how much of the CPU time that a run needed went elsewhere. It imports no torch."""

from collections.abc import Iterable, Iterator

from specloop.evaluation.cpu_time import CpuTime
from specloop.evaluation.results import MachineLoad
from specloop.findings import Finding

_FEWEST_SECONDS = 3.0  # the kernel counts CPU time in hundredths of a second, too coarsely for a shorter run


def machine_load(rounds: Iterable[CpuTime | None]) -> MachineLoad | None:
    """Over the rounds that were measured. None if they were too short, or if the counters missed our own work."""
    measured = [each for each in rounds if each is not None]
    if sum(each.seconds for each in measured) < _FEWEST_SECONDS:
        return None
    total = CpuTime(*map(sum, zip(*measured, strict=True)))
    if total.others < -total.own / 2:  # as in a sandbox whose counters stand still
        return None
    # A burst in one round is not made up for by idle cores in another.
    crowding = sum(max(each.others - each.spare, 0) if each.spare else each.others for each in measured)
    used = total.own + max(total.others, 0)
    own_steal = total.stolen * total.own / used if used else 0.0

    def share(seconds: float) -> float:
        return min(max(seconds / total.needed, 0.0), 1.0)

    return MachineLoad(
        seconds=total.seconds, others=share(crowding), stolen=share(own_steal), throttled=share(total.throttled)
    )


def describe(load: MachineLoad) -> str:
    """One sentence on whether the machine was busy."""
    if not load.busy:
        return "The machine was not busy."
    causes = {"other processes": load.others, "the hypervisor": load.stolen, "the container's quota": load.throttled}
    cause = max(causes, key=causes.__getitem__)
    return f"The machine was busy: the run lost up to {load.lost:.0%} of its CPU time, most of it to {cause}."


def of_busy_machine(load: MachineLoad | None, interval: list[float] | None) -> Iterator[Finding]:
    """For a clear verdict, with the speed-up's `interval`. An unclear verdict gives the load itself."""
    if load is not None and load.busy and interval is not None and not interval[0] <= 1 <= interval[1]:
        yield Finding("busy_machine", f"{describe(load)} The speed-up may differ on a quiet machine.")
