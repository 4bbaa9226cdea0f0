"""Faults that four tokens cannot show."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import specloop
from specloop import Rejection, Sampling, audit_verifier
from specloop.audit.long_tail import quantile_p_value, quantiles
from tests.audit.drafters import Bigram


def chain_rule(tree, p, q, rng, *, epsilon=0, top=None, least=0):
    path = [0]
    for child in range(1, len(tree)):
        token = tree.tokens[child]
        if rng.random() >= p[child - 1, token] / (q[child, token] + epsilon):
            residual = np.maximum(p[child - 1] - q[child], 0)
            if top is not None:
                residual[np.argsort(-residual)[top:]] = 0
            residual[residual < min(least, residual.max())] = 0
            residual = residual if residual.any() else p[child - 1]
            return path, rng.choice(len(residual), p=residual / residual.sum())
        path.append(child)
    return path, rng.choice(p.shape[1], p=p[path[-1]])


@pytest.mark.parametrize(
    "fault",
    [
        {"top": 20},
        {"epsilon": 1e-3},
        pytest.param({"top": 50}, marks=pytest.mark.slow),
        pytest.param({"least": 1e-3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_rule_that_is_wrong_only_in_the_tail_is_caught(fault):
    samples = 20_000 if "least" in fault else 6000  # dropping the residual's smallest entries moves little mass
    report = audit_verifier(partial(chain_rule, **fault), samples=samples)
    assert not report and report.tail_p_value < 1e-5 and report.sequence_p_value > 1e-3


def test_the_same_rule_without_a_fault_passes():
    report = audit_verifier(chain_rule, samples=3000)
    assert report and report.tail_tokens == 900 and "long tail" in str(report)
    assert audit_verifier(Rejection(), sampling=Sampling(), samples=100).tail_p_value is None


def test_a_drafter_that_hides_its_top_k_is_caught():
    class Truncating(specloop.Drafter):
        def propose(self, sequences, budget):
            logits = torch.zeros(len(sequences), 1, sequences.vocab_size, dtype=torch.float64)
            first_ten = (torch.arange(sequences.vocab_size) < 10).log()
            tree = specloop.draft_tree(sequences, budget, lambda level: logits + first_ten)
            return replace(tree, proposal=specloop.Proposal(logits.expand(-1, 4, -1), drawn="with_replacement"))

    report = audit_verifier(Rejection(), drafter=Truncating(), samples=2000)
    assert not report and report.sequence_p_value > 1e-3


def test_a_drafter_for_four_tokens_alone_is_still_audited():
    report = audit_verifier(Rejection(), drafter=Bigram(), samples=300)
    assert report and any("tested on four alone" in note for note in report.notes)


def test_false_alarms_are_no_commoner_than_the_level():
    generator, rng = torch.Generator().manual_seed(0), np.random.default_rng(0)
    p, q = (3 * torch.rand(2, 1, 40, generator=generator, dtype=torch.float64)).round().softmax(2)  # with many ties
    tokens = torch.multinomial(p[0], 30_000, replacement=True, generator=generator)[:, None]
    drawn = quantiles(tokens, p.expand(len(tokens), -1), q.expand(len(tokens), -1), rng)
    assert quantile_p_value(drawn) > 0.01
    assert np.mean([quantile_p_value(run) < 0.2 for run in np.split(drawn, 100, axis=1)]) <= 0.2
