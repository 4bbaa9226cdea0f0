"""Attention of a tree's nodes over the cached text and over each other."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .attention_triton import Span, attend_triton
from .backend import resolve_backend
from .checks import FLOATS, check, check_nodes, check_unit_stride
from .logits import compute_dtype
from .runtime import cdiv


def tree_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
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
    backend: str = "auto",
) -> Tensor:
    """Write the last n of N nodes to the cache, and return their attention outputs, [B, n, H, Dv].

    queries    [B, n, H, Dk]; keys [B, n, G, Dk] and values [B, n, G, Dv]. Query head h reads KV head h // (H / G).
    cache      [B, G, C, Dk + Dv]. The text fills entries 0 to starts[b] - 1, and node j has entry starts[b] + j.
    starts     [B], with starts[b] + N <= C for a request that has a new node
    depths     [B, N]: node j is at position starts[b] + depths[b, j]. A node at depth -1 is absent: it is neither
               written nor seen, and its output is 0.
    ancestors  [B, n, ceil(N / 64)]: the nodes that each new node sees besides the text, in the bits of
               `tree_ancestry`. Any relation serves.

    By position, a query q also does not see a key k if `q - k >= window`, if they lie in different spans of `chunk`, if
    `k < first` and k is not q, or if `causal` and `k > q`. Scores are `scale` (by default Dk ** -0.5) times the dot
    product, and then `softcap * tanh(score / softcap)`. `sinks` [H] are scores that take weight and give no value.

    Nothing is used of the entries past the nodes, nor of a node that nobody sees: they may hold NaN.
    """
    _check_tensors(queries, keys, values, cache, starts, depths, ancestors, sinks)
    for name, size in [("window", window), ("chunk", chunk), ("softcap", softcap)]:
        if size is not None and not 0 < size < math.inf:
            raise ValueError(f"{name} must be positive and finite, or None, got {size}")
    if first < 0:
        raise ValueError(f"first must be at least 0, got {first}")
    attend = _attend_torch if resolve_backend(backend, cache.device) == "torch" else attend_triton
    scale = queries.shape[3] ** -0.5 if scale is None else float(scale)
    span = Span(window, chunk, first, causal)
    return attend(queries, keys, values, cache, starts, depths, ancestors, span, scale, softcap, sinks)


def _check_tensors(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
    starts: Tensor,
    depths: Tensor,
    ancestors: Tensor,
    sinks: Tensor | None,
) -> None:
    check("queries", queries, "BnHD", FLOATS)
    (batch, new, heads, key_size), dtype, device = queries.shape, queries.dtype, queries.device
    check("keys", keys, (batch, new, "G", key_size), dtype, device)
    groups = keys.shape[2]
    check("values", values, (batch, new, groups, "D"), dtype, device)
    check("cache", cache, (batch, groups, "C", key_size + values.shape[3]), dtype, device)
    check("starts", starts, (batch,), device=device)
    check("depths", depths, (batch, "N"), device=device)
    nodes = depths.shape[1]
    check_nodes(nodes)
    check("ancestors", ancestors, (batch, new, cdiv(nodes, 64)), device=device)
    if sinks is not None:
        check("sinks", sinks, (heads,), FLOATS, device)
    for name, tensor in [("queries", queries), ("keys", keys), ("values", values), ("cache", cache)]:
        check_unit_stride(name, tensor)
    if not 1 <= new <= nodes <= cache.shape[2]:
        raise ValueError(f"need 1 <= new nodes <= nodes <= cache entries, got {new}, {nodes} and {cache.shape[2]}")
    if not groups or heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} KV heads equally")


def _attend_torch(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
    starts: Tensor,
    depths: Tensor,
    ancestors: Tensor,
    span: Span,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Works on all C entries, so that no shape depends on a length."""
    new, nodes, groups = queries.shape[1], depths.shape[1], keys.shape[2]
    old, entry = nodes - new, torch.arange(cache.shape[2], device=cache.device)
    offset = entry - starts[:, None]  # [B, C]; negative within the text
    node = offset.clamp(0, nodes - 1)
    depth = depths.gather(1, node)
    present = (offset == node) & (depth >= 0)

    fresh = torch.cat([keys, values], dim=3).transpose(1, 2)
    fresh = fresh.gather(2, (node - old).clamp(min=0)[:, None, :, None].expand_as(cache))
    cache.copy_(fresh.where((present & (node >= old))[:, None, :, None], cache))

    node = node[:, None].expand(-1, new, -1)
    related = (ancestors.gather(2, node // 64) >> (node % 64)) & 1 != 0
    visible = ((offset < 0)[:, None] | (present[:, None] & related)) & (depths[:, old:, None] >= 0)  # [B, n, C]
    query_at = (starts[:, None] + depths[:, old:])[:, :, None]
    key_at = torch.where(offset < 0, entry, starts[:, None] + depth)[:, None]
    visible &= (key_at >= span.first) | (key_at == query_at)
    if span.window is not None:
        visible &= query_at - key_at < span.window
    if span.chunk is not None:
        visible &= query_at // span.chunk == key_at // span.chunk
    if span.causal:
        visible &= key_at <= query_at

    dtype = compute_dtype(queries)
    keys, values = cache.to(dtype).where(visible.any(1)[:, None, :, None], 0).tensor_split([keys.shape[3]], dim=3)
    scores = scale * torch.einsum("bnghd,bgcd->bnghc", queries.to(dtype).unflatten(2, (groups, -1)), keys)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.where(visible[:, :, None, None], -torch.inf)
    total = scores.logsumexp(4, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.to(dtype).reshape(groups, -1, 1))
    weights = (scores - total).exp().where(visible[:, :, None, None], 0)
    return torch.einsum("bnghc,bgcd->bnghd", weights, values).flatten(2, 3).to(queries.dtype)
