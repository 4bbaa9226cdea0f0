"""The likeliest paths of a drafter's own distribution, as in DDTree."""

import math

import torch

from specloop.core.sequences import Sequences
from specloop.core.shapes import Expand, TreeShape
from specloop.core.tree import DraftTree
from specloop.errors import SpecloopError, require_int

_MOST_NODES = 256


class BestFirstTree(TreeShape):
    """A draft tree of the `nodes` likeliest nodes, including the root, up to `depth` tokens deep.

    A node's score is the product of the draft probabilities on its path. The tree grows level by level, and expands
    only the nodes that are still among the best. With a block drafter it expands all of those, so the search is exact.
    A drafter that runs one pass per level expands at most `beam` nodes per level, and is exact if `beam` is `nodes` -
    2.
    """

    pruned = True

    def __init__(self, *, nodes: int = 16, depth: int = 5, beam: int = 8) -> None:
        require_int("tree.nodes", nodes, 2)
        require_int("tree.depth", depth, 1)
        require_int("tree.beam", beam, 1)
        if nodes > _MOST_NODES:
            raise SpecloopError(f"tree.nodes must be at most {_MOST_NODES}, got {nodes}")
        self.nodes, self.depth, self.width, self.beam = nodes, min(depth, nodes - 1), nodes - 1, beam
        # A node needs room for its ancestors, for its level's better nodes and for a child.
        most = min(beam, (_MOST_NODES - 1) // max(self.depth - 1, 1))
        self._beams = [min(most, nodes - 1 - level) for level in range(1, self.depth)]
        self.scratch_nodes = 1 + sum(self._beams)

    def __repr__(self) -> str:
        return f"BestFirstTree(nodes={self.nodes}, depth={self.depth}, beam={self.beam})"

    def within(self, *, nodes: int = _MOST_NODES, depth: int = _MOST_NODES) -> "BestFirstTree":
        return BestFirstTree(
            nodes=min(self.nodes, nodes), depth=min(self.depth, depth), beam=min(self._beams[:1] or [1])
        )

    def for_block_drafter(self) -> "BestFirstTree":
        exact = BestFirstTree(nodes=self.nodes, depth=self.depth, beam=self.nodes)
        exact._beams = [self.nodes - 1 - level for level in range(1, self.depth)]
        return exact

    def grow(self, sequences: Sequences, expand: Expand) -> DraftTree:
        scratch = found = DraftTree.from_roots(sequences.roots)
        scores = frontier = torch.where(found.live, 0.0, -math.inf)
        level, first = slice(0, 1), 0  # the nodes to expand in `scratch`, and the first of them in `found`
        for depth, beam in enumerate([*self._beams, 0]):
            children, log_probabilities = expand(scratch, level, depth)
            every = (frontier[..., None] + log_probabilities.clamp(max=0)).flatten(1)
            best, picked = (part[:, : self.nodes - 1 - depth] for part in every.sort(descending=True, stable=True))
            tokens, slots = children.flatten(1).gather(1, picked), picked // children.shape[2]
            found, first = _extended(found, tokens, first + slots), scores.shape[1]
            scores = torch.cat([scores, best], dim=1)
            bar = scores.topk(min(self.nodes, scores.shape[1])).values[:, -1:]
            # A child scores no higher than its parent, and a tie goes to the earlier node.
            hopeful = (best[:, :beam] > bar) | (scores.shape[1] < self.nodes)
            if not beam or (not sequences.static and not hopeful.any()):
                break
            frontier = best[:, :beam]
            scratch = _extended(scratch, tokens[:, :beam].where(hopeful, -1), level.start + slots[:, :beam])
            level = slice(level.stop, level.stop + beam)
        return found.best(scores, self.nodes)


def _extended(tree: DraftTree, tokens: torch.Tensor, parents: torch.Tensor) -> DraftTree:
    return DraftTree(torch.cat([tree.tokens, tokens], 1), torch.cat([tree.parents, parents.where(tokens >= 0, -1)], 1))
