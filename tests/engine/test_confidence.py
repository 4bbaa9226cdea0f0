"""Confidence scheduling, on a simulated clock, and the audit of policies."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import specloop
from specloop import Chain, Confidence, Engine, Policy, Rejection, StepReport
from specloop.audit import audit_verifier
from tests.drafters.test_every_method import DRAFTERS
from tests.models import perturbed, random_prompts, reference, tiny_target, tokens_of

PROMPTS = random_prompts([3, 8, 5, 11])


def decode(seconds_per_node, confidence=None):
    """The draft is right many the time."""

    class Timed(Confidence):
        def observe(self, report: StepReport):
            seconds = 1 + seconds_per_node * report.proposed + 9 * (report.shape is None)
            super().observe(report._replace(seconds=report.seconds and seconds))

    class Drafter(specloop.DraftModel):
        def propose(self, sequences, budget):
            tree = super().propose(sequences, budget if confidence is None else replace(budget, floor=None))
            return tree if confidence is None else replace(tree, confidence=tree.live * confidence)

    target = tiny_target()
    parts = dict(drafter=Drafter(perturbed(target.model, 0.03)), tree=Chain(depth=6), policy=Timed())
    outputs = Engine(target, batch_size=2, **parts).generate(PROMPTS * 2, max_new_tokens=100)
    assert tokens_of(outputs[:4]) == [reference(target.model, prompt, 100) for prompt in PROMPTS]
    return np.concatenate([output.proposed_per_step for output in outputs[4:]])


def test_dearer_nodes_mean_fewer_and_each_row_gets_its_own_share():
    cheap, dear = decode(0.001), decode(0.2)
    assert cheap.mean() > dear.mean() + 1 and len(set(dear)) > 2


@pytest.mark.slow
def test_a_drafter_that_overstates_its_confidence_is_found_out():
    """At its word, all six tokens would be worth their price."""
    assert decode(0.2, confidence=0.85).mean() < 4


class Peeking(Policy):
    def choose(self, batch_size):
        return self.shape

    def prune_tree(self, sequences, tree):
        if tree.proposal is None:
            return tree.live
        rows = torch.arange(len(tree.tokens))[:, None]
        q = tree.proposal.logits.softmax(2)[rows, tree.parents[:, 1:], tree.tokens[:, 1:]]
        return torch.cat([tree.live[:, :1], q > 0.3], dim=1)


def test_the_audit_catches_a_policy_that_looks_at_a_drafts_own_value():
    assert not audit_verifier(Rejection(), policy=Peeking(), samples=4000)


class Pricey(Confidence):
    """A price at which many of the audit's drafts are cut."""

    def choose(self, batch_size):
        if hasattr(self, "_floor"):
            self._floor.fill_(0.35)
        return self.shape


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verifier", "tree"),
    [
        (Rejection, Chain(depth=3)),
        (Rejection, specloop.StaticTree()),
        (specloop.BlockVerification, Chain(depth=3)),
        (specloop.Traversal, specloop.StaticTree()),
    ],
)
def test_confidence_passes_the_audit(verifier, tree):
    whole, cut = (audit_verifier(verifier(), tree=tree, policy=policy, samples=8000) for policy in (None, Pricey()))
    assert cut.lossless and cut.tried < 0.97 * whole.tried


@pytest.mark.slow
@pytest.mark.parametrize("verifier", [specloop.Match, Rejection])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_every_newer_drafter_passes_the_audit(drafter, verifier):
    make = {"layer_skip": specloop.LayerSkip, "dspark": lambda: specloop.DSpark(load_format="dummy")}
    report = audit_verifier(
        verifier(), drafter=make.get(drafter, DRAFTERS[drafter])(), tree=specloop.StaticTree(), samples=8000
    )
    assert report.lossless
