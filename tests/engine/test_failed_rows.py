"""Logits that allow no token fail their own request, under every verifier, and only where decoding reaches them."""

import pytest
import torch

import specloop
from examples.rejection import verify
from specloop import Chain, DraftModel, Engine, Sampling, Target
from tests.models import (
    VOCAB,
    perturbed,
    random_prompts,
    reference,
    scripted,
    static,
    tiny_model,
    tiny_target,
    tokens_of,
)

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
def test_a_failure_in_prefill_yields_no_token(monkeypatch, verifier):
    engine = engine_with(verifier, batch_size=2)
    spoil(monkeypatch, lambda block: torch.where(block.positions == 3, torch.nan, 0))
    failed, sound = engine.generate(PROMPTS[2:4], max_new_tokens=2, sampling=Sampling(temperature=1.0))
    assert (failed.finish_reason, failed.token_ids, sound.finish_reason) == ("error", [], "length")


def with_a_poisoned_token(dtype=torch.float64):
    """A target whose embedding of one token is NaN, its answer to a prompt that lacks the token, and the token."""
    model = tiny_model(dtype=dtype)
    answer = reference(model, PROMPTS[0], 12)
    poison = min(set(range(4, VOCAB)) - {*PROMPTS[0], *answer})
    model.get_input_embeddings().weight.data[poison] = torch.nan
    return Target(model), answer, poison


def assert_the_poison_does_no_harm(engine_of, dtype=torch.float64, **options):
    """Every step accepts one draft token, and rejects a NaN after it and one beside it."""
    target, answer, poison = with_a_poisoned_token(dtype)
    drafter = scripted(PROMPTS[:1], [answer], lambda truth, _: [[truth[0], poison][: len(truth)], [poison]])
    (output,) = engine_of(target, drafter).generate(PROMPTS[:1], max_new_tokens=12, trace=True, **options)
    assert output.token_ids == answer and output.accepted_per_step[:5] == [1] * 5
    assert all(tree["tokens"].count(poison) == 2 for tree in output.trees[:4])
    (failed,) = engine_of(target, drafter).generate([[poison, *PROMPTS[0]]], max_new_tokens=1, **options)
    assert failed.finish_reason == "error"


@pytest.mark.parametrize("verifier", [each for each in VERIFIERS if each not in ("BlockVerification", "user")])
def test_nan_in_a_rejected_node_does_no_harm_under_any_verifier(verifier):
    rule, sampling = engine_with(verifier).verifier, Sampling(temperature=1.0, top_k=1)
    assert_the_poison_does_no_harm(lambda *parts: Engine(parts[0], drafter=parts[1], verifier=rule), sampling=sampling)


@pytest.mark.parametrize("path", ["padded", "native", "triton"])
def test_nan_in_a_rejected_node_does_no_harm_on_any_path(path):
    def engine_of(target, drafter):
        engine = Engine(target, drafter=drafter, backend="triton" if path == "triton" else "auto")
        return static(engine) if path == "padded" else engine

    assert_the_poison_does_no_harm(engine_of, torch.float32)
