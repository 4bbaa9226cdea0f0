"""When requests arrive, and how long each waits for its tokens."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from specloop.engine.request import Request
from specloop.evaluation.rounds import Round


def arriving(requests: Sequence[Request], rate: float, seed: int) -> list[Request]:
    """A Poisson process of `rate` requests a second, whose first comes at once."""
    draw = random.Random(seed)
    times = accumulate((draw.expovariate(rate) for _ in requests[1:]), initial=0.0)
    return [replace(request, arrival=time) for request, time in zip(requests, times, strict=True)]


def metrics(rounds: Sequence[Round]) -> dict[str, float | None]:
    """Over requests; null for a side that was not timed."""
    figures: dict[str, float | None] = {}
    for prefix, side in (("", "speculative"), ("baseline_", "baseline")):
        outputs = [output for round in rounds if (run := getattr(round, side)) for output in run.outputs]
        for name in ("time_to_first_token", "time_per_token"):
            times = [time for output in outputs if (time := getattr(output, name)) is not None]
            for label, percent in (("median", 50), ("p99", 99)):
                figures[f"{prefix}{name}_{label}"] = float(np.percentile(times, percent)) if times else None
    return figures
