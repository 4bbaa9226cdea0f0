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
    """One tree of draft tokens for each row. A chain is a tree, and plain decoding is the tree with N = 1.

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
        """[B] -> the tree of one node, which has no draft tokens."""
        return cls(roots[:, None], torch.full_like(roots[:, None], EMPTY))

    @classmethod
    def from_chain(cls, roots: Tensor, guesses: Tensor) -> Self:
        """[B] and [B, depth], padded with -1 at the end -> one chain for each row."""
        tokens = torch.cat([roots[:, None], guesses], dim=1)
        parents = torch.arange(-1, guesses.shape[1], device=tokens.device)
        return cls(tokens, torch.where(tokens == EMPTY, EMPTY, parents))

    @property
    def live(self) -> Tensor:
        """[B, N] bool: the nodes that hold a token."""
        return self.tokens != EMPTY

    def of_parent(self, values: Tensor) -> Tensor:
        """[B, N] -> each node's parent's entry. The root and empty nodes get the root's."""
        return values.gather(1, self.parents.clamp(min=0))

    def ancestry(self, backend: str = "auto") -> tuple[Tensor, Tensor]:
        """Depths [B, N], and the tree attention mask [B, N, N]: true at (i, j) if j is i or one of its ancestors."""
        return tree_mask(self.parents, backend=backend)

    def keep(self, nodes: Tensor) -> "DraftTree":
        """Empty every node outside `nodes` [B, N] bool, which must hold the ancestors of each node that it holds."""
        return replace(self, tokens=self.tokens.where(nodes, EMPTY), parents=self.parents.where(nodes, EMPTY))

    def padded(self, nodes: int) -> "DraftTree":
        """With empty nodes after its own, up to `nodes`."""
        extra = (0, nodes - self.tokens.shape[1])
        tokens, parents = (torch.nn.functional.pad(each, extra, value=EMPTY) for each in (self.tokens, self.parents))
        confidence = None if self.confidence is None else torch.nn.functional.pad(self.confidence, extra)
        return replace(self, tokens=tokens, parents=parents, confidence=confidence)

    def best(self, scores: Tensor, nodes: int) -> "DraftTree":
        """The `nodes` with the highest `scores` [B, N], best first, less any at -inf. No child may beat its parent."""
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
        """[B, N] int64: a hash of each node's tokens from the root, so that the nodes of two trees can be matched."""
        keys, has_parent = self.tokens + 1, self.parents != EMPTY
        for _ in range(depth):
            keys = child_keys(self.of_parent(keys) * has_parent, self.tokens)
        return keys


def child_keys(parent_keys: Tensor, tokens: Tensor) -> Tensor:
    return parent_keys * _KEY_FACTOR + tokens + 1
