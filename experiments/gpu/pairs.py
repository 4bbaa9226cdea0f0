"""Times a plain engine and one with Eagle3 in alternation, on the same target and prompts."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from experiments.gpu.bench import Bench
from experiments.gpu.findings import Row
from experiments.gpu.synthetic import SyntheticAcceptance
from specloop import Chain, Eagle3, Engine, Match, Target
from specloop.engine import Run, Treatment

DEPTH = 4
EAGER_STEPS = "eager steps: plain, Eagle3"
_UNTIMED_STEPS = 2  # at each end of a timed span, where overlap shifts a launch in or out of it


class Side(NamedTuple):
    engine: Engine
    emitted: int  # by each step, for each request


class Timings(NamedTuple):
    """Each side's seconds, by round."""

    baseline: list[float]
    other: list[float]

    def ratios(self) -> list[float]:
        """The other side ÷ the baseline, within each round."""
        return [other / baseline for baseline, other in zip(self.baseline, self.other, strict=True)]


class Steps(NamedTuple):
    row: Row
    plain_seconds: float
    ratio: float | None  # Eagle3 ÷ plain, unless the sides were not treated alike


@contextmanager
def engine_pair(bench: Bench, target: Target, **options: Any) -> Iterator[tuple[Side, Side]]:
    """Plain, and then Eagle3. The plain engine is made as an evaluation makes its baseline."""
    drafter = Eagle3(load_format="dummy", context_limit="target")
    verifier = SyntheticAcceptance(bench.accepted)
    with (
        Engine(
            target, drafter=drafter, tree=Chain(depth=DEPTH), verifier=verifier, prefix_cache=False, **options
        ) as engine,
        engine.variant(drafter=None, verifier=Match()) as plain,
    ):
        yield Side(plain, 1), Side(engine, bench.accepted + 1)


def compare_steps(bench: Bench, target: Target, case: str, lengths: Sequence[int], **options: Any) -> Steps:
    """One step of a batch whose prompts have these lengths, once all of them decode."""
    steps = bench.size.steps
    with engine_pair(bench, target, batch_size=len(lengths), **options) as sides:
        warm_ups = [_warm_up(side, bench.prompts(lengths), steps) for side in sides]
        timings = alternate(bench, sides, lengths, lambda side, prompts: step_seconds(side, prompts, steps))
        notes = dict.fromkeys(note for side in sides for note in side.engine.notes)
    row = {
        "case": case,
        "plain, ms": 1000 * median(timings.baseline),
        "Eagle3, ms": 1000 * median(timings.other),
        "Eagle3 ÷ plain": _ratio_cell(timings.ratios(), *warm_ups),
        EAGER_STEPS: eager_shares(*warm_ups),
        "notes": " ".join(notes),
    }
    step_ratio = None if why_unlike(*warm_ups) else median(timings.ratios())
    return Steps(row, median(timings.baseline), step_ratio)


def compare_runs(bench: Bench, batch: int, lengths: Sequence[int], answers: Sequence[int]) -> Row:
    """Whole runs, in which a request that ends makes way for the next one's prefill."""
    runs: dict[Side, list[Run]] = {}

    def run_seconds(side: Side, prompts: list[list[int]]) -> float:
        run = _run(side.engine, prompts, answers)
        runs.setdefault(side, []).append(run)
        return sum(run.seconds.values())

    with engine_pair(bench, bench.target, batch_size=batch) as sides:
        for side in sides:
            _run(side.engine, bench.prompts(lengths), answers)
        timings = alternate(bench, sides, lengths, run_seconds)
    plain, eagle3 = (treatment_of(runs[side]) for side in sides)
    prefill_shares = [median(run.seconds["prompt"] / sum(run.seconds.values()) for run in runs[side]) for side in sides]
    return {
        "batch, with prefill": batch,
        "plain, tokens/s": sum(answers) / median(timings.baseline),
        "Eagle3, tokens/s": sum(answers) / median(timings.other),
        "synthetic speed-up": _ratio_cell([1 / ratio for ratio in timings.ratios()], plain, eagle3),
        "time in steps with a prefill": ", ".join(f"{share:.0%}" for share in prefill_shares),
        "peak concurrency": f"{plain.peak_concurrency}, {eagle3.peak_concurrency}",
        EAGER_STEPS: eager_shares(plain, eagle3),
    }


def step_seconds(side: Side, prompts: list[list[int]], steps: int) -> float:
    """The median wall time from one step's tokens to the next's, over `steps` steps of the whole batch."""
    marks = [time.perf_counter() for _ in whole_steps(side, prompts, steps + 1)]
    return median(end - start for start, end in pairwise(marks))


def whole_steps(side: Side, prompts: list[list[int]], steps: int) -> Iterator[None]:
    """Yields after each of `steps` steps in mid-stream. It raises unless each gave every request `side.emitted`."""
    expected = [side.emitted] * len(prompts)
    counts: list[int] = []
    step = -_UNTIMED_STEPS  # counted from the last prompt's first token
    with side.engine.stream(prompts, max_new_tokens=_token_limits(side, prompts, steps)) as stream:
        for delta in stream:
            counts.append(len(delta.token_ids))
            if delta.index < len(prompts) - 1:
                continue
            if step >= 0:
                if counts != expected:
                    break
                yield
            step, counts = step + 1, []
            if step == steps:
                return
        errors = {output.error for output in stream.outputs if output.error}
    cause = " ".join(errors) or "the batch may not fit in memory"
    raise RuntimeError(f"each step should give {len(prompts)} × {side.emitted} tokens, but one gave {counts}: {cause}")


def treatment_of(runs: Sequence[Run]) -> Treatment:
    whole = Treatment()
    for run in runs:
        whole = whole.followed_by(run.treatment)
    return whole


def eager_shares(*sides: Treatment) -> str:
    return ", ".join(f"{side.eager_launches / side.launches:.0%}" for side in sides)


def why_unlike(plain: Treatment, eagle3: Treatment) -> str | None:
    """Stricter than an evaluation's rule, which needs pydantic: here neither side should lack a graph or memory."""
    if failure := plain.capture_failure or eagle3.capture_failure:
        return f"a capture failed: {failure}"
    if bool(plain.eager_launches) != bool(eagle3.eager_launches):
        return "only one side ran steps eagerly"
    if plain.waited_for_memory or eagle3.waited_for_memory:
        return "a request waited for memory"
    return None


def _ratio_cell(ratios: Sequence[float], plain: Treatment, eagle3: Treatment) -> str:
    """The median and the range over the rounds."""
    if reason := why_unlike(plain, eagle3):
        return f"none, since {reason}"
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def alternate(
    bench: Bench, sides: Sequence[Side], lengths: Sequence[int], seconds: Callable[[Side, list[list[int]]], float]
) -> Timings:
    timings = Timings([], [])
    turns = list(zip(sides, timings, strict=True))
    for _ in range(bench.size.rounds):
        prompts = bench.prompts(lengths)
        for side, times in turns:
            times.append(seconds(side, prompts))
        turns.reverse()
    return timings


def _warm_up(side: Side, prompts: list[list[int]], steps: int) -> Treatment:
    """Compile and capture what `step_seconds` needs, by running such requests to their ends."""
    return _run(side.engine, prompts, _token_limits(side, prompts, steps + 1)).treatment


def _run(engine: Engine, prompts: list[list[int]], answers: Sequence[int]) -> Run:
    run = engine.run(engine.make_requests(prompts, max_new_tokens=answers))
    for output, wanted in zip(run.outputs, answers, strict=True):
        if len(output.token_ids) != wanted:
            raise RuntimeError(f"a request gave {len(output.token_ids)} tokens of {wanted}: {output.error}")
    return run


def _token_limits(side: Side, prompts: list[list[int]], steps: int) -> list[int]:
    """Enough for each request to decode while the later prompts are read, and then for `steps` more."""
    per_step = side.engine.config.max_num_tokens // 2  # the trees take less than the other half
    unread, limits = sum(map(len, prompts)), []
    for prompt in prompts:
        unread -= len(prompt)
        waited = -(-unread // per_step)
        limits.append((waited + steps + 2 * _UNTIMED_STEPS) * side.emitted + DEPTH)
    return limits
