"""EAGLE-2's tree: a new shape for each request and step, wherever the drafter is confident."""

import math

from specloop.core.sequences import Sequences
from specloop.core.shapes import Expand, TreeShape, as_int64
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.errors import SpecloopError, require_int, require_number
from specloop_kernels.drafting.dynamic_tree import MAX_CANDIDATES, grow_candidates, new_candidates, prune_tree
from specloop_kernels.logits import compute_dtype


class DynamicTree(TreeShape):
    """EAGLE-2's dynamic draft tree, which is grown from the draft probabilities at each step.

    A node's score is its path's draft probability. On each of `depth` levels, the `top_k` best nodes get their `top_k`
    best children. The best `nodes` nodes are then kept, including the root, and a tie goes to the shallower node.
    EAGLE's own `depth` setting is this `depth` minus 1.

    A node that scores below `keep_above` is dropped, and one below `expand_above` gets no children. On a CPU, where
    each node and each level takes time, the tree is then large only where the drafter is confident.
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
            ("the candidates, about tree.depth * tree.top_k^2,", 1 + self.scratch_nodes * top_k, MAX_CANDIDATES),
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
        table = new_candidates(sequences.roots, 1 + self.scratch_nodes * self.width)
        tokens, parents, scratch_tokens, scratch_parents, _ = table.unbind()
        level, scores = slice(0, 1), None
        keep_floor, expand_floor = _log(self.keep_above), _log(self.expand_above)
        for depth in range(self.depth):
            scratch = DraftTree(
                scratch_tokens[:, : level.stop].contiguous(), scratch_parents[:, : level.stop].contiguous()
            )
            if depth and not sequences.static and all(row[level.start] == EMPTY for row in scratch.tokens.tolist()):
                break
            children, log_probabilities = expand(scratch, level, depth)
            if scores is None:
                scores = tokens.new_full(tokens.shape, -math.inf, dtype=compute_dtype(log_probabilities))
                scores[:, 0] = 0
            grow_candidates(
                table,
                scores,
                as_int64(children),
                log_probabilities if log_probabilities.dtype == scores.dtype else log_probabilities.to(scores.dtype),
                start=level.start,
                expanded=self.width if depth + 1 < self.depth else 0,
                nodes=self.nodes,
                keep_floor=keep_floor,
                expand_floor=expand_floor,
                backend=sequences.backend,
            )
            level = slice(level.stop, level.stop + self.width)
        assert scores is not None
        return DraftTree(*prune_tree(tokens, parents, scores, self.nodes, backend=sequences.backend))


def _log(probability: float) -> float:
    return math.log(probability) if probability else -math.inf
