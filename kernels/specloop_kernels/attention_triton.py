"""The kernels of `tree_attention`, and the device functions that prefill shares with them.

A program's rows are (node, query head) pairs of one KV head, so a group reads its keys and values once. What a request
can see is a run of tiles, first of text and then of nodes, which its splits share equally. New nodes are read from the
arguments and never from the cache, so the launch that attends can also write them there without a race.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from .attention_plan import plan_tree
from .logits import compute_dtype
from .runtime import cdiv, constant, contiguous, jit, launch, loop_bound, next_power_of_2, tl

# Scores are kept in base 2, for the hardware's exp2.
LOG2_E = constant(math.log2(math.e))
# A running maximum starts here and not at -inf, so that a row which has seen nothing never computes -inf - -inf.
LOWEST = constant(-1e30)


class Span(NamedTuple):
    """The limits by position on what a query sees."""

    window: int | None
    chunk: int | None
    first: int
    causal: bool


class Scoring(NamedTuple):
    """How dot products become weights."""

    scale: float
    softcap: float | None
    sinks: Tensor | None


def attend_triton(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
    offsets: Tensor | None,
    starts: Tensor,
    depths: Tensor,
    ancestors: Tensor,
    span: Span,
    scoring: Scoring,
    out: Tensor,
) -> None:
    (batch, new, heads, key_size), (groups, value_size) = queries.shape, values.shape[2:]
    tiles, node_tile, splits, merged_rows = plan_tree(queries, cache, masked=span.chunk is not None or span.causal)
    parts, totals, rows = out, None, batch * new * heads
    if splits > 1:
        parts = queries.new_empty(rows, splits, value_size, dtype=compute_dtype(queries))
        totals = parts.new_empty(rows, splits)
    launch(
        _attention_kernel,
        (batch * groups * cdiv(new * heads // groups, tiles.rows), splits),
        *(item for tensor in (queries, keys, values, cache) for item in (tensor, tensor.stride()[:3])),
        *map(contiguous, (offsets, starts, depths, ancestors, scoring.sinks)),
        parts,
        totals,
        cache.shape[2],
        depths.shape[1] - new,
        new,
        KV_HEADS=groups,
        GROUP=heads // groups,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        WINDOW=span.window,
        CHUNK=span.chunk,
        FIRST=span.first,
        CAUSAL=span.causal,
        SCALE=scoring.scale,  # a float argument would be rounded to float32
        SOFTCAP=scoring.softcap,
        NODES=node_tile,
        **tiles.constants,
    )
    if totals is not None:
        sizes = dict(VALUE_SIZE=value_size, ROWS=merged_rows, SPLITS=next_power_of_2(splits), VALUE=tiles.value)
        launch(_merge_splits_kernel, (cdiv(rows, merged_rows),), parts, totals, out, rows, splits, **sizes)


@jit
def _attention_kernel(
    queries: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    cache: tl.tensor,
    cache_strides: tl.tuple,
    offsets: tl.tensor,
    starts: tl.tensor,
    depths: tl.tensor,
    ancestors: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    capacity: tl.tensor,
    old_nodes: tl.tensor,
    new_nodes: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    FIRST: tl.constexpr,
    CAUSAL: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    UPCAST: tl.constexpr,
    ROWS: tl.constexpr,
    TEXT: tl.constexpr,
    NODES: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    """One program for each (request, KV head, tile of rows) and split. With one split, `parts` is the output."""
    row_tiles, nodes = tl.cdiv(new_nodes * GROUP, ROWS), old_nodes + new_nodes
    row_tile, pair = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
    request, kv_head = (pair // KV_HEADS).to(tl.int64), (pair % KV_HEADS).to(tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    token, head = (row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    depths += request * nodes
    cache += request * cache_strides[0] + kv_head * cache_strides[1]
    if offsets is not None:
        offset = load_clamped(offsets + request, capacity)
        cache += offset.to(tl.int64) * cache_strides[2]
        capacity -= offset

    start = load_clamped(starts + request, capacity)
    depth = tl.load(depths + old_nodes + token, mask=token < new_nodes, other=-1).to(tl.int32)
    query_at = queries + request * query_strides[0] + token * query_strides[1] + head * query_strides[2]
    query = load_rows(query_at, depth >= 0, KEY_SIZE, KEY)
    position = start + depth
    floor = earliest_seen(position, WINDOW, CHUNK, FIRST)
    best, total, summed = empty_softmax(query, sinks, head, split == 0, ROWS, VALUE)

    # No node sees further back than one at depth 0, and rows that are all absent read no text.
    begin = tl.minimum(earliest_seen(start, WINDOW, CHUNK, FIRST), start)
    text_tiles = tl.where(tl.max(depth, 0) >= 0, tl.cdiv(start - begin, TEXT), 0)
    tiles = text_tiles + tl.cdiv(nodes, NODES)
    low, high = tiles * split // splits, tiles * (split + 1) // splits

    for tile in range(loop_bound(low), loop_bound(tl.minimum(high, text_tiles))):
        entry = begin + tile * TEXT + tl.arange(0, TEXT)
        cached = cache + entry.to(tl.int64) * cache_strides[2]
        key = load_rows(cached, entry < start, KEY_SIZE, KEY)
        value = load_rows(cached + KEY_SIZE, entry < start, VALUE_SIZE, VALUE)
        visible = (entry < start)[None, :]
        if WINDOW is not None or CHUNK is not None:
            visible = visible & (entry[None, :] >= floor[:, None])
        best, total, summed = absorb(best, total, summed, query, key, value, visible, SCALE, SOFTCAP, UPCAST)

    # These tiles are few. Pipelining them, or hoisting their addresses, would only cost registers.
    low, high = tl.maximum(low - text_tiles, 0) * NODES, (high - text_tiles) * NODES
    for first_node in tl.range(loop_bound(low), loop_bound(high), NODES, num_stages=1, disable_licm=True):
        node = first_node + tl.arange(0, NODES)
        node_depth = tl.load(depths + node, mask=(node < nodes) & (start + node < capacity), other=-1).to(tl.int32)
        present, is_new, index = node_depth >= 0, node >= old_nodes, (node - old_nodes).to(tl.int64)
        home = cache + (start + node).to(tl.int64) * cache_strides[2]
        new_key = keys + request * key_strides[0] + kv_head * key_strides[2] + index * key_strides[1]
        new_value = values + request * value_strides[0] + kv_head * value_strides[2] + index * value_strides[1]
        node_key = load_rows(tl.where(is_new, new_key, home), present, KEY_SIZE, KEY)
        node_value = load_rows(tl.where(is_new, new_value, home + KEY_SIZE), present, VALUE_SIZE, VALUE)
        if row_tile == 0:
            store_rows(home, node_key, present & is_new, KEY_SIZE, KEY)
            store_rows(home + KEY_SIZE, node_value, present & is_new, VALUE_SIZE, VALUE)

        word_at = ancestors + (request * new_nodes + token) * tl.cdiv(nodes, 64) + first_node // 64
        bits = (tl.load(word_at, mask=depth >= 0, other=0) >> (first_node % 64)).to(tl.int32)
        seen = ((bits[:, None] >> tl.arange(0, NODES)[None, :]) & 1 != 0) & present[None, :]
        at, own = (start + node_depth)[None, :], position[:, None]
        seen &= (at >= floor[:, None]) | (at == own)
        if CHUNK is not None:
            seen &= at < (own // CHUNK + 1) * CHUNK
        if CAUSAL:
            seen &= at <= own
        # A weight of 0 does not cancel a NaN. So it moves from the value to the key, where the mask does.
        finite = tl.min((tl.abs(node_value) < float("inf")).to(tl.int32), 1)[:, None] > 0
        node_key = tl.where(finite, node_key, tl.full((1, 1), float("nan"), tl.float32).to(node_key.dtype))
        node_value = tl.where(finite, node_value, tl.zeros_like(node_value))
        best, total, summed = absorb(best, total, summed, query, node_key, node_value, seen, SCALE, SOFTCAP, UPCAST)

    total = tl.where(total > 0, total, 1.0)
    part = ((request * new_nodes + token) * (KV_HEADS * GROUP) + head) * splits + split
    output = tl.where(depth[:, None] >= 0, summed / total[:, None], 0.0)
    store_rows(parts + part * VALUE_SIZE, output, token < new_nodes, VALUE_SIZE, VALUE)
    if totals is not None:
        tl.store(totals + part, best + tl.log2(total), mask=token < new_nodes)


@jit
def _merge_splits_kernel(
    parts: tl.tensor,
    totals: tl.tensor,
    output: tl.tensor,
    query_rows: tl.tensor,
    split_count: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    """The mean of the splits' outputs, weighted by the softmax of their log-sum-exps."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    split, channel = tl.arange(0, SPLITS)[None, :], tl.arange(0, VALUE)[None, None, :]
    part, exists = row[:, None] * split_count + split, (row[:, None] < query_rows) & (split < split_count)
    total = tl.load(totals + part, mask=exists, other=float("-inf"))
    x = tl.load(parts + part[:, :, None] * VALUE_SIZE + channel, exists[:, :, None] & (channel < VALUE_SIZE), other=0.0)
    weight = tl.exp2(total - tl.max(total, 1)[:, None])
    merged = tl.sum(x * weight[:, :, None], 1) / tl.sum(weight, 1)[:, None]
    store_rows(output + row * VALUE_SIZE, merged, row < query_rows, VALUE_SIZE, VALUE)


@jit
def empty_softmax(
    query: tl.tensor, sinks: tl.tensor, head: tl.tensor, with_sink: tl.tensor, ROWS: tl.constexpr, VALUE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What `absorb` starts from."""
    dtype: tl.constexpr = tl.float64 if query.dtype == tl.float64 else tl.float32
    best, total, summed = tl.full((ROWS,), LOWEST, dtype), tl.zeros((ROWS,), dtype), tl.zeros((ROWS, VALUE), dtype)
    if sinks is not None:
        sink = tl.where(with_sink, tl.load(sinks + head).to(dtype) * LOG2_E, float("-inf"))
        best = tl.maximum(best, sink)
        total = tl.exp2(sink - best)
    return best, total, summed


@jit
def absorb(
    best: tl.tensor,
    total: tl.tensor,
    summed: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    visible: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    UPCAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax after one more tile: each row's best score, and its sums of weights and of weighted values."""
    if UPCAST:
        query, key, value = query.to(tl.float32), key.to(tl.float32), value.to(tl.float32)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee", out_dtype=summed.dtype)
    if SOFTCAP is None:
        scores *= SCALE * LOG2_E
    else:  # tanh, which the interpreter lacks
        scores = (1 - 2 / (tl.exp2(scores * (2 * SCALE * LOG2_E / SOFTCAP)) + 1)) * (SOFTCAP * LOG2_E)
    scores = tl.where(visible, scores, float("-inf"))
    top = tl.maximum(best, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - top[:, None]), tl.exp2(best - top)
    summed = tl.dot(
        weights.to(value.dtype), value, summed * kept[:, None], input_precision="ieee", out_dtype=summed.dtype
    )
    return top, total * kept + tl.sum(weights, 1), summed


@jit
def earliest_seen(position: tl.tensor, WINDOW: tl.constexpr, CHUNK: tl.constexpr, FIRST: tl.constexpr) -> tl.tensor:
    earliest = position * 0 + FIRST
    if WINDOW is not None:
        earliest = tl.maximum(earliest, position - (WINDOW - 1))
    if CHUNK is not None:
        earliest = tl.maximum(earliest, position // CHUNK * CHUNK)
    return earliest


@jit
def load_rows(rows: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """SIZE channels from each wanted address, and zeros elsewhere."""
    channel = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + channel, mask=wanted[:, None] & (channel < SIZE), other=0.0)


@jit
def store_rows(rows: tl.tensor, x: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    channel = tl.arange(0, BLOCK)[None, :]
    tl.store(rows[:, None] + channel, x, mask=wanted[:, None] & (channel < SIZE))


@jit
def load_clamped(index: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(index), 0), most).to(tl.int32)
