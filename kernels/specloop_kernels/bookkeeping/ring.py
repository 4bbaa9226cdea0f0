"""A ring buffer of the target's hidden states along the accepted path, for a draft head to read."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import native
from ..backend import resolve_backend
from ..checks import FLOATS, check
from ..runtime import block_size, cdiv, jit, launch, tl


def store_path(
    ring: Tensor, features: Tensor, path: Tensor, count: Tensor, lengths: Tensor, *, most: int, backend: str = "auto"
) -> None:
    """Copy the `features` [B, N, W] of the first `most` nodes of a committed path into `ring` [B, S + 1, W].

    Position p has entry p % S, and a path's last node lies at `lengths` - 2. Entry S may take the writes of padding.
    """
    check("features", features, "BNW", FLOATS)
    (batch, nodes, width), device = features.shape, features.device
    check("ring", ring, (batch, "S", width), features.dtype, device)
    check("path", path, (batch, nodes), device=device)
    check("count", count, (batch,), device=device)
    check("lengths", lengths, (batch,), device=device)
    size = ring.shape[1] - 1
    if not 1 <= most <= size or not ring.is_contiguous():
        raise ValueError(f"the ring must be contiguous, with more than `most` entries; got {size + 1} and {most}")
    backend = resolve_backend(backend, ring.device)
    if backend == "torch":
        path, rows = path[:, :most], torch.arange(batch, device=device)[:, None]
        positions = (lengths - count - 1)[:, None] + torch.arange(path.shape[1], device=device)
        ring[rows, torch.where(path < 0, size, positions % size)] = features[rows, path]
        return
    inputs = features.contiguous(), path.contiguous(), count.contiguous(), lengths.contiguous()
    if backend == "native":
        native.call("store_path", ring, *inputs, batch, nodes, size, most, width * ring.element_size())
    else:
        block = block_size(device, width, gpu=1024)
        launch(
            _store_kernel, (batch, min(most, nodes), cdiv(width, block)), ring, *inputs, nodes, size, width, BLOCK=block
        )


@jit
def _store_kernel(
    ring: tl.tensor,
    features: tl.tensor,
    path: tl.tensor,
    count: tl.tensor,
    lengths: tl.tensor,
    nodes: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request, k = tl.program_id(0).to(tl.int64), tl.program_id(1)
    node = tl.load(path + request * nodes + k)
    if node >= 0:
        channel = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
        entry = (tl.load(lengths + request) - tl.load(count + request) - 1 + k) % size
        values = tl.load(features + (request * nodes + node) * width + channel, mask=channel < width)
        tl.store(ring + (request * (size + 1) + entry) * width + channel, values, mask=channel < width)
