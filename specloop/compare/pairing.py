"""Which prompts and rounds of two runs belong together."""

from collections import Counter
from typing import Any

from specloop.compare.bootstrap import length_difference, speedup_ratio
from specloop.evaluation.intervals import Estimate
from specloop.reporting.stored import StoredRun

_TIMINGS = ("new_tokens", "seconds", "baseline_new_tokens", "baseline_seconds")


def prompts_of(run: StoredRun) -> dict[Any, list[int]]:
    """[emitted, steps] over all turns, by the first turn's tokens and its repeat. Ids may be mere line numbers."""
    prompts: dict[Any, list[int]] = {}
    repeats: Counter[tuple[int, ...]] = Counter()
    for row in run.rows:
        if row.turn == 0 or not prompts:
            tokens = tuple(row.prompt_ids)
            repeats[tokens] += 1
            sums = prompts[tokens, repeats[tokens]] = [0, 0]
        sums[0] += sum(row.emitted_per_step)
        sums[1] += len(row.emitted_per_step)
    return prompts


def compare_length(run: StoredRun, reference: StoredRun) -> Estimate:
    """Over the prompts that both have."""
    ours, theirs = prompts_of(run), prompts_of(reference)
    shared = sorted(ours.keys() & theirs.keys())
    return length_difference([ours[key] for key in shared], [theirs[key] for key in shared]) if shared else Estimate()


def compare_speed(run: StoredRun, reference: StoredRun) -> Estimate:
    """Only over the same prompts: a round's time cannot be split among its prompts."""
    ours, theirs = _timings(run), _timings(reference)
    if not ours or not theirs or prompts_of(run).keys() != prompts_of(reference).keys():
        return Estimate()
    return speedup_ratio(ours, theirs, paired=_schedule(run) == _schedule(reference))


def _timings(run: StoredRun) -> list[list[Any]]:
    if run.results.metrics.get("speedup") is None or run.results.interpreted:
        return []
    rows = [[getattr(round, name) for name in _TIMINGS] for round in run.results.rounds or ()]
    return [] if any(None in row for row in rows) else rows


def _schedule(run: StoredRun) -> tuple[Any, ...]:
    """What decides which turns each round holds."""
    order = list(prompts_of(run)), [row.turn for row in run.rows]
    return order, run.results.settings.get("engine.batch_size"), len(run.results.rounds or ())
