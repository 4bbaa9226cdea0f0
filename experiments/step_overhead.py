"""A step's time on a CPU, split into the native kernels and the rest: Python and torch's ops.

    python -m experiments.step_overhead --model 135M
    python -m experiments.step_overhead --model tiny --flush 64

A pass over real weights empties the CPU's caches, so the rest runs several times slower than it would in a loop of its
own. `--flush` does the same to a tiny model: it reads that many MB after each pass, off the clock.

A level lasts from one of the drafter's passes to the next, so the model must be dense: its layers are then one
native program. It is its own draft model, and the trees have depth 4.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np

from experiments.common import MODELS, MODELS_HELP, print_table
from specloop import Chain, Drafter, DraftModel, DynamicTree, Eagle3, Engine, Sampling, StaticTree, Target
from specloop_kernels.native import library
from specloop_kernels.native.batch import Batch

PROMPT = list(range(1, 17))
DEPTH, WARM_UP_STEPS = 4, 3
BATCH_ARGUMENT = 7  # of `run_program`; None unless the program attends


class Meter:
    """The calling thread's CPU time without the flushes, read as each pass starts and at both ends of a step."""

    def __init__(self, flush_megabytes: int) -> None:
        self._kernel_seconds = self._flush_seconds = 0.0
        self._ballast = np.ones(flush_megabytes * 2**20 // 8)
        self._readings: list[tuple[float, float]] = []

    def time_step(self, engine: Engine) -> np.ndarray:
        """[readings, 2]: the milliseconds so far in the kernels, and in the rest. Each kernel must have run before."""
        functions = library._functions
        timed = {name: partial(self._time, name, function) for name, function in functions.items()}
        self._readings = []
        with mock.patch.dict(functions, timed):
            self._read()
            engine.step()
            self._read()
        return 1000 * np.array(self._readings)

    def _read(self) -> None:
        others = time.thread_time() - self._flush_seconds - self._kernel_seconds
        self._readings.append((self._kernel_seconds, others))

    def _time(self, name: str, function: Callable[..., int], *arguments: Any) -> int:
        is_pass = name == "run_program" and arguments[BATCH_ARGUMENT] is not None
        if is_pass:
            self._read()
        started = time.thread_time()
        status = function(*arguments)
        ended = time.thread_time()
        self._kernel_seconds += ended - started
        if is_pass:
            self._ballast.sum()
            self._flush_seconds += time.thread_time() - ended
        return status


def count_calls(engine: Engine) -> np.ndarray:
    """As `Meter.time_step`, for the calls of Python and built-in functions, which no load on the machine changes."""
    calls, readings = 0, [0]

    def count(frame: FrameType, event: str, _argument: object) -> None:
        nonlocal calls
        calls += event in ("call", "c_call")
        if event == "call" and frame.f_code is Batch.__init__.__code__:
            readings.append(calls)

    sys.setprofile(count)
    try:
        engine.step()
    finally:
        sys.setprofile(None)
    return np.array([*readings, calls])


def median_step(steps: list[np.ndarray]) -> np.ndarray:
    return np.median([readings[-1] - readings[0] for readings in steps], axis=0)


def median_level(steps: list[np.ndarray]) -> np.ndarray:
    """Between the drafter's passes. The last pass of a step is the target's."""
    return np.median(np.concatenate([np.diff(readings[1:-2], axis=0) for readings in steps]), axis=0)


def measure(name: str, engine: Engine, meter: Meter, repeats: int) -> list[list[object]]:
    with engine:
        length = (WARM_UP_STEPS + 2 * repeats + 1) * (DEPTH + 1)
        engine.add_request(PROMPT, max_new_tokens=length, sampling=Sampling(ignore_eos=True))
        for _ in range(WARM_UP_STEPS):
            engine.step()
        times = [meter.time_step(engine) for _ in range(repeats)]
        calls = [count_calls(engine) for _ in range(repeats)]
    spans = {"step": median_step} if engine.drafter is None else {"step": median_step, "level": median_level}
    rows: list[list[object]] = []
    for span, median_of in spans.items():
        kernels, others = median_of(times)
        rows.append([f"{name}: {span}", f"{kernels:.2f}", f"{others:.2f}", round(float(median_of(calls)))])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="135M", help=MODELS_HELP)
    parser.add_argument("--quantization")
    parser.add_argument("--flush", type=int, default=0, help="MB to read after each pass")
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    name = MODELS.get(options.model, options.model)
    target = Target.from_pretrained(name, device="cpu", quantization=options.quantization)
    meter = Meter(options.flush)
    rows = measure("plain", Engine(target), meter, options.repeats)
    drafters: dict[str, Callable[[], Drafter]] = {
        "DraftModel": partial(DraftModel, target),
        "Eagle3": partial(Eagle3, load_format="dummy"),
    }
    for drafter, new_drafter in drafters.items():
        for shape in (Chain, StaticTree, DynamicTree):
            engine = Engine(target, drafter=new_drafter(), tree=shape(depth=DEPTH))
            rows += measure(f"{drafter}, {shape.__name__}", engine, meter, options.repeats)
    print_table(f"Median ms of {options.model}", target.device, ["", "kernels", "the rest", "calls"], rows)


if __name__ == "__main__":
    main()
