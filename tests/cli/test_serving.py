"""Policies, latency and profiling from the command line."""

import json
from itertools import pairwise
from statistics import fmean, median

import pytest

from specloop import Engine, Target
from specloop.evaluation.schedule import arriving


@pytest.mark.parametrize(
    "override", ["policy=adaptive", "policy=schedule", "policy=acceptance_gate", "engine.max_concurrency=0"]
)
@pytest.mark.sample(2)
def test_a_policy_keeps_the_tokens_and_the_run_says_what_it_did(run, override):
    folder = run(override, "engine.overlap=true")
    proposed = [count for row in folder.outputs for count in row["proposed_per_step"]]
    assert folder.results["metrics"]["identical_fraction"] == 1
    note = f"Under the policy, {proposed.count(0)} of {len(proposed)} steps had no draft."
    assert (note in folder.results["notes"]) == (0 in proposed)


def test_latency_is_over_requests_at_an_arrival_rate(run):
    folder = run("eval.arrival_rate=50", "data.limit=5", "engine.batch_size=2")
    metrics = folder.results["metrics"]
    for name in ("time_to_first_token", "time_per_token"):
        times = sorted(row[name] for row in folder.outputs)
        assert metrics[f"{name}_median"] == pytest.approx(median(times))
        assert metrics[f"{name}_p99"] == pytest.approx(times[3] + 0.96 * (times[4] - times[3]))
        assert metrics[f"baseline_{name}_median"] > 0
    assert len(folder.results["rounds"]) == 1


def test_arrivals_are_a_seeded_poisson_process():
    requests = Engine(Target.from_pretrained("tiny")).make_requests([[1]] * 4000, max_new_tokens=1)
    times = [request.arrival for request in arriving(requests, 8, seed=1)]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert fmean(gaps) == pytest.approx(1 / 8, rel=0.05) and median(gaps) == pytest.approx(0.693 / 8, rel=0.08)
    assert arriving(requests, 8, seed=1)[9].arrival == times[9] != arriving(requests, 8, seed=2)[9].arrival


def test_profile_writes_a_trace_with_named_phases(run):
    events = json.loads((run("profile=true").path / "trace.json").read_text())["traceEvents"]
    phases = {"step", "prompt", "draft", "verify", "commit", "read"}
    assert {f"specloop/{phase}" for phase in phases} <= {event["name"] for event in events}


@pytest.mark.parametrize("override", ["profile=true", "eval.arrival_rate=2", "policy=adaptive"])
def test_replay_refuses_what_needs_a_clock(refusal, override):
    assert "eval.mode=live" in refusal("eval.mode=replay", override)
