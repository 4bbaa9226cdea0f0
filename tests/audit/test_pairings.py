"""Every lossless rule passes the audit on every pairing that it accepts, and the others are refused."""

from itertools import product
from pathlib import Path

import pytest

from specloop import (
    BlockVerification,
    Chain,
    DynamicTree,
    FunctionVerifier,
    Match,
    Rejection,
    Sampling,
    SpecloopError,
    StaticTree,
    Traversal,
    audit_verifier,
)
from tests.audit.drafters import DRAFTERS, Bigram, guesses

EXAMPLES = Path(__file__).parents[2] / "examples"


def kernel():
    pytest.importorskip("triton")
    return FunctionVerifier(f"{EXAMPLES}/triton_rejection.py:verify")


RULES = {
    "match": Match,
    "rejection": Rejection,
    "block": BlockVerification,
    "traversal": Traversal,
    "function": lambda: FunctionVerifier(f"{EXAMPLES}/rejection.py:verify"),
    "kernel": kernel,
}
TREES = {
    "chain": Chain(depth=3),
    "static": StaticTree([[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0]]),
    "dynamic": DynamicTree(nodes=6, depth=3, top_k=2),
}
UNSCORED = ("ngram", "one guess", "two guesses")  # a dynamic tree needs scores
HAND_DRAWN = ("d2t", "with replacement", "without replacement")  # these would attach their q to a pruned tree

# Each rule, drafter and tree at least once, and each way of drawing siblings under each rule that weighs them.
COVERING = [
    ("match", "sampled model", "dynamic"),
    ("match", "eagle3", "static"),
    ("rejection", "ngram", "static"),
    ("rejection", "with replacement", "static"),
    ("rejection", "larger head", "static"),
    ("rejection", "mtp", "dynamic"),
    ("block", "d2t", "chain"),
    ("block", "one guess", "chain"),
    ("block", "dflash", "chain"),
    ("traversal", "with replacement", "static"),
    ("traversal", "without replacement", "static"),
    ("traversal", "greedy model", "static"),
    ("function", "d2t", "static"),
    ("function", "two guesses", "chain"),
    ("kernel", "with replacement", "static"),
    ("kernel", "smaller head", "static"),
]


def accepted(rule, drafter, tree):
    if rule == "block":
        return tree == "chain" and drafter != "two guesses"
    return tree != "dynamic" or drafter not in UNSCORED + HAND_DRAWN


@pytest.mark.parametrize(
    ("rule", "drafter", "tree"),
    [
        pytest.param(*pairing, marks=[] if pairing in COVERING else pytest.mark.slow)
        for pairing in product(RULES, DRAFTERS, TREES)
        if accepted(*pairing)
    ],
)
def test_lossless(rule, drafter, tree):
    report = audit_verifier(RULES[rule](), drafter=DRAFTERS[drafter](), tree=TREES[tree], samples=3000, length=5)
    assert report, str(report)
    assert report.acceptance_length > 1.05


@pytest.mark.parametrize(
    "rule", ["rejection", *(pytest.param(r, marks=pytest.mark.slow) for r in RULES if r != "rejection")]
)
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=1.4, top_k=3, min_p=0.3),
        Sampling(temperature=1, repetition_penalty=1.6, presence_penalty=0.5, frequency_penalty=0.4),
    ],
    ids=["filters", "penalties"],
)
def test_lossless_under_other_settings(rule, sampling):
    tree = TREES["chain" if rule == "block" else "static"]
    report = audit_verifier(RULES[rule](), tree=tree, sampling=sampling, samples=3000, length=5)
    assert report, str(report)


@pytest.mark.parametrize("rule", ["rejection", "block", "traversal", "function", "kernel"])
def test_dividing_by_the_q_of_picked_children_is_refused(rule):
    with pytest.raises(SpecloopError, match=r"would be biased.*picked as the top k.*verifier=match"):
        audit_verifier(RULES[rule](), drafter=Bigram(drawn="top_k"), samples=100)


def test_match_is_lossless_on_picked_children():
    assert audit_verifier(Match(), drafter=Bigram(drawn="top_k"), tree=TREES["static"], samples=1000)


@pytest.mark.parametrize("setting", [dict(tree=TREES["static"]), dict(tree=TREES["dynamic"]), dict(drafter=guesses)])
def test_block_refuses_branches(setting):
    with pytest.raises(SpecloopError, match=r"judges one chain.*verifier=traversal"):
        audit_verifier(BlockVerification(), **setting, samples=100)
