"""Real models through the attention kernel, interpreted, against the same models through SDPA."""

import pytest
import torch

import specloop
from specloop.target import Block, CachedAttention, Layout
from specloop.target.kernel_attention import KernelAttention
from specloop_kernels.backend import HAS_TRITON
from tests.models import random_prompts, static, tiny_target, tokens_of

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


@pytest.fixture
def use_kernel(monkeypatch):
    """Call it to send every layout through the kernel from then on. It returns a list that grows with each call."""
    calls = []

    def begin(self, cache, reaches, layouts):
        self.cache, self.layers = cache, enumerate(reaches)
        self.counts = [layout.count for layout in layouts]
        self.kernels = [KernelAttention(layout) if layout.count else None for layout in layouts]

    def attend(self, query, key, value, _mask, *, scaling=None, softcap=None, s_aux=None, **_ignored):
        index, reach = next(self.layers)
        calls.append(reach)
        pieces = zip(self.kernels, *(x.split(self.counts, dim=2) for x in (query, key, value)), strict=True)
        options = dict(scale=scaling, softcap=softcap, sinks=s_aux)
        return torch.cat([run(*qkv, self.cache.layer(index), reach, **options) for run, *qkv in pieces if run], dim=1)

    def switch():
        monkeypatch.setattr(CachedAttention, "__init__", begin)
        monkeypatch.setattr(CachedAttention, "__call__", attend)
        return calls

    return switch


def live_logits(target, context):
    """Two prompts; then the trees of both, behind an idle row and beside a third prompt; then one more level."""
    cache, prompts = target.new_cache(slots=4, positions=24), random_prompts([9, 2, 4])
    first, second, third = (
        Block.prompt(torch.tensor([prompt]), row=row, start=0, score_last=True) for row, prompt in enumerate(prompts, 1)
    )
    tokens = torch.tensor([[-1] * 7, [5, 6, 7, 8, -1, 9, 10], [11, 12, -1, 13, -1, -1, 14]])
    parents = torch.tensor([[-1] * 7, [-1, 0, 0, 1, -1, 3, 2], [-1, 0, -1, 1, -1, -1, 3]])
    depths, visible = specloop.DraftTree(tokens, parents).ancestry("torch")
    starts = torch.tensor([0, 9, 2])
    trees = Block(tokens[:, :5], starts, depths[:, :5], visible[:, :5, :5], context)
    level = Block(tokens[:, 5:], starts, depths, visible[:, 5:], context)
    outputs = [
        output for blocks in ([first, second], [trees, third], [level]) for output in target.forward(cache, blocks)
    ]
    wanted = [..., ..., trees.tokens >= 0, ..., level.tokens >= 0]
    return [output.logits[live] for output, live in zip(outputs, wanted, strict=True)]


@pytest.mark.parametrize(
    ("family", "context"),
    [("gemma2", None), ("gpt_oss", 24), ("deepseek_v3", None), ("llama4_text", 24)],
    ids=["softcap, trimmed", "sinks, static", "MLA, trimmed", "chunks, static"],
)
@torch.inference_mode()
def test_logits_equal_those_through_sdpa(use_kernel, family, context):
    target = tiny_target(family)
    expected = live_logits(target, context)
    calls = use_kernel()
    torch.testing.assert_close(live_logits(target, context), expected, rtol=1e-9, atol=1e-9)
    assert len(calls) == 3 * target.layer_count


@pytest.mark.parametrize(("kind", "mode"), [(specloop.Eagle3, static), (specloop.DFlash, lambda engine: engine)])
def test_a_head_drafts_the_same_logits(use_kernel, monkeypatch, kind, mode):
    drafter, shape = kind(load_format="dummy"), specloop.Chain(depth=2)
    engine = mode(specloop.Engine(tiny_target("mistral"), drafter=drafter, tree=shape, batch_size=1))
    head_logits, seen = type(drafter.head).logits, []
    monkeypatch.setattr(type(drafter.head), "logits", lambda *args: seen.append(head_logits(*args)) or seen[-1])

    def run():
        seen.clear()
        return tokens_of(engine.generate(random_prompts([7]), max_new_tokens=5)), seen[:2]

    run()  # a first call may warm up
    expected = run()
    calls = use_kernel()
    torch.testing.assert_close(run(), expected, rtol=1e-9, atol=1e-9)
    assert calls
    assert seen


def test_what_is_served():
    def layout(tokens):
        return Layout(Block.text(torch.tensor([tokens]), torch.tensor([3])))

    assert KernelAttention.serves(layout([1] * 256), 256, 256)
    assert not KernelAttention.serves(layout([1] * 257), 64, 64)
    assert not KernelAttention.serves(layout([1]), 512, 64)
    assert not KernelAttention.serves(layout([-1]), 64, 64)
