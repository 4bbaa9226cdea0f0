"""The benchmark's sections at their small size. No time is judged. test_command.py runs them all."""

import os
import re
from pathlib import Path

import pytest
import torch

import specloop
from experiments.gpu import checks, decoding, job, ops, pairs, suites, verification
from experiments.gpu.bench import Bench
from experiments.gpu.findings import Section, Unavailable
from experiments.gpu.sizes import SIZES
from experiments.gpu.synthetic import SyntheticAcceptance
from specloop.engine import Treatment
from tests.benchmark.tools import stand_in_sanitizer
from tests.models import tiny_target

SMALL = SIZES["small"]


@pytest.fixture
def bench(tmp_path):
    torch.manual_seed(0)
    return Bench(SMALL, "simulated", repeats=1, accepted=2, scratch=tmp_path)


def collect(findings, section=None):
    section = section or Section()
    for finding in findings:
        section.add(finding)
    return section


def test_every_timed_op_is_one_that_the_engine_uses(tmp_path):
    source = "\n".join(path.read_text() for path in Path(specloop.__file__).parent.rglob("*.py"))
    used = set(re.findall(r"(?<![`\w])\w+", source))  # a docstring's mention, in backticks, is no use
    timed = {call.func.__name__ for call in ops.op_calls(Bench(SMALL, "cpu", 1, 2, tmp_path), 1).values()}
    assert len(timed) > 15 and timed <= used


def test_the_weights_of_a_step_are_those_of_transformers_model(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = SIZES["8b"].model._replace(layers=3)
    with torch.device("meta"):
        folder = Bench(SMALL, "cpu", 1, 2, tmp_path).model_folder(shape)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    matrices = [layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    assert shape.dense_weights == sum(matrices)


@pytest.mark.parametrize("accepted", [0, 2, 4])
def test_acceptance_is_as_set(accepted):
    parts = dict(drafter=specloop.Eagle3(load_format="dummy"), verifier=SyntheticAcceptance(accepted))
    engine = specloop.Engine(tiny_target(), tree=specloop.Chain(depth=4), **parts)
    (output,) = engine.generate([[1, 2, 3]], max_new_tokens=6 + accepted + 1)
    assert output.accepted_per_step[:2] == [accepted] * 2
    assert output.proposed_per_step[:2] == [4, 4]


@pytest.mark.parametrize(("emitted", "settings"), [(2, {}), (1, {"max_kv_tokens": 20})], ids=["tokens", "batch"])
def test_a_step_is_not_timed_unless_the_whole_batch_gives_what_was_set(emitted, settings):
    side = pairs.Side(specloop.Engine(tiny_target(), batch_size=2, **settings), emitted)
    with pytest.raises(RuntimeError, match=f"each step should give 2 × {emitted} tokens"):
        pairs.step_seconds(side, [[1], [2]], steps=2)


def test_early_requests_last_until_the_last_prompt_is_read(tmp_path):
    bench = Bench(SMALL, "cpu", 1, 4, tmp_path)
    with pairs.engine_pair(bench, bench.target, batch_size=4, max_num_tokens=40) as sides:
        for side in sides:
            assert len(list(pairs.whole_steps(side, bench.prompts([3, 90, 90, 90]), 5))) == 5


@pytest.mark.parametrize("fault", [{"capture_failure": "a wait"}, {"waited_for_memory": True}, {"eager_launches": 1}])
def test_sides_that_were_not_treated_alike_have_no_ratio(fault):
    assert pairs._ratio_cell([1.0, 1.2, 1.3], Treatment(), Treatment()) == "1.20 (1.00 to 1.30)"
    assert pairs._ratio_cell([1.0], Treatment(), Treatment(**fault)).startswith("none, since")


def test_figures_follow_from_the_times(monkeypatch, tmp_path):
    """A clock by which the pass over memory takes 1 ns, each kernel 1 µs and each twin 6 µs."""
    pytest.importorskip("triton")
    monkeypatch.setattr(Bench, "seconds", lambda self, *sides: [1e-9] if len(sides) == 1 else [1e-6, 6e-6])
    figures = collect(verification.measure_verification(Bench(SMALL, "cpu", 1, 2, tmp_path))).figures
    share = (2 * 4 * 512 * 4 / 1e-6) / (2 * 2**12 * 4 / 1e-9)
    assert figures == pytest.approx({"GREEDY_SHARE": share, "SAMPLED_SHARE": share, "SAMPLED_GAIN": 6})


def test_the_sides_take_turns_and_are_compared_within_each_round(tmp_path):
    bench, order = Bench(SMALL._replace(rounds=3), "cpu", 1, 2, tmp_path), []

    def seconds(side, _prompts):
        order.append(side)
        drift = (len(order) + 1) // 2
        return drift * {"a": 1, "b": 2}[side]

    assert pairs.alternate(bench, "ab", [1], seconds).ratios() == [2, 2, 2]
    assert "".join(order) == "abbaab"


@pytest.mark.simulated_gpu
def test_a_fallback_at_load_is_a_failure(bench):
    vars(bench)["target"] = bench.load(SMALL.model, matmul="torch")
    with pytest.raises(RuntimeError, match="is a fallback's: it runs modules"):
        collect(checks.check_load(bench))


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_a_fault_is_counted_and_fails_its_section(bench, monkeypatch):
    honest = specloop.Match.__call__

    def wrong(self, logits, tree, sequences, depths):
        return honest(self, logits.roll(int(logits.shape[1] > 1), dims=2), tree, sequences, depths)

    monkeypatch.setattr(specloop.Match, "__call__", wrong)
    section = Section()
    with pytest.raises(RuntimeError, match="found 2 faults"):
        collect(checks.count_false_alarms(bench), section)
    assert section.figures == {"FALSE_ALARMS": 2}


@pytest.mark.simulated_gpu
def test_fp8(bench, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")  # torchao asks for a CUDA build
    section = collect(decoding.measure_fp8(bench))
    assert "fp8 (W8A8)" in section.title
    assert [row["case"] for row in section.rows if row["plain: fp8 ÷ unquantised"] > 0] == ["fp8, 2 × 8"]


@pytest.mark.slow
def test_the_job_goes_through_train_eval_where_there_is_hydra(bench):
    section = collect(job.run_job(bench))
    (row,) = section.rows
    assert "train_eval" in section.title and "Triton" in section.execution
    assert (row["training steps"], row["outputs"]) == (1, 2)
    assert (bench.scratch / "run/drafter/model.safetensors").exists()


@pytest.mark.parametrize(
    ("outcome", "code", "message"),
    [("passed", 86, "sanitizer reported errors"), ("failed", 1, "1 failed"), ("skipped", 0, "0 passed")],
)
def test_the_sanitizer_fails_unless_tests_passed_cleanly(bench, monkeypatch, outcome, code, message):
    entry = f'{{"test": "a.py::b", "outcome": "{outcome}", "detail": "E  the cause"}}'
    stand_in_sanitizer(bench.scratch, f"echo '{entry}' > '{bench.scratch}/sanitizer.jsonl'; exit {code}")
    monkeypatch.setenv("PATH", str(bench.scratch), prepend=os.pathsep)
    section = Section()
    with pytest.raises(RuntimeError, match=message):
        collect(suites.run_sanitizer(bench), section)
    assert f"1 {outcome}" in section.rows[0]["outcome"]
    assert ({"test": "`a.py::b`", "outcome": "failed: the cause"} in section.rows) == (outcome == "failed")


def test_a_missing_sanitizer_is_no_failure(bench, monkeypatch):
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(bench.scratch))
    with pytest.raises(Unavailable):
        collect(suites.run_sanitizer(bench))
