"""KV cache compaction: close the gaps that rejected nodes leave."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import native
from ..backend import resolve_backend
from ..checks import FLOATS, check, check_nodes, check_unit_stride
from ..runtime import block_size, cdiv, jit, launch, tl


def compact_pool(
    pool: Tensor, offsets: Tensor, starts: Tensor, path: Tensor, count: Tensor, *, backend: str = "auto"
) -> None:
    """Move the keys and values of each accepted path to the end of its request's text, in place.

    For k < count[b], request b's position starts[b] + path[b, k] moves to starts[b] + k. One launch serves all layers.

    pool     [L, H, E, D]: layers, heads, entries, and K and V side by side
    offsets  [B], each request's first entry, in any order; ignored where count is 0
    starts   [B], the position of each root; ignored where count is 0
    path     [B, N], rising over its first count[b] entries, as every path through a tree does
    count    [B]

    The C kernel checks every path before it moves an entry, and raises IndexError for a path that leaves the pool.
    """
    check("pool", pool, "LHED", FLOATS)
    check_unit_stride("pool", pool)
    check("offsets", offsets, "B", device=pool.device)
    batch = offsets.shape[0]
    check("starts", starts, (batch,), device=pool.device)
    check("path", path, (batch, "N"), device=pool.device)
    check("count", count, (batch,), device=pool.device)
    check_nodes(path.shape[1])
    implementations = {"torch": _compact_torch, "native": _compact_native, "triton": _compact_triton}
    compact = implementations[resolve_backend(backend, pool.device)]
    if batch and pool.numel():
        compact(pool, offsets.contiguous(), starts.contiguous(), path.contiguous(), count.contiguous())


def _compact_torch(pool: Tensor, offsets: Tensor, starts: Tensor, path: Tensor, count: Tensor) -> None:
    batch, nodes = path.shape
    # To keep shapes static, entries past the count repeat the last move, and an idle request repeats another's moves.
    # If all are idle, entry 0 moves to itself.
    request = torch.arange(batch, device=pool.device).where(count > 0, count.argmax())
    roots, count = (offsets + starts)[request, None], count[request, None]
    k = torch.arange(nodes, device=pool.device).minimum(count - 1).clamp_(min=0)
    active = count > 0
    sources = (roots + path[request[:, None], k]) * active
    homes = (roots + k) * active
    pool[:, :, homes] = pool[:, :, sources]


def _compact_native(pool: Tensor, offsets: Tensor, starts: Tensor, path: Tensor, count: Tensor) -> None:
    layers, heads, capacity, size = pool.shape
    strides = [stride * pool.itemsize for stride in pool.stride()[:3]]
    sizes = layers, heads, capacity, size * pool.itemsize
    if failed := native.call("compact", pool, *strides, *sizes, offsets, starts, path, count, *path.shape):
        raise IndexError(f"the path of request {failed - 1} must rise and stay within the pool's {capacity} entries")


def _compact_triton(pool: Tensor, offsets: Tensor, starts: Tensor, path: Tensor, count: Tensor) -> None:
    layers, heads, capacity, size = pool.shape
    batch, nodes = path.shape
    lanes = layers * heads * size
    block = block_size(pool.device, lanes, gpu=1024)
    args = (pool, *pool.stride()[:3], capacity, lanes, offsets, starts, path, count, nodes)
    launch(_compact_kernel, (batch, cdiv(lanes, block)), *args, HEADS=heads, SIZE=size, BLOCK=block)


@jit
def _compact_kernel(
    pool: tl.tensor,
    stride_l: tl.tensor,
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
    column = pool + layer * stride_l + head * stride_h + lane % SIZE
    start = tl.load(offsets + request) + tl.load(starts + request)
    moves = tl.minimum(tl.load(count + request), nodes)
    k = 0
    while k < moves:
        node = tl.load(path + request * nodes + k)
        if (node > k) & (start >= 0) & (start + node < capacity):  # a chain moves nothing
            value = tl.load(column + (start + node) * stride_c, mask=lane < lanes)
            tl.store(column + (start + k) * stride_c, value, mask=lane < lanes)
            tl.debug_barrier()  # a later move may overwrite this one's source
        k += 1
