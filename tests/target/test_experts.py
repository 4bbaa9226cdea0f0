"""Routed experts on a GPU, against transformers' eager experts on the host."""

import copy

import pytest
import torch
from transformers import AutoConfig

import specloop
from specloop.drafters.mtp.head import MTPHead
from specloop.target import Target, experts
from specloop.target.experts import ExpertsSwitch
from specloop_kernels.backend import HAS_TRITON
from tests.models import random_prompts, reference, tiny_model, tokens_of

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")

without_grouped_mm = pytest.mark.simulated_gpu(capability=(8, 0))
either_card = pytest.mark.parametrize(
    "card", [pytest.param("simulated", marks=without_grouped_mm), pytest.param("real", marks=pytest.mark.gpu)]
)
TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 1e-5, torch.float64: 1e-12}
# Between them: biases, transposed and interleaved weights, no gate, and a norm after each expert.
LAYERS = {
    "mixtral": ("MixtralExperts", dict(num_local_experts=6)),
    "gpt_oss": ("GptOssExperts", dict(num_local_experts=6)),
    "nemotron_h": ("NemotronHExperts", dict(n_routed_experts=6, moe_intermediate_size=48)),
    "muse_spark": ("MuseSparkExperts", dict(num_local_experts=6, moe_intermediate_size=48)),
}


def experts_layer(family, dtype):
    """On the device with a checkpoint's implementation, and the same weights on the host in float64, eagerly."""
    name, sizes = LAYERS[family]
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = AutoConfig.for_model(family).get_text_config()
    config.update(dict(hidden_size=32, intermediate_size=48, **sizes))
    layer = getattr(module, name)(config).requires_grad_(False)
    torch.manual_seed(0)
    for weight in layer.parameters():
        weight.normal_(std=0.2)
    eager = type(layer)(copy.copy(config)).double()
    eager.load_state_dict(layer.to(dtype).state_dict())
    eager.config._experts_implementation, layer.config._experts_implementation = "eager", "grouped_mm"
    return layer.cuda(), eager


def routed_inputs(layer, tokens, dtype):
    shares, choices = torch.rand(tokens, len(layer.down_proj)).topk(2)
    return (
        torch.randn(tokens, layer.down_proj.shape[2 if layer.is_transposed else 1]).to(dtype),
        choices,
        shares.to(dtype),
    )


def routed_model(family="mixtral", implementation="grouped_mm", dtype=torch.float32):
    model = tiny_model(family, dtype=dtype).cuda()
    model.config._experts_implementation = implementation
    return model


CASES = [("mixtral", dtype) for dtype in TOLERANCES] + [(family, torch.float32) for family in list(LAYERS)[1:]]


@either_card
@pytest.mark.parametrize(("family", "dtype"), CASES)
@torch.inference_mode()
def test_a_graph_holds_any_count_of_tokens_and_follows_new_routes(card, family, dtype):
    layer, eager = experts_layer(family, dtype)
    switch = ExpertsSwitch(layer)
    assert not switch.slowdown
    for tokens in (1, 2048):
        held, graph = [each.cuda() for each in routed_inputs(layer, tokens, dtype)], torch.cuda.CUDAGraph()
        with switch.for_pass():
            layer(*held)
            with torch.cuda.graph(graph):
                result = layer(*held)
        states, choices, shares = inputs = routed_inputs(layer, tokens, dtype)
        for buffer, values in zip(held, inputs, strict=True):
            buffer.copy_(values)
        graph.replay()
        expected = eager(states.double(), choices, shares.double())
        assert (result.cpu() - expected).norm() < TOLERANCES[dtype] * expected.norm()
    assert layer.config._experts_implementation == "grouped_mm"


@without_grouped_mm
@torch.inference_mode()
def test_no_weight_is_copied_for_a_token(simulated_gpu):
    layer, _ = experts_layer("mixtral", torch.float32)
    inputs, memory = [each.cuda() for each in routed_inputs(layer, 1024, torch.float32)], simulated_gpu.memory
    with ExpertsSwitch(layer).for_pass():
        before = memory.peak = memory.used
        layer(*inputs)
    widest_activations = 1024 * 2 * layer.gate_up_proj.shape[1] * 4
    assert widest_activations < memory.peak - before < 3 * widest_activations


@either_card
@pytest.mark.parametrize(("implementation", "dtype"), [("grouped_mm", torch.float32), ("eager", torch.float64)])
def test_a_routed_target_is_graphed_and_equals_generate(card, implementation, dtype):
    target, prompts = Target(routed_model("qwen3_moe", implementation, dtype)), random_prompts([30, 2])
    assert not target.runner.slowdown
    engine = specloop.Engine(target, drafter=specloop.NGram(), batch_size=2)
    outputs = tokens_of(engine.generate(prompts, max_new_tokens=5))
    assert engine.notes == []
    assert outputs == [reference(tiny_model("qwen3_moe", dtype=dtype), prompt, 5) for prompt in prompts]


@pytest.mark.simulated_gpu(capability=(9, 0))
@pytest.mark.parametrize(("dtype", "chosen"), [(torch.bfloat16, "grouped_mm"), (torch.float16, "specloop")])
def test_torchs_own_kernel_serves_where_it_has_one(dtype, chosen):
    layer, _ = experts_layer("mixtral", dtype)
    layer.config._experts_implementation = "auto"
    with ExpertsSwitch(layer).for_pass():
        assert layer.config._experts_implementation == chosen


def test_a_cpu_keeps_the_models_own():
    model = tiny_model("mixtral", dtype=torch.float32)
    model.config._experts_implementation = "grouped_mm"
    with ExpertsSwitch(model).for_pass():
        assert model.config._experts_implementation == "grouped_mm"


@without_grouped_mm
def test_a_choice_of_eager_stands_and_is_reported(simulated_gpu):
    target = Target(routed_model(implementation="eager"))
    assert target.execution.endswith("because its experts are set to eager, which no CUDA graph can hold")
    assert "_routed_matmul_kernel" not in simulated_gpu.counts.variants_by_kernel


@without_grouped_mm
def test_a_faulty_kernel_is_found_at_load_and_left_out(monkeypatch):
    right = experts.routed_matmul
    monkeypatch.setattr(experts, "routed_matmul", lambda x, w, choices, bias: right(x, w, choices // 2, bias=bias))
    target, text = Target(routed_model()), torch.tensor(random_prompts([9]))
    assert target.execution.startswith("fused") and "the routed matmul failed its check at load" in target.execution
    expected = tiny_model("mixtral", dtype=torch.float32)(text).logits[0, -1]
    torch.testing.assert_close(target.read(text[0]).logits[0, 0].cpu(), expected, atol=1e-4, rtol=1e-4)


@without_grouped_mm
def test_a_routed_mtp_module_decodes_without_a_wait(simulated_gpu):
    target = Target(routed_model("glm4_moe"))
    head = MTPHead(target.held_model.config, tap=2, modules=1).randomise().set_tables(target)
    states = torch.randn(1, 5, 32).cuda()
    with torch.inference_mode():
        counts, expected = simulated_gpu.reset_counts(), head.layers[0].mtp_block.mlp(states)
    assert counts.waits
    decoder = head.for_decoding(target, "triton")
    with torch.inference_mode():
        counts, found = simulated_gpu.reset_counts(), decoder.layers[0].mtp_block.mlp(states)
    assert not counts.waits
    torch.testing.assert_close(found.cpu(), expected.cpu())


@pytest.mark.slow
@torch.inference_mode()
def test_torch_compile_traces_it_whole():
    layer = tiny_model("gpt_oss", dtype=torch.float32).model.layers[0].mlp.experts
    inputs = routed_inputs(layer, 5, torch.float32)
    expected = layer(*inputs)
    layer.config._experts_implementation = experts.IMPLEMENTATION
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs), expected)
