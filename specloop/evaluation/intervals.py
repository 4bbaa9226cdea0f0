"""Ratios of sums, and their 95% intervals.

Such figures are skewed, because a few prompts can hold most of a gain. On a dozen prompts a symmetric interval then
misses the truth about one time in seven. Resampling the t statistic follows the skew.
"""

import math
from collections.abc import Callable, Sequence
from operator import truediv
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, stdtrit

Array = NDArray[np.float64]
# Of column sums. It must not change when all are scaled alike, and must take complex arrays, as arithmetic and log do.
Statistic = Callable[..., NDArray[Any]]

_RESAMPLES = 2000
FEWEST_UNITS = 5
_MOST_UNITS = 2000  # a resample's memory grows with them, and the skew fades
_ROUNDING = 1e-9
_Z = 1.959964
_POWER = 0.8


class Estimate(NamedTuple):
    """`low` and `high` are None where the units are too few, or too few of them differ, to bound it."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    def within(self, lowest: float, highest: float) -> "Estimate":
        """With its interval cut to the values that are possible."""
        if self.low is None or self.high is None:
            return self
        return Estimate(self.value, max(self.low, lowest), min(self.high, highest))


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def from_log(log: float) -> float:
    return math.exp(min(log, 30))  # a larger bound says no more, and could overflow


def jackknife_interval(
    units: Sequence[Sequence[float]],
    statistic: Statistic,
    *,
    lowest: float = 0,
    highest: float = math.inf,
    fewest: int = FEWEST_UNITS,
) -> list[float] | None:
    """For `statistic(*column sums)` over independent units; None with under `fewest`.

    Student's t times the jackknife's standard error, widened to hold the studentised bootstrap's interval.
    """
    count = len(units)
    if count < fewest:
        return None
    table = np.asarray(units, dtype=np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate, without_one = statistic(*table.sum(0)), statistic(*(table.sum(0) - table).T)
    if not np.isfinite(without_one).all():
        return None
    radius = stdtrit(count - 1, 0.975) * math.sqrt((count - 1) * without_one.var())
    bounds = [float(estimate - radius), float(estimate + radius)]
    if FEWEST_UNITS <= count <= _MOST_UNITS:
        bounds += [bound for bound in studentised([(table, statistic)], _RESAMPLES)[1:] if bound is not None]
    return [max(min(bounds), lowest), min(max(bounds), highest)]


def rate_interval(units: Sequence[Sequence[float]]) -> list[float] | None:
    """For a positive Σa / Σb over units (a, b). On a log scale, because one long prompt skews a speed."""
    return _on_log_scale(units, truediv)


def ratio_of_rates_interval(units: Sequence[Sequence[float]]) -> list[float] | None:
    """For (Σa / Σb) / (Σc / Σd) over units (a, b, c, d). On a log scale, so swapping the sides inverts it."""
    return _on_log_scale(units, lambda a, b, c, d: a / b / (c / d))


def difference_of_rates_interval(units: Sequence[Sequence[float]]) -> list[float] | None:
    """For Σa / Σb − Σc / Σd over units (a, b, c, d)."""
    return jackknife_interval(units, lambda a, b, c, d: a / b - c / d, lowest=-math.inf)


def proportion_interval(hits: float, count: int) -> list[float]:
    """Wilson's."""
    middle, radius = hits + _Z**2 / 2, _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    return [min(max((middle + sign * radius) / (count + _Z**2), 0), 1) for sign in (-1, 1)]


def discordance_interval(gained: float, lost: float, count: int) -> list[float]:
    """Bonett and Price's, for a difference of paired proportions. It keeps a width where no pair differs."""
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    radius = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return [max(up - down - radius, -1), min(up - down + radius, 1)]


def quantile_interval(values: Sequence[float], quantile: float) -> list[float] | None:
    """Between two order statistics, for any distribution. None if the values are too few to bound both sides."""
    below = bdtr(np.arange(len(values)), len(values), quantile)  # the chance that at most k lie below the quantile
    low, high = int((below <= 0.025).sum()) - 1, int((below < 0.975).sum())
    return [sorted(values)[low], sorted(values)[high]] if low >= 0 and high < len(values) else None


def units_to_settle(value: float, interval: Sequence[float], units: int, *, most: int) -> int | None:
    """How many units would give a ratio an interval without 1, four times in five, if `value` is the true ratio.

    `interval` came from `units` of them. None if `most` would not do.
    """
    bound = interval[0] if value > 1 else interval[1]  # the side that has to pass 1
    if min(value, bound) <= 0:
        return None
    error = abs(math.log(bound / value)) / stdtrit(units - 1, 0.975)
    counts = np.arange(units + 1, most + 1)
    reach = (stdtrit(counts - 1, 0.975) + stdtrit(counts - 1, _POWER)) * error * np.sqrt(units / counts)
    enough = counts[reach < abs(math.log(value))]
    return int(enough[0]) if len(enough) else None


def _on_log_scale(units: Sequence[Sequence[float]], statistic: Statistic) -> list[float] | None:
    """Two units will do, since a round may hold many prompts."""
    bounds = jackknife_interval(units, lambda *sums: np.log(statistic(*sums)), lowest=-math.inf, fewest=2)
    return None if bounds is None else [from_log(bound) for bound in bounds]


def studentised(samples: Sequence[tuple[Array, Statistic]], resamples: int) -> Estimate:
    """The seeded bootstrap-t interval for a sum of statistics, each of an independent table [units, columns]."""
    rng = np.random.default_rng(0)
    values, variances = np.zeros((2, 1 + resamples))  # entry 0 is the sample itself
    with np.errstate(all="ignore"):
        for table, statistic in samples:
            count = len(table)
            draws = rng.integers(count, size=(resamples, count)) + count * np.arange(resamples)[:, None]
            weights: Array = np.ones((1 + resamples, count))
            weights[1:] = np.bincount(draws.ravel(), minlength=draws.size).reshape(-1, count)
            sums = weights @ table
            values += statistic(*sums.T)
            influences = _gradient(statistic, sums) @ table.T  # they sum to zero, since scale does not matter
            variances += (weights * influences**2).sum(1) * count / max(count - 1, 1)
        estimate, errors = float(values[0].round(12)) + 0.0, np.sqrt(variances)
        shifts = values[1:] - values[0]
        t = np.where(errors[1:] > _ROUNDING, shifts / errors[1:], np.copysign(np.inf, shifts))
    fewest = min(len(table) for table, _ in samples)
    if not math.isfinite(estimate):
        return Estimate()
    if errors[0] <= _ROUNDING and estimate == 0:
        return Estimate(0.0, 0.0, 0.0)
    lower, upper = np.quantile(t, [0.025, 0.975], method="inverted_cdf")
    if fewest < FEWEST_UNITS or not np.isfinite([lower, upper]).all():
        return Estimate(estimate)
    student = stdtrit(fewest - 1, 0.975)  # a sample may hide the tail on its short side
    low, high = estimate - max(upper, student) * errors[0], estimate + max(-lower, student) * errors[0]
    return Estimate(estimate, float(low), float(high))


def _gradient(statistic: Statistic, sums: Array) -> Array:
    """[resamples, columns], by a complex step: exact to rounding, where a finite difference would cancel."""
    step = 1e-30
    return statistic(*(sums.T[:, :, None] + 1j * step * np.eye(sums.shape[1])[:, None])).imag / step
