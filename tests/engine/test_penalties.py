"""Penalties count the text and each node's own ancestors."""

from collections import Counter

import pytest
import torch

import specloop_kernels
from specloop import Chain, DraftModel, Engine, NGram, Sampling, StaticTree
from specloop.core.sampling import Streams
from tests.host_reads import guard_steps
from tests.models import perturbed, random_prompts, reference, scripted, static, tiny_target, tokens_of

VOCAB, LENGTH = 9, 16  # few tokens, so that a path repeats them
PROMPTS = random_prompts([1, 5, 2, 8, 3, 4], vocab=VOCAB)
MIXED = [
    Sampling(repetition_penalty=1.8),
    Sampling(presence_penalty=1.5),
    Sampling(frequency_penalty=0.7),
    Sampling(temperature=0.8, seed=1, repetition_penalty=0.7, presence_penalty=-0.4, frequency_penalty=1.1),
    Sampling(temperature=1.1, seed=2, top_k=3, frequency_penalty=0.9),
    Sampling(temperature=0.9, seed=3),
]


@torch.inference_mode()
def brute_force(prompt, sampling):
    output, stream = [], torch.tensor([Streams().next(sampling.seed, prompt)])
    while len(output) < LENGTH:
        text = prompt + output
        logits = tiny_target(vocab_size=VOCAB).model(torch.tensor([text])).logits[0, -1]
        for token in set(text):
            logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(output).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        if sampling.top_k:
            logits[logits < logits.topk(sampling.top_k).values[-1]] = -torch.inf
        noise = specloop_kernels.gumbel_noise(stream, torch.tensor([len(text)]), VOCAB)[0]
        output.append(int((logits + sampling.temperature * noise).argmax()))
    return output


@pytest.fixture(scope="module")
def expected():
    return [brute_force(prompt, sampling) for prompt, sampling in zip(PROMPTS, MIXED, strict=True)]


def test_the_oracle_agrees_with_transformers_and_each_penalty_matters(expected):
    model = tiny_target(vocab_size=VOCAB).model
    assert expected[0] == reference(model, PROMPTS[0], LENGTH, repetition_penalty=1.8)
    assert all(expected[row] != reference(model, PROMPTS[row], LENGTH) for row in range(3))


def truth_beside_its_own_tokens(truth, position):
    """The siblings hold tokens that the right path needs later, which must not count against it."""
    return [truth[::-1], truth[1:], truth]


@pytest.mark.parametrize(("shape", "batch_size"), [(Chain(4), 1), (StaticTree(), 4)], ids=["chain", "tree"])
@pytest.mark.parametrize("drafter", ["none", "ngram", "user", "draft_model"])
def test_a_mixed_batch_equals_brute_force(expected, drafter, shape, batch_size):
    target = tiny_target(vocab_size=VOCAB)
    drafters = {
        "ngram": NGram(),
        "user": scripted(PROMPTS, expected, truth_beside_its_own_tokens),
        "draft_model": DraftModel(perturbed(target.model)),
    }
    engine = Engine(target, drafter=drafters.get(drafter), tree=shape, batch_size=batch_size)
    outputs = engine.generate(PROMPTS, max_new_tokens=LENGTH, sampling=MIXED)
    assert tokens_of(outputs) == expected
    assert drafter == "none" or max(max(output.accepted_per_step) for output in outputs) >= 2


def test_penalties_read_nothing_on_the_host(monkeypatch, expected):
    steps = guard_steps(monkeypatch)
    engine = static(Engine(tiny_target(vocab_size=VOCAB), drafter=NGram(), tree=StaticTree(), batch_size=6))
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=4, sampling=MIXED)) == [each[:4] for each in expected]
    assert steps
