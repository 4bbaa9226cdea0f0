"""EAGLE-2's tree: a new shape for each request and step, wherever the drafter is confident."""

import math

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Expand, TreeShape
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.errors import SpecloopError, require_int, require_number
from specloop_kernels import best_candidates, prune_tree

_MAX_CANDIDATES = 4096


class DynamicTree(TreeShape):
    """A node's score is the draft probability of its path.

    On each of `depth` levels the `top_k` best nodes get their `top_k` best children. Of all those, the best `nodes`
    stay, the root included, and a tie goes to the shallower. EAGLE's own `depth` is this one less 1.

    A node that scores below `keep_above` is dropped, and one below `expand_above` gets no children. On a CPU, where
    each node and each level takes time, a step then spends only where the drafter is confident.
    """

    pruned = True

    def __init__(
        self, *, nodes: int = 8, depth: int = 4, top_k: int = 4, keep_above: float = 0.0, expand_above: float = 0.0
    ) -> None:
        require_int("tree.nodes", nodes, 2)
        require_int("tree.depth", depth, 1)
        require_int("tree.top_k", top_k, 1)
        require_number("tree.keep_above", keep_above, 0, 1, "a probability")
        require_number("tree.expand_above", expand_above, 0, 1, "a probability")
        self.keep_above, self.expand_above = keep_above, expand_above
        self.nodes, self.depth, self.width = nodes, depth, top_k
        self.scratch_nodes = 1 + (depth - 1) * top_k
        for what, count, most in [
            ("tree.nodes", nodes, MAX_NODES),
            ("the nodes to expand, 1 + (tree.depth - 1) * tree.top_k,", self.scratch_nodes, MAX_NODES),
            ("the candidates, about tree.depth * tree.top_k^2,", 1 + self.scratch_nodes * top_k, _MAX_CANDIDATES),
        ]:
            if count > most:
                raise SpecloopError(f"{what} must be at most {most}, got {count}")

    def __repr__(self) -> str:
        floors = "".join(f", {key}={value}" for key in ("keep_above", "expand_above") if (value := getattr(self, key)))
        return f"DynamicTree(nodes={self.nodes}, depth={self.depth}, top_k={self.width}{floors})"

    def within(self, *, nodes: int = MAX_NODES, depth: int = MAX_NODES) -> "DynamicTree":
        depth, top_k = min(self.depth, depth, nodes - 1), min(self.width, nodes - 1)
        nodes = min(self.nodes, nodes, 1 + top_k + (depth - 1) * top_k**2)
        return DynamicTree(
            nodes=nodes, depth=depth, top_k=top_k, keep_above=self.keep_above, expand_above=self.expand_above
        )

    def grow(self, sequences: Sequences, expand: Expand) -> DraftTree:
        # Two numberings: `scratch` holds the expanded nodes, for the drafter; tokens, parents and scores hold them all.
        scratch = DraftTree.from_roots(sequences.roots)
        tokens, parents, scores = scratch.tokens, scratch.parents, torch.zeros_like(scratch.tokens, dtype=torch.float32)
        frontier, level = torch.zeros_like(tokens), slice(0, 1)
        for depth in range(self.depth):
            children, log_probabilities = expand(scratch, level, depth)
            children, first = children.flatten(1), tokens.shape[1]
            child_scores = (scores.gather(1, frontier)[..., None] + log_probabilities).flatten(1)
            child_scores = _at_least(child_scores.masked_fill(children == EMPTY, -torch.inf), self.keep_above)
            tokens, scores = torch.cat([tokens, children], dim=1), torch.cat([scores, child_scores], dim=1)
            parents = torch.cat([parents, frontier[..., None].expand(-1, -1, self.width).flatten(1)], dim=1)
            if depth + 1 == self.depth:
                break
            child_scores = _at_least(child_scores, self.expand_above)
            if not sequences.static:
                child_scores = self._without_hopeless(child_scores, scores)
                if not child_scores.isfinite().any():
                    break
            best = best_candidates(child_scores, self.width, backend=sequences.backend)
            found, best = best != EMPTY, best.clamp(min=0)
            scratch = DraftTree(
                torch.cat([scratch.tokens, torch.where(found, children.gather(1, best), EMPTY)], dim=1),
                torch.cat([scratch.parents, torch.where(found, level.start + best // self.width, EMPTY)], dim=1),
            )
            frontier, level = first + best, slice(level.stop, level.stop + self.width)
        return DraftTree(*prune_tree(tokens, parents, scores, self.nodes, backend=sequences.backend))

    def _without_hopeless(self, level: Tensor, scores: Tensor) -> Tensor:
        """A node no better than the last that would stay now can have no child that stays, so a CPU need not ask."""
        if scores.shape[1] < self.nodes:
            return level
        return level.masked_fill(level <= scores.topk(self.nodes).values[:, -1:], -torch.inf)


def _at_least(scores: Tensor, probability: float) -> Tensor:
    return scores.masked_fill(scores < math.log(probability), -torch.inf) if probability else scores
