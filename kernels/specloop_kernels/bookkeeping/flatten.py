"""A padded block of new tokens, as the forward pass and `pooled_tree_attention` take it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ancestry import node_block, pack_bits
from ..backend import resolve_backend
from ..checks import check, check_nodes
from ..runtime import cdiv, jit, launch, tl


def flatten_block(
    tokens: Tensor, starts: Tensor, depths: Tensor, visible: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The last n of N nodes: tokens [B, n], in which -1 is skipped, starts [B], depths [B, N] and visible [B, n, N].

    Returns tokens and positions, both 0 where skipped, and cells 0 to B n - 1, all [B, n]; and the `depths` and
    `ancestors` of `pooled_tree_attention`. It has no C kernel: a CPU leaves the skipped tokens out instead.
    """
    check("tokens", tokens, "Bn")
    (batch, new), device = tokens.shape, tokens.device
    check("starts", starts, (batch,), device=device)
    check("depths", depths, (batch, "N"), device=device)
    check_nodes(nodes := depths.shape[1])
    check("visible", visible, (batch, new, nodes), torch.bool, device)
    if not 1 <= new <= nodes:
        raise ValueError(f"tokens must hold 1 to {nodes} of the nodes, got {new}")
    if resolve_backend(backend, device) != "triton":
        absent = torch.nn.functional.pad(tokens == -1, (nodes - new, 0))
        return *flatten_tokens(tokens, starts, depths), depths.masked_fill(absent, -1), pack_bits(visible)
    words = cdiv(nodes, 64)
    flat = tokens.new_empty(batch, new), tokens.new_empty(batch, new), tokens.new_empty(batch, new)
    outputs = *flat, tokens.new_empty(batch, nodes), tokens.new_empty(batch, new, words)
    strided = tokens, *tokens.stride(), depths, *depths.stride(), visible, *visible.stride()
    launch(_flatten_kernel, (batch, new), *strided, starts.contiguous(), *outputs, nodes - new, NODES=node_block(nodes))
    return outputs


def flatten_tokens(tokens: Tensor, starts: Tensor, depths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first three results of `flatten_block` in torch, for any number of nodes."""
    positions = starts[:, None] + depths[:, depths.shape[1] - tokens.shape[1] :]
    cells = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
    return tokens.clamp(min=0), positions.masked_fill_(tokens == -1, 0), cells


@jit
def _flatten_kernel(
    tokens: tl.tensor,
    tokens_b: tl.tensor,
    tokens_n: tl.tensor,
    depths: tl.tensor,
    depths_b: tl.tensor,
    depths_n: tl.tensor,
    visible: tl.tensor,
    visible_b: tl.tensor,
    visible_n: tl.tensor,
    visible_m: tl.tensor,
    starts: tl.tensor,
    flat_tokens: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    node_depths: tl.tensor,
    ancestors: tl.tensor,
    old_nodes: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    """One program for each new token."""
    request, column = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cell, nodes = request * tl.num_programs(1) + column, old_nodes + tl.num_programs(1)
    depths += request * depths_b
    node_depths += request * nodes
    token = tl.load(tokens + request * tokens_b + column * tokens_n)
    depth = tl.load(depths + (old_nodes + column) * depths_n)
    tl.store(flat_tokens + cell, tl.maximum(token, 0))
    tl.store(positions + cell, tl.where(token == -1, 0, tl.load(starts + request) + depth))
    tl.store(cells + cell, cell)
    tl.store(node_depths + old_nodes + column, tl.where(token == -1, -1, depth))
    if column == 0:
        node = tl.arange(0, NODES)
        tl.store(node_depths + node, tl.load(depths + node * depths_n, mask=node < old_nodes), mask=node < old_nodes)

    visible += request * visible_b + column * visible_n
    bit, words = tl.arange(0, 64), (nodes + 63) // 64
    word = 0
    while word < words:
        seen = tl.load(visible + (word * 64 + bit) * visible_m, mask=word * 64 + bit < nodes, other=0) != 0
        tl.store(ancestors + cell * words + word, tl.sum(seen.to(tl.int64) << bit.to(tl.int64), 0))
        word += 1
