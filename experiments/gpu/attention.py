"""Tree and prefill attention against SDPA. Both sides write the new keys and values, and neither builds a mask."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from experiments.gpu.bench import Bench, microseconds, ratio
from experiments.gpu.findings import Figure, Findings, Goal, Row, Title
from specloop_kernels.ancestry import tree_mask
from specloop_kernels.attention.prefill import prefill_attention
from specloop_kernels.attention.tree import pooled_tree_attention
from specloop_kernels.bookkeeping.flatten import flatten_block

_TOLERANCE = 0.02


@torch.inference_mode()
def measure_attention(bench: Bench) -> Findings:
    size, shape = bench.size, bench.size.model
    yield Title(
        f"Attention of one layer over {size.attention_context} entries, {shape.heads} heads and {shape.kv_heads} KV "
        f"heads, {bench.dtype}. SDPA is the faster of two forms: a group's heads as extra rows, and `enable_gqa`"
    )
    gains = []
    for batch, nodes in size.attended:
        row = _compare(bench, batch, nodes)
        gains.append(row["SDPA ÷ Triton"])
        yield row
    yield Figure(Goal.ATTENTION_GAIN, min(gains) if bench.on_gpu else None)


def _compare(bench: Bench, batch: int, nodes: int) -> Row:
    shape, context = bench.size.model, bench.size.attention_context
    heads, kv_heads, width, text = shape.heads, shape.kv_heads, shape.head_size, context - nodes
    randn = partial(torch.randn, dtype=bench.dtype, device=bench.device)
    queries, keys, values = (randn(batch, nodes, count, width) for count in (heads, kv_heads, kv_heads))
    # Calls take turns over several pools, as a model's layers do, so that none is read from L2.
    pools = [randn(kv_heads, batch * context, 2 * width)]
    pools += [pools[0].clone() for _ in range(bench.size.uncached_bytes // pools[0].nbytes)]
    parents = ((torch.arange(nodes, device=bench.device) - 1) // 2).repeat(batch, 1)
    offsets, starts = context * torch.arange(batch, device=bench.device), parents.new_full((batch,), text)
    depths, visible = tree_mask(parents)
    tree = flatten_block(torch.zeros_like(parents), starts, depths, visible)[3:]
    bias = queries.new_zeros(batch, 1, nodes, context)
    bias[:, 0, :, text:].masked_fill_(~visible, -torch.inf)
    folded_bias = bias.repeat(1, 1, heads // kv_heads, 1)

    def kernel(pool: Tensor) -> Tensor:
        return pooled_tree_attention(queries, keys, values, pool, offsets, starts, *tree, backend="triton")

    def sdpa(pool: Tensor, fold: bool) -> Tensor:
        cache = pool.unflatten(1, (batch, context)).transpose(0, 1)
        cache[:, :, text:] = torch.cat([keys, values], dim=3).transpose(1, 2)
        rows = queries.transpose(1, 2)
        rows, mask = (rows.reshape(batch, kv_heads, -1, width), folded_bias) if fold else (rows, bias)
        all_keys, all_values = cache.chunk(2, dim=3)
        output = scaled_dot_product_attention(rows, all_keys, all_values, attn_mask=mask, enable_gqa=not fold)
        return output.reshape(batch, heads, nodes, width).transpose(1, 2)

    error = _checked_error(kernel(pools[0]), sdpa(pools[0], fold=True), f"at batch {batch} and {nodes} nodes")
    forms = kernel, partial(sdpa, fold=True), partial(sdpa, fold=False)
    kernel_time, *sdpa_times = bench.seconds(*([partial(form, pool) for pool in pools] for form in forms))
    sdpa_time = min(filter(None, sdpa_times), default=None)
    return {
        "batch": batch,
        "nodes": nodes,
        "Triton, µs": microseconds(kernel_time),
        "SDPA, µs": microseconds(sdpa_time),
        "SDPA ÷ Triton": ratio(sdpa_time, kernel_time),
        "share of bandwidth": bench.share_of_bandwidth(pools[0].nbytes, kernel_time),
        "relative error": error,
    }


@torch.inference_mode()
def measure_prefill(bench: Bench) -> Findings:
    size, whole = bench.size.model, bench.size.attention_context
    ragged = [max(whole * share // 136, 1) for share in range(1, 17)]  # about `whole` tokens in all
    passes = [(0, [whole]), (whole - whole // 8, [whole // 8]), (0, ragged)]
    yield Title(
        f"Prefill attention of one layer, {size.heads} heads and {size.kv_heads} KV heads, {bench.dtype}. Triton "
        "launches once and SDPA once for each prompt. These are device times, without the host's cost of a launch"
    )
    for cached, lengths in passes:
        yield _compare_prefill(bench, cached, lengths)


def _compare_prefill(bench: Bench, cached: int, lengths: list[int]) -> Row:
    """Chunks of these lengths, each after `cached` tokens."""
    heads, kv_heads, width = bench.size.model.heads, bench.size.model.kv_heads, bench.size.model.head_size
    randn = partial(torch.randn, dtype=bench.dtype, device=bench.device)
    queries, keys, values = (randn(sum(lengths), count, width) for count in (heads, kv_heads, kv_heads))
    rooms = [cached + length for length in lengths]
    pool = randn(kv_heads, sum(rooms), 2 * width)
    tables = [0, *accumulate(rooms[:-1])], [cached] * len(lengths), [0, *accumulate(lengths)]
    offsets, starts, bounds = (torch.tensor(table, device=bench.device) for table in tables)
    # `is_causal` aligns its mask to the first key, so it serves only chunks without a prefix.
    masks = [pool.new_full((n, cached + n), -torch.inf).triu(cached + 1) if cached else None for n in lengths]

    def kernel() -> Tensor:
        return prefill_attention(queries, keys, values, pool, offsets, starts, bounds, backend="triton")

    def sdpa() -> Tensor:
        outputs, chunks = [], (x.transpose(0, 1)[None].split(lengths, dim=2) for x in (queries, keys, values))
        for query, key, value, cache, mask in zip(*chunks, pool[None].split(rooms, dim=2), masks, strict=True):
            cache[:, :, cached:] = torch.cat([key, value], dim=3)
            key, value = cache.chunk(2, dim=3)
            outputs.append(scaled_dot_product_attention(query, key, value, mask, is_causal=not cached, enable_gqa=True))
        return torch.cat(outputs, dim=2)[0].transpose(0, 1)

    error = _checked_error(kernel(), sdpa(), f"on chunks of {lengths} after {cached} tokens")
    kernel_time, sdpa_time = bench.seconds([kernel], [sdpa])
    scores = heads * sum(length * cached + length * (length + 1) // 2 for length in lengths)
    return {
        "prompts": len(lengths),
        "tokens": sum(lengths),
        "cached": cached,
        "Triton, µs": microseconds(kernel_time),
        "SDPA, µs": microseconds(sdpa_time),
        "SDPA ÷ Triton": ratio(sdpa_time, kernel_time),
        "TFLOP/s": ratio(4 * width * scores / 1e12, kernel_time),
        "relative error": error,
    }


def _checked_error(found: Tensor, expected: Tensor, where: str) -> float:
    error = float((found.float() - expected.float()).norm() / expected.float().norm())
    if not error < _TOLERANCE:
        raise RuntimeError(f"the attention kernel differs from SDPA by {error:.2%} {where}")
    return error
