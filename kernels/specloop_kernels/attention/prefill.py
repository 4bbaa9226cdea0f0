"""Causal attention of prefill chunks of any lengths over their cached prefixes, in one launch.

The chunks lie end to end, and `bounds` delimits them, like FlashAttention's `cu_seqlens`. A program runs an online
softmax over the cached prefix and then over its chunk, with a causal mask on the diagonal tiles only. The context is
not split, so a short chunk after a long prefix leaves most of a GPU idle.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import FLOATS, check
from ..runtime import contiguous, jit, launch, loop_bound, tl
from .plan import plan_prefill
from .tree import attend_visible, check_heads, checked_scoring, checked_span, output_for, within_span
from .tree_triton import Scoring, Span, absorb, earliest_seen, empty_softmax, load_clamped, load_rows, store_rows


def prefill_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pool: Tensor,
    offsets: Tensor,
    starts: Tensor,
    bounds: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    first: int = 0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention of one prefill chunk for each request. It also writes the chunks' keys and values to the pool.

    The chunks hold T tokens of B different requests. The result is [T, H, Dv].

    queries  [T, H, Dk]; keys [T, G, Dk] and values [T, G, Dv]
    pool     [G, E, Dk + Dv]. Position p of request b has entry offsets[b] + p.
    offsets  [B]
    starts   [B]: the length of each cached prefix, and so the position of the request's first new token
    bounds   [B + 1], rising from 0 to at most T: request b has tokens bounds[b] to bounds[b + 1] - 1, or none.
             The tokens from bounds[B] on are padding: neither the pool nor the output is written for them.

    A token sees its request's positions up to its own. The keywords are those of `pooled_tree_attention`.
    """
    check("queries", queries, "THD", FLOATS)
    check_heads(queries, keys, values, pool)
    check("offsets", offsets, "B", device=pool.device)
    check("starts", starts, offsets.shape, device=pool.device)
    check("bounds", bounds, (len(offsets) + 1,), device=pool.device)
    span = checked_span(window, chunk, first, causal=True)
    scoring = checked_scoring(queries, scale, softcap, sinks)
    backend = resolve_backend(backend, pool.device)
    out = output_for(queries, values, out)
    if len(offsets) == 0 or len(queries) == 0:
        return out
    if backend != "triton":
        _prefill_torch(queries, keys, values, pool, offsets, starts, bounds, span, scoring, out)
        return out

    (tokens, heads, key_size), (_, groups, value_size) = queries.shape, values.shape
    tiles = plan_prefill(queries, pool)
    launch(
        _prefill_kernel,
        (groups * (tokens * heads // groups // tiles.rows + len(offsets)),),
        *(item for tensor in (queries, keys, values, pool) for item in (tensor, tensor.stride()[:2])),
        *map(contiguous, (offsets, starts, bounds, scoring.sinks)),
        out,
        pool.shape[1],
        tokens,
        len(offsets),
        KV_HEADS=groups,
        GROUP=heads // groups,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        WINDOW=span.window,
        CHUNK=span.chunk,
        FIRST=span.first,
        SCALE=scoring.scale,
        SOFTCAP=scoring.softcap,
        **tiles.constants,
    )
    return out


def _prefill_torch(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pool: Tensor,
    offsets: Tensor,
    starts: Tensor,
    bounds: Tensor,
    span: Span,
    scoring: Scoring,
    out: Tensor,
) -> None:
    """Scores every token against the whole pool, so that no shape depends on a length. It is only a reference."""
    token = torch.arange(len(queries), device=pool.device)
    request = (token[:, None] >= bounds[1:-1]).sum(1)
    query_at = starts[request] + token - bounds[request]
    live, entries = token < bounds[-1], pool.shape[1]
    sources = token.new_full((entries + 1,), -1)  # the token that each entry takes; one more entry takes the padding
    sources = sources.scatter(0, (offsets[request] + query_at).where(live, entries), token)[:-1]
    new = torch.cat([keys, values], dim=2).transpose(0, 1)
    pool.copy_(new[:, sources].where(sources[:, None] >= 0, pool))
    key_at = torch.arange(pool.shape[1], device=pool.device) - offsets[request, None]
    visible = (key_at >= 0) & within_span(query_at[:, None], key_at, span)
    for index in range(len(offsets)):  # one at a time, so that one request's NaN cannot reach another
        own = (live & (request == index))[:, None]
        attended = attend_visible(queries[None], pool[None], (visible & own)[None], scoring)[0]
        out.copy_(attended.where(own[..., None], out))


@jit
def _prefill_kernel(
    queries: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    pool: tl.tensor,
    pool_strides: tl.tuple,
    offsets: tl.tensor,
    starts: tl.tensor,
    bounds: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    capacity: tl.tensor,
    query_rows: tl.tensor,
    request_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    FIRST: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    UPCAST: tl.constexpr,
    ROWS: tl.constexpr,
    TEXT: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    """One program for each KV head and tile of (token, query head) rows. Later tiles see more, so they start first.

    New keys and values are read from the arguments and never from the pool, so writing them there makes no race.
    """
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    row_tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    request = _request_of(row_tile, bounds, request_count, GROUP, ROWS)
    first_row = (row_tile - _first_tile(request, bounds, GROUP, ROWS)) * ROWS

    # The clamps keep every address inside its tensor, whatever the indices hold.
    first_token, offset = load_clamped(bounds + request, query_rows), load_clamped(offsets + request, capacity)
    start = load_clamped(starts + request, capacity - offset)
    count = tl.minimum(load_clamped(bounds + request + 1, query_rows) - first_token, capacity - offset - start)
    if (first_row >= 0) & (first_row < count * GROUP):
        row = first_row + tl.arange(0, ROWS)
        head, position, live = kv_head * GROUP + row % GROUP, start + row // GROUP, row < count * GROUP
        # From here on, all five are indexed by position.
        shift = (first_token - start).to(tl.int64)
        pool += kv_head * pool_strides[0] + offset.to(tl.int64) * pool_strides[1]
        keys += shift * key_strides[0] + kv_head * key_strides[1]
        values += shift * value_strides[0] + kv_head * value_strides[1]
        queries += shift * query_strides[0]
        output += shift * (KV_HEADS * GROUP * VALUE_SIZE)

        own, writes = position.to(tl.int64), live & (row % GROUP == 0)
        home = pool + own * pool_strides[1]
        store_rows(home, load_rows(keys + own * key_strides[0], writes, KEY_SIZE, KEY), writes, KEY_SIZE, KEY)
        new_values = load_rows(values + own * value_strides[0], writes, VALUE_SIZE, VALUE)
        store_rows(home + KEY_SIZE, new_values, writes, VALUE_SIZE, VALUE)

        query = load_rows(queries + own * query_strides[0] + head * query_strides[1], live, KEY_SIZE, KEY)
        best, total, summed = empty_softmax(query, sinks, head, True, ROWS, VALUE)
        floor = tl.minimum(earliest_seen(position, WINDOW, CHUNK, FIRST), position)
        lowest, end = start + first_row // GROUP, start + tl.minimum(tl.cdiv(first_row + ROWS, GROUP), count)
        begin = tl.minimum(earliest_seen(lowest, WINDOW, CHUNK, FIRST), lowest)

        for first_key in range(loop_bound(begin), loop_bound(start), TEXT):  # the cached prefix
            at = first_key + tl.arange(0, TEXT)
            cached = pool + at.to(tl.int64) * pool_strides[1]
            key = load_rows(cached, at < start, KEY_SIZE, KEY)
            value = load_rows(cached + KEY_SIZE, at < start, VALUE_SIZE, VALUE)
            visible = (at < start)[None, :]
            if WINDOW is not None or CHUNK is not None:
                visible = visible & (at[None, :] >= floor[:, None])
            best, total, summed = absorb(best, total, summed, query, key, value, visible, SCALE, SOFTCAP, UPCAST)

        begin = tl.maximum(begin, start)
        diagonal = begin + (lowest - begin) // TEXT * TEXT
        for MASKED in tl.static_range(2):  # whole tiles before every row need no causal mask
            low, high = (diagonal, end) if MASKED else (begin, diagonal)
            for first_key in range(loop_bound(low), loop_bound(high), TEXT):
                at = first_key + tl.arange(0, TEXT)
                key = load_rows(keys + at.to(tl.int64) * key_strides[0], at < high, KEY_SIZE, KEY)
                value = load_rows(values + at.to(tl.int64) * value_strides[0], at < high, VALUE_SIZE, VALUE)
                seen = at[None, :] <= position[:, None] if MASKED else tl.full((1, TEXT), True, tl.int1)
                if WINDOW is not None or (CHUNK is not None or MASKED * FIRST > 0):
                    seen = seen & (at[None, :] >= floor[:, None])
                best, total, summed = absorb(best, total, summed, query, key, value, seen, SCALE, SOFTCAP, UPCAST)

        result_at = output + (own * (KV_HEADS * GROUP) + head) * VALUE_SIZE
        store_rows(result_at, summed / total[:, None], live, VALUE_SIZE, VALUE)


@jit
def _first_tile(request: tl.tensor, bounds: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Each request has one spare tile, so that none is shared and the grid follows from the shapes alone."""
    return (tl.load(bounds + request) * GROUP // ROWS).to(tl.int32) + request


@jit
def _request_of(
    tile: tl.tensor, bounds: tl.tensor, count: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """A binary search for the last request that begins at or before this tile."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = _first_tile(middle, bounds, GROUP, ROWS) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low
