"""Ratios of sums, and their 95% intervals."""

import math
from collections.abc import Callable, Sequence
from operator import truediv

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def jackknife_interval(
    units: Sequence[Sequence[float]],
    statistic: Callable[..., NDArray[np.float64]],
    *,
    lowest: float = 0,
    highest: float = math.inf,
) -> list[float] | None:
    """For `statistic(*column sums)` over independent units; None if there are too few to tell.

    The jackknife's standard error with Student's t keeps its coverage on a dozen prompts, where a percentile bootstrap
    is too narrow.
    """
    count = len(units)
    if count < 2:
        return None
    table = np.asarray(units, dtype=np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate, without_one = statistic(*table.sum(0)), statistic(*(table.sum(0) - table).T)
    if not np.isfinite(without_one).all():
        return None
    radius = stdtrit(count - 1, 0.975) * math.sqrt((count - 1) * without_one.var())
    return [max(float(estimate - radius), lowest), min(float(estimate + radius), highest)]


def rate_interval(units: Sequence[Sequence[float]]) -> list[float] | None:
    """For a positive Σa / Σb over units (a, b). On a log scale, because one long prompt skews a speed."""
    return _on_log_scale(units, truediv)


def ratio_of_rates_interval(units: Sequence[Sequence[float]]) -> list[float] | None:
    """For (Σa / Σb) / (Σc / Σd) over units (a, b, c, d). On a log scale, so swapping the sides inverts it."""
    return _on_log_scale(units, lambda a, b, c, d: a / b / (c / d))


def difference_of_rates_interval(units: Sequence[Sequence[float]]) -> list[float] | None:
    """For Σa / Σb − Σc / Σd over units (a, b, c, d)."""
    return jackknife_interval(units, lambda a, b, c, d: a / b - c / d, lowest=-math.inf)


def _on_log_scale(
    units: Sequence[Sequence[float]], statistic: Callable[..., NDArray[np.float64]]
) -> list[float] | None:
    bounds = jackknife_interval(units, lambda *sums: np.log(statistic(*sums)), lowest=-math.inf)
    return None if bounds is None else np.exp(bounds).tolist()
