"""Coverage, against truths taken from a population of 400,000."""

import numpy as np
import pytest

from specloop.compare.paired import length_difference, speedup_ratio
from specloop.evaluation import intervals as bootstrap


def prompts(rng, count, case):
    """Two runs' (emitted, steps). Each prompt has its own length, and its own chance that a draft token is right."""
    tokens, chance = rng.lognormal(4.3, 0.7, count).clip(8, 512).round(), rng.beta(2, 4, count)
    if case == "one category gains":
        chance = np.where(rng.random(count) < 1 / 6, rng.beta(9, 2, count), rng.beta(2, 10, count))
    other = (chance + rng.beta(4, 4, count)) / 2 if case == "another drafter" else chance
    lengths = [(1 - p ** (depth + 1)) / (1 - p) for p, depth in ((other, 6), (chance, 2))]
    return [np.stack([tokens, np.ceil(tokens / length)], axis=1) for length in lengths]


def rounds(rng, count):
    """Two runs' timings of the same prompts. A round's drift hits both its sides, and the second machine is slower."""
    runs = []
    for slowness, (tokens, steps) in zip(
        (1, 3), (side.T for side in prompts(rng, count, "another drafter")), strict=True
    ):
        drift, noise = slowness * rng.lognormal(0, 0.2, count), rng.lognormal(0, 0.1, (2, count))
        runs.append(np.stack([tokens, 1.2 * steps * drift * noise[0], tokens, tokens * drift * noise[1]], axis=1))
    return runs


def coverage(case, count, trials):
    """The share of intervals that hold the truth, and the share of trials that gave one."""
    rng = np.random.default_rng(count)
    if "speed" in case:
        (a, b, c, d), (e, f, g, h) = (side.sum(0) for side in rounds(rng, 400_000))
        truth = (a / b / (c / d)) / (e / f / (g / h))
        pairs = (rounds(rng, count) for _ in range(trials))
        if case == "paired speed":
            found = [speedup_ratio(*pair, paired=True) for pair in pairs]
        else:
            found = [speedup_ratio(ours, rounds(rng, count)[1], paired=False) for ours, _ in pairs]
    else:
        (a, b), (c, d) = (side.sum(0) for side in prompts(rng, 400_000, case))
        truth, found = a / b - c / d, [length_difference(*prompts(rng, count, case)) for _ in range(trials)]
    given = [each for each in found if each.low is not None]
    return np.mean([low <= truth <= high for _, low, high in given]), len(given) / trials


CASES = ["a deeper chain", "another drafter", "one category gains", "paired speed", "unpaired speed"]


@pytest.mark.parametrize("count", [10, 20, 80])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(3)
def test_coverage(case, count, monkeypatch):
    monkeypatch.setattr(bootstrap, "_RESAMPLES", 300)
    covered, given = coverage(case, count, 400)
    assert 0.9 <= covered <= 0.99 and given > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("count", [10, 20, 40, 80])
@pytest.mark.parametrize("case", CASES)
def test_coverage_as_documented(case, count):
    covered, given = coverage(case, count, 1000)
    print(f"{case}, {count} prompts: {covered:.1%} of intervals cover; {given:.1%} of trials gave one")
    assert 0.91 <= covered <= 0.985


@pytest.mark.parametrize("count", [1, 3, 30])
def test_a_run_against_itself(count):
    rng = np.random.default_rng(0)
    steps, timings = prompts(rng, count, "a deeper chain")[0], rounds(rng, count)[0]
    assert length_difference(steps, steps) == (0, 0, 0)
    assert speedup_ratio(timings, timings, paired=True) == (1, 1, 1)


def test_swapping_the_runs_mirrors_the_interval():
    ours, theirs = prompts(np.random.default_rng(0), 20, "another drafter")
    value, low, high = length_difference(ours, theirs)
    assert length_difference(theirs, ours) == pytest.approx((-value, -high, -low), abs=2e-3)


def test_too_little_evidence_gives_no_interval():
    same = [[10 + number, 5] for number in range(12)]
    assert length_difference([[10, 4], *same[1:]], same) == (pytest.approx(186 / 59 - 186 / 60), None, None)
    assert length_difference([[10, 4], [12, 3]], same[:2])[1:] == (None, None)
    assert length_difference([[0, 0]] * 12, same) == (None, None, None)
    one_round = [[10, 1.0, 10, 2.0]]
    assert speedup_ratio(one_round, [[10, 1.0, 10, 1.0]], paired=False) == (pytest.approx(2), None, None)
