"""What the benchmarks share."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

from specloop.evaluation.conditions import device_name

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}


def describe_machine(device: torch.device) -> str:
    return f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def interleaved_medians(jobs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median milliseconds of each job. They take turns, so that a drifting machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + repeats):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            times[name].append(1000 * (time.perf_counter() - started))
    return {name: median(samples[1:]) for name, samples in times.items()}  # the first round warms up
