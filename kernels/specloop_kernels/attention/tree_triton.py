"""The kernels of `pooled_tree_attention`, and the device functions that prefill shares with them.

A program's rows are (node, query head) pairs of one KV head, so a group reads its keys and values once. What a request
can see is a run of tiles, first of text and then of nodes, which its splits share equally. A longer request has more
splits. New nodes are read from the arguments and never from the cache, so the launch that attends can also write them
there without a race.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from ..logits import compute_dtype
from ..runtime import cdiv, constant, contiguous, jit, launch, loop_bound, next_power_of_2, tl
from .plan import plan_tree
from .splits import count_splits, locate_split

# Scores are kept in base 2, for the hardware's exp2.
LOG2_E = constant(math.log2(math.e))
# A running maximum starts here and not at -inf, so that a row which has seen nothing never computes -inf - -inf.
LOWEST = constant(-1e30)
# A program reads all lengths as one block. Batches up to this size share one compiled kernel.
_LEAST_REQUESTS = 128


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
    pool: Tensor,
    offsets: Tensor,
    starts: Tensor,
    depths: Tensor,
    ancestors: Tensor,
    span: Span,
    scoring: Scoring,
    out: Tensor,
) -> None:
    (batch, new, heads, key_size), (groups, value_size) = queries.shape, values.shape[2:]
    plan = plan_tree(queries, pool, masked=span.chunk is not None or span.causal)
    tiles, rows, spare_programs = plan.tiles, new * heads, plan.wave - 1
    parts = totals = part_ranges = None
    if spare_programs:
        # Only a request that has a spare program keeps parts, so there are at most two for each.
        parts = queries.new_empty(2 * spare_programs, rows, value_size, dtype=compute_dtype(queries))
        totals = parts.new_empty(2 * spare_programs, rows)
        part_ranges = starts.new_empty(batch, 2)
    launch(
        _attention_kernel,
        (groups * cdiv(rows // groups, tiles.rows), batch + spare_programs),
        *(item for tensor in (queries, keys, values) for item in (tensor, tensor.stride()[:3])),
        pool,
        pool.stride()[:2],
        *map(contiguous, (offsets, starts, depths, ancestors, scoring.sinks)),
        out,
        parts,
        totals,
        part_ranges,
        batch,
        pool.shape[1],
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
        NODES=plan.nodes,
        REQUESTS=max(next_power_of_2(batch), _LEAST_REQUESTS),
        **tiles.constants,
    )
    if spare_programs:
        sizes = dict(VALUE_SIZE=value_size, ROWS=plan.merged_rows, SPLITS=plan.merged_splits, VALUE=tiles.value)
        grid = cdiv(rows, plan.merged_rows), batch
        launch(_merge_splits_kernel, grid, parts, totals, part_ranges, out, rows, **sizes)


@jit
def _attention_kernel(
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
    depths: tl.tensor,
    ancestors: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    part_ranges: tl.tensor,
    request_count: tl.tensor,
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
    REQUESTS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    """One program for each (KV head, tile of rows) and split of a request.

    A request's only split writes `output`. Several write `parts` and their log-sum-exps `totals`, for the merge.
    `part_ranges` [B, 2] tells the merge each request's first part and count of splits.
    """
    row_tiles, nodes = tl.cdiv(new_nodes * GROUP, ROWS), old_nodes + new_nodes
    row_tile, kv_head = tl.program_id(0) % row_tiles, (tl.program_id(0) // row_tiles).to(tl.int64)
    program = tl.program_id(1)
    request, split, splits = program, 0, 1
    if parts is not None:
        wave = tl.num_programs(1) - request_count + 1
        if request_count == 1:  # nothing to divide, and latency matters most
            request, split, splits = program * 0, program, wave
        else:
            each = tl.arange(0, REQUESTS)
            live = _has_new_node(depths, request_count, old_nodes, new_nodes, REQUESTS)
            lengths = tl.load(starts + each, mask=each < request_count, other=0)
            lengths = tl.minimum(tl.maximum(lengths, 0), capacity).to(tl.int32)
            work = tl.cdiv(lengths - _text_begin(lengths, WINDOW, CHUNK, FIRST), TEXT) + tl.cdiv(nodes, NODES)
            request, split, splits = locate_split(program, count_splits(tl.where(live, work, 0), wave), REQUESTS)
        if request >= request_count:  # a spare program that no request needs
            return
        first_part = 2 * (program - split - request)  # two for each spare program of the earlier requests
        announces = (tl.program_id(0) == 0) & (split == 0)  # as a branch, this would cost registers
        tl.store(part_ranges + 2 * request, first_part, mask=announces)
        tl.store(part_ranges + 2 * request + 1, splits, mask=announces)

    request = request.to(tl.int64)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    token, head = row // GROUP, kv_head.to(tl.int32) * GROUP + row % GROUP
    depths += request * nodes
    ancestors += request * new_nodes * tl.cdiv(nodes, 64)
    offset = load_clamped(offsets + request, capacity)
    cache = pool + kv_head * pool_strides[0] + offset.to(tl.int64) * pool_strides[1]
    capacity -= offset

    start = load_clamped(starts + request, capacity)
    depth = tl.load(depths + old_nodes + token, mask=token < new_nodes, other=-1).to(tl.int32)
    queries += request * query_strides[0]
    query_at = queries + token.to(tl.int64) * query_strides[1] + head.to(tl.int64) * query_strides[2]
    query = load_rows(query_at, depth >= 0, KEY_SIZE, KEY)
    position = start + depth
    floor = earliest_seen(position, WINDOW, CHUNK, FIRST)
    best, total, summed = empty_softmax(query, sinks, head, split == 0, ROWS, VALUE)

    # Rows that are all absent read no text.
    begin = _text_begin(start, WINDOW, CHUNK, FIRST)
    text_tiles = tl.where(tl.max(depth, 0) >= 0, tl.cdiv(start - begin, TEXT), 0)
    tiles = text_tiles + tl.cdiv(nodes, NODES)
    low, high = tiles * split // splits, tiles * (split + 1) // splits

    for tile in range(loop_bound(low), loop_bound(tl.minimum(high, text_tiles))):
        entry = begin + tile * TEXT + tl.arange(0, TEXT)
        cached = cache + entry.to(tl.int64) * pool_strides[1]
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
        home = cache + (start + node).to(tl.int64) * pool_strides[1]
        new_key = keys + request * key_strides[0] + kv_head * key_strides[2] + index * key_strides[1]
        new_value = values + request * value_strides[0] + kv_head * value_strides[2] + index * value_strides[1]
        node_key = load_rows(tl.where(is_new, new_key, home), present, KEY_SIZE, KEY)
        node_value = load_rows(tl.where(is_new, new_value, home + KEY_SIZE), present, VALUE_SIZE, VALUE)
        if row_tile == 0:
            store_rows(home, node_key, present & is_new, KEY_SIZE, KEY)
            store_rows(home + KEY_SIZE, node_value, present & is_new, VALUE_SIZE, VALUE)

        word_at = ancestors + (token * tl.cdiv(nodes, 64) + first_node // 64)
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
    result = tl.where(depth[:, None] >= 0, summed / total[:, None], 0.0)
    rows, own_row = new_nodes * (KV_HEADS * GROUP), token * (KV_HEADS * GROUP) + head
    exists = token < new_nodes
    if splits == 1:
        output += request * rows * VALUE_SIZE
        store_rows(output + own_row * VALUE_SIZE, result, exists, VALUE_SIZE, VALUE)
    elif parts is not None:
        part = (first_part + split) * rows + own_row
        store_rows(parts + part * VALUE_SIZE, result, exists, VALUE_SIZE, VALUE)
        tl.store(totals + part, best + tl.log2(total), mask=exists)


@jit
def _has_new_node(
    depths: tl.tensor, request_count: tl.tensor, old_nodes: tl.tensor, new_nodes: tl.tensor, REQUESTS: tl.constexpr
) -> tl.tensor:
    """[REQUESTS]. A request's depths are read only until one is present."""
    COLUMNS: tl.constexpr = max(1024 // REQUESTS, 1)
    request, nodes = tl.arange(0, REQUESTS), old_nodes + new_nodes
    deepest = tl.full((REQUESTS,), -1, tl.int32)
    for first_node in tl.range(loop_bound(old_nodes), loop_bound(nodes), COLUMNS, num_stages=1):
        node = first_node + tl.arange(0, COLUMNS)[None, :]
        undecided = (request < request_count) & (deepest < 0)
        depth = tl.load(depths + request[:, None] * nodes + node, mask=undecided[:, None] & (node < nodes), other=-1)
        deepest = tl.maximum(deepest, tl.max(depth.to(tl.int32), 1))
    return deepest >= 0


@jit
def _text_begin(start: tl.tensor, WINDOW: tl.constexpr, CHUNK: tl.constexpr, FIRST: tl.constexpr) -> tl.tensor:
    """No node sees further back than one at depth 0."""
    return tl.minimum(earliest_seen(start, WINDOW, CHUNK, FIRST), start)


@jit
def _merge_splits_kernel(
    parts: tl.tensor,
    totals: tl.tensor,
    part_ranges: tl.tensor,
    output: tl.tensor,
    query_rows: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    """The mean of a request's parts, weighted by the softmax of their log-sum-exps. It has `query_rows` rows."""
    request, row = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first_part, splits = tl.load(part_ranges + 2 * request), tl.load(part_ranges + 2 * request + 1)
    if splits > 1:
        dtype: tl.constexpr = parts.dtype.element_ty
        best, total, summed = tl.full((ROWS,), LOWEST, dtype), tl.zeros((ROWS,), dtype), tl.zeros((ROWS, VALUE), dtype)
        channel, end = tl.arange(0, VALUE)[None, None, :], first_part + splits
        while first_part < end:
            part = first_part + tl.arange(0, SPLITS)[None, :]
            at, exists = part * query_rows + row[:, None], (row[:, None] < query_rows) & (part < end)
            score = tl.load(totals + at, mask=exists, other=float("-inf"))
            wanted = exists[:, :, None] & (channel < VALUE_SIZE)
            x = tl.load(parts + at[:, :, None] * VALUE_SIZE + channel, mask=wanted, other=0.0)
            top = tl.maximum(best, tl.max(score, 1))
            weights, kept = tl.exp2(score - top[:, None]), tl.exp2(best - top)
            summed = summed * kept[:, None] + tl.sum(x * weights[:, :, None], 1)
            best, total = top, total * kept + tl.sum(weights, 1)
            first_part += SPLITS
        merged_at = output + (request * query_rows + row) * VALUE_SIZE
        store_rows(merged_at, summed / total[:, None], row < query_rows, VALUE_SIZE, VALUE)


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
