"""Paired differences between two runs: which prompts and rounds match, and 95% studentised bootstrap intervals.

A few prompts often hold most of a gain, which would make a percentile bootstrap too narrow.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from specloop.evaluation.intervals import Array, Estimate, Statistic, from_log, studentised
from specloop.reporting.stored import Row, StoredRun

_TIMINGS = ("new_tokens", "seconds", "baseline_new_tokens", "baseline_seconds")
_RESAMPLES = 2000


def turns_by_prompt(run: StoredRun) -> dict[Any, list[Row]]:
    """By the first turn's tokens, so the rows that repeat a prompt are one unit with it. Ids may be line numbers."""
    prompts: dict[Any, list[Row]] = {}
    for row in run.rows:
        if row.turn == 0 or not prompts:
            turns = prompts.setdefault(tuple(row.prompt_ids), [])
        turns.append(row)
    return prompts


def prompts_of(run: StoredRun) -> dict[Any, list[int]]:
    return {key: emitted_and_steps(turns) for key, turns in turns_by_prompt(run).items()}


def emitted_and_steps(turns: Iterable[Row]) -> list[int]:
    """Of the turns that count."""
    emitted = [count for row in turns if not row.repeat for count in row.emitted_per_step]
    return [sum(emitted), len(emitted)]


def max_acceptance_length(run: StoredRun) -> int:
    """Earlier releases did not record it. The largest draft then bounds it."""
    proposed = (count for row in run.rows for count in row.proposed_per_step)
    return run.results.max_acceptance_length or 1 + max(proposed, default=0)


def compare_length(run: StoredRun, reference: StoredRun) -> Estimate:
    """Over the prompts that both have."""
    ours, theirs = prompts_of(run), prompts_of(reference)
    shared = sorted(ours.keys() & theirs.keys())
    if not shared:
        return Estimate()
    difference = length_difference([ours[key] for key in shared], [theirs[key] for key in shared])
    return difference.within(1 - max_acceptance_length(reference), max_acceptance_length(run) - 1)


def compare_speed(run: StoredRun, reference: StoredRun) -> Estimate:
    """Only over the same prompts: a round's time cannot be split among its prompts."""
    ours, theirs = timings(run), timings(reference)
    if not ours or not theirs or prompts_of(run).keys() != prompts_of(reference).keys():
        return Estimate()
    return speedup_ratio(ours, theirs, paired=_schedule(run) == _schedule(reference))


def timings(run: StoredRun) -> list[list[Any]]:
    """For each round: tokens, seconds, and the same of the baseline. Empty unless both sides were truly timed."""
    if run.results.metrics.get("speedup") is None:
        return []
    rows = [[getattr(round, name) for name in _TIMINGS] for round in run.results.rounds or ()]
    return [] if any(None in row for row in rows) else rows


def _schedule(run: StoredRun) -> tuple[Any, ...]:
    """What decides which turns each round holds."""
    order = [row.turn or row.prompt_ids for row in run.rows], [row.repeat for row in run.rows]
    settings = run.results.settings
    return order, settings.get("engine.batch_size"), bool(settings.get("eval.unmixed")), len(run.results.rounds or ())


def length_difference(ours: ArrayLike, reference: ArrayLike) -> Estimate:
    """Of Σ emitted ÷ Σ steps. Each side has a row (emitted, steps) for each of the same prompts."""
    return studentised([(np.hstack([ours, reference]), lambda a, b, c, d: a / b - c / d)], _RESAMPLES)


def speedup_ratio(ours: ArrayLike, reference: ArrayLike, *, paired: bool) -> Estimate:
    """Each side has a row (tokens, seconds, baseline's tokens, baseline's seconds) for each round.

    A run's seconds only ever meet its own baseline's, so a machine that was slower for one whole run cancels.
    """
    signs = np.array([1, -1, -1, 1])
    if paired:
        samples = [(np.hstack([ours, reference]), _log_product(np.hstack([signs, -signs])))]
    else:
        samples = [(np.asarray(ours), _log_product(signs)), (np.asarray(reference), _log_product(-signs))]
    return Estimate(*(None if log is None else from_log(log) for log in studentised(samples, _RESAMPLES)))


def _log_product(powers: Array) -> Statistic:
    return lambda *sums: np.tensordot(powers, np.log(sums), 1)
