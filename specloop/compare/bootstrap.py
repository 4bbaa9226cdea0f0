"""95% intervals for a difference between two runs, by the studentised bootstrap."""

import numpy as np
from numpy.typing import ArrayLike

from specloop.evaluation.intervals import Array, Estimate, Statistic, from_log, studentised

_RESAMPLES = 2000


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
