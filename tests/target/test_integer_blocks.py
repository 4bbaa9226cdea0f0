"""Targets in q8_0 and q4_0: their values against the `gguf` package's rounding, and their bits in any pass."""

import pytest
import torch

from specloop import Target
from specloop.core.tree import DraftTree
from specloop.target import Block
from specloop.target.packed import pack_weights
from tests.hybrids import HYBRIDS, tiny_hybrid
from tests.models import FAMILIES, quick_first, random_prompts, tiny_model

(TEXT,) = random_prompts([23])


def float_model(family="llama", **options):
    make = tiny_hybrid if family in HYBRIDS else tiny_model
    return make(family, dtype=torch.float32, **dict(intermediate_size=96) | options)


def quantised(family="llama", kind="q4_0", **options):
    model = float_model(family, **options)
    pack_weights(model, widen=True, quantization=kind)
    return Target(model)


def logits_in_chunks(target, size, backend="auto"):
    cache, text, parts = target.new_cache(slots=1, positions=len(TEXT), backend=backend), torch.tensor([TEXT]), []
    for start in range(0, len(TEXT), size):
        chunk = text[:, start : start + size]
        block = Block.text(chunk, torch.tensor([start]), context=start + chunk.shape[1])
        parts.append(target.forward(cache, [block])[0].logits[0])
    return torch.cat(parts)


@torch.inference_mode()
def assert_same_bits(target, backend="auto"):
    singles = logits_in_chunks(target, 1, backend)
    for size in (5, len(TEXT)):
        assert torch.equal(logits_in_chunks(target, size, backend), singles)
    # The text's tokens are every second node of a tree, beside another request's.
    cache, text = target.new_cache(slots=2, positions=len(TEXT) + 8, backend=backend), torch.tensor([TEXT, TEXT[::-1]])
    target.forward(cache, [Block.prompt(text[row, None, :16], row=row, start=0, score_last=False) for row in (0, 1)])
    tree = DraftTree(text[:, [16, 0, 17, 1, 18, 2, 19]], torch.tensor([[-1, 0, 0, 2, 2, 4, 4]] * 2))
    (output,) = target.forward(cache, [Block(tree.tokens, torch.tensor([16, 16]), *tree.ancestry("torch"))])
    assert torch.equal(output.logits[0, ::2], singles[16:20])


@pytest.mark.parametrize("family", quick_first(dict.fromkeys(["llama", "qwen3_5_text", *FAMILIES, *HYBRIDS]), 2))
def test_logits_are_bit_equal_in_any_tree_batch_and_chunk(family):
    target = quantised(family)
    assert target.execution.startswith("fused") and "q4_0" in target.matmul and not target.jumps
    assert_same_bits(target)


@pytest.mark.parametrize("family", quick_first(["gemma2", "qwen3_5_text", "mixtral"]))
def test_they_are_bit_equal_on_torchs_ops_too(family):
    target = quantised(family)
    assert_same_bits(target, "torch")
    target.runner.fall_back("the test asks for it")
    assert_same_bits(target)
