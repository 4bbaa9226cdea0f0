"""Trees on hybrid models, against transformers' own forward pass and decoding."""

from functools import cache

import pytest
import torch

import specloop
from specloop import DraftTree, Engine, Sampling, StaticTree, Target
from specloop.evaluation import Rollout
from specloop.target import Block, recurrent
from tests.hybrids import HYBRIDS, hybrid_target, tiny_hybrid
from tests.models import (
    last_sibling_is_right,
    perturbed,
    quick_first,
    random_prompts,
    reference,
    right_up_to,
    scripted,
    static,
    tokens_of,
)

PROMPTS, NEW = random_prompts([1, 6, 19, 3]), 16
PARENTS = [-1, 0, 0, 1, 2, 2, 3, 5, 7, 0]
SAMPLED = Sampling(temperature=1.2, top_k=20, seed=4)


@cache
def expected(family):
    return [reference(hybrid_target(family).model, prompt, NEW) for prompt in PROMPTS]


@pytest.mark.parametrize("dtype", quick_first([torch.float32, torch.float64]))
@pytest.mark.parametrize("family", HYBRIDS)
@torch.no_grad()
def test_every_nodes_logits_are_those_of_its_path(family, dtype):
    target, (text, tokens) = hybrid_target(family, dtype=dtype), random_prompts([13, len(PARENTS)])
    assert target.execution.startswith("fused") == (dtype == torch.float32)
    tree, state = DraftTree(torch.tensor([tokens]), torch.tensor([PARENTS])), target.new_cache(slots=1, positions=30)
    for start in (0, 8):
        target.forward(
            state, [Block.prompt(torch.tensor([text[start : start + 8]]), row=0, start=start, score_last=False)]
        )
    found = target.forward(state, [Block(tree.tokens, torch.tensor([13]), *tree.ancestry("torch"))])[0].logits[0]
    paths = [tokens[:1]]
    for token, parent in zip(tokens[1:], PARENTS[1:], strict=True):
        paths.append([*paths[parent], token])
    own = torch.stack([target.model(torch.tensor([text + path]), use_cache=False).logits[0, -1] for path in paths])
    torch.testing.assert_close(found, own.to(found), rtol=2e-4, atol=2e-4)


def decode(family, guess=last_sibling_is_right, mode=lambda engine: engine, **options):
    drafter = scripted(PROMPTS, expected(family), guess)
    engine = mode(Engine(hybrid_target(family), drafter=drafter, batch_size=2, max_num_tokens=16, **options))
    return tokens_of(engine.generate(PROMPTS, max_new_tokens=NEW))


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.sample(3)
def test_partial_full_and_empty_accepts_in_reused_slots(family):
    for guess in (last_sibling_is_right, right_up_to(9), right_up_to(0), lambda truth, position: truth[: position % 3]):
        assert decode(family, guess) == expected(family)
    assert decode(family, mode=static) == expected(family)


@pytest.mark.parametrize("family", quick_first(["qwen3_5_text", "lfm2", "falcon_h1"]))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.simulated_gpu, pytest.mark.slow])])
def test_a_hybrid_drafts_for_a_hybrid(family, device):
    target = hybrid_target(family, device=device)
    engine = Engine(target, drafter=specloop.DraftModel(perturbed(target.model, 0.01)), tree=StaticTree(), batch_size=3)
    plain = Engine(hybrid_target(family)).generate(PROMPTS, max_new_tokens=NEW, sampling=SAMPLED)
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=NEW, sampling=SAMPLED)) == tokens_of(plain)
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=NEW)) == expected(family) and not engine.notes
    itself = Engine(target, drafter=specloop.DraftModel(target), tree=StaticTree(), batch_size=3)
    assert all(output.accepted_per_step == [4] * 3 for output in itself.generate(PROMPTS, max_new_tokens=NEW))


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_an_eos_inside_a_block(family):
    eos = expected(family)[2][7]
    target = Target(model := tiny_hybrid(family, eos_token_id=eos))
    engine = Engine(target, drafter=specloop.DraftModel(target))
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=NEW)) == [reference(model, p, NEW) for p in PROMPTS]


@pytest.mark.parametrize("verifier", ["Rejection", "BlockVerification", "Traversal", "Greedy"])
def test_every_exact_verifier(verifier):
    assert decode("qwen3_5_text", right_up_to(2), verifier=getattr(specloop, verifier)()) == expected("qwen3_5_text")


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("granitemoehybrid", marks=pytest.mark.slow)])
def test_the_triton_kernels_decode(family):
    pytest.importorskip("triton")
    target = hybrid_target(family, dtype=torch.float32)
    engine = static(Engine(target, drafter=specloop.NGram(), tree=StaticTree(), backend="triton"))
    assert tokens_of(engine.generate([[3, 4, 3, 5, 3]], max_new_tokens=4)) == [
        reference(target.model, [3, 4, 3, 5, 3], 4)
    ]


@pytest.mark.parametrize("family", quick_first(["qwen3_5_text", "lfm2", "nemotron_h"]))
@pytest.mark.parametrize("fault", ["a stale state", "a leak between rows", "no commit"])
def test_planted_faults_change_the_output(monkeypatch, family, fault):
    hybrid_target(family)
    keep = recurrent.RecurrentPool.keep_path

    def leaking(pool, *given):
        keep(pool, *given)
        pool.states[:, 0] += 0.1 * pool.states[:, -1]

    hook = "open" if fault == "a stale state" else "keep_path"
    monkeypatch.setattr(recurrent.RecurrentPool, hook, leaking if "leak" in fault else lambda *_: None)
    engine = Engine(hybrid_target(family), drafter=specloop.NGram(), batch_size=2)
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=NEW)) != expected(family)


@pytest.mark.parametrize("kind", quick_first([specloop.Eagle3, specloop.MTP, specloop.DFlash]))
def test_a_head_trains_decodes_and_replays(tmp_path, kind):
    target = hybrid_target(dtype=torch.float32, vocab_size=6)
    engine, prompts = (
        Engine(target, drafter=kind(), tree=StaticTree(), batch_size=2),
        random_prompts([4, 7] * 20, vocab=6),
    )
    data = specloop.TrainingData(prompts=prompts, max_new_tokens=12)
    specloop.train_drafter(engine, folder=tmp_path, data=data, training=specloop.Training(epochs=2), cache_dir=tmp_path)
    live = engine.generate(prompts[:3], max_new_tokens=NEW)
    assert tokens_of(live) == [reference(target.model, prompt, NEW) for prompt in prompts[:3]]
    assert Rollout(target, prompts[:3], max_new_tokens=NEW, cache_dir=tmp_path).replay(engine) == live
