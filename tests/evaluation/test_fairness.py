"""When the two sides count as treated alike, and what the results then hold."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from specloop import Engine, NGram, Sampling, Target
from specloop.data import Prompt
from specloop.evaluation import conditions
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.metrics import summarise
from specloop.evaluation.rounds import Journal, Round
from tests.evaluation.treated import STARVED, treated_round, treated_rounds

LOOPS = ("loops", None)
WAITED = dict(waited_for_memory=True)
FAILED = dict(capture_failure="a host read")
PLAIN_ALL_EAGER, METHOD_ALL_EAGER = dict(eager_launches=13), dict(eager_launches=5)


def speedups(value, path=""):
    """Whatever is called a speed-up, at any depth."""
    if isinstance(value, dict):
        return {name: each for key in value for name, each in speedups(value[key], f"{path}/{key}").items()}
    return {path: value} if "speedup" in path else {}


@pytest.mark.parametrize(
    ("method", "baseline", "codes"),
    [
        ({}, STARVED, ["unequal_memory"]),
        (STARVED, {}, ["unequal_memory"]),
        (WAITED, STARVED | {"kv_tokens": 450}, ["unequal_memory"]),  # more tokens, but it was owed yet more
        ({}, FAILED | PLAIN_ALL_EAGER, ["unequal_capture"]),
        (FAILED, {}, ["unequal_capture"]),
        (FAILED | METHOD_ALL_EAGER, FAILED, ["unequal_capture"]),
        ({}, {"graphs": False} | PLAIN_ALL_EAGER, ["unequal_graphs"]),
        ({"graphs": False} | METHOD_ALL_EAGER, {}, ["unequal_graphs"]),
        ({}, {"overlap": False}, ["unequal_overlap"]),
        ({"overlap": False}, STARVED, ["unequal_memory", "unequal_overlap"]),
        ({}, {"eager_launches": 2}, ["eager_baseline"]),  # 11 replays cannot have emitted 12 tokens
        ({"eager_launches": 0}, {}, ["eager_baseline"]),  # the prefill
    ],
)
def test_one_round_with_unlike_sides_takes_every_speedup(method, baseline, codes):
    alike, results = summarise(treated_rounds()), summarise(treated_rounds(method=method, baseline=baseline))
    assert [(each["code"], each["invalidates"]) for each in results["findings"]] == [
        *((c, "speedup") for c in codes),
        LOOPS,
    ]
    # Three figures and their intervals for the whole, two categories, two tasks, the first turns, one context
    # length, and the turns without loops.
    # A category and a task have too few prompts for their intervals.
    assert len(speedups(alike)) == 6 * 8 and list(speedups(alike).values()).count(None) == 3 * 4
    assert results.pop("null_reasons") == {"spec_bench_speedup": ", ".join(codes).replace("_", " ")}
    assert speedups(results) == dict.fromkeys(speedups(alike))
    for key in ("acceptance_length", "tokens_per_second", "baseline_tokens_per_second"):
        assert (results["metrics"][key], results["intervals"][key]) == (alike["metrics"][key], alike["intervals"][key])


@pytest.mark.parametrize(
    ("method", "baseline", "codes"),
    [
        ({}, {}, []),
        ({}, STARVED | {"waited_for_memory": False}, []),  # less memory, but enough
        ({}, WAITED, []),
        (WAITED, STARVED | {"kv_tokens": 400}, []),  # max_kv_tokens
        (WAITED, {}, ["speculation_takes_memory"]),
        (WAITED, WAITED, ["speculation_takes_memory"]),
        (METHOD_ALL_EAGER, {}, []),  # the method's own cost
        (FAILED | METHOD_ALL_EAGER, FAILED | PLAIN_ALL_EAGER, []),
        ({}, {"launches": 20, "eager_launches": 8}, []),  # a larger share, but of prefill alone
    ],
)
def test_the_methods_own_costs_leave_the_speedup(method, baseline, codes):
    results = summarise(treated_rounds(method=method, baseline=baseline))
    assert [(each["code"], each["invalidates"]) for each in results["findings"]] == [
        *((code, None) for code in codes),
        LOOPS,
    ]
    assert (results["metrics"]["speedup"], results["metrics"]["decode_speedup"]) == (2.5, 4)


def test_rounds_on_other_budgets_are_alike_if_each_gave_both_sides_the_same():
    small = treated_round(1, method={"kv_budget": 3000, "kv_tokens": 200}, baseline=STARVED)
    assert summarise([treated_round(0), small])["metrics"]["speedup"] == 2.5


def test_a_sides_record_over_its_rounds():
    second = dict(peak_concurrency=3, launches=7, eager_launches=4, capture_failure="why", **STARVED)
    results = summarise([treated_round(0), treated_round(1, baseline=second), treated_round(2, baseline=FAILED)])
    assert results["treatment"]["baseline"] == {
        **second,
        **dict(launches=33, eager_launches=6, eager_share=6 / 33, graphs=True, overlap=True),
    }
    ours = results["treatment"]["speculative"]
    assert (ours["peak_concurrency"], ours["eager_share"], ours["waited_for_memory"]) == (1, 0.2, False)


def test_a_side_that_was_not_timed_has_no_record():
    round = treated_round(method=STARVED)
    results = summarise([Round(round.turns, round.speculative)])
    assert (list(results["treatment"]), results["findings"]) == (["speculative"], [])


def test_a_category_named_speedup_keeps_its_other_figures():
    results = summarise([treated_round(baseline=STARVED, category="speedup")])
    assert [results["by_category"]["speedup"][key] for key in ("acceptance_length", "speedup")] == [3, None]


def test_the_journal_keeps_the_treatment(tmp_path):
    rounds, journal = treated_rounds(baseline=STARVED | FAILED), Journal(tmp_path / "journal", "job")
    for round in rounds:
        journal.add(round)
    assert Journal(tmp_path / "journal", "job").finished == rounds


@pytest.mark.parametrize("graphs", [False, True])
def test_a_released_journals_rounds_give_a_speedup_only_without_graphs(tmp_path, graphs):
    path = Path(shutil.copy(Path(__file__).parent / "fixtures/format_1/rounds.journal", tmp_path))
    rounds = [*Journal(path, "946ac653b4991c95813e5270").finished, treated_round(2)]
    config = SimpleNamespace(graphs=graphs, backend="torch")
    engine = SimpleNamespace(config=config, target=SimpleNamespace(device=torch.device("cpu")))
    results = summarise(rounds, conditions.timing_findings(engine, rounds))
    (finding,) = results["findings"]
    assert finding["code"] == "unrecorded_treatment" and "timed 2 of the rounds" in finding["message"]
    assert (results["metrics"]["speedup"] is None) == graphs
    assert results["treatment"]["baseline"]["launches"] == 13


@pytest.mark.parametrize(("max_kv_tokens", "peak"), [(None, 3), (30, 2)])
def test_real_engines_on_a_cpu(max_kv_tokens, peak):
    engine = Engine(Target.from_pretrained("tiny"), drafter=NGram(), batch_size=3, max_kv_tokens=max_kv_tokens)
    prompts = [Prompt(index, "all", (f"ab ab{index}",), chat=False) for index in range(5)]
    results = summarise(list(LiveEvaluation(engine, prompts, max_new_tokens=6, sampling=Sampling())))
    json.dumps(results["treatment"], allow_nan=False)
    for side in ("speculative", "baseline"):
        found = results["treatment"][side]
        assert (found["peak_concurrency"], found["eager_share"], found["waited_for_memory"]) == (peak, 1, peak < 3)
    assert results["findings"] == [] and results["metrics"]["speedup"] > 0
