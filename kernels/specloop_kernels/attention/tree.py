"""Attention of a tree's nodes over the cached text and over each other.

The new nodes are the last n of a tree's N, so that a drafter can grow a tree level by level. Any mask works: a DFlash
block lets every node see all the others. A request whose new nodes are all absent reads no text.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import FLOATS, check, check_nodes, check_unit_stride
from ..logits import compute_dtype
from ..runtime import cdiv
from .tree_triton import Scoring, Span, attend_triton


def pooled_tree_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pool: Tensor,
    offsets: Tensor,
    starts: Tensor,
    depths: Tensor,
    ancestors: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    first: int = 0,
    causal: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attention of new tree nodes over the cached text and their ancestors. It also caches their keys and values.

    The new nodes are the last n of the tree's N. The result is [B, n, H, Dv].

    queries    [B, n, H, Dk]; keys [B, n, G, Dk] and values [B, n, G, Dv]. Query head h reads KV head h // (H / G).
    pool       [G, E, Dk + Dv]: every request's keys and values
    offsets    [B]: each request's first entry, in any order. It is ignored for a request without a new node.
    starts     [B]: the length of each cached text. Node j has entry offsets[b] + starts[b] + j, within the pool.
    depths     [B, N]: node j is at position starts[b] + depths[b, j]. A node at depth -1 is absent: it is neither
               written nor seen, and its output is 0.
    ancestors  [B, n, ceil(N / 64)]: the nodes that each new node sees besides the text, from `pack_bits`
    out        if given, a contiguous tensor that takes the result

    By position, a query q also does not see a key k if `q - k >= window`, if they lie in different spans of `chunk`, if
    `k < first` and k is not q, or if `causal` and `k > q`. Scores are `scale` (by default Dk ** -0.5) times the dot
    product, and then `softcap * tanh(score / softcap)`. `sinks` [H] are scores that take weight and give no value.

    Nothing is used of the entries past the nodes, and a NaN in a node reaches only the nodes that see it.
    """
    check("queries", queries, "BnHD", FLOATS)
    check_heads(queries, keys, values, pool)
    batch, new = queries.shape[:2]
    check("offsets", offsets, (batch,), device=pool.device)
    check("starts", starts, (batch,), device=pool.device)
    check("depths", depths, (batch, "N"), device=pool.device)
    nodes = depths.shape[1]
    check_nodes(nodes)
    check("ancestors", ancestors, (batch, new, cdiv(nodes, 64)), device=pool.device)
    if not 1 <= new <= nodes <= pool.shape[1]:
        raise ValueError(f"need 1 <= new nodes <= nodes <= pool entries, got {new}, {nodes} and {pool.shape[1]}")
    span = checked_span(window, chunk, first, causal)
    scoring = checked_scoring(queries, scale, softcap, sinks)
    attend = attend_triton if resolve_backend(backend, pool.device) == "triton" else _attend_torch
    out = output_for(queries, values, out)
    attend(queries, keys, values, pool, offsets, starts, depths, ancestors, span, scoring, out)
    return out


def check_heads(queries: Tensor, keys: Tensor, values: Tensor, pool: Tensor) -> None:
    """Require keys, values and a pool [G, E, Dk + Dv] that go with `queries` [..., H, Dk]."""
    *tokens, heads, key_size = queries.shape
    dtype, device = queries.dtype, queries.device
    check("keys", keys, (*tokens, "G", key_size), dtype, device)
    groups = keys.shape[-2]
    check("values", values, (*tokens, groups, "D"), dtype, device)
    check("pool", pool, (groups, "E", key_size + values.shape[-1]), dtype, device)
    for name, tensor in [("queries", queries), ("keys", keys), ("values", values), ("pool", pool)]:
        check_unit_stride(name, tensor)
    if not groups or heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} KV heads equally")


def checked_span(window: int | None, chunk: int | None, first: int, causal: bool) -> Span:
    _check_positive("window", window)
    _check_positive("chunk", chunk)
    if first < 0:
        raise ValueError(f"first must be at least 0, got {first}")
    return Span(window, chunk, first, causal)


def checked_scoring(queries: Tensor, scale: float | None, softcap: float | None, sinks: Tensor | None) -> Scoring:
    _check_positive("softcap", softcap)
    if sinks is not None:
        check("sinks", sinks, (queries.shape[-2],), FLOATS, queries.device)
    return Scoring(queries.shape[-1] ** -0.5 if scale is None else float(scale), softcap, sinks)


def _check_positive(name: str, size: float | None) -> None:
    if size is not None and not 0 < size < math.inf:
        raise ValueError(f"{name} must be positive and finite, or None, got {size}")


def output_for(queries: Tensor, values: Tensor, out: Tensor | None) -> Tensor:
    shape = (*queries.shape[:-1], values.shape[-1])
    if out is None:
        return queries.new_empty(shape)
    check("out", out, shape, queries.dtype, queries.device)
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, got strides {out.stride()}")
    return out


def _attend_torch(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pool: Tensor,
    offsets: Tensor,
    starts: Tensor,
    depths: Tensor,
    ancestors: Tensor,
    span: Span,
    scoring: Scoring,
    out: Tensor,
) -> None:
    """Works on all E entries, so that no shape depends on a length."""
    new, nodes = queries.shape[1], depths.shape[1]
    old = nodes - new
    entry = torch.arange(pool.shape[1], device=pool.device) - offsets[:, None]
    cache = pool.expand(len(queries), -1, -1, -1)
    past_text = entry - starts[:, None]  # [B, E]
    node = past_text.clamp(0, nodes - 1)
    depth = depths.gather(1, node)
    in_text, present = (entry >= 0) & (past_text < 0), (past_text == node) & (depth >= 0)

    fresh = torch.cat([keys, values], dim=3).transpose(1, 2)
    fresh = fresh.gather(2, (node - old).clamp(min=0)[:, None, :, None].expand_as(cache))
    written = (present & (node >= old))[:, None, :, None]
    for request in range(len(queries)):  # they share the pool, so they take turns
        pool.copy_(fresh[request].where(written[request], pool))

    node = node[:, None].expand(-1, new, -1)
    related = (ancestors.gather(2, node // 64) >> (node % 64)) & 1 != 0
    visible = (in_text[:, None] | (present[:, None] & related)) & (depths[:, old:, None] >= 0)  # [B, n, E]
    query_at = (starts[:, None] + depths[:, old:])[:, :, None]
    key_at = torch.where(in_text, entry, starts[:, None] + depth)[:, None]
    out.copy_(attend_visible(queries, cache, visible & within_span(query_at, key_at, span), scoring))


def within_span(query_at: Tensor, key_at: Tensor, span: Span) -> Tensor:
    seen = (key_at >= span.first) | (key_at == query_at)
    if span.window is not None:
        seen &= query_at - key_at < span.window
    if span.chunk is not None:
        seen &= query_at // span.chunk == key_at // span.chunk
    if span.causal:
        seen &= key_at <= query_at
    return seen


def attend_visible(queries: Tensor, cache: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """[B, n, H, Dk], [B, G, C, Dk + Dv] and [B, n, C] -> [B, n, H, Dv]. A NaN reaches only those who see it."""
    (scale, softcap, sinks), dtype, groups = scoring, compute_dtype(queries), cache.shape[1]
    keys, values = cache.to(dtype).tensor_split([queries.shape[3]], dim=3)
    finite = values.isfinite().all(3, keepdim=True)
    keys, values = keys.where(finite, torch.nan), values.where(finite, 0)
    scores = scale * torch.einsum("bnghd,bgcd->bnghc", queries.to(dtype).unflatten(2, (groups, -1)), keys)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.where(visible[:, :, None, None], -torch.inf)
    total = scores.logsumexp(4, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.to(dtype).reshape(groups, -1, 1))
    weights = (scores - total).exp().where(visible[:, :, None, None], 0)
    return torch.einsum("bnghc,bgcd->bnghd", weights, values).flatten(2, 3).to(queries.dtype)
