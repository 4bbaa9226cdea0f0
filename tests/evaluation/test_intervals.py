"""Coverage by simulation. With 2,000 trials a true 95% reads within about 1 point."""

from operator import truediv

import numpy as np
import pytest
from scipy import stats

from specloop.evaluation.intervals import (
    difference_of_rates_interval,
    jackknife_interval,
    rate_interval,
    ratio_of_rates_interval,
)

TRIALS = 2000


def acceptance(rng, shape):
    """Prompts differ in how often a draft token is right, so their steps are not independent."""
    chance, steps = rng.beta(2, 4, shape), rng.integers(10, 60, shape)
    return np.stack([steps + rng.binomial(4 * steps, chance), steps], -1)


def timings(rng, shape):
    """The machine's speed moves both sides of a round together."""
    tokens, machine = rng.integers(20, 97, shape), rng.lognormal(0, 0.3, shape)
    ours, plain = tokens * machine * rng.lognormal(-0.4, 0.25, shape), tokens * machine * rng.lognormal(0, 0.1, shape)
    return np.stack([tokens, ours, tokens, plain], -1)


def likelihoods(rng, shape):
    ours, plain, difficulty = rng.integers(20, 97, shape), rng.integers(20, 97, shape), rng.gamma(4, 0.3, shape)
    return np.stack([-rng.gamma(ours / 4, 3 * difficulty), ours, -rng.gamma(plain / 4, 4 * difficulty), plain], -1)


@pytest.mark.parametrize("units", [12, 60])
@pytest.mark.parametrize(
    ("draw", "interval", "truth"),
    [
        (acceptance, lambda table: jackknife_interval(table, truediv, lowest=1), 1 + 4 / 3),
        (timings, lambda table: rate_interval(table[:, :2]), np.exp(0.4 - (0.3**2 + 0.25**2) / 2)),
        (timings, ratio_of_rates_interval, np.exp(0.4 + (0.1**2 - 0.25**2) / 2)),
        (likelihoods, difference_of_rates_interval, 0.3),
    ],
    ids=["acceptance_length", "tokens_per_second", "speedup", "log_likelihood_difference"],
)
def test_coverage(draw, interval, truth, units):
    low, high = np.array([interval(table) for table in draw(np.random.default_rng(0), (TRIALS, units))]).T
    assert 0.925 <= np.mean((low <= truth) & (truth <= high)) <= 0.97


def test_for_a_plain_mean_it_is_students_interval():
    values = [1.0, 4.0, 2.5, 3.0, 7.0]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert jackknife_interval([(value, 1) for value in values], truediv) == pytest.approx(list(expected))


def test_swapping_the_sides_inverts_a_speedups_interval():
    table = timings(np.random.default_rng(0), 5)
    low, high = ratio_of_rates_interval(table)
    assert ratio_of_rates_interval(table[:, [2, 3, 0, 1]]) == pytest.approx([1 / high, 1 / low])


@pytest.mark.parametrize("units", [[], [(3, 2)], [(0, 0), (0, 0)], [(3, 2), (0, 0)]])
def test_too_little_data_gives_no_interval(units):
    assert jackknife_interval(units, truediv) is None


def test_bounds_stay_in_the_possible_range():
    assert jackknife_interval([(0, 4), (4, 4)], truediv, highest=1) == [0, 1]
