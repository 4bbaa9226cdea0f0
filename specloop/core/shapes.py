"""Tree shapes: how a step's budget of draft tokens is laid out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.errors import SpecloopError, require_int
from specloop_kernels.drafting.levels import append_level

Draw = Literal["coupled", "sampled", "greedy"]
# (the tree so far, the nodes of one level, their depth) -> the best `width` next tokens of each, [B, nodes, width],
# padded with -1, and their log-probabilities if the shape is `pruned`
Expand = Callable[[DraftTree, slice, int], tuple[Tensor, Tensor]]


class _Tables(NamedTuple):
    parents: Tensor  # [N]
    children: Tensor  # [N + 1, width + 1]: node, rank -> child. N stands for "no such node", here and as an index.
    by_level: list[tuple[Tensor, Tensor]]  # [nodes so far] each: the parents, and which child of its parent a node is


class TreeShape(ABC):
    """The shape of the tree that a step drafts. Subclass it to grow trees by a rule of your own.

    nodes, depth, width  the most nodes (with the root), draft tokens on a path, and children of one node.
    scratch_nodes        the most nodes that a drafter is asked to score while the tree grows.
    pruned               whether nodes are kept by their scores, so that they are no longer samples of a distribution.
    """

    nodes: int
    depth: int
    width: int
    scratch_nodes: int
    pruned = False

    @abstractmethod
    def grow(self, sequences: Sequences, expand: Expand) -> DraftTree:
        """Build a tree level by level from a drafter that can rank the tokens after any node."""

    def within(self, *, nodes: int = MAX_NODES, depth: int = MAX_NODES) -> "TreeShape":
        """A smaller shape for a policy to choose, with at most this many nodes and this depth.

        It keeps the likeliest part of this shape.
        """
        raise SpecloopError(f"{type(self).__name__} has no smaller forms for a policy to choose; give it `within`")

    def for_block_drafter(self) -> "TreeShape":
        """The shape to grow for a block drafter, which scores nodes without further forward passes.

        Its trees are no larger than this shape's.
        """
        return self

    def fits_in(self, other: "TreeShape") -> bool:
        """Whether buffers sized for the shape `other` can hold this shape."""
        sizes = ("nodes", "depth", "width", "scratch_nodes")
        return self.pruned <= other.pruned and all(getattr(self, size) <= getattr(other, size) for size in sizes)


class StaticTree(TreeShape):
    """A draft tree with the same shape at every step, given as Medusa-style choices.

    Each choice lists the rank taken at each level on the way to one node: [0, 1] is the second-best child of the best
    first token. `depth` drops the choices that are deeper.
    """

    DEFAULT_CHOICES = ((0,), (1,), (0, 0), (0, 1), (1, 0), (0, 0, 0), (0, 0, 0, 0))

    def __init__(self, choices: Sequence[Sequence[int]] | None = None, *, depth: int | None = None) -> None:
        paths = _checked_paths(self.DEFAULT_CHOICES if choices is None else choices)
        if depth is not None:
            require_int("tree.depth", depth, 1)
            if depth > len(paths[-1]):
                raise SpecloopError(
                    f"tree.depth is {depth}, but the deepest of tree.choices has {len(paths[-1])} levels"
                )
            paths = [path for path in paths if len(path) <= depth]
        if len(paths) > MAX_NODES:
            raise SpecloopError(f"a tree has at most {MAX_NODES} nodes, the root included; this one has {len(paths)}")
        self.paths = paths
        self.nodes = self.scratch_nodes = len(paths)
        self.depth = len(paths[-1])
        self.width = 1 + max(path[-1] for path in paths[1:])
        starts = [sum(len(path) < level for path in paths) for level in range(self.depth + 2)]
        self._levels = [slice(start, stop) for start, stop in pairwise(starts)]
        self._tables: dict[torch.device, _Tables] = {}

    def __repr__(self) -> str:
        return f"StaticTree({[list(path) for path in self.paths[1:]]})"

    def within(self, *, nodes: int = MAX_NODES, depth: int = MAX_NODES) -> "StaticTree":
        # A step down and a step aside count alike, so a node comes after its parent and its elder siblings.
        paths = sorted(self.paths[1:], key=lambda path: (len(path) + sum(path), sum(path)))
        return StaticTree([path for path in paths if len(path) <= depth][: nodes - 1])

    def grow(self, sequences: Sequences, expand: Expand) -> DraftTree:
        tree = DraftTree.from_roots(sequences.roots)
        for depth, (parents, ranks) in enumerate(self._on(tree.tokens.device).by_level):
            children, _ = expand(tree, self._levels[depth], depth)
            tree = DraftTree(*append_level(tree.tokens, as_int64(children), parents, ranks, backend=sequences.backend))
        return tree

    def fit(self, roots: Tensor, guesses: Tensor) -> DraftTree:
        """Fill the shape from whole continuations, [B, M, at most depth], best first and padded with -1.

        A node's children are the distinct next tokens of the continuations that pass through it, in their order.
        """
        rows, count, depth = guesses.shape
        parents, children, _ = self._on(roots.device)
        order = torch.arange(count, device=roots.device)
        earlier = order[None, :] < order[:, None]
        tokens = torch.full((rows, self.nodes + 1), EMPTY, device=roots.device)
        tokens[:, 0] = roots
        node = torch.zeros_like(guesses[:, :, 0])
        for level in range(depth):
            token = guesses[:, :, level]
            siblings = node[:, :, None] == node[:, None, :]
            twins = siblings & (token[:, :, None] == token[:, None, :])
            opens_branch = (token != EMPTY) & ~(twins & earlier).any(2)
            branches_before = (siblings & earlier & opens_branch[:, None, :]).sum(2)
            rank = branches_before.gather(1, twins.int().argmax(2)).clamp(max=self.width)
            node = torch.where(token == EMPTY, self.nodes, children[node, rank])
            tokens.scatter_(1, node, token)
        tokens = tokens[:, :-1]
        return DraftTree(tokens, torch.where(tokens == EMPTY, EMPTY, parents))

    def _on(self, device: torch.device) -> _Tables:
        if device not in self._tables:
            node_of = {path: node for node, path in enumerate(self.paths)}
            children = [
                [node_of.get((*path, rank), self.nodes) for rank in range(self.width + 1)] for path in self.paths
            ]
            parents = torch.tensor([EMPTY] + [node_of[path[:-1]] for path in self.paths[1:]], device=device)
            ranks = torch.tensor([0] + [path[-1] for path in self.paths[1:]], device=device)
            self._tables[device] = _Tables(
                parents=parents,
                children=torch.tensor([*children, [self.nodes] * (self.width + 1)], device=device),
                by_level=[(parents[: level.stop], ranks[: level.stop]) for level in self._levels[1:]],
            )
        return self._tables[device]


class Chain(StaticTree):
    """A linear draft of `depth` tokens, as in classic speculative decoding."""

    def __init__(self, depth: int | None = 4) -> None:
        depth = 4 if depth is None else depth  # as conf/tree/chain.yaml gives it
        require_int("tree.depth", depth, 1)
        if depth >= MAX_NODES:
            raise SpecloopError(f"tree.depth must be below {MAX_NODES}, got {depth}")
        super().__init__([[0] * length for length in range(1, depth + 1)])

    def __repr__(self) -> str:
        return f"Chain(depth={self.depth})"

    def within(self, *, nodes: int = MAX_NODES, depth: int = MAX_NODES) -> "Chain":
        return Chain(depth=min(self.depth, depth, nodes - 1))

    def fit(self, roots: Tensor, guesses: Tensor) -> DraftTree:
        return DraftTree.from_chain(roots, guesses[:, 0])


class Constraint(Protocol):
    def __call__(self, logits: Tensor, tree: DraftTree, nodes: slice, d2t: Tensor | None = None) -> Tensor:
        """Draft logits [B, nodes, Vq] after these nodes of `tree`, with -inf for what each row's grammar forbids."""


@dataclass(frozen=True)
class Budget:
    """How much a drafter may draft in this step, and how it should draw its tokens.

    shape      the tree to fill.
    depth      [B] int64: the most draft tokens on any path of each row. The engine drops deeper nodes.
    draw       how the verifier wants tokens drawn from draft logits: "coupled" (with the target's own noise),
               "sampled" (independently, with a `Proposal` attached) or "greedy" (the likeliest tokens).
    constrain  masks draft logits by the grammar; None if no request is guided. Ignoring it only lowers acceptance.
    nodes      [B] int64: the most nodes of each row, including the root. The engine drops later nodes. None leaves
               the limit to `shape`.
    floor      a scalar tensor, or None. The policy drops a node if the product of `confidence` on its path is lower.
    listen     a callback for diagnosis, or None. `draft_tree` calls it with each level's tree, nodes and logits.
    """

    shape: TreeShape
    depth: Tensor
    draw: Draw = "coupled"
    constrain: Constraint | None = None
    nodes: Tensor | None = None
    floor: Tensor | None = None
    listen: Callable[[DraftTree, slice, Tensor], None] | None = None


def as_int64(tokens: Tensor) -> Tensor:
    """`tokens.long()`, without the call into torch where nothing would change."""
    return tokens if tokens.dtype is torch.int64 else tokens.long()


def _checked_paths(choices: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """The root's empty path, then the choices by depth and rank."""
    if not isinstance(choices, Sequence) or not choices:
        raise SpecloopError(f"tree.choices must be a list of paths such as [[0], [1], [0, 0]], got {choices!r}")
    paths: set[tuple[int, ...]] = {()}
    for choice in choices:
        if (
            not isinstance(choice, Sequence)
            or not choice
            or not all(type(rank) is int and rank >= 0 for rank in choice)
        ):
            raise SpecloopError(f"each of tree.choices must be a list of ranks such as [0, 1], got {choice!r}")
        if tuple(choice) in paths:
            raise SpecloopError(f"tree.choices lists {list(choice)} twice")
        paths.add(tuple(choice))
    for *above, rank in choices:
        for needed in (above, [*above, max(rank - 1, 0)]):
            if tuple(needed) not in paths:
                raise SpecloopError(f"tree.choices lists {[*above, rank]} without {needed}")
    return sorted(paths, key=lambda path: (len(path), path))
