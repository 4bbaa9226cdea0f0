"""The draft that a drafter hands to the target."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from specloop.core.proposal import Proposal
from specloop_kernels.ancestry import tree_mask

MAX_NODES = 256
EMPTY = -1  # 0 is a real token


@dataclass(frozen=True)
class DraftTree:
    """One tree of draft tokens for each row. A chain is a tree, and plain decoding is the tree with N = 1.

    tokens    [B, N] int64. Node 0 is the root, the last committed token. -1 marks an empty node, and an idle row.
    parents   [B, N] int64. Parents come before their children. -1 for the root and for empty nodes.
    proposal  the distributions that the children were sampled from. None for a deterministic draft.
    """

    tokens: Tensor
    parents: Tensor
    proposal: Proposal | None = None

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
        return DraftTree(torch.where(nodes, self.tokens, EMPTY), torch.where(nodes, self.parents, EMPTY), self.proposal)
