"""Logits that allow no token fail their own request, under every verifier, and only where decoding reaches them."""

import pytest
import torch

import specloop
from examples.rejection import verify
from specloop import Chain, DraftModel, Engine, Sampling, Target
from tests.models import VOCAB, perturbed, random_prompts, static, tiny_target, tokens_of

VERIFIERS = ["Match", "Rejection", "BlockVerification", "Traversal", "Typical", "Relaxed", "user"]
PROMPTS = random_prompts([4, 4, 4, 20, 20, 20])
POSITION = 6  # the logits here give new token 3 of a short prompt, and a long one never asks for them


def engine_with(verifier, **options):
    target = tiny_target()
    verifier = verify if verifier == "user" else getattr(specloop, verifier)()
    return Engine(target, drafter=DraftModel(perturbed(target.model)), tree=Chain(3), verifier=verifier, **options)


def spoil(monkeypatch, where):
    """`where(block)` gives the value to write over each node's logits, or 0 to leave them."""
    forward = Target.forward

    def spoiled(self, cache, blocks, taps=()):
        outputs = forward(self, cache, blocks, taps)
        for block, output in zip(blocks, outputs, strict=True):
            if self is tiny_target():
                values = where(block) if block.scored is None else where(block).gather(1, block.scored)
                output.logits.copy_(torch.where(values[..., None] == 0, output.logits, values[..., None]))
        return outputs

    monkeypatch.setattr(Target, "forward", spoiled)


@pytest.mark.parametrize("temperature", [0.0, 0.9])
@pytest.mark.parametrize("verifier", VERIFIERS)
def test_a_row_without_a_token_fails_alone(monkeypatch, verifier, temperature):
    engine = engine_with(verifier, batch_size=4)
    options = dict(max_new_tokens=7, sampling=Sampling(temperature=temperature, top_k=9, top_p=0.95))
    sound = tokens_of(engine.generate(PROMPTS, **options))
    by_row = torch.tensor([torch.nan, -torch.inf, torch.inf, torch.nan])[:, None]
    spoil(monkeypatch, lambda b: torch.where(b.positions == POSITION, by_row[b.first_row :][: len(b.tokens)], 0))

    for mode in (lambda engine: engine, static):
        outputs = mode(engine).generate(PROMPTS, **options)
        for failed in outputs[:3]:
            assert (failed.finish_reason, len(failed.token_ids)) == ("error", 3)
            assert failed.error == "the logits for new token 3 hold NaN or +inf, or allow no token"
            assert all(0 <= token < VOCAB for token in failed.token_ids)
        assert tokens_of(outputs[3:]) == sound[3:]


@pytest.mark.parametrize("verifier", VERIFIERS)
def test_a_failure_in_the_prompt_pass_yields_no_token(monkeypatch, verifier):
    engine = engine_with(verifier, batch_size=2)
    spoil(monkeypatch, lambda block: torch.where(block.positions == 3, torch.nan, 0))
    failed, sound = engine.generate(PROMPTS[2:4], max_new_tokens=2, sampling=Sampling(temperature=1.0))
    assert (failed.finish_reason, failed.token_ids, sound.finish_reason) == ("error", [], "length")


@pytest.mark.parametrize("verifier", VERIFIERS)
def test_nan_after_a_rejected_token_does_no_harm(monkeypatch, verifier):
    target, sampling = tiny_target(), Sampling(temperature=1.0, top_k=1)
    expected = tokens_of(Engine(target).generate(PROMPTS[:1], max_new_tokens=4, sampling=sampling))
    unused = max(set(range(VOCAB)) - {*PROMPTS[0], *expected[0]})
    verifier = engine_with(verifier).verifier
    engine = Engine(target, drafter=lambda history, depth: [unused] * depth, verifier=verifier)
    spoil(monkeypatch, lambda block: torch.where(block.tokens == unused, torch.nan, 0))
    assert tokens_of(engine.generate(PROMPTS[:1], max_new_tokens=4, sampling=sampling)) == expected
