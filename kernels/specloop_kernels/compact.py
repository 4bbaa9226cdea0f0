"""Close the gaps that rejected nodes leave in the KV cache."""

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import FLOATS, check, check_nodes, check_unit_stride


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
    resolve_backend(backend, device)
    if cache.numel():
        _compact_torch(cache, starts, path, count)


def _compact_torch(cache: Tensor, starts: Tensor, path: Tensor, count: Tensor) -> None:
    batch, nodes = path.shape
    starts, count = starts[:, None], count[:, None]
    # Shapes are static, so entries past the count repeat the last move, and an idle request copies position 0 to itself.
    k = torch.arange(nodes, device=cache.device).minimum(count - 1).clamp_(min=0)
    active = count > 0
    request = torch.arange(batch, device=cache.device)[:, None]
    cache[:, request, :, (starts + k) * active] = cache[:, request, :, (starts + path.gather(1, k)) * active]
