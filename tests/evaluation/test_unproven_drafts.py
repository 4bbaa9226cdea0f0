"""A rule that divides by q is lossless by design only where specloop itself drew the drafts from that q."""

from dataclasses import replace

import pytest
import torch

import specloop
from specloop import DraftTree, Engine, Proposal, Rejection, Sampling, Target
from specloop.evaluation.conditions import findings
from specloop.evaluation.live import LiveEvaluation
from tests.models import random_prompts, static, tiny_model

LOGITS = torch.randn(61, 61, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Argmax(specloop.Drafter):
    def propose(self, sequences, budget):
        logits = LOGITS[sequences.roots]
        chain = DraftTree.from_chain(sequences.roots, logits.argmax(1, keepdim=True))
        return replace(chain, proposal=Proposal(logits[:, None], drawn="with_replacement"))


class Drawn(specloop.Drafter):
    def __init__(self, afterwards=lambda tree: tree):
        self.afterwards = afterwards

    def propose(self, sequences, budget):
        tree = specloop.draft_tree(sequences, budget, lambda level: LOGITS[level.tree.tokens[:, level.nodes]])
        return self.afterwards(tree) if tree.proposal else tree


class Pruning(specloop.Policy):
    def choose(self, batch_size):
        return self.shape

    def prune_tree(self, sequences, tree):
        return (tree.tokens % 2 == 0) | (tree.parents < 0)


def sharpened_in_place(tree):
    tree.proposal.logits.mul_(2)
    return tree


def overwritten_in_place(tree):
    tree.tokens[:, 1] = (tree.tokens[:, 1] + 1) % 61
    return tree


@pytest.fixture(scope="module")
def evaluate():
    target = Target(tiny_model(num_hidden_layers=1))

    def run(drafter, temperature=0.8, mode=lambda engine: engine, **parts):
        engine = mode(Engine(target, drafter=drafter, **{"verifier": Rejection(), **parts}))
        sampling = Sampling(temperature=temperature)
        evaluation = LiveEvaluation(engine, random_prompts([3]), max_new_tokens=5, sampling=sampling)
        (round,) = evaluation
        return round.turns[0].fidelity, {each.code: each.message for each in findings(evaluation, round.turns)}

    return run


def test_a_users_own_q_is_unproven_and_the_run_gives_the_audit_command(evaluate):
    fidelity, found = evaluate(Argmax())
    assert fidelity == "unproven" and "drafter Argmax states a q" in found["unproven_drafts"]
    assert f"specloop.audit verifier=rejection drafter=user drafter._target_={__file__}:Argmax" in found["unproven"]


@pytest.mark.parametrize(
    "afterwards",
    [
        lambda tree: replace(tree, proposal=replace(tree.proposal, logits=tree.proposal.logits * 2)),
        lambda tree: replace(tree, proposal=replace(tree.proposal, drawn="with_replacement")),
        lambda tree: tree.keep(tree.parents < 1),
        sharpened_in_place,
        overwritten_in_place,
    ],
)
def test_a_draw_that_is_changed_afterwards_is_unproven(evaluate, afterwards):
    assert evaluate(Drawn(afterwards), verifier=specloop.Traversal())[0] == "unproven"


def test_a_users_policy_that_prunes_samples_is_unproven(evaluate):
    fidelity, found = evaluate(Drawn(), policy=Pruning())
    assert fidelity == "unproven" and "policy Pruning" in found["unproven_drafts"]


def test_drafts_that_need_no_trust_stay_lossless(evaluate):
    assert evaluate(Drawn())[0] == evaluate(Drawn(), mode=static)[0] == "lossless"
    assert evaluate(Drawn(lambda tree: replace(tree, proposal=None)))[0] == "lossless"
    assert evaluate(Argmax(), temperature=0)[0] == "lossless"
    assert evaluate(Argmax(), verifier=specloop.Match())[0] == "identical"
