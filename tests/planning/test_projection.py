"""Projections for named GPUs: the shapes that are priced, the answers, and what is refused."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

import specloop
from examples.medusa import Medusa
from specloop.compat import aiconfigurator
from specloop.errors import SpecloopError
from specloop.evaluation import Rollout
from specloop.planning import plot_projections, project
from specloop.planning.__main__ import main
from specloop.planning.projection.calibration import stored_calibration
from specloop.planning.projection.deployment import Deployment
from specloop.planning.projection.models import read_model
from specloop.planning.projection.named import NAMES
from specloop.planning.projection.operators import Attention, Matmul
from specloop.planning.projection.tracing import trace
from specloop.planning.validation import validate

pytest.importorskip("aiconfigurator_core")

QWEN = "Qwen/Qwen3-8B"
B200 = dict(device="b200_sxm", engine="sglang")
SMALL = dict(
    model_type="llama",
    hidden_size=64,
    intermediate_size=160,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=300,
)


def folder_with(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def multiplications(kernels):
    return sum(n * op.tokens * op.inputs * op.outputs for op, n in kernels.items() if isinstance(op, Matmul))


def codes(projection):
    return {finding.code for finding in projection.findings}


def test_a_pass_has_the_matmuls_and_weights_of_transformers_model(tmp_path):
    sizes = read_model(folder_with(tmp_path, SMALL))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 5, dtype=torch.int64))
    assert 2 * multiplications(sizes.kernels(5, scored=5)) == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert sizes.weight_bytes == 2 * sum(weight.numel() for weight in model.parameters() if weight.ndim > 1)


@pytest.mark.parametrize("name, gpus", [(QWEN, 1), ("Qwen/Qwen3-32B", 4), ("Qwen/Qwen3-30B-A3B", 1)])
@pytest.mark.slow
def test_a_plain_step_has_the_matmul_and_expert_times_of_the_packages_own_model(name, gpus):
    from aiconfigurator_core.sdk import EngineHandle

    theirs = EngineHandle.compile(name, "b200_sxm", "sglang", tp_size=gpus).decode_step_per_op(16, 500, 2)
    expected = sum(ms for op, ms, *_ in theirs if op.endswith(("gemm", "_moe", "_ar_1", "_ar_2")))
    kernels = read_model(name).kernels(1, scored=1)
    heavy = {op: n for op, n in kernels.items() if hasattr(op, "precision")}
    assert Deployment(**B200, gpus=gpus).milliseconds(heavy, 16, 500) == pytest.approx(expected, rel=0.02)


def test_a_users_module_is_traced_at_the_models_size_and_left_alone():
    drafter = Medusa()
    work = trace(drafter, read_model(QWEN), specloop.Chain(3))
    assert multiplications(work.step) == 3 * (4096 * 4096 + 4096 * 151936)
    assert not drafter.taps and not list(drafter.parameters()) and drafter.needs_training


def test_eagle3_reads_the_accepted_tokens_and_then_each_level():
    work = trace(specloop.Eagle3(), read_model(QWEN), specloop.DynamicTree(nodes=12, depth=3, top_k=5))
    width = 4096
    layer = 2 * width * 6144 + width * width + 3 * width * 12288
    read, expanded = 4, 2 * 5
    expected = read * 3 * width * width + (read + expanded) * layer + (1 + expanded) * width * 32000
    assert (multiplications(work.step), work.passes) == (expected, 3)
    assert all(op.window is None for op in work.step if isinstance(op, Attention))
    assert multiplications(work.prefill(1000)) == pytest.approx(1000 * (3 * width * width + layer))


def test_a_gemma4_assistant_attends_to_the_targets_cache_and_has_no_prefill():
    work = trace(specloop.Gemma4Assistant(layers=2), read_model(QWEN), specloop.Chain(3))
    width = 4096
    layer = 2 * width * width + 3 * width * 2 * width
    level = 2 * width * width + 2 * layer + width * width + width * 32000
    assert (multiplications(work.step), work.passes) == (3 * level, 3)
    assert {op: n for op, n in work.step.items() if isinstance(op, Attention)} == {Attention(4, 8, 8, 128): 6}
    assert not work.prompt


def test_a_trace_needs_none_of_the_hosts_memory(monkeypatch):
    monkeypatch.setattr("specloop.core.memory._host_memory", lambda: (0, 0))
    assert trace(specloop.DFlash(layers=1), read_model(QWEN), specloop.Chain(3)).step


def test_a_draft_model_is_priced_from_its_config():
    small = read_model("Qwen/Qwen3-0.6B")
    work = trace(specloop.DraftModel(small.name), read_model(QWEN), specloop.Chain(2))
    assert work.step == small.kernels(3, scored=1) + small.kernels(1, scored=1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sample(3)
def test_every_built_in_drafter_is_priced(name):
    found = project(QWEN, **B200, drafter=name, depth=3)
    is_lookup = name in ("ngram", "suffix", "token_recycling")
    assert (found.predicted_draft_kernels_ms == 0) == is_lookup
    assert ("host_time_not_counted" in codes(found)) == is_lookup
    runs_in_sglang = name in ("ngram", "eagle3", "dflash", "dflash2", "dspark")
    assert ("engine_lacks_drafter" not in codes(found)) == runs_in_sglang
    assert found.break_even_acceptance_length > 1 and found.drafter == name


def test_a_drafter_with_a_window_costs_the_same_at_any_longer_context():
    def cost(prompt_tokens, **options):
        drafter = specloop.DraftModel("Qwen/Qwen3-0.6B", **options)
        found = project(QWEN, **B200, drafter=drafter, depth=2, batch_size=32, prompt_tokens=prompt_tokens)
        return found.predicted_draft_kernels_ms

    assert cost(1000, window=256) == cost(16000, window=256) < cost(16000) / 2


def test_a_draft_model_with_another_tokenizer_says_what_is_left_out():
    drafter = specloop.DraftModel("Qwen/Qwen3-0.6B")
    assert "host_time_not_counted" in codes(project("meta-llama/Llama-3.1-8B", **B200, drafter=drafter, depth=1))
    assert "host_time_not_counted" not in codes(project(QWEN, **B200, drafter=drafter, depth=1))


def test_merged_drafters_cost_what_both_do():
    def cost(drafter):
        return project(QWEN, **B200, drafter=drafter, depth=2).predicted_draft_kernels_ms

    both = specloop.Merged(Medusa(), specloop.LayerSkip())
    assert cost(both) == pytest.approx(cost(Medusa()) + cost(specloop.LayerSkip()))


def test_the_break_even_length_gives_a_speedup_of_one():
    setup = dict(**B200, drafter="dflash", layers=5, nodes=16, batch_size=16, overlap=False)
    without = project(QWEN, **setup)
    assert without.predicted_speedup is None and without.predicted_tokens_per_second is None
    even = project(QWEN, **setup, acceptance_length=without.break_even_acceptance_length)
    assert even.predicted_speedup == pytest.approx(1)
    assert even.predicted_tokens_per_second == pytest.approx(even.predicted_baseline_tokens_per_second)


def test_context_prefill_and_experts_count():
    def found(model=QWEN, **options):
        return project(model, **B200, drafter="ngram", acceptance_length=2, **{"nodes": 8} | options)

    short, long = found(batch_size=32), found(batch_size=32, prompt_tokens=8000)
    assert long.predicted_plain_step_ms > 2 * short.predicted_plain_step_ms
    assert 1 < found(prompt_tokens=8000, new_tokens=4).predicted_speedup < 1.1 < found().predicted_speedup
    assert found("Qwen/Qwen3-30B-A3B").break_even_acceptance_length > 1.3 * found().break_even_acceptance_length
    assert found(quantization="fp8").predicted_plain_step_ms < found().predicted_plain_step_ms

    one, many = (Deployment(**B200).kernel_milliseconds(Attention(n, 32, 8, 128), 32, 8000) for n in (1, 60))
    assert 1.2 * one < many < 10 * one


@pytest.mark.parametrize(
    "stated, precision",
    [
        (dict(quant_method="fp8", activation_scheme="dynamic"), "fp8"),
        (dict(quant_method="fp8", activation_scheme="static"), "fp8_static"),
        (dict(quant_method="modelopt", quant_algo="FP8"), "fp8_static"),
        (dict(quant_method="fp8", weight_block_size=[128, 128]), "fp8_block"),
    ],
)
def test_fp8_is_priced_with_the_scaling_that_the_config_states(tmp_path, stated, precision):
    assert read_model(folder_with(tmp_path, SMALL | dict(quantization_config=stated))).precision == precision


@pytest.mark.slow
def test_a_table_that_timed_launches_does_not_make_block_fp8_twice_as_slow_as_16_bits():
    tables = Deployment("h200_sxm", "vllm").tables
    assert tables.matmul(4, 2048, 8192, "fp8_block") < 1.5 * tables.matmul(4, 2048, 8192, "bfloat16")


def test_a_count_of_kv_heads_that_was_not_measured_lies_between_those_that_were():
    times = [Deployment(**B200).kernel_milliseconds(Attention(1, 3 * n, n, 64), 32, 4000) for n in (2, 3, 4)]
    assert times[0] < times[1] < times[2]


def test_the_fitted_overheads_give_a_published_speedup():
    """Chen, Liang and Liu, table 5."""
    model, tree = "meta-llama/Llama-3.1-8B-Instruct", dict(nodes=10, depth=7, top_k=10)
    found = project(model, **B200, overlap=False, batch_size=8, drafter="eagle3", **tree, acceptance_length=3.49)
    assert found.predicted_speedup == pytest.approx(1.4, rel=0.1)
    assert found.predicted_baseline_tokens_per_second == pytest.approx(1739, rel=0.1)
    assert codes(found) == {"validated_error"} and found.validation.points == 10


def test_it_says_what_is_not_validated_and_what_the_engine_cannot_run():
    tree = specloop.StaticTree([[0], [1]])
    found = project(QWEN, device="a100_sxm", engine="vllm", drafter=Medusa(), tree=tree)
    assert codes(found) == {"not_validated", "engine_lacks_drafter", "engine_lacks_tree"} and found.validation is None
    assert "format 1" in str(found) and json.loads(json.dumps(found.as_json()))["format"] == 1
    large = project(QWEN, **B200, drafter="dflash", nodes=16, batch_size=64)
    assert codes(large) == {"validated_error", "beyond_validation"}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL)).save_pretrained(folder)
    return specloop.Target.from_pretrained(folder)


def test_a_replay_gives_a_speedup_only_for_its_own_model(target, tmp_path):
    rollout = Rollout(target, [[5, 6, 7, 5, 6], [9, 8, 9]], max_new_tokens=40, cache_dir=tmp_path)
    outputs = rollout.replay(specloop.Engine(target, drafter=specloop.NGram(), tree=specloop.Chain(15)))
    emitted = [count for output in outputs for count in output.emitted_per_step]
    setup = dict(**B200, drafter="ngram", depth=15, batch_size=64)

    own = project(target.name, **setup, rollout=rollout)
    assert own.acceptance_length == pytest.approx(sum(emitted) / len(emitted))
    assert own.predicted_speedup > 0 and own.prompt_tokens == 4
    other = project(QWEN, **setup, rollout=rollout)
    assert other.predicted_speedup is None and "acceptance_of_another_model" in codes(other)
    full = project(QWEN, **setup, prompt_tokens=4, new_tokens=40)
    assert other.predicted_speculative_step_ms < 0.9 * full.predicted_speculative_step_ms


@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark", "dflash2", "mtp", "gemma4_assistant"])
@pytest.mark.sample(1)
def test_a_checkpoint_costs_what_its_head_did_and_only_for_its_own_model(name, target, tmp_path):
    head = NAMES[name](load_format="dummy", vocab_size=100)
    specloop.Engine(target, drafter=head)
    head.save(tmp_path)
    loaded = NAMES[name](checkpoint=tmp_path)
    assert project(target.name, **B200, drafter=loaded) == project(target.name, **B200, drafter=head)
    trimmed = trace(NAMES[name](checkpoint=tmp_path, vocab_size=50), read_model(target.name), None)
    outputs = 50 + 64 if name == "gemma4_assistant" else 50  # its `post_projection` is fused with its `lm_head`
    assert any(op.outputs == outputs for op in trimmed.step if isinstance(op, Matmul))
    with pytest.raises(SpecloopError, match="cannot be traced at the size of Qwen/Qwen3-8B"):
        project(QWEN, **B200, drafter=loaded)
    assert project(QWEN, **B200, drafter=head) == project(QWEN, **B200, drafter=NAMES[name](vocab_size=100))


def test_a_module_that_was_sized_for_another_target_is_refused(target):
    sized = Medusa()
    sized.attach(target, specloop.Chain(4))
    with pytest.raises(SpecloopError, match="sized for another target"):
        project(QWEN, **B200, drafter=sized)


class Reading(specloop.Drafter):
    on_host = True

    def __init__(self):
        self.layer = nn.Linear(16, 16)

    def propose(self, sequences, budget):
        return sequences.history(0)


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(device="h100"), "one of .*h100_sxm"),
        (dict(engine="tgi"), "one of sglang, trtllm, vllm"),
        (dict(drafter="eagle"), "one of eagle3, .*dflash"),
        (dict(drafter=Reading()), "read no tensor's values"),
        (dict(model="openai/gpt-oss-20b"), "one of llama, .*got 'gpt_oss'"),
        (dict(model="nvidia/Qwen3-235B-A22B-NVFP4"), "quantised by NVFP4"),
        (dict(model="Qwen/Qwen3-235B-A22B"), "do not fit on 1 b200_sxm"),
        (dict(model="./no/such/folder"), "Give a folder that holds"),
        (dict(tensor_parallel=3), r"one of \[1, 2, 4, 8\]"),
        (dict(batch_size=0), "at least 1"),
        (dict(batch_size=512, prompt_tokens=30000), "needs a KV cache"),
        (dict(depth=3, acceptance_length=4.5), "from 1 to 4"),
        (dict(depth=3, nodes=10), "give top_k"),
        (dict(layers=2), "leave it unset"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(SpecloopError, match=message):
        project(**dict(model=QWEN, **B200, drafter="ngram") | changes)


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(hidden_size=None), "hidden_size in the config.json"),
        (dict(model_type="mistral", sliding_window=4096), "sliding-window"),
        (dict(model_type="mixtral", num_local_experts=5, num_experts_per_tok=3), "no measurement of 3 of 5"),
    ],
)
def test_a_config_is_never_guessed_at(tmp_path, changes, message):
    with pytest.raises(SpecloopError, match=message):
        project(folder_with(tmp_path, SMALL | changes), **B200, drafter="ngram")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(aiconfigurator, "find_spec", lambda name: None)
    with pytest.raises(SpecloopError, match=r"specloop\[projection\]"):
        project(QWEN, **B200, drafter="ngram")


def test_the_plot_has_a_curve_for_each_device():
    setup = dict(engine="sglang", drafter="ngram", acceptance_length=2)
    found = [project(QWEN, device=d, batch_size=size, **setup) for d in ("b200_sxm", "h100_sxm") for size in (8, 1)]
    validated, unvalidated, _ = plot_projections(found).axes[1].lines
    assert validated.get_xydata().tolist() == [[1, found[1].predicted_speedup], [8, found[0].predicted_speedup]]
    assert "not validated" in unvalidated.get_label()


@pytest.fixture
def run(tmp_path, monkeypatch, own_root_logger):
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)

    def command(*overrides):
        places = [f"hydra.run.dir='{tmp_path / 'run'}'", f"cache_dir='{tmp_path / 'cache'}'"]
        monkeypatch.setattr(sys, "argv", ["planning", "planning.engine=sglang", *overrides, *places])
        main()
        return json.loads((tmp_path / "run/projection.json").read_text(), parse_constant=pytest.fail)

    return command


def test_the_command_agrees_with_python_and_ends_where_memory_does(run, tmp_path, capsys):
    given = ["drafter=eagle3", "tree.depth=3", "planning.acceptance_length=2.5", "planning.batch_sizes=[8,4096]"]
    stored = run("planning.device=b200_sxm", f"planning.model={QWEN}", *given)
    [row] = stored["projections"]
    expected = project(QWEN, **B200, drafter="eagle3", depth=3, batch_size=8, acceptance_length=2.5)
    assert (stored["format"], row["predicted_speedup"]) == (1, expected.predicted_speedup)
    assert row["findings"][-1]["code"] == "larger_batches_do_not_fit"
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].endswith(f"{expected.predicted_speedup:.2f}× at batch size 8.") and max(map(len, lines)) <= 80
    assert (tmp_path / "run/projection.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_command_follows_a_replay(run):
    given = ["planning.replay=true", "target=tiny", "data.limit=2", "data.max_new_tokens=12"]
    row = run("planning.device=[b200_sxm]", f"planning.model={QWEN}", *given)["projections"][0]
    assert row["new_tokens"] <= 12 and row["predicted_speedup"] is None


@pytest.mark.parametrize("given", [[], ["planning.device=b200_sxm", "planning.depth=3"]])
def test_the_command_refuses_a_key_that_would_do_nothing(run, given, capsys):
    with pytest.raises(SystemExit) as exit:
        run(*given)
    assert " is for a p" in f"{exit.value}{capsys.readouterr().err}"


@pytest.mark.slow
def test_the_stored_calibration_and_the_manual_are_what_validation_gives():
    validation, stored = validate(), stored_calibration()
    assert validation.calibration.overheads == pytest.approx(stored.overheads, abs=2e-4)
    assert validation.calibration.speedups == stored.speedups
    assert validation.calibration.plain_steps == stored.plain_steps
    page = (Path(__file__).parents[2] / "docs/planning.md").read_text()
    assert validation.table.partition("\n| plain time")[0] in page
    errors = [check.errors for check in stored.plain_steps]
    medians = sorted(each.median for each in errors)
    assert f"{sum(each.points for each in errors)} plain runs" in page and f"{validation.refused_runs} more" in page
    worst = max(each.worst for each in errors)
    assert f"is {medians[0]:.0%} to {medians[-1]:.0%}, and the worst error is {worst:.0%}" in page
