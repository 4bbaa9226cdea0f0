import random
from types import SimpleNamespace

import pytest
import torch

from specloop import Chain, SpecloopError, StaticTree


def test_choices_give_parents():
    shape = StaticTree([[0], [1], [0, 0], [0, 1], [1, 0]])

    def expand(tree, level, depth):
        return 10 * tree.tokens[:, level, None] + torch.arange(shape.width), None

    tree = shape.grow(SimpleNamespace(roots=torch.tensor([9]), backend="torch"), expand)
    assert (shape.depth, shape.nodes) == (2, 6)
    assert tree.parents.tolist() == [[-1, 0, 0, 1, 1, 2]]
    assert tree.tokens.tolist() == [[9, 90, 91, 900, 901, 910]]


def test_depth_cuts_a_static_tree():
    assert StaticTree(depth=1).paths == [(), (0,), (1,)]


@pytest.mark.parametrize("seed", range(30))
def test_fit_equals_a_search_through_the_guesses(seed):
    rng = random.Random(seed)
    shape = StaticTree([[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 0]])
    guesses = [[rng.randrange(4) for _ in range(rng.randint(0, 3))] for _ in range(rng.randint(1, 20))]

    def token_at(path):
        prefix = []
        for rank in path:
            following = list(dict.fromkeys(g[len(prefix)] for g in guesses if g[:-1][: len(prefix)] == prefix and g))
            if rank >= len(following):
                return -1
            prefix.append(following[rank])
        return prefix[-1]

    tree = shape.fit(torch.tensor([7]), torch.tensor([[guess + [-1] * (3 - len(guess)) for guess in guesses]]))
    assert tree.tokens[0].tolist() == [7, *map(token_at, shape.paths[1:])]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: StaticTree([[0], [1, 0]]), r"lists \[1, 0\] without \[1\]"),
        (lambda: StaticTree([[0], [2]]), r"lists \[2\] without \[1\]"),
        (lambda: StaticTree([[0], [0]]), "twice"),
        (lambda: StaticTree([0, 1]), "must be a list of ranks"),
        (lambda: StaticTree([]), "must be a list of paths"),
        (lambda: StaticTree([[rank] for rank in range(256)]), "at most 256 nodes"),
        (lambda: StaticTree(depth=9), "has 4 levels"),
        (lambda: Chain(depth=0), "tree.depth must be"),
        (lambda: Chain(depth=10**9), "below 256"),
    ],
)
def test_bad_shapes_are_named(make, message):
    with pytest.raises(SpecloopError, match=message):
        make()
