"""The draft that a drafter hands to the target."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from specloop.core.proposal import Proposal
from specloop_kernels.ancestry import tree_mask

MAX_NODES = 256
EMPTY = -1  # 0 is a real token
_KEY_FACTOR = 0x5851F42D4C957F2D  # odd, so that a product which wraps round loses nothing


@dataclass(frozen=True)
class DraftTree:
    """A batch of draft trees, one per row. A chain is a tree, and plain decoding has only roots.

    tokens    [B, N] int64. Node 0 is the root, the last committed token. -1 marks an empty node, and an idle row.
    parents   [B, N] int64. Parents come before their children. -1 for the root and for empty nodes.
    proposal  the distributions that the children were sampled from. None for a deterministic draft.
    confidence  [B, N] float or None: each node's chance of being accepted if its parent is. Under a rejection rule it
              must not depend on the node's own token.
    """

    tokens: Tensor
    parents: Tensor
    proposal: Proposal | None = None
    confidence: Tensor | None = None

    @classmethod
    def from_roots(cls, roots: Tensor) -> Self:
        """Trees that hold only the roots [B], and no draft tokens."""
        return cls(roots[:, None], torch.full_like(roots[:, None], EMPTY))

    @classmethod
    def from_chain(cls, roots: Tensor, guesses: Tensor) -> Self:
        """One chain per row, from roots [B] and draft tokens [B, depth] padded with -1."""
        tokens = torch.cat([roots[:, None], guesses], dim=1)
        parents = torch.arange(-1, guesses.shape[1], device=tokens.device)
        return cls(tokens, torch.where(tokens == EMPTY, EMPTY, parents))

    @property
    def live(self) -> Tensor:
        """[B, N] bool: the nodes that hold a token."""
        return self.tokens != EMPTY

    def of_parent(self, values: Tensor) -> Tensor:
        """[B, N] -> [B, N]: the value at each node's parent. The root and empty nodes get the root's value."""
        return values.gather(1, self.parents.clamp(min=0))

    def ancestry(self, backend: str = "auto") -> tuple[Tensor, Tensor]:
        """Each node's depth [B, N], and the tree attention mask [B, N, N].

        The mask is true at (i, j) if node j is node i or one of its ancestors.
        """
        return tree_mask(self.parents, backend=backend)

    def keep(self, nodes: Tensor) -> "DraftTree":
        """A copy with only `nodes` [B, N] bool, which must include each kept node's ancestors."""
        return replace(self, tokens=self.tokens.where(nodes, EMPTY), parents=self.parents.where(nodes, EMPTY))

    def padded(self, nodes: int) -> "DraftTree":
        """A copy padded with empty nodes, up to `nodes` nodes."""
        extra = (0, nodes - self.tokens.shape[1])
        tokens, parents = (torch.nn.functional.pad(each, extra, value=EMPTY) for each in (self.tokens, self.parents))
        confidence = None if self.confidence is None else torch.nn.functional.pad(self.confidence, extra)
        return replace(self, tokens=tokens, parents=parents, confidence=confidence)

    def best(self, scores: Tensor, nodes: int) -> "DraftTree":
        """A copy with only the `nodes` highest-scoring nodes, best first.

        `scores` is [B, N], and no child may score above its parent. Nodes that score -inf are dropped.
        """
        top, order = scores.masked_fill(~self.live, -torch.inf).sort(dim=1, descending=True, stable=True)
        ranks, kept = order.argsort(1), order[:, :nodes]
        parents = self.of_parent(ranks).where(self.parents != EMPTY, EMPTY)
        confidence = None if self.confidence is None else self.confidence.gather(1, kept)
        tree = DraftTree(self.tokens.gather(1, kept), parents.gather(1, kept), confidence=confidence)
        return tree.keep(top[:, :nodes] > -torch.inf)

    def survival(self, depth: int) -> Tensor:
        """[B, N]: each node's chance of being accepted, in a tree of at most this depth. Empty nodes get 0.

        Without `confidence`, a first child counts as 1/2, a second as 1/4, and so on.
        """
        own = self.confidence
        if own is None:
            elders = (self.parents[:, :, None] == self.parents[:, None]).tril(-1).sum(2)
            own = 0.5 ** (elders + 1.0)
        survival = own = own.where(self.parents != EMPTY, 1)
        for _ in range(depth - 1):
            survival = own * self.of_parent(survival)
        return survival * self.live

    def path_keys(self, depth: int) -> Tensor:
        """[B, N] int64: a hash of each node's path, for matching the nodes of two trees."""
        keys, has_parent = self.tokens + 1, self.parents != EMPTY
        for _ in range(depth):
            keys = child_keys(self.of_parent(keys) * has_parent, self.tokens)
        return keys


def child_keys(parent_keys: Tensor, tokens: Tensor) -> Tensor:
    return parent_keys * _KEY_FACTOR + tokens + 1
