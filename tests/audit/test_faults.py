import pytest

from specloop import Rejection, Sampling, audit_verifier
from tests.audit.faults import FAULTS, IgnoresTopP

ENOUGH_SAMPLES = {"a wrong q": 6000, "no step in the verifier's key": 12000, "no step in the drafter's key": 12000}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sample(3)
def test_a_small_audit_catches_each_fault(fault):
    report = audit_verifier(**FAULTS[fault](), samples=ENOUGH_SAMPLES.get(fault, 1500))
    assert not report and report.verdict == "biased" and str(report).startswith("biased")


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_default_audit_catches_each_fault_with_room_to_spare(fault):
    report = audit_verifier(**FAULTS[fault]())
    assert report.p_value < 1e-20 and report.total_variation > report.sampling_floor


def test_an_impossible_sequence_fails_outright_and_is_named():
    report = audit_verifier(IgnoresTopP(), samples=100)
    assert report.p_value == 0 and report.impossible >= report.observed > report.expected == 0
    assert audit_verifier(IgnoresTopP(), sampling=Sampling(temperature=0.8), samples=1000)


def test_a_rule_that_accepts_everything_fails_at_temperature_0():
    def credulous(tree, p, q, rng):
        return list(range(len(tree))), p[-1].argmax()

    assert not audit_verifier(credulous, sampling=Sampling(), samples=100)
    report = audit_verifier(Rejection(), sampling=Sampling(), samples=100)
    assert report and "sampling is untested" in " ".join(str(report).split())
