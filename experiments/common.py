"""What the benchmarks share."""

import random
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from statistics import median

import torch
import transformers

from specloop import Target
from specloop.data import Prompt, load_prompts
from specloop.data.conversation import Conversation
from specloop.evaluation.conditions import device_name
from specloop.evaluation.spec_bench import TASKS

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
SMALL_MODELS = ["135M", "360M"]
MODELS_HELP = "135M, 360M, 1.7B, a hub id, a folder or tiny"

say = partial(print, file=sys.stderr, flush=True)


def describe_machine(device: torch.device) -> str:
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{device_name(device)}, {torch.get_num_threads()} threads, {versions}"


def print_table(title: str, device: torch.device, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, under a line that names the machine. Each row is printed as it comes."""
    print(f"\n{title}. {describe_machine(device)}.\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def with_interval(value: float | None, bounds: Sequence[float] | None, form: str = ".2f") -> str:
    if value is None:
        return "–"
    return f"{value:{form}}" + (f" ({bounds[0]:{form}} to {bounds[1]:{form}})" if bounds else "")


def now() -> float:
    """Seconds, once the GPU has done what it was asked."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def interleaved_medians(jobs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median milliseconds of each job. They take turns, so that a drifting machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    order = random.Random(0)  # so that no job always finds the caches as the same other job left them
    for _ in range(1 + repeats):
        for name in order.sample(list(jobs), len(jobs)):
            started = now()
            jobs[name]()
            times[name].append(1000 * (now() - started))
    return {name: median(samples[1:]) for name, samples in times.items()}  # the first round warms up


def spec_bench(path: str, tasks: Iterable[str], *, limit: int | None = None, seed: int = 0) -> list[Prompt]:
    """`limit` prompts of each task."""
    return [each for task in tasks for each in load_prompts(path, categories=TASKS[task], limit=limit, seed=seed)]


def first_turns(target: Target, prompts: Sequence[Prompt]) -> list[list[int]]:
    return [Conversation(target, prompt).prompt_ids() for prompt in prompts]
