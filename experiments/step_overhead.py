"""A step's time on a CPU, split into the native kernels and the rest: Python and torch's ops.

    python -m experiments.step_overhead --model 135M
    python -m experiments.step_overhead --model tiny --flush 64

A pass over real weights empties the CPU's caches, so the rest runs several times slower than it would in a loop of its
own. `--flush` does the same to a tiny model: it reads that many MB after each pass, off the clock.

A level is the difference between a step of depth 4 and one of depth 2, halved. The model is its own draft model.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from experiments.common import MODELS, MODELS_HELP, print_table
from specloop import Chain, DraftModel, DynamicTree, Eagle3, Engine, Sampling, Target
from specloop_kernels.native import library

PROMPT = list(range(1, 17))
SHALLOW, DEEP = 2, 4
BATCH_ARGUMENT = 7  # of `run_program`; None unless the program attends


class Cost(NamedTuple):
    kernel_ms: float
    other_ms: float
    calls: float  # of Python and built-in functions, which unlike the times is the same on a busy machine


class KernelClock:
    """The calling thread's CPU time within the native kernels, and within the flushes that follow them."""

    def __init__(self, flush_megabytes: int) -> None:
        self.kernel_seconds = self.flush_seconds = 0.0
        self._ballast = np.ones(flush_megabytes * 2**20 // 8)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Only the kernels that have already run once are timed."""
        functions = library._functions
        timed = {name: partial(self._time, name, function) for name, function in functions.items()}
        with mock.patch.dict(functions, timed):
            yield

    def _time(self, name: str, function: Callable[..., int], *arguments: Any) -> int:
        started = time.thread_time()
        status = function(*arguments)
        ended = time.thread_time()
        self.kernel_seconds += ended - started
        if name == "run_program" and arguments[BATCH_ARGUMENT]:
            self._ballast.sum()
            self.flush_seconds += time.thread_time() - ended
        return status


def time_step(engine: Engine, clock: KernelClock) -> tuple[float, float]:
    """Milliseconds in the kernels, and in the rest."""
    clock.kernel_seconds = clock.flush_seconds = 0.0
    started = time.thread_time()
    engine.step()
    seconds = time.thread_time() - started - clock.flush_seconds
    return 1000 * clock.kernel_seconds, 1000 * (seconds - clock.kernel_seconds)


def count_calls(engine: Engine) -> int:
    events = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        engine.step()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def step_cost(engine: Engine, clock: KernelClock, repeats: int) -> Cost:
    with engine:
        length = (repeats + 5) * (DEEP + 1)
        engine.add_request(PROMPT, max_new_tokens=length, sampling=Sampling(ignore_eos=True))
        for _ in range(3):
            engine.step()
        calls = count_calls(engine)
        with clock.watching():
            kernels, others = zip(*(time_step(engine, clock) for _ in range(repeats)), strict=True)
    return Cost(median(kernels), median(others), calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="135M", help=MODELS_HELP)
    parser.add_argument("--quantization")
    parser.add_argument("--flush", type=int, default=0, help="MB to read after each pass")
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    name = MODELS.get(options.model, options.model)
    target = Target.from_pretrained(name, device="cpu", quantization=options.quantization)
    measure = partial(step_cost, clock=KernelClock(options.flush), repeats=options.repeats)

    costs = {"plain step": measure(Engine(target))}
    drafters = {"DraftModel": partial(DraftModel, target), "Eagle3": partial(Eagle3, load_format="dummy")}
    for drafter, new_drafter in drafters.items():
        for shape in (Chain, DynamicTree):
            shallow = measure(Engine(target, drafter=new_drafter(), tree=shape(depth=SHALLOW)))
            deep = measure(Engine(target, drafter=new_drafter(), tree=shape(depth=DEEP)))
            level = Cost(*((more - less) / (DEEP - SHALLOW) for more, less in zip(deep, shallow, strict=True)))
            costs[f"{drafter}, {shape.__name__}: step of depth {DEEP}"] = deep
            costs[f"{drafter}, {shape.__name__}: one level"] = level
    rows = [[what, f"{cost.kernel_ms:.2f}", f"{cost.other_ms:.2f}", round(cost.calls)] for what, cost in costs.items()]
    print_table(f"Median ms of {options.model}", target.device, ["", "kernels", "the rest", "calls"], rows)


if __name__ == "__main__":
    main()
