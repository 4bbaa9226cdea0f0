"""Coverage by simulation. With 600 trials a true 95% reads within about 2 points."""

from operator import truediv

import numpy as np
import pytest
from scipy import stats

from specloop.evaluation import intervals
from specloop.evaluation.intervals import (
    difference_of_rates_interval,
    jackknife_interval,
    rate_interval,
    ratio_of_rates_interval,
    studentised,
)

TRIALS = 600

# Measured emitted,steps,prompt tokens: n-gram drafts of 10 on SmolLM2-135M-Instruct, 60 first turns of Spec-Bench.
MEASURED = """
    55,13,89 32,20,70 61,14,97 95,30,59 64,15,92 95,35,85 24,5,73 57,15,116 87,49,80 37,9,74 33,11,66 95,49,135
    53,42,43 95,86,41 46,33,44 70,65,41 95,82,40 72,58,43 35,25,41 95,70,40 95,85,42 95,88,39 79,77,39 79,75,42
    95,33,487 95,60,1376 95,36,947 95,59,1084 95,36,708 95,59,675 95,40,606 95,40,1343 95,28,862 23,12,815 95,34,813
    95,31,772 95,36,833 95,69,717 20,15,798 95,51,699 95,47,95 95,62,67 95,65,78 63,30,71 95,63,79 95,68,61 84,44,88
    95,50,71 95,39,75 95,61,70 95,86,87 95,73,62 85,19,126 95,14,402 95,48,243 95,26,373 95,80,53 95,85,48 95,87,106
    95,87,83
"""


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 300)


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
def test_coverage(draw, interval, truth, units, few_resamples):
    low, high = np.array([interval(table) for table in draw(np.random.default_rng(0), (TRIALS, units))]).T
    assert 0.93 <= np.mean((low <= truth) & (truth <= high)) <= 0.985


def measured_coverage(count, trials, *, skewed):
    """Of acceptance length and speed-up. Skewed, a tenth of the prompts accept over 2.5 and the rest under 1.45."""
    emitted, steps, prompt = np.array([row.split(",") for row in MEASURED.split()], dtype=float).T
    low, high = emitted / steps < 1.45, emitted / steps > 2.5
    chance = 0.9 * low / low.sum() + 0.1 * high / high.sum() if skewed else np.full(len(steps), 1 / len(steps))
    # Modelled times, in plain steps: one reads 25 prompt tokens, and a step with drafts takes 1.5.
    ours, plain = prompt / 25 + 1.5 * steps, prompt / 25 + emitted
    truths = chance @ emitted / (chance @ steps), chance @ plain / (chance @ ours)
    rng, held = np.random.default_rng(count), []
    for rows in rng.choice(len(steps), (trials, count), p=chance):
        tokens, noise = emitted[rows], rng.lognormal(0, 0.04, (2, count))
        found = (
            jackknife_interval(np.stack([tokens, steps[rows]], 1), truediv, lowest=1),
            ratio_of_rates_interval(np.stack([tokens, ours[rows] * noise[0], tokens, plain[rows] * noise[1]], 1)),
        )
        held.append([bounds[0] <= truth <= bounds[1] for bounds, truth in zip(found, truths, strict=True)])
    return np.mean(held, 0)


@pytest.mark.parametrize(("count", "skewed"), [(12, False), (6, True), (24, True)])
def test_coverage_on_measured_prompts(count, skewed, few_resamples):
    covered = measured_coverage(count, TRIALS, skewed=skewed)
    assert covered.min() >= 0.89 and covered.max() <= 0.985


@pytest.mark.slow
@pytest.mark.parametrize("count", [6, 12, 24, 60])
@pytest.mark.parametrize("skewed", [False, True])
def test_coverage_as_documented(count, skewed):
    length, speedup = measured_coverage(count, 1000, skewed=skewed)
    print(f"{count} prompts, {skewed=}: {length:.1%} for acceptance length, {speedup:.1%} for speed-up")
    assert min(length, speedup) >= 0.88


def test_the_bootstrap_of_a_mean_equals_one_written_out():
    values = np.random.default_rng(1).exponential(size=15)
    resamples = values[np.random.default_rng(0).integers(15, size=(500, 15))]
    t = (resamples.mean(1) - values.mean()) / stats.sem(resamples, axis=1)
    lower, upper = np.quantile(t, [0.025, 0.975], method="inverted_cdf")
    assert upper < stats.t.ppf(0.975, 14) < -lower
    expected = values.mean() + stats.sem(values) * np.array([0, -stats.t.ppf(0.975, 14), -lower])
    assert studentised([(np.stack([values, np.ones(15)], 1), truediv)], 500) == pytest.approx(expected)


def test_where_resampling_sets_no_bound_a_mean_gets_students_interval():
    values = [1.0] * 11 + [3.0]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert jackknife_interval([(value, 1) for value in values], truediv) == pytest.approx(list(expected))


def test_swapping_the_sides_inverts_a_speedups_interval():
    table = timings(np.random.default_rng(0), 20)
    low, high = ratio_of_rates_interval(table)
    assert ratio_of_rates_interval(table[:, [2, 3, 0, 1]]) == pytest.approx([1 / high, 1 / low], rel=2e-3)


@pytest.mark.parametrize("units", [[], [(3, 2), (4, 1)] * 2, [(0, 0)] * 5, [(3, 2), *[(0, 0)] * 4]])
def test_too_little_data_gives_no_interval(units):
    assert jackknife_interval(units, truediv) is None


def test_bounds_stay_in_the_possible_range():
    assert jackknife_interval([(0, 4), (4, 4)] * 2 + [(2, 4)], truediv, highest=1) == [0, 1]


def test_equal_units_give_no_width_and_nearly_equal_ones_a_finite_bound():
    assert rate_interval([(2 * steps, steps) for steps in range(1, 9)]) == pytest.approx([2, 2])
    assert np.isfinite(rate_interval([(1 + 1e-7 * unit, 1) for unit in range(5)] + [(9, 1)])).all()
