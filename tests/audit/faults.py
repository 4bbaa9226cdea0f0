"""Biased set-ups of the kinds that people really write. Each is the arguments of an audit."""

import copy
from dataclasses import replace
from unittest.mock import patch

from examples.rejection import verify
from specloop import BlockVerification, DraftModel, Rejection, Relaxed, StaticTree, Typical, Verdict
from specloop.audit import draft_model
from specloop.drafters import picking
from specloop_kernels import gumbel_noise, verify_block
from tests.audit.drafters import Bigram


def resamples_from_p(tree, p, q, rng):
    path, _ = verify(tree, p, q, rng)
    return path, rng.choice(p.shape[1], p=p[path[-1]])


def forgets_the_drafts_temperature(tree, p, q, rng):
    return verify(tree, p, q**0.8 / (q**0.8).sum(1, keepdims=True), rng)


class _OneUniform:
    def __init__(self, rng):
        u = rng.random()
        self.random, self.choice = lambda: u, rng.choice


def one_uniform_for_a_step(tree, p, q, rng):
    return verify(tree, p, q, _OneUniform(rng))


def _changed(sequences, **fields):
    twin = copy.copy(sequences)
    vars(twin).update(fields)
    return twin


class AcceptsByPosition(BlockVerification):
    """Its uniforms are keyed by position alone, so a position that is drafted again meets its old one."""

    def __call__(self, logits, tree, sequences, depths):
        positions = sequences.lengths[:, None] + depths
        noise = gumbel_noise(sequences.params.stream, sequences.lengths * 0, 32, purpose=7).gather(1, positions)
        return Verdict(
            *verify_block(
                *(logits, tree.tokens, tree.parents, sequences.params, positions, sequences.steps),
                thresholds=sequences.thresholds(logits),
                draft_logits=tree.proposal and tree.proposal.over_target(*logits.shape[1:]),
                uniforms=(-(-noise).exp()).exp(),
            )
        )


class DraftsByPosition(DraftModel):
    """The same fault on the drafter's side: it samples with the noise that is meant for `match`."""

    def propose(self, sequences, budget):
        noise = picking.draft_noise
        with patch.object(picking, "draft_noise", lambda sequences, draw, *rest: noise(sequences, "coupled", *rest)):
            return super().propose(sequences, budget)


class IgnoresTopP(Rejection):
    def __call__(self, logits, tree, sequences, depths):
        return super().__call__(logits, tree, _changed(sequences, thresholds=lambda logits: None), depths)


class HidesThatItPicks(Bigram):
    def propose(self, sequences, budget):
        tree = super().propose(sequences, budget)
        return replace(tree, proposal=replace(tree.proposal, drawn="without_replacement"))


FAULTS = {
    "resampling from p": lambda: dict(verifier=resamples_from_p),
    "a wrong q": lambda: dict(verifier=forgets_the_drafts_temperature),
    "one uniform for a step": lambda: dict(verifier=one_uniform_for_a_step),
    "no step in the verifier's key": lambda: dict(verifier=AcceptsByPosition()),
    "no step in the drafter's key": lambda: dict(verifier=BlockVerification(), drafter=DraftsByPosition(draft_model())),
    "top-k children": lambda: dict(verifier=Rejection(), drafter=HidesThatItPicks(drawn="top_k"), tree=StaticTree()),
    "ignored top-p": lambda: dict(verifier=IgnoresTopP()),
    "typical": lambda: dict(verifier=Typical()),
    "relaxed": lambda: dict(verifier=Relaxed()),
}
