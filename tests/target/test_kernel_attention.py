"""Real models through the attention kernel, interpreted, against the same models through SDPA."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import specloop
from specloop.target import Block, CachedAttention, FlatBlock, KVCache, KVSpec
from specloop.target.kernel_attention import KernelAttention
from specloop_kernels import runtime
from specloop_kernels.attention import plan
from specloop_kernels.backend import HAS_TRITON
from tests.models import open_cache, random_prompts, static, tiny_target, tokens_of

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


@pytest.fixture
def use_kernel(monkeypatch):
    """Call it to give every cache the Triton back end. It returns a list that grows with each attention launch."""
    calls, interpret = [], runtime._run_interpreted

    def launch(kernel, *args, **constants):
        if kernel.fn.__name__ in ("_attention_kernel", "_prefill_kernel"):
            calls.append(kernel.fn.__name__)
        interpret(kernel, *args, **constants)

    def switch():
        monkeypatch.setattr(KVCache, "backend", property(lambda _: "triton", lambda *_: None), raising=False)
        monkeypatch.setattr(runtime, "_run_interpreted", launch)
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
    passes = ["_prefill_kernel"], ["_attention_kernel", "_prefill_kernel"], ["_attention_kernel"]
    assert calls == [name for launches in passes for name in launches * target.layer_count]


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
    assert set(calls) == {"_attention_kernel", "_prefill_kernel"}
    assert seen


@torch.inference_mode()
def test_a_chunk_may_continue_another_of_the_same_pass(use_kernel):
    target, text = tiny_target(), torch.tensor(random_prompts([9, 9]))
    blocks = [
        Block.prompt(text[:, :4], row=0, start=0, score_last=True),
        Block.prompt(text[1:, 4:], row=1, start=4, score_last=True),
    ]

    def logits():
        return [output.logits for output in target.forward(target.new_cache(slots=2, positions=9), blocks)]

    expected, calls = logits(), use_kernel()
    torch.testing.assert_close(logits(), expected, rtol=1e-9, atol=1e-9)
    assert len(calls) == 2 * target.layer_count


def test_a_layer_adds_no_device_op_to_its_launches(monkeypatch):
    cache = open_cache([KVSpec(2, 8, 8)] * 2, slots=6, positions=16, backend="triton")
    blocks = [Block.text(torch.tensor([[1, 2, -1], [-1, -1, -1]]), torch.tensor([3, 0]), context=16)]
    blocks += [Block.prompt(torch.ones(1, row).long(), row=row, start=1, score_last=True) for row in range(2, 6)]
    attend = CachedAttention(cache, [FlatBlock(block) for block in blocks])
    merged = torch.zeros(1, 20, 8, 8).transpose(1, 2).split([4, 2, 2], dim=1)
    ops = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.__name__:
                ops.append(op.__name__)
            return op(*args, **kwargs or {})

    monkeypatch.setattr(runtime, "_run_interpreted", lambda kernel, *args, **constants: ops.append(kernel.fn.__name__))
    attend(*merged, None)  # the first layer also builds the pass's indices
    ops.clear()
    with Recording():
        attend(*merged, None)
    assert [op for op in ops if op != "_merge_splits_kernel"] == ["_attention_kernel", "_prefill_kernel"]


def test_what_is_served(monkeypatch):
    def serves(block, size=64, device="cpu"):
        return KernelAttention.serves([FlatBlock(block)], torch.device(device), size, 64)

    tokens, starts = torch.ones(1, 257).long(), torch.tensor([3])
    prompt = Block.prompt(tokens, row=0, start=3, score_last=True)
    assert serves(Block.text(tokens[:, :256], starts), 256)
    assert not serves(Block.text(tokens, starts))
    assert serves(prompt)
    assert not serves(prompt, 512)
    monkeypatch.setattr(plan, "hardware", lambda device: SimpleNamespace(generation=device.index))
    assert [serves(prompt, device=f"cuda:{generation}") for generation in (7, 8, 12)] == [False, True, True]
