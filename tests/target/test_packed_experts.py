"""Stacked experts on the native kernels, against transformers' own."""

import copy

import gguf
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import specloop
from specloop.data import Prompt
from specloop.drafters.mtp.head import MTPHead
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.metrics import summarise
from specloop.evaluation.rounds import Journal
from specloop.target import Block, Target, packed_experts
from specloop.target.fingerprint import target_digest
from specloop.target.packed import block_type, unpacked
from specloop.target.packed_experts import PackedExperts, pack_experts, route_natively
from specloop_kernels import native
from specloop_kernels.native.blocks import integer_matmul
from tests.hybrids import tiny_hybrid
from tests.models import random_prompts, reference, tiny_model, tokens_of
from tests.target import gguf_files
from tests.target.test_experts import LAYERS, routed_inputs

pytestmark = pytest.mark.skipif(not native.available(), reason="this machine has no native kernels")

TEXT = torch.tensor(random_prompts([36])[0])
MANY = dict(hidden_size=64, moe_intermediate_size=32, num_experts_per_tok=6)
MANY_EXPERTS = {
    "qwen2_moe": MANY | dict(num_experts=19),
    "deepseek_v3": MANY | dict(n_routed_experts=20, n_group=4, topk_group=2),
    "gpt_oss": dict(hidden_size=64, intermediate_size=32, num_local_experts=19, num_experts_per_tok=4),
    "llama4_text": dict(hidden_size=64, intermediate_size=32, num_local_experts=5),
}


def stacks(model):
    return [weight for weight in model.parameters() if weight.ndim == 3]


@torch.inference_mode()
def logits_in_chunks(target, size):
    cache = target.new_cache(slots=1, positions=64)
    chunks = (Block.text(TEXT[None, at : at + size], torch.tensor([at])) for at in range(0, len(TEXT), size))
    return torch.cat([target.forward(cache, [chunk])[0].logits[0] for chunk in chunks])


def assert_equals_transformers(target, model):
    torch.testing.assert_close(logits_in_chunks(target, 36), model(TEXT[None]).logits[0], atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("family", LAYERS)
@torch.inference_mode()
def test_each_form_of_layer_equals_its_eager_code(family):
    name, sizes = LAYERS[family]
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = AutoConfig.for_model(family, experts_implementation="eager").get_text_config()
    config.update(dict(hidden_size=32, intermediate_size=48, **sizes))
    torch.manual_seed(0)
    layer = getattr(module, name)(config)
    for weight in layer.parameters():
        weight.normal_()  # large enough for gpt-oss's clamp
    inputs = routed_inputs(layer, 9, torch.float32)
    expected = layer(*inputs)
    pack_experts(layer)
    route_natively(layer)
    assert isinstance(layer.down_proj, PackedExperts)
    assert (layer(*inputs) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("quantization", [None, "q4_0"])
@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.slow] * (f != "gpt_oss")) for f in MANY_EXPERTS])
def test_a_checkpoint_is_packed_without_fp32_and_is_bit_equal_in_any_chunk(tmp_path, monkeypatch, family, quantization):
    tiny_model(family, dtype=torch.bfloat16, **MANY_EXPERTS[family]).save_pretrained(tmp_path)
    packed_from, matrices = set(), packed_experts.matrices_of
    with monkeypatch.context() as patch:
        patch.setattr(packed_experts, "matrices_of", lambda w, **how: packed_from.add(w.dtype) or matrices(w, **how))
        target = Target.from_pretrained(tmp_path, device="cpu", quantization=quantization)
    assert packed_from == {torch.bfloat16}
    assert {(type(each), block_type(each)) for each in stacks(target.held_model)} == {(PackedExperts, quantization)}
    alone = logits_in_chunks(target, 1)
    for size in (5, 36):
        assert torch.equal(logits_in_chunks(target, size), alone)
    if quantization is None:
        assert_equals_transformers(target, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    else:
        own = target.model(TEXT[None, :3]).logits[0]
        assert (own - alone[:3]).norm() < 0.03 * own.norm()


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
@torch.inference_mode()
def test_integer_experts_hold_ggufs_values_and_equal_the_twin(kind):
    layer = tiny_model("mixtral", dtype=torch.float32, intermediate_size=64).model.layers[0].mlp.experts
    stored = gguf.GGMLQuantizationType[kind.upper()]
    first, second = (
        torch.tensor(gguf.dequantize(gguf.quantize(each.detach().numpy(), stored), stored)) for each in stacks(layer)
    )
    pack_experts(layer, quantization=kind)
    route_natively(layer)
    assert torch.equal(unpacked(layer.gate_up_proj), first) and torch.equal(unpacked(layer.down_proj), second)
    states, choices, shares = routed_inputs(layer, 5, torch.float32)
    expected = torch.zeros_like(states)
    for token, state in enumerate(states):
        for expert, share in zip(choices[token], shares[token], strict=True):
            gate, up = integer_matmul(state, first[expert]).chunk(2)
            expected[token] += share * integer_matmul(nn.functional.silu(gate) * up, second[expert])
    assert (layer(states, choices, shares) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("kind", ["Q5_1", "BF16"])
def test_a_gguf_files_experts_keep_their_stored_values(tmp_path, kind):
    model, stored = gguf_files.tiny_model("mixtral", num_local_experts=4), gguf_files.Type[kind]
    target = Target.from_pretrained(gguf_files.write(tmp_path / "model.gguf", *gguf_files.contents(model), stored))
    assert "with native experts" in target.execution and "because" not in target.execution
    model = gguf_files.rounded(model, stored)
    for packed, weight in zip(stacks(target.held_model), stacks(model), strict=True):
        assert isinstance(packed, PackedExperts) and block_type(packed) == {"Q5_1": "q5_1"}.get(kind)
        assert torch.equal(unpacked(packed), weight)
    expected = model(TEXT[None, :2]).logits[0]
    assert (logits_in_chunks(target, 36)[:2] - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("family", ["qwen3_next", pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow)])
def test_a_hybrids_experts_are_native(family):
    model = tiny_hybrid(family, dtype=torch.float32)
    target = Target(model)
    assert "with native experts" in target.execution and "because" not in target.execution
    expected = model(TEXT[None]).logits[0, -1]
    torch.testing.assert_close(target.read(TEXT).logits[0, 0], expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("quantization", [None, "q8_0"])
def test_an_mtp_module_decodes_from_packed_experts_and_keeps_its_own_trainable(monkeypatch, quantization):
    target = Target(tiny_model("glm4_moe", dtype=torch.float32, moe_intermediate_size=32))
    copies, for_decoding = {}, MTPHead.for_decoding

    def noted(head, *args, **options):
        copies[head] = for_decoding(head, *args, **options)
        return copies[head]

    monkeypatch.setattr(MTPHead, "for_decoding", noted)
    drafter, (prompt,) = specloop.MTP(load_format="dummy", quantization=quantization), random_prompts([9])
    outputs = specloop.Engine(target, drafter=drafter).generate([prompt], max_new_tokens=6)
    assert tokens_of(outputs) == [reference(target.model, prompt, 6)]
    ((head, decoding),) = copies.items()
    assert {(type(each), block_type(each)) for each in stacks(decoding)} == {(PackedExperts, quantization)}
    assert {type(each) for each in stacks(head)} == {nn.Parameter} and not decoding.slowdown


def test_the_callers_model_is_unchanged_and_a_refresh_follows_its_experts():
    model = tiny_model("mixtral", dtype=torch.bfloat16).float()
    before, target = copy.deepcopy(model.state_dict()), Target(model)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert model.config._experts_implementation == "eager"
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    digest = target_digest(target)
    with torch.no_grad():
        for weight in stacks(model):
            weight[1] += 0.1 * torch.randn_like(weight[1])  # that expert no longer fits 16 bits
    assert target.is_stale()
    target.refresh_weights()
    assert target.layout_version == 0 and target_digest(target) != digest
    assert_equals_transformers(target, model)


def test_patched_experts_keep_their_own_code_and_are_named():
    model = tiny_model("mixtral", dtype=torch.float32)
    model.model.layers[0].mlp.experts.forward = lambda states, *_: states
    target = Target(model)
    assert target.execution.endswith("because the native kernels do not cover the form of its MixtralExperts")
    assert_equals_transformers(target, model)


def test_a_run_counts_the_experts_that_its_steps_routed_to():
    model = tiny_model("mixtral", dtype=torch.float32, num_local_experts=8)
    target, (prompt,) = Target(model), random_prompts([9])
    answer = reference(model, prompt, 5)
    routers = model(torch.tensor([prompt + answer[:4]]), output_router_logits=True).router_logits
    distinct = [len(logits[9:].topk(2).indices.unique()) for logits in routers]
    runs = []
    for drafter in (None, lambda _history, _most: answer[1:4]):
        engine = specloop.Engine(target, drafter=drafter, **({"tree": specloop.Chain(depth=3)} if drafter else {}))
        runs.append(engine.run(engine.make_requests([prompt], max_new_tokens=5)))
        assert tokens_of(runs[-1].outputs) == [answer]
    plain, drafted = (run.experts for run in runs)
    assert plain == (16, 2 * 16, 8 * 16)  # 4 steps, 2 layers and 2 matmuls; prefill is left out
    assert drafted == (4, 2 * sum(distinct), 8 * 4) and min(distinct) > 2


def test_the_results_give_both_sides_experts_and_a_journal_keeps_them(tmp_path):
    target = Target(tiny_model("mixtral", dtype=torch.float32, num_local_experts=8))
    engine = specloop.Engine(target, drafter=lambda _history, most: [3, 4, 5][:most])
    prompts = [Prompt(0, "all", ("",), input_ids=(7, 8, 9))]
    evaluation = LiveEvaluation(engine, prompts, max_new_tokens=6, sampling=specloop.Sampling())
    metrics = summarise(list(evaluation.rounds(Journal(tmp_path / "journal", "job"))))["metrics"]
    assert metrics["baseline_experts_read"] == 2 < metrics["experts_read"] < metrics["experts_per_layer"] == 8
    assert summarise(Journal(tmp_path / "journal", "job").finished)["metrics"] == metrics
