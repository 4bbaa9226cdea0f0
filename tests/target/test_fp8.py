"""`quantization=fp8` on a GPU, against torchao's own layers."""

from collections import Counter

import pytest
import torch

import specloop
from specloop import Engine, Target
from specloop.rollouts.store import Store
from specloop.target import matmul, survey
from specloop.target.fp8 import Fp8Matmul, fp8_recipe
from specloop.target.lowering.tracing import name_of
from specloop_kernels.layers.fp8 import quantise
from tests.models import random_prompts, tiny_model, tokens_of
from tests.simulated_cuda import simulated_cuda
from tests.target.test_rounding import tree_error

pytest.importorskip("torchao", reason="`make test-quantization` runs these")
PROMPTS = [prompt * 2 for prompt in random_prompts([3, 7])]


@pytest.fixture(autouse=True)
def _a_cuda_build(monkeypatch):
    """torchao asks."""
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "12.8")


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    """One with FP8 matmuls."""
    if request.param == "simulated":
        request.getfixturevalue("simulated_gpu")
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 matmul")


def load(folder, family="llama", dtype="bfloat16", **options):
    model = tiny_model(family, dtype=torch.bfloat16, **options)
    for weight in model.parameters():  # so that a dropped bias or norm weight shows
        weight.data += (weight.ndim == 1) * 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return Target.from_pretrained(folder, device="cuda", dtype=dtype, quantization="fp8")


def ops_of(target):
    return Counter(map(name_of, target.runner._lowered._trace.graph.nodes))


@torch.inference_mode()
def assert_equals_torchao(target):
    """Layer by layer, since one code that rounds the other way grows through the later layers."""
    assert target.runner.kind == "fused" and not target.runner.slowdown
    assert target._layers_agree()
    text, taps = torch.tensor(PROMPTS[1], device="cuda"), [1, 2]
    expected = torch.cat(target.model(text[None], output_hidden_states=True).hidden_states[1:], dim=2).float()
    assert (target.read(text, taps).features - expected).norm() < 0.15 * expected.norm()


def test_a_layer_is_four_quantisers_and_four_fp8_matmuls(card, tmp_path):
    target = load(tmp_path)
    assert target.execution == "fused, on Triton kernels, with FP8 matmuls"
    assert (target.quantization, target.matmul, target.jumps) == ("torchao fp8 (W8A8)", {"fp8": 14, "torch": 1}, True)
    ops = ops_of(target)
    assert (ops["quantise"], ops["multiply"], ops["normalise"], ops["activate"], ops["linear"]) == (8, 9, 1, 0, 0)
    quantisers = target.runner._lowered._trace.graph.find_nodes(op="call_function", target=quantise)
    assert sum("residual" in node.kwargs for node in quantisers) == 3  # all but the last layer's last
    attention = target.held_model.model.layers[0].self_attn
    queries, keys = attention.q_proj.weight.qdata, attention.k_proj.weight.qdata
    assert keys.data_ptr() == queries.data_ptr() + queries.nbytes
    assert_equals_torchao(target)


@torch.inference_mode()
def test_a_merged_matmul_equals_torchaos_layers_whatever_shares_the_pass(card, tmp_path):
    with torch.inference_mode(False):
        attention = (
            load(tmp_path, "qwen2", num_hidden_layers=1, layer_types=["full_attention"]).model.model.layers[0].self_attn
        )
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    weights, bias = [layer.weight for layer in layers], torch.cat([layer.bias for layer in layers])
    merged = Fp8Matmul.merging(weights, bias, fp8_recipe(weights[0]), owns=False)
    x = (torch.randn(5, 1, 32) * torch.tensor([1, 0, 1e4, 1e-3, 1])[:, None, None]).bfloat16().cuda()
    found = merged(quantise(x))
    torch.testing.assert_close(found, torch.cat([layer(x) for layer in layers], dim=2), rtol=2**-7, atol=0)
    torch.testing.assert_close(found[:1], merged(quantise(x[:1])), rtol=2**-7, atol=0)
    assert merged(quantise(x[:0])).shape == (0, 1, 64)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gpt_neox", "olmo2", "qwen2_moe"])
def test_other_shapes_of_layer(card, tmp_path, family):
    target = load(tmp_path, family)
    assert ops_of(target)["quantise"] >= 4 and "with FP8 matmuls" in target.execution
    assert_equals_torchao(target)


@pytest.mark.slow
def test_a_size_that_fp8_matmuls_refuse_stays_in_bf16(card, tmp_path):
    target = load(tmp_path, intermediate_size=40)
    assert target.matmul == {"fp8": 8, "torch": 7}
    assert_equals_torchao(target)


@pytest.mark.slow
def test_without_room_each_layer_keeps_its_own_codes(card, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "free_memory", lambda device: 0)
    target = Target(load(tmp_path).model)
    assert target.runner.kind == "fused" and ops_of(target)["quantise"] == 14
    assert target._layers_agree()


def test_graphs_change_nothing(card, tmp_path):
    target = load(tmp_path, num_hidden_layers=1)
    graphed, eager = (Engine(target, drafter=specloop.NGram(), batch_size=2, graphs=on) for on in (True, False))
    assert tokens_of(graphed.generate(PROMPTS, max_new_tokens=6)) == tokens_of(
        eager.generate(PROMPTS, max_new_tokens=6)
    )
    assert graphed.notes == []


@pytest.mark.slow
def test_a_deep_model_keeps_the_fused_pass(card, tmp_path):
    target = load(tmp_path, num_hidden_layers=5)
    assert target.execution == "fused, on Triton kernels, with FP8 matmuls"
    assert tree_error(target) > survey.COARSE_ROUNDING


@pytest.mark.slow
def test_a_saved_model_loads_with_its_fp8_matmuls(card, tmp_path):
    first, text = load(tmp_path / "original"), torch.tensor(PROMPTS[1])
    first.model.save_pretrained(tmp_path / "saved")
    second = Target.from_pretrained(tmp_path / "saved", device="cuda")
    assert (second.execution, second.quantization) == (first.execution, first.quantization)
    assert torch.equal(first.read(text).logits, second.read(text).logits)


@pytest.mark.slow
def test_rollouts_are_shared_only_between_cards_that_compute_alike(tmp_path):
    keys = {}
    for capability in [(8, 0), (8, 6), (8, 9), (9, 0)]:
        with simulated_cuda(capability=capability):
            target = load(tmp_path / "model", num_hidden_layers=1)
            keys[capability] = Store(tmp_path, target).target_key
        if capability < (8, 9):
            assert target.execution.startswith("fused, on Triton kernels, because its weights are dequantised")
            assert target.execution.endswith("(FP8 matmuls need a GPU of sm_89 or later)")
            assert (target.quantization, target.jumps) == ("torchao fp8", False)
    assert keys[8, 0] == keys[8, 6] != keys[8, 9] == keys[9, 0]
    assert not keys[8, 9].startswith(keys[8, 0])  # by the hash, and not by the probe's logits


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_fp16_says_that_it_needs_bf16(tmp_path):
    assert load(tmp_path, dtype="float16").execution.endswith("(FP8 matmuls need dtype=bfloat16)")


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("scheme", ["int8", "int4", "w8a8"])
@pytest.mark.sample(1)
def test_other_schemes_keep_their_own_layers_inside_the_fused_pass(tmp_path, scheme):
    tiny_model(dtype=torch.bfloat16, intermediate_size=64).save_pretrained(tmp_path)
    target = Target.from_pretrained(tmp_path, device="cuda", quantization=scheme)
    assert target.runner.kind == "fused" and ops_of(target)["linear"] == 14
