"""Drafting one level of a tree: Gumbel noise for the logits, their top-k tokens, and the new nodes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import native
from ..ancestry import node_block
from ..backend import resolve_backend
from ..checks import check, check_logits, check_nodes
from ..logits import compute_dtype, first_max, is_finite, load_logits, locate_row, nan_to_inf
from ..runtime import block_size, cdiv, contiguous, jit, launch, next_power_of_2, tl, unit_stride
from ..sampling.choose import max_torch
from ..sampling.noise import gumbel_noise


def draft_gumbel(
    streams: Tensor,
    positions: Tensor,
    vocab_size: int,
    *,
    steps: Tensor | None = None,
    purposes: Tensor | None = None,
    ids: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`gumbel_noise`, or its columns `ids` [Vq]. The C kernel computes only those columns."""
    check("streams", streams, "R")
    if ids is not None:
        check("ids", ids, "V", device=streams.device)
    if resolve_backend(backend, streams.device) != "native" or vocab_size < 1:
        purpose = 0 if purposes is None else purposes
        noise = gumbel_noise(streams, positions, vocab_size, steps=steps, purpose=purpose, backend=backend)
        return noise if ids is None else noise.index_select(1, ids)
    for name, field in (("positions", positions), ("steps", steps), ("purposes", purposes)):
        if field is not None:
            check(name, field, streams.shape, device=streams.device)
    shape = streams.shape[0], vocab_size if ids is None else ids.shape[0]
    noise = streams.new_empty(shape, dtype=torch.float32)
    native.call("draft_gumbel", *map(contiguous, (streams, positions, steps, purposes, ids)), noise, *shape)
    return noise


def top_tokens(
    logits: Tensor,
    tokens: Tensor,
    wanted: Tensor,
    *,
    width: int,
    ids: Tensor | None = None,
    normalise: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """logits [B, n, V] after the nodes `tokens` [B, n] -> their best tokens and scores, [B, n, width], falling.

    A score is the logit, or with `normalise` the log-probability. `ids` [V] maps to target ids. Both results are
    padded, with -1 and -inf. An empty node gets only padding, as do a request that is not `wanted` [B] and a row that
    holds NaN or +inf. The kernels give a tie to the lower token; torch does so if `width` is 1.
    """
    check_logits(logits)
    (batch, nodes, vocab), device = logits.shape, logits.device
    check("tokens", tokens, (batch, nodes), device=device)
    check("wanted", wanted, (batch,), torch.bool, device)
    if ids is not None:
        check("ids", ids, (vocab,), device=device)
    if width < 1:
        raise ValueError(f"width must be at least 1, got {width}")
    backend = resolve_backend(backend, logits.device)
    if backend == "torch" or (backend == "native" and logits.dtype != torch.float32):
        return _top_torch(logits, tokens, wanted, width, ids, normalise)
    tokens, dtype = unit_stride(tokens), compute_dtype(logits)
    rows = logits, logits.stride(0), logits.stride(1)
    tree = tokens, tokens.stride(0), wanted.contiguous(), contiguous(ids)
    best = tokens.new_empty(batch, nodes, width), logits.new_empty((batch, nodes, width), dtype=dtype)
    if backend == "native":
        native.call("top_tokens", *rows, *tree, *best, batch, nodes, vocab, width, int(normalise))
        return best
    block = block_size(device, vocab, gpu=8192 // dtype.itemsize)
    grid = (batch * nodes, slices := cdiv(vocab, block))
    lists = best[1].new_empty(*grid, width), logits.new_empty((*grid, width), dtype=torch.int32)
    totals = best[1].new_empty(grid) if normalise else None
    launch(_top_of_slice_kernel, grid, *rows, nodes, vocab, *lists, totals, width, BLOCK=block, num_warps=8)
    merged = *lists, totals, *tree, *best, nodes, slices, width
    launch(_merge_tops_kernel, grid[:1], *merged, SLICES=next_power_of_2(max(slices, 32)))
    return best


def append_level(
    tokens: Tensor, children: Tensor, links: Tensor, ranks: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """tokens [B, m] of a tree of fixed shape -> its tokens and parents [B, N] with one more level.

    `children` [B, n, width] follow its last n nodes. New node i is child `ranks[i]` of node `links[i]`; both are [N].
    """
    check("tokens", tokens, "Bm")
    (batch, old), device = tokens.shape, tokens.device
    check("children", children, (batch, "n", "W"), device=device)
    check("links", links, "N", device=device)
    check("ranks", ranks, links.shape, device=device)
    check_nodes(nodes := links.shape[0])
    _, above, width = children.shape
    if not above <= old <= nodes:
        raise ValueError(f"need children of at most {old} nodes, and at least as many links; got {above} and {nodes}")
    backend = resolve_backend(backend, tokens.device)
    if backend == "torch":
        level = children[:, links[old:] - (old - above), ranks[old:]]
        tokens = torch.cat([tokens, level.masked_fill_(tokens[:, links[old:]] == -1, -1)], dim=1)
        return tokens, torch.where(tokens == -1, -1, links)
    inputs = map(Tensor.contiguous, (tokens, children, links, ranks))
    tree = tokens.new_empty(batch, nodes), tokens.new_empty(batch, nodes)
    if backend == "native":
        native.call("append_level", *inputs, *tree, batch, old, nodes, above, width)
    else:
        launch(_append_kernel, (batch,), *inputs, *tree, old, nodes, above, width, NODES=node_block(nodes))
    return tree


def _top_torch(
    logits: Tensor, tokens: Tensor, wanted: Tensor, width: int, ids: Tensor | None, normalise: bool
) -> tuple[Tensor, Tensor]:
    found, dtype = min(width, logits.shape[2]), compute_dtype(logits)
    best, top = (part[..., None] for part in max_torch(logits)) if width == 1 else logits.topk(found, dim=2)
    valid = best[..., :1].isfinite() & (wanted[:, None] & (tokens != -1))[..., None]  # a NaN comes first
    best = logits.log_softmax(2, dtype=dtype).gather(2, top) if normalise else best.to(dtype)
    valid = valid & best.isfinite()
    top, best = (top if ids is None else ids[top]).where(valid, -1), best.where(valid, -torch.inf)
    if found == width:
        return top, best
    return pad(top, (0, width - found), value=-1), pad(best, (0, width - found), value=-torch.inf)


@jit
def _top_of_slice_kernel(
    logits: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    tops: tl.tensor,
    top_ids: tl.tensor,
    totals: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row and slice. It stores a falling list, and the slice's mass relative to its best logit."""
    row, _, logits = locate_row(logits, stride_b, stride_n, nodes)
    first, lane = tl.program_id(1) * BLOCK, tl.arange(0, BLOCK)
    slot = row * tl.num_programs(1) + tl.program_id(1)
    x = nan_to_inf(load_logits(logits, first + lane, vocab))
    if totals is not None:
        top = tl.max(x, 0)
        tl.store(totals + slot, tl.sum(tl.exp(x - tl.where(is_finite(top), top, 0)), 0))
    rank = 0
    while rank < width:
        best, offset = first_max(x)
        tl.store(tops + slot * width + rank, best)
        tl.store(top_ids + slot * width + rank, first + offset)
        x = tl.where(lane == offset, float("-inf"), x)
        rank += 1


@jit
def _merge_tops_kernel(
    tops: tl.tensor,
    top_ids: tl.tensor,
    totals: tl.tensor,
    tree: tl.tensor,
    tree_stride: tl.tensor,
    wanted: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    nodes: tl.tensor,
    slices: tl.tensor,
    width: tl.tensor,
    SLICES: tl.constexpr,
) -> None:
    """One program for each row, with a cursor in each slice's list."""
    row = tl.program_id(0).to(tl.int64)
    request, part = row // nodes, tl.arange(0, SLICES)
    cursor = (row * slices + part) * width
    heads = tl.load(tops + cursor, mask=part < slices, other=float("-inf"))
    top = tl.max(heads, 0)
    valid = is_finite(top) & (tl.load(wanted + request) != 0)
    valid &= tl.load(tree + request * tree_stride + row % nodes) != -1
    if totals is not None:
        masses = tl.load(totals + row * slices + part, mask=part < slices, other=0)
        log_total = tl.log(tl.sum(masses * tl.exp(heads - top), 0))
    rank = 0
    while rank < width:
        heads = tl.load(tops + cursor, mask=part < slices, other=float("-inf"))
        best, winner = first_max(heads)
        found = valid & is_finite(best)
        token = tl.load(top_ids + tl.sum(tl.where(part == winner, cursor, 0), 0), mask=found, other=-1).to(tl.int64)
        if ids is not None:
            token = tl.load(ids + token, mask=found, other=-1)
        if totals is not None:
            best = best - top - log_total
        tl.store(tokens + row * width + rank, token)
        tl.store(scores + row * width + rank, tl.where(found, best, float("-inf")))
        cursor += (part == winner).to(tl.int64)
        rank += 1


@jit
def _append_kernel(
    old_tokens: tl.tensor,
    children: tl.tensor,
    links: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    old_nodes: tl.tensor,
    nodes: tl.tensor,
    above: tl.tensor,
    width: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    node = tl.arange(0, NODES)
    inside, old = node < nodes, node < old_nodes
    link, rank = tl.load(links + node, mask=inside, other=0), tl.load(ranks + node, mask=inside, other=0)
    token = tl.load(old_tokens + request * old_nodes + tl.where(old, node, link), mask=inside, other=-1)
    child = children + (request * above + link - (old_nodes - above)) * width + rank
    token = tl.where(old, token, tl.load(child, mask=(node >= old_nodes) & (token != -1) & (rank < width), other=-1))
    tl.store(tokens + request * nodes + node, token, mask=inside)
    tl.store(parents + request * nodes + node, tl.where(token == -1, -1, link), mask=inside)
