"""Close the gaps that rejected nodes leave in the KV cache."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import FLOATS, check, check_nodes, check_unit_stride
from .runtime import block_size, cdiv, jit, launch, tl


def compact_kv(cache: Tensor, starts: Tensor, path: Tensor, count: Tensor, *, backend: str = "auto") -> None:
    """In place, for k < count[b], move position starts[b] + path[b, k] of the cache to starts[b] + k.

    cache   [L, B, H, C, D]: layers, requests, heads, positions, and K and V side by side
    starts  [B], the position of each root; ignored where count is 0
    path    [B, N], rising over its first count[b] entries, as every path through a tree does
    count   [B]
    """
    check("cache", cache, "LBHCD", FLOATS)
    check_unit_stride("cache", cache)
    batch, device = cache.shape[1], cache.device
    check("starts", starts, (batch,), device=device)
    check("path", path, (batch, "N"), device=device)
    check("count", count, (batch,), device=device)
    check_nodes(path.shape[1])
    compact = _compact_torch if resolve_backend(backend, device) == "torch" else _compact_triton
    if cache.numel():
        compact(cache, starts, path, count)


def _compact_torch(cache: Tensor, starts: Tensor, path: Tensor, count: Tensor) -> None:
    batch, nodes = path.shape
    starts, count = starts[:, None], count[:, None]
    # To keep shapes static, entries past the count repeat the last move, and an idle request moves position 0 to 0.
    k = torch.arange(nodes, device=cache.device).minimum(count - 1).clamp_(min=0)
    active = count > 0
    request = torch.arange(batch, device=cache.device)[:, None]
    cache[:, request, :, (starts + k) * active] = cache[:, request, :, (starts + path.gather(1, k)) * active]


def _compact_triton(cache: Tensor, starts: Tensor, path: Tensor, count: Tensor) -> None:
    layers, batch, heads, capacity, size = cache.shape
    lanes = layers * heads * size
    block = block_size(cache.device, lanes, gpu=1024)
    moves = (starts.contiguous(), path.contiguous(), count.contiguous(), path.shape[1])
    args = (cache, *cache.stride()[:4], capacity, lanes, *moves)
    launch(_compact_kernel, (batch, cdiv(lanes, block)), *args, HEADS=heads, SIZE=size, BLOCK=block)


@jit
def _compact_kernel(
    cache: tl.tensor,
    stride_l: tl.tensor,
    stride_b: tl.tensor,
    stride_h: tl.tensor,
    stride_c: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    starts: tl.tensor,
    path: tl.tensor,
    count: tl.tensor,
    nodes: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sources and destinations overlap, so programs split (layer, head, channel) and each moves in rising order."""
    request = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    layer, head = (lane // (HEADS * SIZE)).to(tl.int64), (lane // SIZE % HEADS).to(tl.int64)
    column = cache + request * stride_b + layer * stride_l + head * stride_h + lane % SIZE
    start, moves = tl.load(starts + request), tl.minimum(tl.load(count + request), nodes)
    k = 0
    while k < moves:
        node = tl.load(path + request * nodes + k)
        if (node > k) & (start >= 0) & (start + node < capacity):  # a chain moves nothing
            value = tl.load(column + (start + node) * stride_c, mask=lane < lanes)
            tl.store(column + (start + k) * stride_c, value, mask=lane < lanes)
            tl.debug_barrier()  # a later move may overwrite this one's source
        k += 1
