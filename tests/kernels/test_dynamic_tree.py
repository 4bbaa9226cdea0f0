import math
import random

import pytest
import torch

from tests.kernels.inputs import INF, NAN, floats, ints, shared_cases, strided

each_score_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fp32", "fp64"])


def best(scores, count):
    ranked = sorted((-score, index) for index, score in enumerate(scores) if score > -INF)
    return sorted(index for _, index in ranked[:count])


def padded(values, length):
    return values + [-1] * (length - len(values))


def pruned(tokens, parents, scores, nodes):
    kept = best(scores, nodes) if tokens[0] >= 0 else []
    links = [kept.index(parents[index]) if index else -1 for index in kept]
    return padded([tokens[index] for index in kept], nodes), padded(links, nodes)


def expand(root, children, top_k, depth, choose=best):
    """EAGLE-2's candidates. `children(token)` lists the (token, log-probability) pairs that follow a node."""
    tokens, parents, scores, frontier = [root], [-1], [0.0], [0]
    for _ in range(depth):
        first = len(tokens)
        for parent in frontier:
            for token, log_probability in children(tokens[parent]):
                tokens.append(token)
                parents.append(parent)
                scores.append(scores[parent] + log_probability)
        frontier = [first + index for index in choose(scores[first:], top_k)]
    return tokens, parents, scores


def paths(tokens, parents):
    found = []
    for token, parent in zip(tokens, parents, strict=True):
        found.append((*found[parent], token) if parent >= 0 else (token,))
    return sorted(found)


@each_score_dtype
@pytest.mark.parametrize(("candidates", "count"), [(1, 1), (1, 3), (5, 40), (16, 16), (37, 1), (37, 20)])
def test_best_candidates_equal_brute_force(ops, small_blocks, dtype, candidates, count):
    special = torch.tensor([-INF, NAN, INF, 0.0, -0.0, -1.0, torch.finfo(dtype).min], dtype=dtype)
    distinct = torch.randn(candidates, dtype=dtype)
    scores = torch.stack([distinct, distinct.round(), special[torch.randint(len(special), (candidates,))]])
    expected = [padded(best(row, count), count) for row in scores.tolist()]
    assert ops.best_candidates(strided(scores, INF), count).tolist() == expected


@each_score_dtype
def test_only_equal_scores_tie(ops, dtype):
    above = -1 + torch.finfo(dtype).eps / 2
    scores = torch.tensor([[-1, -1, above], [-0.0, -0.0, 0.0], [NAN, -INF, NAN]], dtype=dtype)
    assert ops.best_candidates(scores, 2).tolist() == [[0, 2], [0, 1], [-1, -1]]


def test_nothing_to_choose(ops):
    assert ops.best_candidates(torch.zeros(2, 0), 2).tolist() == [[-1, -1]] * 2
    assert ops.best_candidates(torch.zeros(2, 3), 0).shape == (2, 0)


@each_score_dtype
@pytest.mark.parametrize(
    ("top_k", "depth", "nodes"), [(1, 1, 1), (1, 40, 33), (2, 2, 12), (4, 3, 5), (10, 8, 64), (16, 16, 256)]
)
def test_pruned_tree_equals_brute_force(ops, dtype, top_k, depth, nodes):
    """Steps of 0 tie a child with its parent. The last request is idle."""
    rng = random.Random(nodes)

    def request(root, step):
        return expand(root, lambda _: [(rng.randrange(50), step()) for _ in range(top_k)], top_k, depth)

    requests = [request(0, lambda: -rng.random()), request(7, lambda: -rng.randrange(3)), request(-1, lambda: -1)]
    tokens, parents, scores = zip(*requests, strict=True)
    scores = torch.tensor(scores, dtype=dtype)
    tree = ops.prune_tree(strided(ints(tokens), 0), strided(ints(parents), 0), strided(scores, 0), nodes)
    expected = [pruned(*row, nodes) for row in zip(tokens, parents, scores.tolist(), strict=True)]
    assert list(zip(*(part.tolist() for part in tree), strict=True)) == expected


def test_impossible_candidates_leave_empty_slots(ops):
    scores = floats([[0, -INF, -1, NAN, -2, -INF]])
    tokens, parents = ops.prune_tree(ints([[9, 1, 2, 3, 4, 5]]), ints([[-1, 0, 0, 0, 2, 1]]), scores, 5)
    assert tokens.tolist() == [[9, 2, 4, -1, -1]]
    assert parents.tolist() == [[-1, 0, 1, -1, -1]]


def test_shared_cases(ops):
    def choose(scores, count):
        return ops.best_candidates(floats([scores]), count)[0].tolist()

    for case in shared_cases("dynamic_tree"):
        rows, top_k = case["draft_probs"], case["top_k"]
        table = [[(token, math.log(row[token])) for token in best(row, top_k)] for row in rows]
        tokens, parents, scores = expand(case["root"], table.__getitem__, top_k, case["depth"], choose)
        tree = ops.prune_tree(ints([tokens]), ints([parents]), floats([scores]), case["max_nodes"] + 1)
        assert paths(*(part[0].tolist() for part in tree)) == paths(case["tokens"], case["parents"]), case["name"]


def test_errors_name_their_cause(ops):
    tree, scores = ints([[-1, 0]]), torch.zeros(1, 2)
    with pytest.raises(ValueError, match="count must not be negative"):
        ops.best_candidates(scores, -1)
    with pytest.raises(TypeError, match=r"scores must be torch\.float32 or torch\.float64"):
        ops.best_candidates(scores.bfloat16(), 1)
    with pytest.raises(ValueError, match="1 to 256 nodes, got 257"):
        ops.prune_tree(tree, tree, scores, 257)
    with pytest.raises(ValueError, match="at least one candidate"):
        ops.prune_tree(tree[:, :0], tree[:, :0], scores[:, :0], 1)
