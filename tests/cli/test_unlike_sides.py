"""A job on the simulated CUDA device, in which a capture fails on one side."""

import pytest

import specloop
from specloop import Engine, Match, NGram, SpecloopError, Target
from specloop.planning import measure_costs
from tests.models import tiny_model

pytestmark = pytest.mark.simulated_gpu
JOB = ["engine.batch_size=2", "data.limit=3", "data.max_new_tokens=6", "tree.depth=2", "eval.trace=0"]


class WaitingMatch(Match):
    """It claims to be capturable, and waits for the device."""

    capturable = True

    def __call__(self, logits, *arguments):
        logits.sum().item()
        return super().__call__(logits, *arguments)


class WaitingNGram(NGram):
    """Likewise."""

    capturable = True

    def propose(self, sequences, budget):
        sequences.roots.sum().item()
        return super().propose(sequences, budget)


class HonestNGram(WaitingNGram):
    capturable = False


def failures(results):
    return [side for side, treatment in results["treatment"].items() if treatment["capture_failure"]]


@pytest.mark.parametrize("side", [pytest.param("speculative", marks=pytest.mark.slow), "baseline"])
def test_a_capture_that_fails_on_one_side_gives_no_speedup_and_says_why(run, monkeypatch, capsys, side):
    if side == "baseline":
        monkeypatch.setattr("specloop.evaluation.live.Match", WaitingMatch)
        folder = run(*JOB)
    else:
        folder = run(*JOB, f"drafter._target_={__name__}.WaitingNGram")
    results = folder.results
    assert failures(results) == [side]
    (finding,) = [finding for finding in results["findings"] if finding["invalidates"]]
    assert (finding["code"], finding["invalidates"]) == ("unequal_capture", "speedup")
    assert ("plain decoding" in finding["message"]) == (side == "baseline")
    assert results["treatment"][side]["capture_failure"] in finding["message"]
    assert results["metrics"]["speedup"] is None and results["metrics"]["decode_speedup"] is None
    assert results["metrics"]["identical_fraction"] == 1
    assert f"No speed-up is given. {finding['message']}" in " ".join(capsys.readouterr().out.split())
    assert "No speed-up is given." in specloop.Report(folder.path).save().read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["specloop.NGram", f"{__name__}.HonestNGram"])
def test_sides_that_were_treated_alike_have_a_speedup(run, drafter):
    results = run(*JOB, f"drafter._target_={drafter}").results
    assert [each for each in results["findings"] if each["invalidates"]] == failures(results) == []
    assert results["metrics"]["speedup"] > 0
    for side in results["treatment"].values():
        assert side["graphs"] and side["peak_concurrency"] == 2 and side["eager_share"] < 0.5


@pytest.mark.slow
def test_step_costs_are_refused_only_if_a_capture_failed():
    target, sizes = Target(tiny_model().cuda()), dict(batch_sizes=[1], nodes=2, context=100, repeats=1)
    assert measure_costs(Engine(target, drafter=NGram()), **sizes).capturable
    with pytest.raises(SpecloopError, match="the drafting steps could not be captured"):
        measure_costs(Engine(target, drafter=WaitingNGram()), **sizes)
