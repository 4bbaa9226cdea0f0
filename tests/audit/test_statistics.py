import numpy as np
import pytest

from specloop.audit.exact import next_token_tables, sequence_probabilities
from specloop.audit.run import DEFAULT_SAMPLING
from specloop.audit.statistics import POWER, SequenceTest


@pytest.fixture(scope="module")
def law():
    return sequence_probabilities(next_token_tables(DEFAULT_SAMPLING, 5))


def draws(law, samples, runs):
    return np.random.default_rng(0).multinomial(samples, law.ravel(), runs)


@pytest.mark.parametrize("samples", [100, 30_000])
def test_false_alarms_are_no_commoner_than_the_level(law, samples):
    p_values = SequenceTest(law, samples).p_value(draws(law, samples, 3000))
    assert 0 < (p_values < 0.1).mean() <= 0.1 and (p_values < 0.01).mean() <= 0.01


def test_the_floor_is_the_mean_distance_of_exact_draws(law):
    test = SequenceTest(law, 2000)
    distances = [test.total_variation(counts) for counts in draws(law, 2000, 500)]
    assert test.sampling_floor() == pytest.approx(np.mean(distances), rel=0.01)


def test_the_detectable_bias_is_detected_in_its_hardest_form_and_half_of_it_is_not():
    """Parity moves every cell by the same share and leaves every window's law as it was."""
    law = np.full([4] * 4, 4.0**-4)
    parity = (-1) ** np.indices(law.shape).sum(0)
    test = SequenceTest(law, 30_000)

    def power(bias):
        return (test.p_value(draws(law * (1 + 2 * bias * parity), 30_000, 2000)) < 1e-4).mean()

    assert power(test.detectable_bias(1e-4)) == pytest.approx(POWER, abs=0.02)
    assert power(test.detectable_bias(1e-4) / 2) < 0.1


def test_pooling_does_not_hide_a_very_rare_sequence():
    law = np.array([[1 - 1e-9, 1e-9], [0, 0]])
    test = SequenceTest(law, 1000)
    assert test.p_value(np.array([1000, 0, 0, 0])) == 1
    assert test.p_value(np.array([997, 3, 0, 0])) < 1e-10
    assert test.p_value(np.array([999, 0, 1, 0])) == 0
    assert test.most_distorted(np.array([900, 97, 1, 2])) == 3
