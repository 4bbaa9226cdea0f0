"""Depths and ancestor masks from parent links."""

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import check, check_nodes


def tree_ancestry(parents: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """parents [B, N] -> depths [B, N] and ancestors [B, N, ceil(N / 64)].

    Bit j % 64 of word j // 64 of node i is set iff j is i or an ancestor of i. Bit 63 is the sign, so test a bit with
    `(word >> j) & 1`. The root and an empty slot have depth 0 and only their own bit.
    """
    check("parents", parents, "BN")
    check_nodes(parents.shape[1])
    resolve_backend(backend, parents.device)
    return _ancestry_torch(parents)


def lineage_torch(parents: Tensor) -> Tensor:
    """parents [B, N] -> bool [B, N, N], true at [b, i, j] iff j is i or an ancestor of i."""
    batch, nodes = parents.shape
    node = torch.arange(nodes, device=parents.device)
    jump = torch.where(parents < 0, node, parents)[:, :, None].expand(batch, nodes, nodes)
    lineage = (jump == node) | (node[:, None] == node)
    # Pointer doubling: a round adds what the ancestor `jump` knows, and then jumps twice as far.
    for round_ in range((nodes - 1).bit_length() if nodes > 2 else 0):
        if round_:
            jump = jump[:, :, :1].gather(1, jump[:, :, :1]).expand(batch, nodes, nodes)
        lineage |= lineage.gather(1, jump)
    return lineage


def _ancestry_torch(parents: Tensor) -> tuple[Tensor, Tensor]:
    lineage = lineage_torch(parents)
    bits = lineage.long() << (torch.arange(parents.shape[1], device=parents.device) & 63)
    return lineage.sum(2) - 1, torch.stack([word.sum(2) for word in bits.split(64, dim=2)], dim=2)
