from itertools import product

import numpy as np
import pytest
import torch

from specloop import (
    BlockVerification,
    Chain,
    Match,
    NGram,
    Rejection,
    Sampling,
    SpecloopError,
    Verifier,
    audit_verifier,
)
from specloop.audit.exact import PROMPT, next_token_tables, sequence_probabilities, target_model
from specloop.audit.run import DEFAULT_SAMPLING
from tests.audit.drafters import BIGRAMS, Bigram


def test_the_law_is_that_of_transformers_own_sampling():
    settings = dict(temperature=0.7, top_k=3, top_p=0.9, min_p=0.1, repetition_penalty=1.3)
    law = sequence_probabilities(next_token_tables(Sampling(**settings), 4))
    model = target_model()
    model.set_attn_implementation("eager")
    torch.manual_seed(0)
    prompts = torch.tensor([PROMPT] * 40)
    drawn = model.generate(
        prompts, max_new_tokens=4, do_sample=True, output_scores=True, return_dict_in_generate=True, **settings
    )
    chances = model.compute_transition_scores(drawn.sequences, drawn.scores, normalize_logits=True).sum(1).exp()
    assert law.sum() == pytest.approx(1) and (law == 0).any()
    np.testing.assert_allclose(law[tuple(drawn.sequences[:, len(PROMPT) :].T.numpy())], chances, rtol=1e-4)


def test_the_target_depends_on_more_than_its_last_two_tokens():
    last = next_token_tables(DEFAULT_SAMPLING, 4)[-1]
    assert np.abs(last - last.mean(0)).sum(-1).mean() / 2 > 0.05


@pytest.mark.slow
def test_acceptance_lengths_match_the_papers_formulas_and_block_attains_the_optimum():
    depth, tables = 3, next_token_tables(DEFAULT_SAMPLING, 4)
    by_rejection = by_block = 1
    for first, *draft in product(range(4), repeat=depth + 1):
        text = (first, *draft)
        q = [float(BIGRAMS[text[i], text[i + 1]]) for i in range(depth)]
        if chance := tables[0][first] * np.prod(q):
            survives = weight = 1
            for i in range(depth):
                ratio = tables[i + 1][text[: i + 2]] / q[i]
                survives, weight = survives * min(1, ratio), min(1, weight * ratio)
                by_rejection, by_block = by_rejection + chance * survives, by_block + chance * weight

    rejection, block = (
        audit_verifier(rule, drafter=Bigram(), tree=Chain(depth=depth), samples=12000, length=5)
        for rule in (Rejection(), BlockVerification())
    )
    assert rejection.chain_optimum == block.chain_optimum == pytest.approx(by_block)
    assert rejection.acceptance_length == pytest.approx(by_rejection, abs=4 * rejection.acceptance_error)
    assert block.acceptance_length == pytest.approx(by_block, abs=4 * block.acceptance_error)
    assert block.acceptance_length > rejection.acceptance_length + 3 * block.acceptance_error


def test_every_rule_attains_the_optimum_of_a_certain_drafter():
    report = audit_verifier(Match(), drafter=NGram(), samples=3000)
    assert report.acceptance_length == pytest.approx(report.chain_optimum, abs=4 * report.acceptance_error)


def test_the_report_repeats_and_says_what_was_not_covered():
    def short(history, max_tokens):
        return [1]

    state = torch.get_rng_state()
    first, second = (audit_verifier(Rejection(), drafter=short, samples=200) for _ in range(2))
    assert first == second and torch.equal(state, torch.get_rng_state())
    assert first.notes == (
        "no draft was sampled, so the use of q is untested",
        "no draft branched, so siblings are untested",
        "drafts reached depth 1 of the tree's 4",
    )


def test_a_run_without_drafts_is_no_proof():
    with pytest.raises(SpecloopError, match="no draft token was ever tried"):
        audit_verifier(Rejection(), drafter=lambda history, max_tokens: [], samples=100)


def test_a_run_with_failed_requests_is_no_proof():
    class GivesUp(Verifier):
        def __call__(self, logits, tree, sequences, depths):
            return Match()(logits * torch.nan, tree, sequences, depths)

    with pytest.raises(SpecloopError, match="GivesUp gave no token for 100 of 100"):
        audit_verifier(GivesUp(), samples=100)


@pytest.mark.parametrize(
    "option", [dict(samples=5), dict(length=2), dict(length=10), dict(alpha=0), dict(sampling=0.7), dict(device="tpu")]
)
def test_bad_options_are_named(option):
    with pytest.raises(SpecloopError, match=next(iter(option))):
        audit_verifier(Match(), **option)
