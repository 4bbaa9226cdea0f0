"""The best static tree, against every tree."""

import math
import random

import pytest

from specloop import Output, SpecloopError, StaticTree
from specloop.planning.trees import acceptance_by_rank, best_static_tree


def expected_length(rates, tree):
    """The tokens that a step emits, if a node's chance depends on its depth and rank alone."""
    return sum(math.prod(rates[level][rank] for level, rank in enumerate(path)) for path in tree.paths)


def every_tree(nodes, depth, width):
    """Grown one allowed node at a time."""
    trees = grown = {frozenset([()])}
    for _ in range(nodes - 1):
        grown = {
            tree | {(*path, rank)}
            for tree in grown
            for path in tree
            for rank in range(width)
            if len(path) < depth and (rank == 0 or (*path, rank - 1) in tree)
        }
        trees = trees | grown
    return [StaticTree(sorted(tree - {()})) for tree in trees if len(tree) > 1]


@pytest.mark.parametrize(("nodes", "depth", "width"), [(2, 3, 3), (4, 1, 2), (5, 2, 4), (7, 3, 3), (7, 5, 2)])
def test_no_tree_is_better(nodes, depth, width):
    rng, trees = random.Random(nodes), every_tree(nodes, depth, width)
    for _ in range(25):
        rates = [[rng.choice([0, 1, 1, 1]) * rng.random() ** 2 for _ in range(width)] for _ in range(depth)]
        found = best_static_tree(rates, nodes=nodes)
        assert found.nodes <= nodes
        assert expected_length(rates, found) == pytest.approx(max(expected_length(rates, tree) for tree in trees))


def test_a_poor_rank_is_taken_to_reach_a_good_one():
    rates = [[0.3, 0.0, 0.6], [0.1, 0.1, 0.1]]
    tree = best_static_tree(rates, nodes=4)
    assert tree.paths == [(), (0,), (1,), (2,)]
    assert expected_length(rates, tree) == pytest.approx(1.9)


def test_no_node_is_spent_for_nothing():
    assert best_static_tree([[0.5, 0], [0, 0]], nodes=9).paths == [(), (0,)]
    assert best_static_tree([[0, 0]], nodes=9).paths == [(), (0,)]


def test_ranks_are_counted_along_the_best_guesses():
    parents = [-1, 0, 0, 1, 1, 2]
    paths = [[0], [0, 1], [0, 1, 3], [0, 1, 4], [0, 1, 4], [0, 2], [0, 2, 5], [0]]
    output = Output(id=0, category="", prompt_ids=[], trees=[{"parents": parents, "path": path} for path in paths])
    assert acceptance_by_rank([output], 3, 2) == [[4 / 8, 2 / 8], [1 / 4, 2 / 4], [0, 0]]


@pytest.mark.parametrize(
    ("rates", "nodes", "message"),
    [([[0.5]], 1, "at least 2"), ([[0.5]], 257, "at most 256"), ([[]], 4, "one or more"), ([[2]], 4, "a probability")],
)
def test_refusals(rates, nodes, message):
    with pytest.raises(SpecloopError, match=message):
        best_static_tree(rates, nodes=nodes)
