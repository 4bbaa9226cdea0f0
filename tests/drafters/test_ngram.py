import pytest
import torch

from specloop import Budget, Chain, NGram, Sampling, SpecloopError, StaticTree
from tests.models import bare_sequences


def propose(drafter, shape, history):
    sequences = bare_sequences(slots=1, max_length=64, static=True)
    sequences.admit([0], [history], limits=[64], samplings=[Sampling()], streams=[0])
    sequences.active[0] = True
    return drafter.propose(sequences, Budget(shape, torch.tensor([shape.depth]))).tokens[0].tolist()


HISTORY = [1, 2, 3, 4, 1, 2, 3, 5, 9, 2, 6, 7, 1, 2]


@pytest.mark.parametrize(("pick", "draft"), [("earliest", [3, 4]), ("latest", [3, 5])])
def test_a_chain_follows_the_longest_match(pick, draft):
    assert propose(NGram(pick=pick), Chain(depth=2), HISTORY) == [2, *draft]


def test_a_tree_branches_where_matches_disagree():
    shape = StaticTree([[0], [1], [2], [0, 0], [0, 1], [1, 0]])
    assert propose(NGram(pick="earliest"), shape, HISTORY) == [2, 3, 6, -1, 4, 5, 7]


@pytest.mark.parametrize("history", [[4], [1, 2, 3]])
def test_no_match_is_an_empty_draft(history):
    assert propose(NGram(), Chain(depth=2), history) == [history[-1], -1, -1]


@pytest.mark.parametrize("options", [dict(min_ngram=0), dict(max_ngram=1, min_ngram=2), dict(pick="first")])
def test_bad_settings_are_named(options):
    with pytest.raises(SpecloopError, match=f"drafter.{next(iter(options))} must be"):
        NGram(**options)
