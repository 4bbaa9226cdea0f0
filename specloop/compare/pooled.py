"""One figure over several runs of a setting, with an interval that counts both the prompts and the runs."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy.special import stdtrit

from specloop.evaluation.intervals import FEWEST_UNITS, Estimate, Statistic, jackknife_interval

Units = Mapping[Hashable, Sequence[float]]  # one run's sums, by prompt or by round


def pooled(runs: Sequence[Units], statistic: Statistic, *, fewest: int = FEWEST_UNITS) -> Estimate:
    """`statistic` of the column sums over all runs. A unit that several runs share counts as one.

    There is no interval with under `fewest` units.

    Prompts and seeds are crossed, so the jackknife's variance over runs is added to that over units, with
    Satterthwaite's degrees of freedom. Both hold the noise of single answers, so this errs wide.
    """
    if not runs or not all(runs):
        return Estimate()
    places = {key: place for place, key in enumerate(dict.fromkeys(key for run in runs for key in run))}
    table = np.zeros((len(runs), len(places), len(next(iter(runs[0].values())))))
    for sums, run in zip(table, runs, strict=True):
        sums[[places[key] for key in run]] = list(run.values())
    total = table.sum((0, 1))
    with np.errstate(all="ignore"):
        if not math.isfinite(value := float(statistic(*total))):
            return Estimate()
        bounds = jackknife_interval(table.sum(0).tolist(), statistic, lowest=-math.inf, fewest=fewest)
        if bounds is None or len(runs) == 1:
            return Estimate(value, *(bounds or ()))
        freedoms = np.array([len(places), len(runs)]) - 1
        variances = freedoms * [statistic(*(total - table.sum(axis)).T).var() for axis in (0, 1)]
    if not np.isfinite(variances).all():
        return Estimate(value)
    if variances.sum():
        radius = stdtrit(variances.sum() ** 2 / (variances**2 / freedoms).sum(), 0.975) * math.sqrt(variances.sum())
        bounds += [value - float(radius), value + float(radius)]
    return Estimate(value, min(bounds), max(bounds))
