"""Depths and ancestor masks from parent links."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import MAX_NODES, check, check_nodes
from .runtime import cdiv, constant, jit, launch, next_power_of_2, tl

# Rounds of pointer doubling that span the deepest tree.
DOUBLINGS = constant((MAX_NODES - 1).bit_length())


def tree_ancestry(parents: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """parents [B, N] -> depths [B, N] and ancestors [B, N, ceil(N / 64)].

    Bit j % 64 of word j // 64 of node i is set iff j is i or an ancestor of i. Bit 63 is the sign, so test a bit with
    `(word >> j) & 1`. The root and an empty slot have depth 0 and only their own bit.
    """
    check("parents", parents, "BN")
    check_nodes(parents.shape[1])
    if resolve_backend(backend, parents.device) == "torch":
        return _ancestry_torch(parents)
    batch, nodes = parents.shape
    words = cdiv(nodes, 64)
    depths, ancestors = parents.new_empty(batch, nodes), parents.new_empty(batch, nodes, words)
    launch(_ancestry_kernel, (batch, words), parents.contiguous(), depths, ancestors, nodes, NODES=node_block(nodes))
    return depths, ancestors


def node_block(nodes: int) -> int:
    """The block that holds a whole tree. Small trees share one compiled variant, a warp wide."""
    return next_power_of_2(max(nodes, 32))


def lineage_torch(parents: Tensor) -> Tensor:
    """parents [B, N] -> bool [B, N, N], true at [b, i, j] iff j is i or an ancestor of i."""
    batch, nodes = parents.shape
    node = torch.arange(nodes, device=parents.device)
    jump = torch.where(parents < 0, node, parents)[:, :, None].expand(batch, nodes, nodes)
    lineage = (jump == node) | (node[:, None] == node)
    # Pointer doubling: a round adds what the ancestor `jump` knows, and then jumps twice as far.
    for round_ in range(max(nodes - 2, 0).bit_length()):
        if round_:
            jump = jump[:, :, :1].gather(1, jump[:, :, :1]).expand(batch, nodes, nodes)
        lineage |= lineage.gather(1, jump)
    return lineage


def _ancestry_torch(parents: Tensor) -> tuple[Tensor, Tensor]:
    lineage = lineage_torch(parents)
    bits = lineage.long() << (torch.arange(parents.shape[1], device=parents.device) & 63)
    return lineage.sum(2) - 1, torch.stack([word.sum(2) for word in bits.split(64, dim=2)], dim=2)


@jit
def _ancestry_kernel(
    parents: tl.tensor, depths: tl.tensor, ancestors: tl.tensor, nodes: tl.tensor, NODES: tl.constexpr
) -> None:
    """One program for each request and mask word."""
    word = tl.program_id(1)
    node = tl.arange(0, NODES)
    row = tl.program_id(0).to(tl.int64) * nodes + node
    parent = tl.load(parents + row, mask=node < nodes, other=-1).to(tl.int32)
    jump = tl.where(parent < 0, node, parent)
    depth = (parent >= 0).to(tl.int32)
    bits = (node // 64 == word).to(tl.int64) << (node % 64).to(tl.int64)
    for level in tl.static_range(DOUBLINGS):
        if (1 << level) < NODES:
            bits |= tl.gather(bits, jump, 0)
            depth += tl.gather(depth, jump, 0)
            jump = tl.gather(jump, jump, 0)
    tl.store(ancestors + row * tl.num_programs(1) + word, bits, mask=node < nodes)
    if word == 0:
        tl.store(depths + row, depth, mask=node < nodes)
