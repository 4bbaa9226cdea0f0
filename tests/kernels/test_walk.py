import pytest
import torch

from tests.kernels import oracles
from tests.kernels.inputs import NODE_COUNTS, ints, random_trees, shared_cases, strided


@pytest.mark.parametrize("nodes", NODE_COUNTS)
def test_matches_oracle(ops, nodes):
    tokens, parents = random_trees(5, nodes, 1)
    tokens[(torch.rand(tokens.shape) < 0.1) & (parents >= 0)] = 1
    tokens[0] = 0  # the whole chain is accepted
    choices = torch.zeros_like(tokens)
    verdict = ops.walk_tree(*(strided(tensor, 0) for tensor in (choices, tokens, parents)))
    oracles.assert_verdict(verdict, choices.tolist(), tokens, parents)
    assert verdict[2][0] == nodes


@pytest.mark.parametrize(
    ("choices", "tokens", "parents", "path", "emitted"),
    [
        pytest.param([1, 2, 3], [-1, 1, 2], [-1, 0, 1], [], [], id="idle"),
        pytest.param([-1, -1, -1], [4, -1, -1], [-1, -1, -1], [0], [-1], id="empty slot against a failed choice"),
        pytest.param([0, -1, 5], [4, 0, 2], [-1, 0, 1], [0, 1], [0, -1], id="failure at the last node"),
        pytest.param([2, -1, 5], [4, 1, 2], [-1, 0, 0], [0, 2], [2, 5], id="failure off the path"),
        pytest.param([1, 7, 8], [4, 1, 1], [-1, 0, 0], [0, 1], [1, 7], id="twins: the lower"),
        pytest.param([1, 7, 8, 9], [4, 1, 1, 8], [-1, 0, 0, 2], [0, 2, 3], [1, 8, 9], id="twins: the longer"),
        pytest.param([1, 3, 9], [4, 2, 3], [-1, 0, 1], [0], [1], id="match below a rejection"),
        pytest.param([2**40, 1], [4, 0], [-1, 0], [0], [2**40], id="ids are compared whole"),
    ],
)
def test_edges(ops, choices, tokens, parents, path, emitted):
    verdict = ops.walk_tree(ints([choices]), ints([tokens]), ints([parents]))
    expected = [oracles.padded(path, len(tokens)), oracles.padded(emitted, len(tokens)), len(path)]
    assert [part[0].tolist() for part in verdict] == expected


@pytest.mark.parametrize("name", ["greedy_chain", "greedy_tree"])
def test_shared_cases(ops, name):
    for case in shared_cases(name):
        choices, tokens, parents = (ints([case[key]]) for key in ("target_argmax", "tokens", "parents"))
        logits = torch.nn.functional.one_hot(choices.clamp(min=0)).float()
        expected = [oracles.padded(case[key], tokens.shape[1]) for key in ("path", "emitted")] + [len(case["path"])]
        for verdict in (ops.walk_tree(choices, tokens, parents), ops.verify_greedy(logits, tokens, parents)):
            assert [part[0].tolist() for part in verdict] == expected, case["name"]
