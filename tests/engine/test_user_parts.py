"""What the engine does not take on trust from a user's verifier or drafter."""

import numpy as np
import pytest
import torch

import specloop
from specloop import (
    Chain,
    Drafter,
    DraftModel,
    DraftTree,
    DynamicTree,
    Engine,
    Match,
    NGram,
    Proposal,
    Rejection,
    Sampling,
    SpecloopError,
)
from specloop.evaluation.lossless import fidelity_of
from tests.audit.drafters import Bigram
from tests.models import VOCAB, static, tiny_target

PROMPTS = [[1, 2, 3, 1, 2]]
SAMPLED = Sampling(temperature=1.0)


def spoiled(change):
    class Spoiled(Match):
        def __call__(self, *arguments):
            return change(*super().__call__(*arguments))

    return Engine(tiny_target(), drafter=NGram(), verifier=Spoiled())


@pytest.mark.parametrize(
    "change",
    [
        lambda path, emitted, count: (path, emitted, count - 1),
        lambda path, emitted, count: (path, emitted + VOCAB + 1, count),
        lambda path, emitted, count: (path + 9 * (path >= 0), emitted, count),
    ],
)
def test_an_impossible_verdict_is_named_or_fails_its_request(change):
    with pytest.raises(SpecloopError, match="verifier Spoiled returned path"):
        spoiled(change).generate(PROMPTS, max_new_tokens=5)
    (output,) = static(spoiled(change)).generate(PROMPTS, max_new_tokens=5)
    assert (output.finish_reason, output.token_ids) == ("error", [])


def test_a_verdict_may_be_a_plain_tuple_and_nothing_else():
    expected = Engine(tiny_target(), drafter=NGram()).generate(PROMPTS, max_new_tokens=5)
    assert spoiled(lambda *parts: parts).generate(PROMPTS, max_new_tokens=5) == expected
    with pytest.raises(SpecloopError, match=r"must return \(path, emitted, count\)"):
        spoiled(lambda *parts: parts[:2]).generate(PROMPTS, max_new_tokens=5)


def test_a_changed_rule_does_not_inherit_the_lossless_label():
    class Changed(Rejection):
        def __call__(self, logits, *rest):
            return super().__call__(logits * 0, *rest)

    class Renamed(Rejection):
        pass

    assert [fidelity_of(rule()) for rule in (Changed, Renamed)] == ["unproven", "lossless"]


def test_samples_on_a_pruned_tree_are_refused():
    engine = Engine(tiny_target(vocab_size=4), drafter=Bigram(), tree=DynamicTree(top_k=2), verifier=Rejection())
    with pytest.raises(SpecloopError, match=r"would be biased.*pruned"):
        engine.generate(PROMPTS, max_new_tokens=6, sampling=SAMPLED)


@pytest.mark.parametrize("shape", [(1, 1, VOCAB), (1, 3, 3)])
def test_a_proposal_that_does_not_cover_its_tree_is_named(shape):
    class Short(Drafter):
        def propose(self, sequences, budget):
            chain = DraftTree.from_chain(sequences.roots, torch.full((1, 3), 5))
            return DraftTree(chain.tokens, chain.parents, Proposal(torch.zeros(shape), drawn="with_replacement"))

    with pytest.raises(SpecloopError, match=r"drafter Short returned token 5 .* do not cover"):
        Engine(tiny_target(), drafter=Short(), verifier=Rejection()).generate(PROMPTS, sampling=SAMPLED)


def test_a_drafter_that_served_another_target_still_serves_its_own():
    drafter = DraftModel(tiny_target())
    engine = Engine(tiny_target(), drafter=drafter)
    Engine(tiny_target(vocab_size=4), drafter=drafter).generate(PROMPTS, max_new_tokens=3)
    assert engine.generate(PROMPTS, max_new_tokens=11)[0].emitted_per_step == [5, 5]


def test_hints_for_likely_mistakes():
    with pytest.raises(SpecloopError, match=r"DraftModel\(model\)"):
        Engine(tiny_target(), drafter=tiny_target().model)
    with pytest.raises(SpecloopError, match="p and q are NumPy arrays"):
        Engine(tiny_target(), verifier=lambda tree, p, q, rng: ([0], torch.multinomial(p[0], 1))).generate(PROMPTS)
    assert specloop.audit.draft_model


def test_numpy_scalars_are_numbers():
    def decode(integer, real):
        engine = Engine(tiny_target(), drafter=NGram(), tree=Chain(depth=integer(2)), batch_size=integer(2))
        sampling = Sampling(temperature=real(0.5), top_k=integer(9), seed=integer(3))
        return engine.generate(PROMPTS, max_new_tokens=integer(6), sampling=sampling)

    assert decode(np.int64, np.float32) == decode(int, float)
