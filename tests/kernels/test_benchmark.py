"""`python -m experiments.gpu` at its small size. No timing is judged."""

import json
import sys

import pytest
import torch

import specloop
from experiments.gpu import bench, command, decoding
from experiments.gpu.synthetic import SyntheticAcceptance
from specloop_kernels.backend import HAS_TRITON
from tests.models import static, tiny_target

needs_cpu_triton = pytest.mark.skipif(not HAS_TRITON or torch.cuda.is_available(), reason="for Triton without a GPU")


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu", "--output", str(tmp_path / "gpu.json"), *arguments])
        command.main()
        return json.loads((tmp_path / "gpu.json").read_text())

    return run


@needs_cpu_triton
@pytest.mark.slow
def test_a_cpu_runs_it_and_claims_no_goal(run, capsys):
    results = run()
    assert list(results["sections"]) == ["verification", "attention", "prefill", "decoding", "ops", "recurrent"]
    assert [(goal["measured"], goal["met"]) for goal in results["goals"]] == [(None, None)] * 7
    assert {row["equal verdicts"] for row in results["sections"]["verification"]["rows"]} == {"2 of 2"}
    steps = results["sections"]["decoding"]["rows"]
    assert [(row["graphs"], row["plain, ms"] is None) for row in steps] == [("on", True)] * 2 + [("off", False)] * 2
    printed = capsys.readouterr().out
    assert "not measured" in printed and "SYNTHETIC" in printed


@needs_cpu_triton
def test_goals_follow_from_the_times(run, monkeypatch):
    """A clock by which the copy takes 1 ns, each kernel 1 µs and each twin 6 µs."""
    times = iter([1e-9, *[1e-6, 6e-6] * 3])
    monkeypatch.setattr(bench.Bench, "seconds", lambda self, *calls: next(times))
    results = run("--sections", "verification")
    share = (2 * 4 * 512 * 4 / 1e-6) / (2 * 4 / 1e-9)
    assert [goal["measured"] for goal in results["goals"]] == pytest.approx([share, share, 6])
    assert [goal["met"] for goal in results["goals"]] == [True] * 3
    assert bench.Goal("", 1.3, 1.4, at_most=True).met is False


@needs_cpu_triton
def test_a_failed_section_loses_no_other(run, monkeypatch, tmp_path):
    monkeypatch.setitem(command.SECTIONS, "ops", lambda bench: 1 / 0)
    with pytest.raises(SystemExit, match="Section ops: ZeroDivisionError"):
        run("--sections", "ops", "attention")
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert (list(results["unfinished"]), list(results["sections"])) == (["ops"], ["attention"])


@pytest.mark.parametrize("accepted", [0, 2, 4])
def test_acceptance_is_as_set(accepted):
    parts = dict(drafter=specloop.Eagle3(load_format="dummy"), verifier=SyntheticAcceptance(accepted))
    engine = static(specloop.Engine(tiny_target(), tree=specloop.Chain(depth=4), **parts))
    (output,) = engine.generate([[1, 2, 3]], max_new_tokens=6 + accepted + 1)
    assert output.accepted_per_step[:2] == [accepted] * 2
    assert output.proposed_per_step[:2] == [4, 4]


def test_a_step_is_not_timed_unless_it_gives_what_was_set():
    with pytest.raises(RuntimeError, match="each step should give 2 tokens"):
        decoding.step_seconds(specloop.Engine(tiny_target()), [1], steps=1, emitted=2)
