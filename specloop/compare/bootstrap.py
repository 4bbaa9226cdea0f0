"""95% intervals for a difference between two runs, by the studentised bootstrap.

A difference between two drafters is skewed: a few prompts hold most of it. On ten to twenty prompts the percentile
bootstrap and the jackknife then miss the truth up to one time in five. Resampling the t statistic follows the skew.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

Array = NDArray[np.float64]
# From column sums [resamples, columns] to the statistic [resamples] and its gradient [resamples, columns].
Statistic = Callable[[Array], tuple[Array, Array]]

_RESAMPLES = 2000
_FEWEST_UNITS = 5
_ROUNDING = 1e-9


class Estimate(NamedTuple):
    """`low` and `high` are None where the units are too few, or too few of them differ, to bound it."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def length_difference(ours: ArrayLike, reference: ArrayLike) -> Estimate:
    """Of Σ emitted ÷ Σ steps. Each side has a row (emitted, steps) for each of the same prompts."""

    def difference(sums: Array) -> tuple[Array, Array]:
        a, b, c, d = sums.T
        return a / b - c / d, np.stack([1 / b, -a / b**2, -1 / d, c / d**2], axis=1)

    return _studentised([(np.hstack([ours, reference]), difference)])


def speedup_ratio(ours: ArrayLike, reference: ArrayLike, *, paired: bool) -> Estimate:
    """Each side has a row (tokens, seconds, baseline's tokens, baseline's seconds) for each round.

    A run's seconds only ever meet its own baseline's, so a machine that was slower for one whole run cancels.
    """
    signs = np.array([1, -1, -1, 1])
    if paired:
        samples = [(np.hstack([ours, reference]), _log_product(np.hstack([signs, -signs])))]
    else:
        samples = [(np.asarray(ours), _log_product(signs)), (np.asarray(reference), _log_product(-signs))]
    # A bound past e^30 says no more than none.
    return Estimate(*(None if log is None else math.exp(min(log, 30)) for log in _studentised(samples)))


def _log_product(powers: Array) -> Statistic:
    return lambda sums: (np.log(sums) @ powers, powers / sums)


def _studentised(samples: list[tuple[Array, Statistic]]) -> Estimate:
    """For a sum of statistics, each of an independent table [units, columns]."""
    rng = np.random.default_rng(0)
    values, variances = np.zeros((2, 1 + _RESAMPLES))  # entry 0 is the sample itself
    with np.errstate(all="ignore"):
        for table, statistic in samples:
            count = len(table)
            draws = rng.integers(count, size=(_RESAMPLES, count)) + count * np.arange(_RESAMPLES)[:, None]
            weights: Array = np.ones((1 + _RESAMPLES, count))
            weights[1:] = np.bincount(draws.ravel(), minlength=draws.size).reshape(-1, count)
            value, gradient = statistic(weights @ table)
            values += value
            # Scaling every column alike changes neither statistic, so the influences already sum to zero.
            variances += (weights * (gradient @ table.T) ** 2).sum(1) * count / max(count - 1, 1)
        estimate, errors = float(values[0].round(12)) + 0.0, np.sqrt(variances)
        shifts = values[1:] - values[0]
        t = np.where(errors[1:] > _ROUNDING, shifts / errors[1:], np.copysign(np.inf, shifts))
    fewest = min(len(table) for table, _ in samples)
    if not math.isfinite(estimate):
        return Estimate()
    if errors[0] <= _ROUNDING and estimate == 0:
        return Estimate(0.0, 0.0, 0.0)
    lower, upper = np.quantile(t, [0.025, 0.975], method="inverted_cdf")
    if fewest < _FEWEST_UNITS or not np.isfinite([lower, upper]).all():
        return Estimate(estimate)
    student = stdtrit(fewest - 1, 0.975)  # a sample may hide the tail on its short side
    low, high = estimate - max(upper, student) * errors[0], estimate + max(-lower, student) * errors[0]
    return Estimate(estimate, float(low), float(high))
