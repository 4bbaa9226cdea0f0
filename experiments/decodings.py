"""One request decoded at batch 1 by several methods in turn, and the speeds that follow."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from experiments.common import now, with_interval
from specloop import Engine
from specloop.engine.request import Request
from specloop.evaluation.intervals import rate_interval, ratio_of_rates_interval

PLAIN, NGRAM = "plain", "`ngram`"
WARM_UP = "one, two, three, one, two, three, one,"
SETTLING_SECONDS = 0.02  # idle OpenMP threads spin for a few milliseconds before they sleep


class Decoding(NamedTuple):
    tokens: list[int]
    seconds: float
    # These three start at the first token, so they leave out the prefill.
    later_tokens: int
    later_seconds: float
    steps: int

    @classmethod
    def joined(cls, parts: Sequence["Decoding"]) -> "Decoding":
        return cls(*(reduce(add, field) for field in zip(*parts, strict=True)))

    def work(self, *, prefill: bool) -> tuple[float, float]:
        """Tokens and seconds."""
        return (len(self.tokens), self.seconds) if prefill else (self.later_tokens, self.later_seconds)


Method = Callable[[Request], Decoding]


def by_specloop(engine: Engine, request: Request) -> Decoding:
    started = now()
    (output,) = engine.run([request]).outputs
    seconds, later = now() - started, len(output.token_ids) - 1
    later_seconds = later * (output.time_per_token or 0)
    return Decoding(output.token_ids, seconds, later, later_seconds, len(output.emitted_per_step))


def in_turns(methods: Mapping[str, Method], requests: Sequence[Request], label: str) -> dict[str, list[Decoding]]:
    """Every method decodes a request before the next, in a rotating order, so a drifting machine slows all alike."""
    order = list(methods)
    decodings: dict[str, list[Decoding]] = {name: [] for name in order}
    for request in track(requests, label, console=Console(stderr=True), auto_refresh=False, transient=True):
        for name in order:
            time.sleep(SETTLING_SECONDS)
            decodings[name].append(methods[name](request))
        order.append(order.pop(0))
    return decodings


def rate(pairs: Sequence[Sequence[float]], form: str) -> str:
    numerator, denominator = map(sum, zip(*pairs, strict=True))
    return with_interval(numerator / denominator if denominator else None, rate_interval(pairs), form)


def ratio(units: Sequence[Sequence[float]]) -> str:
    a, b, c, d = map(sum, zip(*units, strict=True))
    return with_interval(a * d / (b * c) if b and c else None, ratio_of_rates_interval(units))


def tokens_per_second(runs: Sequence[Decoding], *, prefill: bool = False) -> float:
    tokens, seconds = Decoding.joined(runs).work(prefill=prefill)
    return tokens / seconds if tokens else 0.0


def speed(runs: Iterable[Decoding], *, prefill: bool) -> str:
    return rate([run.work(prefill=prefill) for run in runs], ".1f")


def speedup(ours: Iterable[Decoding], theirs: Iterable[Decoding], *, prefill: bool) -> str:
    return ratio([(*a.work(prefill=prefill), *b.work(prefill=prefill)) for a, b in zip(ours, theirs, strict=True)])


def acceptance_length(runs: Iterable[Decoding]) -> str:
    return rate([(run.later_tokens, run.steps) for run in runs], ".2f")


def equal_outputs(ours: Sequence[Decoding], theirs: Sequence[Decoding]) -> str:
    return f"{sum(a.tokens == b.tokens for a, b in zip(ours, theirs, strict=True))} of {len(ours)}"
