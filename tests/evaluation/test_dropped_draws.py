"""A drafter that picks among true samples by their values biases a rejection rule."""

from dataclasses import replace

import pytest

import specloop
from specloop import DraftModel, DraftTree, Engine, Sampling
from tests.models import tiny_target


class DropsOddTokens(DraftModel):
    def propose(self, sequences, budget):
        tree = super().propose(sequences, budget)
        return DraftTree.from_roots(sequences.roots) if tree.tokens[0, -1] % 2 else tree


class NeverGivesQ(DraftModel):
    def propose(self, sequences, budget):
        return replace(super().propose(sequences, budget), proposal=None)


@pytest.mark.parametrize(("kind", "codes"), [(DropsOddTokens, ["unproven_drafts"]), (NeverGivesQ, [])])
def test_only_a_drafter_that_gives_q_for_some_draws_is_unproven(kind, codes):
    parts = dict(drafter=kind(tiny_target(seed=1)), tree=specloop.Chain(1), verifier=specloop.Rejection())
    engine = Engine(tiny_target(), **parts)
    engine.generate([[1, 2]], max_new_tokens=20, sampling=Sampling(temperature=1))
    assert [finding.code for finding in engine.findings] == codes
