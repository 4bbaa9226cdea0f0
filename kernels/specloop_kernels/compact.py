"""KV cache compaction: close the gaps that rejected nodes leave."""

from __future__ import annotations

import torch
from torch import Tensor

from . import native
from .backend import resolve_backend
from .checks import FLOATS, check, check_nodes, check_unit_stride
from .runtime import block_size, cdiv, contiguous, jit, launch, tl


def compact_kv(cache: Tensor, starts: Tensor, path: Tensor, count: Tensor, *, backend: str = "auto") -> None:
    """In place, for k < count[b], move position starts[b] + path[b, k] of the cache to starts[b] + k.

    cache   [L, B, H, C, D]: layers, requests, heads, positions, and K and V side by side
    starts  [B], the position of each root; ignored where count is 0
    path    [B, N], rising over its first count[b] entries, as every path through a tree does
    count   [B]
    """
    check("cache", cache, "LBHCD", FLOATS)
    check_unit_stride("cache", cache)
    _compact(cache, None, starts, path, count, backend)


def compact_pool(
    pool: Tensor, offsets: Tensor, starts: Tensor, path: Tensor, count: Tensor, *, backend: str = "auto"
) -> None:
    """`compact_kv` over one pool [L, H, E, D], in which request b's entries begin at offsets[b].

    The ranges may have any order and lengths. An offset is ignored where count is 0.
    """
    check("pool", pool, "LHED", FLOATS)
    check_unit_stride("pool", pool)
    check("offsets", offsets, "B", device=pool.device)
    _compact(pool, offsets, starts, path, count, backend)


def _compact(cache: Tensor, offsets: Tensor | None, starts: Tensor, path: Tensor, count: Tensor, backend: str) -> None:
    """With `offsets`, `cache` is a pool."""
    batch, device = cache.shape[1] if offsets is None else offsets.shape[0], cache.device
    check("starts", starts, (batch,), device=device)
    check("path", path, (batch, "N"), device=device)
    check("count", count, (batch,), device=device)
    check_nodes(path.shape[1])
    implementations = {"torch": _compact_torch, "native": _compact_native, "triton": _compact_triton}
    compact = implementations[resolve_backend(backend, device)]
    if batch and cache.numel():
        compact(cache, contiguous(offsets), starts.contiguous(), path.contiguous(), count.contiguous())


def _strides(cache: Tensor) -> tuple[int, ...]:
    """Between layers, requests, heads and entries. A pool is the same for every request."""
    strides = cache.stride()
    return strides[:4] if len(strides) == 5 else (strides[0], 0, *strides[1:3])


def _compact_torch(cache: Tensor, offsets: Tensor | None, starts: Tensor, path: Tensor, count: Tensor) -> None:
    batch, nodes = path.shape
    # To keep shapes static, entries past the count repeat the last move, and an idle request repeats another's moves.
    # If all are idle, entry 0 moves to itself.
    request = torch.arange(batch, device=cache.device).where(count > 0, count.argmax())
    starts, count = (starts if offsets is None else offsets + starts)[request, None], count[request, None]
    k = torch.arange(nodes, device=cache.device).minimum(count - 1).clamp_(min=0)
    request, active = request[:, None], count > 0
    sources, homes = (starts + path[request, k]) * active, (starts + k) * active
    if offsets is None:
        cache[:, request, :, homes] = cache[:, request, :, sources]
    else:
        cache[:, :, homes] = cache[:, :, sources]


def _compact_native(cache: Tensor, offsets: Tensor | None, starts: Tensor, path: Tensor, count: Tensor) -> None:
    (layers, *_, heads, capacity, size), (batch, nodes), item = cache.shape, path.shape, cache.itemsize
    strides, sizes = [stride * item for stride in _strides(cache)], (layers, batch, heads, capacity, size * item)
    if failed := native.call("compact", cache, *strides, *sizes, offsets, starts, path, count, nodes):
        raise IndexError(f"the path of request {failed - 1} must rise and stay within the cache's {capacity} entries")


def _compact_triton(cache: Tensor, offsets: Tensor | None, starts: Tensor, path: Tensor, count: Tensor) -> None:
    (layers, *_, heads, capacity, size), (batch, nodes) = cache.shape, path.shape
    lanes = layers * heads * size
    block = block_size(cache.device, lanes, gpu=1024)
    args = (cache, *_strides(cache), capacity, lanes, offsets, starts, path, count, nodes)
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
    offsets: tl.tensor,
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
    if offsets is not None:
        start += tl.load(offsets + request)
    k = 0
    while k < moves:
        node = tl.load(path + request * nodes + k)
        if (node > k) & (start >= 0) & (start + node < capacity):  # a chain moves nothing
            value = tl.load(column + (start + node) * stride_c, mask=lane < lanes)
            tl.store(column + (start + k) * stride_c, value, mask=lane < lanes)
            tl.debug_barrier()  # a later move may overwrite this one's source
        k += 1
