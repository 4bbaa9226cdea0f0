"""Depths and ancestor masks from parent links."""

from __future__ import annotations

import torch
from torch import Tensor

from . import native
from .backend import resolve_backend
from .checks import MAX_NODES, check, check_nodes
from .runtime import cdiv, constant, jit, launch, next_power_of_2, tl, unit_stride

# Rounds of pointer doubling that span the deepest tree.
DOUBLINGS = constant((MAX_NODES - 1).bit_length())
# The columns of a tree mask that one program writes.
_COLUMNS = 16
_TILE = constant(_COLUMNS)


def tree_mask(parents: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Each node's depth, and the tree's attention mask, from its parent links.

    `parents` [B, N] gives depths [B, N] and a bool mask [B, N, N]. The mask is true at (i, j) if j is i or an ancestor
    of i. The root and an empty node have depth 0, and see only themselves.
    """
    check("parents", parents, "BN")
    batch, nodes = parents.shape
    check_nodes(nodes)
    backend = resolve_backend(backend, parents.device)
    if backend == "torch":
        visible = tree_mask_torch(parents)
        return visible.sum(2) - 1, visible
    parents, outputs = unit_stride(parents), empty_tree_mask(parents)
    args = (parents, parents.stride(0), *outputs)
    if backend == "native":
        native.call("tree_mask", *args, batch, nodes)
    else:
        launch(_tree_mask_kernel, tree_mask_grid(parents), *args, nodes, NODES=node_block(nodes))
    return outputs


def empty_tree_mask(parents: Tensor) -> tuple[Tensor, Tensor]:
    batch, nodes = parents.shape
    return parents.new_empty(batch, nodes), parents.new_empty((batch, nodes, nodes), dtype=torch.bool)


def tree_mask_grid(parents: Tensor) -> tuple[int, int]:
    """The launch grid of a kernel that calls `store_tree_mask`."""
    return parents.shape[0], cdiv(parents.shape[1], _COLUMNS)


def node_block(nodes: int) -> int:
    """The block that holds a whole tree. Small trees share one compiled variant, a warp wide."""
    return next_power_of_2(max(nodes, 32))


def tree_mask_torch(parents: Tensor) -> Tensor:
    """parents [B, N] -> bool [B, N, N], true at [b, i, j] iff j is i or an ancestor of i."""
    batch, nodes = parents.shape
    node = torch.arange(nodes, device=parents.device)
    jump = torch.where(parents < 0, node, parents)[:, :, None].expand(batch, nodes, nodes)
    visible = (jump == node) | (node[:, None] == node)
    # Pointer doubling: a round adds what the ancestor `jump` knows, and then jumps twice as far.
    for round_ in range(max(nodes - 2, 0).bit_length()):
        if round_:
            jump = jump[:, :, :1].gather(1, jump[:, :, :1]).expand(batch, nodes, nodes)
        visible |= visible.gather(1, jump)
    return visible


def pack_bits(visible: Tensor) -> Tensor:
    """Pack a tree's attention mask into the `ancestors` argument of `pooled_tree_attention`.

    A bool mask [B, n, N] gives int64 [B, n, ceil(N / 64)]. Node j is bit j % 64 of word j // 64. Bit 63 is the sign, so
    test a bit with `(word >> j) & 1`.
    """
    bits = visible.long() << (torch.arange(visible.shape[2], device=visible.device) & 63)
    return torch.stack([word.sum(2) for word in bits.split(64, dim=2)], dim=2)


@jit
def _climb(parent: tl.tensor, bits: tl.tensor, NODES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each node's depth, and the union of `bits` over it and its ancestors, by pointer doubling."""
    jump = tl.where(parent < 0, tl.arange(0, NODES), parent.to(tl.int32))
    depth = (parent >= 0).to(tl.int32)
    for level in tl.static_range(DOUBLINGS):
        if (1 << level) < NODES:
            bits |= tl.gather(bits, jump, 0)
            depth += tl.gather(depth, jump, 0)
            jump = tl.gather(jump, jump, 0)
    return depth, bits


@jit
def store_tree_mask(
    parent: tl.tensor, depths: tl.tensor, visible: tl.tensor, nodes: tl.tensor, NODES: tl.constexpr
) -> tl.tensor:
    """Store this program's columns of its request's tree mask, and return the depths."""
    tile, node, column = tl.program_id(1), tl.arange(0, NODES), tl.arange(0, _TILE)[None, :]
    first = tl.program_id(0).to(tl.int64) * nodes
    depth, bits = _climb(parent, (node // _TILE == tile).to(tl.int32) << (node % _TILE), NODES)
    inside = (node < nodes)[:, None] & (tile * _TILE + column < nodes)
    seen = (bits[:, None] >> column) & 1 != 0
    tl.store(visible + first * nodes + (node[:, None] * nodes + tile * _TILE + column), seen, mask=inside)
    if tile == 0:
        tl.store(depths + first + node, depth, mask=node < nodes)
    return depth


@jit
def _tree_mask_kernel(
    parents: tl.tensor, stride: tl.tensor, depths: tl.tensor, visible: tl.tensor, nodes: tl.tensor, NODES: tl.constexpr
) -> None:
    node = tl.arange(0, NODES)
    parent = tl.load(parents + tl.program_id(0).to(tl.int64) * stride + node, mask=node < nodes, other=-1)
    store_tree_mask(parent, depths, visible, nodes, NODES)
