import pytest
import torch

from tests.kernels import oracles
from tests.kernels.inputs import INF, NAN, each_dtype, ints, random_trees, sampling, strided


def plant_guesses(tokens, parents, choices):
    """Make most children hold their parent's choice, so that paths are long."""
    right = (parents >= 0) & (torch.rand(tokens.shape) < 0.9)
    return torch.where(right, ints(choices).gather(1, parents.clamp(min=0)), tokens)


@pytest.mark.parametrize("nodes", [1, 5, 33, 64, 65, pytest.param(256, marks=pytest.mark.slow)])
def test_greedy_matches_oracle(ops, nodes):
    logits = torch.randn(2, nodes, 11)
    choices = oracles.choices(logits)
    tokens, parents = random_trees(2, nodes, 11)
    tokens = plant_guesses(tokens, parents, choices)
    logits[tokens < 0] = NAN
    oracles.assert_verdict(ops.verify_greedy(logits, tokens, parents), choices, tokens, parents)


@each_dtype
@pytest.mark.usefixtures("small_blocks")
def test_match_matches_oracle(ops, dtype):
    logits = torch.randn(4, 5, 21).to(dtype)
    params = sampling({"stream": -3, "top_k": 3}, {"temperature": 0.0}, {"temperature": 2.0, "stream": 8}, {})
    tokens, parents = random_trees(4, 5, 21)
    positions = ops.tree_mask(parents)[0] + 100
    thresholds = ops.truncation_threshold(logits, params)
    choices = oracles.choices(logits, params, positions, thresholds)
    tokens = plant_guesses(tokens, parents, choices)
    tokens[3, 0] = -1
    logits[tokens < 0], logits[3] = NAN, INF
    tree = strided(tokens, 0), strided(parents, 0)
    verdict = ops.verify_match(strided(logits, INF), *tree, params, positions, thresholds=thresholds)
    oracles.assert_verdict(verdict, choices, tokens, parents)
    assert verdict[2].max() > 2


def test_an_invalid_row_fails_only_a_request_that_reaches_it(ops):
    tokens, parents = ints([[7, 1, 2]] * 3), ints([[-1, 0, 0]] * 3)
    logits = torch.zeros(3, 3, 37)
    logits[:, :, 1] = 1
    logits[0, 0], logits[1, 1], logits[2, 2] = NAN, NAN, NAN
    _, emitted, count = ops.verify_greedy(logits, tokens, parents)
    assert emitted.tolist() == [[-1, -1, -1], [1, -1, -1], [1, 1, -1]]
    assert count.tolist() == [1, 2, 2]
