"""The best static tree for a node budget, from how often each rank is accepted at each depth."""

from collections.abc import Sequence

from specloop.core.shapes import StaticTree
from specloop.core.tree import MAX_NODES
from specloop.engine import Output
from specloop.errors import SpecloopError, require_int, require_number

Rates = Sequence[Sequence[float]]
Paths = list[list[int]]


def comb(depth: int, width: int) -> StaticTree:
    """The top-1 chain, with `width` candidates at each depth."""
    return StaticTree([[0] * level + [rank] for level in range(depth) for rank in range(width)])


def acceptance_by_rank(outputs: Sequence[Output], depth: int, width: int) -> list[list[float]]:
    """From traced steps: `rates[d][r]` is how often, after d top-1 tokens were accepted, the next one had rank r."""
    reached, accepted = [0] * (depth + 1), [[0] * width for _ in range(depth)]
    for step in (step for output in outputs for step in output.trees or ()):
        reached[0] += 1
        for level, node in enumerate(step["path"][1:]):
            rank = step["parents"][:node].count(step["parents"][node])
            if rank < width:
                accepted[level][rank] += 1
            if rank:
                break
            reached[level + 1] += 1
    return [[count / max(tried, 1) for count in counts] for counts, tried in zip(accepted, reached, strict=False)]


def best_static_tree(rates: Rates, *, nodes: int) -> StaticTree:
    """The static tree with the highest expected acceptance length, among those of at most `nodes` nodes.

    `nodes` counts the root.
    `rates[d][r]` is the chance that a child of rank r is accepted, once its parent at depth d is. A rank needs the
    ranks before it, and measured rates need not fall with rank, so taking the likeliest nodes one by one would not do.

    A node's chance is taken as the product of the rates on its path. That overrates what follows a second choice, so
    a plan reports the acceptance length of a replay of the tree itself.
    """
    require_int("nodes", nodes, 2)
    if nodes > MAX_NODES:
        raise SpecloopError(f"a tree has at most {MAX_NODES} nodes, got {nodes}")
    if not rates or not all(rates):
        raise SpecloopError(f"rates must hold one or more ranks for each of one or more depths, got {rates!r}")
    for rate in (rate for level in rates for rate in level):
        require_number("each of rates", rate, 0, 1, "a probability")

    # Entry n of a table: the most accepted tokens that n nodes can expect, and those nodes.
    nothing: list[tuple[float, Paths]] = [(0.0, [])] * nodes
    below = nothing
    for level in reversed(rates):
        later = nothing  # the children from some rank on, with all that hangs below them
        for rank, rate in reversed(list(enumerate(level))):
            table = nothing.copy()
            for budget in range(1, nodes):
                values = [rate * (1 + below[own][0]) + later[budget - 1 - own][0] for own in range(budget)]
                if (best := max(values)) > 0:
                    own = values.index(best)
                    descendants = [[rank, *path] for path in below[own][1]]
                    table[budget] = best, [[rank], *descendants, *later[budget - 1 - own][1]]
            later = table
        below = later
    return StaticTree(below[-1][1] or [[0]])
