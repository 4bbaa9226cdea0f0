"""Where a step's time goes, by the kernels that it really launches."""

from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import profile

from experiments.gpu.bench import Bench
from experiments.gpu.findings import Findings, Title
from experiments.gpu.pairs import Side, engine_pair, step_seconds, whole_steps

_LISTED = 14
_NAME_LENGTH = 60


def measure_profile(bench: Bench) -> Findings:
    lengths = [bench.size.short_prompt]
    yield Title(
        f"The costliest kernels of one step at 1 × {lengths[0]}, by torch's profiler. Without a real GPU they are the "
        "host's ops",
        bench.target.execution,
    )
    # Without overlap, the profiled span holds whole steps.
    with engine_pair(bench, bench.target, overlap=False) as sides:
        for label, side in zip(("plain", "Eagle3"), sides, strict=True):
            step_seconds(side, bench.prompts(lengths), bench.size.steps)  # compiles and captures
            launches, times = _kernels(bench, side, bench.prompts(lengths))
            listed = [(f"`{name[:_NAME_LENGTH]}`", launches[name], time) for name, time in times.most_common(_LISTED)]
            for name, count, time in [("all", launches.total(), times.total()), *listed]:
                steps = bench.size.steps
                yield {"step": label, "kernel": name, "launches": count / steps, "µs": time / steps}


def _kernels(bench: Bench, side: Side, prompts: list[list[int]]) -> tuple[Counter[str], Counter[str]]:
    """The launches and the microseconds of each kernel, over the size's count of steps."""
    steps = whole_steps(side, prompts, bench.size.steps + 1)
    next(steps)  # past the prefill
    with profile() as profiler:
        for _ in steps:
            pass
    is_real = bench.kind == "gpu"
    launches, times = Counter[str](), Counter[str]()
    for event in profiler.events() or ():
        if event.device_type == (DeviceType.CUDA if is_real else DeviceType.CPU) and not event.is_user_annotation:
            launches[event.name] += 1
            times[event.name] += event.time_range.elapsed_us() if is_real else event.self_cpu_time_total
    if not launches:
        raise RuntimeError("the profiler saw no kernel; CUPTI may be barred on this machine")
    return launches, times
