"""Whether the machine was busy, from scripted counters, and how many prompts would settle a verdict, by simulation."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from specloop import Engine, NGram, Sampling, Target
from specloop.evaluation import cpu_time
from specloop.evaluation.cpu_time import CpuTime, LoadMeter
from specloop.evaluation.intervals import ratio_of_rates_interval, units_to_settle
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.machine_load import describe, machine_load
from specloop.evaluation.metrics import summarise
from specloop.evaluation.rounds import Journal
from tests.evaluation.treated import treated_rounds


@pytest.fixture
def measure(monkeypatch, tmp_path):
    """Ten seconds in which the cores were `used` for so long each, and each rank ran for `own`."""

    def measured(used, *, own, threads, affinity=None, ranks=1, steal=0.0, throttled=0, smt=1):
        now = SimpleNamespace(passed=0)
        process = SimpleNamespace(
            cpu_affinity=lambda: affinity or range(len(used)),
            cpu_times=lambda: (own * now.passed, 0.0),
            cmdline=lambda: ["python"],
            parent=lambda: SimpleNamespace(children=lambda: [process] * 2),
        )

        def cpu_times(percpu):
            return [SimpleNamespace(user=each * now.passed, system=0.0, steal=steal * now.passed) for each in used]

        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        monkeypatch.setattr(psutil, "Process", lambda: process)
        monkeypatch.setattr(psutil, "cpu_times", cpu_times)
        monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: len(used) // (1 if logical else smt))
        monkeypatch.setattr(cpu_time, "time", SimpleNamespace(monotonic=lambda: 10.0 * now.passed))
        monkeypatch.setattr(cpu_time, "_THROTTLING", [(tmp_path / "cpu.stat", "throttled_usec", 1e-6)])
        meter = LoadMeter(threads)
        start = meter.read()
        now.passed = 1
        (tmp_path / "cpu.stat").write_text(f"nr_periods 3\nthrottled_usec {throttled}\n")
        return machine_load([meter.since(start)])

    return measured


@pytest.mark.parametrize(
    ("used", "options", "lost"),
    [
        pytest.param([10, 10], dict(own=20, threads=2), 0, id="alone"),
        pytest.param([10, 10], dict(own=15, threads=2), 0.25, id="crowded"),
        pytest.param([10, 10, 10, 5], dict(own=20, threads=2), 0, id="others on spare cores"),
        pytest.param([10, 10, 10, 5], dict(own=20, threads=2, smt=2), 0.75, id="others on our hyperthreads"),
        pytest.param([10, 10, 10, 10], dict(own=20, threads=4, affinity=[0, 1]), 0, id="others on other cores"),
        pytest.param([10, 10], dict(own=10, threads=1, ranks=2), 0, id="our own rank"),
        pytest.param([8, 8], dict(own=16, threads=2, steal=2), 0.2, id="steal"),
        pytest.param([5, 5], dict(own=10, threads=2, throttled=10**7), 0.5, id="quota"),
        pytest.param([10, 10], dict(own=15, threads=2, affinity=[40, 41]), 0.25, id="renumbered cores"),
    ],
)
def test_the_share_of_cpu_time_that_was_lost(measure, used, options, lost):
    load = measure(used, **options)
    assert load.lost == pytest.approx(lost) and load.busy == (lost > 0)


def test_counters_that_stand_still_and_short_runs_tell_nothing(measure):
    assert measure([0, 0], own=20, threads=2) is None
    assert machine_load([CpuTime(1, 2, 0, 1, 1, 0, 0), None]) is None


def test_a_short_burst_makes_the_machine_busy_and_the_counters_jitter_does_not():
    quiet = [CpuTime(1, 2, 0, 2, jitter, 0, 0) for jitter in [0.04, -0.04] * 28]
    assert not machine_load(quiet).busy
    load = machine_load([*quiet, CpuTime(4, 8, 0, 5, 3, 0, 0)])
    assert load.lost == pytest.approx(3 / 120) and load.disturbed == pytest.approx(4 / 60)
    assert describe(load) == "The machine was busy for 7% of the timed seconds."


@pytest.mark.parametrize("others", [0.0, 1.0])
def test_a_clear_verdict_from_a_busy_machine_has_a_finding(others):
    results = summarise([replace(each, cpu_time=CpuTime(2, 4, 0, 3, others, 0, 0)) for each in treated_rounds()])
    assert results["machine_load"]["others"] == others / 4 and results["intervals"]["speedup"][0] > 1
    assert ("busy_machine" in [finding["code"] for finding in results["findings"]]) == bool(others)


def test_a_round_is_measured_and_journalled_and_has_no_full_collection(tmp_path):
    thresholds, usual = [], gc.get_threshold()

    class Watching(NGram):
        def propose(self, *arguments, **options):
            thresholds.append(gc.get_threshold())
            return super().propose(*arguments, **options)

    engine = Engine(Target.from_pretrained("tiny"), drafter=Watching())
    evaluation = LiveEvaluation(engine, ["abab"], max_new_tokens=4, sampling=Sampling())
    (round,) = evaluation.rounds(Journal(tmp_path / "journal", "job"))
    assert round.cpu_time.seconds >= sum(round.speculative.seconds.values()) + sum(round.baseline.seconds.values())
    assert Journal(tmp_path / "journal", "job").finished[0].cpu_time == round.cpu_time
    assert max(each[2] for each in thresholds) > 10**9 and gc.get_threshold() == usual


def simulated_run(rng, prompts, speedup):
    """Each prompt has a gain of its own, and each timing has noise. The ratio of the mean times is `speedup`."""
    plain = rng.lognormal(0, 0.1, prompts)
    ours = rng.lognormal(-(0.25**2) / 2, 0.25, prompts) / speedup * plain
    ones = np.ones(prompts)
    return plain.sum() / ours.sum(), ratio_of_rates_interval(np.stack([ones, ours, ones, plain], 1))


@pytest.mark.parametrize("speedup", [1.08, 0.9])
def test_the_estimated_prompts_settle_about_four_runs_in_five(speedup):
    """The estimate takes the measured speed-up for the truth, so each second run is drawn with that speed-up."""
    rng, settled = np.random.default_rng(0), []
    while len(settled) < 100:
        measured, interval = simulated_run(rng, 18, speedup)
        if interval[0] <= 1 <= interval[1] and (needed := units_to_settle(measured, interval, 18, most=300)):
            low, high = simulated_run(rng, needed, measured)[1]
            settled.append(low > 1 if measured > 1 else high < 1)
    assert 0.7 <= np.mean(settled) <= 0.93


def test_equal_speeds_are_never_settled():
    assert units_to_settle(1.0, [0.9, 1.1], 18, most=2000) is None
