"""The traced pass against the model's own modules, and the models that must not be traced."""

import pytest
import torch
from torch import nn

import specloop
from specloop.target import Block, matmul
from specloop.target.flat import flatten
from specloop.target.tracing import TOKENS, Untraceable
from tests.models import FAMILIES, random_prompts, reference, static, tiny_model, tokens_of

pytestmark = pytest.mark.skipif(not matmul.packers_for("auto"), reason="this machine has no packed product")

ROUTED = {"mixtral", "qwen3_moe", "glm4_moe", "deepseek_v3", "gpt_oss", "qwen2_moe", "phimoe", "llama4_text"}
TEXTS = random_prompts([23, 7])


def checkpoint_like(family, **overrides):
    """bf16 values in fp32, with norm weights and biases that would show if they were dropped."""
    model = tiny_model(family, dtype=torch.float32, **overrides)
    for weight in model.parameters():
        weight.data = (weight.data + (weight.ndim == 1) * 0.3 * torch.randn_like(weight)).bfloat16().float()
    return model


@torch.inference_mode()
def check_mixed_blocks(target):
    """A prompt chunk, a tree and a lone root, with every tap, against transformers."""
    first, second = (torch.tensor([text]) for text in TEXTS)
    cache, taps = target.new_cache(slots=2, positions=32), [2, 0, 1]
    target.forward(cache, [Block.prompt(first[:, :20], row=0, start=0, score_last=False)])
    tree = specloop.DraftTree(torch.tensor([[TEXTS[0][20], 5, TEXTS[0][21], -1]]), torch.tensor([[-1, 0, 0, -1]]))
    blocks = [
        Block(tree.tokens, torch.tensor([20]), *tree.ancestry()),
        Block.prompt(second[:, :6], row=1, start=0, score_last=True),
    ]
    nodes, chunk = target.forward(cache, blocks, taps)
    (root,) = target.forward(cache, [Block.text(second[:, 6:], torch.tensor([6]), first_row=1)], taps)
    for output, index, text in [(nodes, 2, first[:, :22]), (chunk, -1, second[:, :6]), (root, 0, second)]:
        own = target.model(text, output_hidden_states=True)
        features = torch.cat([own.hidden_states[tap][0, -1] for tap in taps])
        torch.testing.assert_close(output.logits[0, index], own.logits[0, -1], atol=2e-4, rtol=1e-4)
        torch.testing.assert_close(output.features[0, index], features, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_equals_transformers_and_dense_families_are_traced(family):
    target = specloop.Target(checkpoint_like(family))
    assert (target.execution == "traced") == (family not in ROUTED), target.execution
    check_mixed_blocks(target)


def test_layers_that_a_product_does_not_suit_keep_their_own_weights():
    if not matmul.works_here("fbgemm"):
        pytest.skip("this machine has no fbgemm")
    model = checkpoint_like("llama")
    model.model.layers[0].self_attn.k_proj.weight.data *= 1.0001
    target = specloop.Target(model, matmul="fbgemm")
    assert (target.execution, target.matmul) == ("traced", {"torch": 3, "fbgemm": 12})
    check_mixed_blocks(target)


def test_a_traced_target_decodes_with_static_shapes():
    model = checkpoint_like("mistral")
    engine = static(specloop.Engine(specloop.Target(model), drafter=specloop.NGram(), batch_size=3))
    assert tokens_of(engine.generate(TEXTS, max_new_tokens=8)) == [reference(model, text, 8) for text in TEXTS]


def test_the_rewrites_apply_to_llama():
    target = specloop.Target(checkpoint_like("llama"))
    with torch.profiler.profile() as profile:
        target.read(torch.tensor(TEXTS[1]))
    calls = {event.key: event.count for event in profile.key_averages()}
    assert sum(count for name, count in calls.items() if "linear" in name) == 2 * 4 + 1
    assert "aten::rsqrt" not in calls and calls["aten::neg"] == 1


def test_a_hook_keeps_running_and_torch_means_the_modules():
    model, calls = checkpoint_like("llama"), []
    model(torch.tensor([TEXTS[1]]), output_hidden_states=True)  # transformers leaves hooks of its own
    assert specloop.Target(model).execution == "traced"
    assert specloop.Target(model, matmul="torch").execution == "modules"
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    target = specloop.Target(model)
    calls.clear()
    target.read(torch.tensor(TEXTS[1]))
    assert calls == [1] and "hooked" in target.execution


def test_a_size_that_equals_the_traced_count_falls_back():
    target = specloop.Target(checkpoint_like("llama", head_dim=2 * TOKENS))
    assert target.execution.startswith("modules")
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
        flatten(nn.Module(), function, lambda count: [torch.ones(1, count)], "auto")


@pytest.mark.parametrize("kind", [specloop.Eagle3, specloop.MTP, specloop.DFlash])
@torch.inference_mode()
def test_a_traced_head_equals_its_modules(kind):
    target, drafter = specloop.Target(checkpoint_like("llama")), kind(load_format="dummy")
    with torch.inference_mode(False):
        drafter.attach(target, specloop.Chain(depth=1))
    head, traced = drafter.head, drafter.head.for_decoding(target)
    assert "forward" in vars(traced) and "forward" not in vars(head)
    tokens = torch.tensor([TEXTS[1]])
    states = [] if kind is specloop.DFlash else [torch.randn(1, 7, 32, generator=torch.Generator().manual_seed(0))]

    def attend(query, key, value, _mask, **_options):
        return nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2)

    found, expected = (each.logits(each(tokens, *states, 3 * tokens, attend)) for each in (traced, head))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
