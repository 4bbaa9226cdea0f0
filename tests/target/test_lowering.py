"""The lowered pass against transformers' own modules, on each of its back ends, and what it must leave alone."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

import specloop
from specloop.target import Block, CachedAttention, FlatBlock, matmul, runner
from specloop.target.lowering import Untraceable, lower
from specloop.target.lowering.tracing import TOKENS, name_of
from specloop_kernels import native
from specloop_kernels.backend import HAS_TRITON
from tests.models import FAMILIES, open_cache, perturbed, random_prompts, reference, static, tiny_model, tokens_of

pytestmark = pytest.mark.skipif(not native.available(), reason="this machine has no native kernels")

ROUTED = {"mixtral", "qwen3_moe", "glm4_moe", "deepseek_v3", "gpt_oss", "qwen2_moe", "phimoe", "llama4_text"}
TEXTS = random_prompts([23, 7])


def checkpoint_like(family, **overrides):
    """bf16 values in fp32, with norm weights and biases that would show if they were dropped."""
    model = tiny_model(family, dtype=torch.float32, **overrides)
    for weight in model.parameters():
        weight.data = (weight.data + (weight.ndim == 1) * 0.3 * torch.randn_like(weight)).bfloat16().float()
    return model


@cache
def fused(family):
    return specloop.Target(checkpoint_like(family))


def ops_of(target):
    return Counter(map(name_of, target.runner._lowered._trace.graph.nodes))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The graph that a GPU gets: torch's matmuls over merged weights, and no native programs."""
    monkeypatch.setattr(runner, "_is_gpu", lambda device: True)
    monkeypatch.setattr(matmul, "works_here", lambda name: False)


@torch.inference_mode()
def check_mixed_blocks(target, backend="auto", oracle=None, tolerance=2e-4):
    """A prompt chunk, a tree and a lone root, with every tap, against transformers."""
    first, second = (torch.tensor([text]) for text in TEXTS)
    cache, taps = target.new_cache(slots=2, positions=32, backend=backend), [2, 0, 1]
    target.forward(cache, [Block.prompt(first[:, :20], row=0, start=0, score_last=False)])
    tree = specloop.DraftTree(torch.tensor([[TEXTS[0][20], 5, TEXTS[0][21], -1]]), torch.tensor([[-1, 0, 0, -1]]))
    blocks = [
        Block(tree.tokens, torch.tensor([20]), *tree.ancestry()),
        Block.prompt(second[:, :6], row=1, start=0, score_last=True),
    ]
    nodes, chunk = target.forward(cache, blocks, taps)
    (root,) = target.forward(cache, [Block.text(second[:, 6:], torch.tensor([6]), first_row=1)], taps)
    for output, index, text in [(nodes, 2, first[:, :22]), (chunk, -1, second[:, :6]), (root, 0, second)]:
        own = (oracle or target.model)(text, output_hidden_states=True)
        features = torch.cat([own.hidden_states[tap][0, -1] for tap in taps])
        torch.testing.assert_close(output.logits[0, index].float(), own.logits[0, -1], atol=tolerance, rtol=1e-4)
        torch.testing.assert_close(output.features[0, index].float(), features, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_fused_and_equals_transformers(family):
    target = fused(family)
    assert target.execution.startswith("fused, on native") and "because" not in target.execution
    assert ("around" in target.execution) == ("with native experts" in target.execution) == (family in ROUTED)
    left = {"linear", "addmm", "rsqrt", "layer_norm", "silu", "gelu", "relu", "tanh", "cos", "polar", "neg"}
    assert not left & ops_of(target).keys()
    check_mixed_blocks(target)


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_a_tokens_logits_do_not_depend_on_the_tree_the_batch_or_the_chunk(family):
    target, (text, other) = fused(family), random_prompts([40, 29])
    ids, cache = torch.tensor([text]), target.new_cache(slots=3, positions=64)

    def chunk(start, stop, row=0):
        return Block.text(ids[:, start:stop], torch.tensor([start]), first_row=row)

    def in_chunks(size):
        return torch.cat([target.forward(cache, [chunk(at, at + size)])[0].logits[0] for at in range(0, 40, size)])

    alone = in_chunks(1)
    for size in (3, 17, 40):
        assert torch.equal(in_chunks(size), alone)

    prompt = Block.prompt(torch.tensor([other]), row=0, start=0, score_last=True)
    assert torch.equal(target.forward(cache, [prompt, chunk(0, 33, row=1)])[1].logits[0], alone[:33])
    tokens = torch.tensor([[3, 4, 5, -1, 6, 7, 8, 9], [text[33], 1, 2, text[34], -1, 1, text[35], text[36]]])
    parents = torch.tensor([[-1, 0, 1, -1, 0, 4, 5, 6], [-1, 0, 1, 0, -1, 3, 3, 6]])
    trees = Block(tokens, torch.tensor([29, 33]), *specloop.DraftTree(tokens, parents).ancestry())
    assert torch.equal(target.forward(cache, [trees, chunk(0, 9, row=2)])[0].logits[1, [0, 3, 6, 7]], alone[33:37])


@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.slow] * (f != "qwen3")) for f in FAMILIES])
def test_speculation_on_the_fused_path_equals_generate(family):
    target, prompts = fused(family), random_prompts([9, 1, 14])
    drafter = specloop.DraftModel(perturbed(target.model))
    engine = specloop.Engine(target, drafter=drafter, tree=specloop.DynamicTree(), batch_size=2, max_num_tokens=20)
    outputs = engine.generate(prompts, max_new_tokens=16)
    assert tokens_of(outputs) == [reference(target.model, prompt, 16) for prompt in prompts]
    assert any(sum(output.accepted_per_step) for output in outputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gpt_oss"])
def test_16_bits_are_fused_too(family, dtype):
    model = checkpoint_like(family)
    target = specloop.Target(checkpoint_like(family).to(dtype))
    assert target.execution.startswith("fused") and target.read(torch.tensor([1])).logits.dtype == dtype
    check_mixed_blocks(target, oracle=model, tolerance=1.5 if dtype == torch.bfloat16 else 0.2)


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.slow] * (f != "qwen3")) for f in FAMILIES])
def test_a_gpus_graph_equals_transformers_in_the_interpreter(as_on_a_gpu, family):
    model = checkpoint_like(family)
    before = {name: (weight.data_ptr(), weight.clone()) for name, weight in model.named_parameters()}
    target = specloop.Target(model)
    assert target.runner.kind == "fused" and set(target.matmul) == {"torch"}
    check_mixed_blocks(target, "triton")
    for name, weight in model.named_parameters():
        assert weight.data_ptr() == before[name][0] and torch.equal(weight, before[name][1])


def test_a_loaded_models_weights_become_views_of_the_merged_ones(as_on_a_gpu, tmp_path):
    model = checkpoint_like("llama")
    model.save_pretrained(tmp_path)
    target = specloop.Target.from_pretrained(tmp_path, device="cpu")
    attention = target.model.model.layers[0].self_attn
    assert attention.k_proj.weight.data_ptr() == attention.q_proj.weight.data_ptr() + attention.q_proj.weight.nbytes
    check_mixed_blocks(target, oracle=model)
    check_mixed_blocks(target)


def test_a_gpu_without_room_merges_nothing_and_says_so(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(matmul, "free_memory", lambda device: 0)
    target = specloop.Target(checkpoint_like("qwen3"))
    assert ops_of(target)["multiply"] == 15 and (not HAS_TRITON or "room" in target.execution)
    check_mixed_blocks(target)


def test_a_llama_pass_is_two_native_programs(monkeypatch):
    target, calls = fused("llama"), []
    monkeypatch.setattr(native.program, "call", lambda *args: calls.append(args[2]) or native.call(*args))
    target.read(torch.tensor(TEXTS[1]))
    assert calls == [2 * 6 + 1, 1]  # four matmuls, a rotation and attention for each layer; the norm; the lm_head


@torch.inference_mode()
def test_a_pass_that_scores_every_token_is_one_program_with_the_same_bits(monkeypatch):
    target, calls = fused("llama"), []
    cache, tokens = target.new_cache(slots=1, positions=8), torch.tensor([[5, 6, 7]])
    starts, backwards = torch.tensor([0]), torch.tensor([[2, 1, 0]])
    (selected,) = target.forward(cache, [Block.text(tokens, starts, scored=backwards)], [2])
    monkeypatch.setattr(native.program, "call", lambda *args: calls.append(args[2]) or native.call(*args))
    (whole,) = target.forward(cache, [Block.text(tokens, starts)], [2])
    assert len(calls) == 1
    assert whole.logits.equal(selected.logits.flip(1)) and whole.features.equal(selected.features)


@pytest.mark.skipif(not matmul.works_here("fbgemm"), reason="this machine has no fbgemm")
@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "qwen2_moe"])
def test_without_a_compiler_torchs_packed_matmuls_serve(monkeypatch, family):
    monkeypatch.setattr(native, "failure", lambda: "there is no C compiler")
    monkeypatch.setattr(matmul, "works_here", lambda name: name != "native")
    target = specloop.Target(checkpoint_like(family))
    assert target.execution.startswith("traced") and target.execution.endswith("because there is no C compiler")
    assert set(target.matmul) == {"fbgemm"}
    check_mixed_blocks(target)
    with pytest.raises(specloop.SpecloopError, match="matmul=native needs the native kernels, but there is no C comp"):
        specloop.Target(target.model, matmul="native")


@pytest.mark.skipif(not matmul.works_here("fbgemm"), reason="this machine has no fbgemm")
def test_layers_that_a_matmul_does_not_suit_keep_their_own_weights():
    model = checkpoint_like("llama")
    model.model.layers[0].self_attn.k_proj.weight.data *= 1.0001
    target = specloop.Target(model, matmul="fbgemm")
    assert (target.execution, target.matmul) == ("traced", {"torch": 3, "fbgemm": 12})
    check_mixed_blocks(target)
    check_mixed_blocks(specloop.Target(model))


def test_a_fused_target_decodes_with_static_shapes():
    target = fused("mistral")
    engine = static(specloop.Engine(target, drafter=specloop.NGram(), batch_size=3))
    assert tokens_of(engine.generate(TEXTS, max_new_tokens=8)) == [reference(target.model, text, 8) for text in TEXTS]


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="default"),
        dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=1024),
        dict(rope_type="dynamic", factor=2.0),
        dict(
            rope_type="longrope", short_factor=[1, 2, 3, 4], long_factor=[9] * 4, original_max_position_embeddings=3000
        ),
    ],
    ids=lambda rope: rope["rope_type"],
)
@torch.inference_mode()
def test_rotations_hold_past_the_first_table_and_read_no_length(rope):
    model = checkpoint_like("llama", max_position_embeddings=4096, rope_parameters=dict(rope_theta=1e4, **rope))
    text = torch.tensor(random_prompts([2100]))
    expected = model(text, logits_to_keep=1).logits
    model(text[:, :2], position_ids=torch.tensor([[0, 5000]]))  # which switches its frequencies
    target = specloop.Target(model)
    assert "around" not in target.execution and ops_of(target)["rotate"] == 2
    torch.testing.assert_close(target.read(text[0]).logits, expected, atol=2e-3, rtol=1e-4)
    if target.exact_length:
        with pytest.raises(specloop.SpecloopError, match=f"4200 tokens passes the .* {rope['rope_type']}"):
            target.read(text[0].repeat(2))


def test_a_hook_keeps_running_and_torch_means_the_modules():
    model, calls = checkpoint_like("llama"), []
    model(torch.tensor([TEXTS[1]]), output_hidden_states=True)  # transformers leaves hooks of its own
    assert "around" not in specloop.Target(model).execution
    assert specloop.Target(model, matmul="torch").execution == "modules"

    def doubling(_module, _inputs, output):
        calls.append(1)
        return 2 * output

    for module, said in [(model.model.layers[0].mlp.up_proj, "around Linear"), (model.model.layers[1], "is hooked")]:
        with module.register_forward_hook(doubling):
            target = specloop.Target(model)
            calls.clear()
            target.read(torch.tensor(TEXTS[1]))
            assert calls == [1] and said in target.execution and target.matmul == {"native": 15}
            check_mixed_blocks(target)


def test_a_size_that_equals_the_traced_count_falls_back():
    target = specloop.Target(checkpoint_like("llama", head_dim=2 * TOKENS))
    assert target.execution.startswith("modules, because")
    check_mixed_blocks(target)


def test_a_kernel_that_fails_the_check_at_load_leaves_the_modules(monkeypatch):
    """This fault shows only over a cached text."""
    nodes = native.batch.Nodes
    monkeypatch.setattr(
        "specloop.target.lowering.programs.Nodes", lambda *parts: nodes(*parts)._replace(starts=0 * parts[2])
    )
    target = specloop.Target(checkpoint_like("llama"))
    assert target.execution.startswith("modules, because its fused pass failed the check at load: a tree's logits")
    check_mixed_blocks(target)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * 2 if x.mean() else x, "calls __bool__"),
        (lambda x: (x + 1).mul_(2), "calls mul_"),
        (lambda x: x + torch.arange(x.shape[1]), "other values|does not fit"),
        (lambda x: x * (x.shape[1] + 1), "other values"),
        (lambda x: x + torch.rand(()), "other values"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(function, reason):
    with pytest.raises(Untraceable, match=reason):
        example, matmuls = lambda count: [torch.ones(1, count)], matmul.Matmuls([])
        lower(nn.Module(), lambda x: [function(x)], example, matmuls, torch.float32, attends=False)


@pytest.mark.parametrize("kind", [specloop.Eagle3, specloop.MTP, specloop.DFlash])
@torch.inference_mode()
def test_a_lowered_head_equals_its_modules(kind):
    target, drafter = fused("llama"), kind(load_format="dummy")
    with torch.inference_mode(False):
        drafter.attach(target, specloop.Chain(depth=1))
    head, lowered = drafter.head, drafter.head.for_decoding(target)
    assert {"forward", "logits"} <= vars(lowered).keys() and "forward" not in vars(head)
    tokens, generator = torch.tensor([TEXTS[1]]), torch.Generator().manual_seed(0)
    features = torch.randn(2, 7, 32 * len(head.taps), generator=generator)

    def run(head):
        blocks = kind is specloop.DFlash
        shapes = [specloop.target.KVSpec(2, 8, 8)] * 2 if blocks else head.layer_shapes()
        spans = head.spans() if blocks else head.spans(0)
        specs = [replace(shape, span=span) for shape, span in zip(shapes, spans, strict=True)]
        flat = FlatBlock(Block.text(tokens, torch.tensor([1])))
        attend = CachedAttention(open_cache(specs, slots=1, positions=8), [flat])
        states = [] if blocks else [head.fuse(features[:1])]
        context = list(head.context(features, torch.cat([tokens, 2 * tokens]))) if blocks else []
        return head.logits(head(tokens, *states, 2 * tokens, attend)), context

    torch.testing.assert_close(run(lowered), run(head), atol=1e-4, rtol=1e-4)


def test_a_drafter_that_is_not_lowered_says_so(monkeypatch):
    def refuse(*_args, **_options):
        raise Untraceable("it is a test")

    model = checkpoint_like("llama")
    model.model.layers[0].register_forward_hook(lambda *_: None)
    monkeypatch.setattr("specloop.drafters.head.lower", refuse)
    for drafter, said in [(specloop.DraftModel(model), "is hooked"), (specloop.MTP(load_format="dummy"), "is a test")]:
        (output,) = specloop.Engine(fused("llama"), drafter=drafter).generate(TEXTS[1:], max_new_tokens=6)
        assert output.token_ids == reference(model, TEXTS[1], 6)
        assert drafter.execution_note.startswith("modules, because") and said in drafter.execution_note
