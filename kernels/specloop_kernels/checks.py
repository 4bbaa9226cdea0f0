"""Argument checks. They look at shapes, dtypes, strides and devices, and never at values."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_NODES = 256
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
STATE_FLOATS = (torch.float32, torch.float64)


def check(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtype: torch.dtype | tuple[torch.dtype, ...] = torch.int64,
    device: torch.device | None = None,
) -> None:
    """Require a dtype, a device and a shape, in which a letter stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype is not dtype:
        dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    found = tensor.shape
    if found != shape and not _matches(found, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(found)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {tensor.device}")


def _matches(found: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(found) != len(shape):
        return False
    if isinstance(shape, str):
        return True
    return all(want == found[axis] or isinstance(want, str) for axis, want in enumerate(shape))


def check_unit_stride(name: str, tensor: Tensor) -> None:
    if tensor.shape[-1] > 1 and tensor.numel() and tensor.stride(-1) != 1:
        raise ValueError(f"{name} must have unit stride along the last dimension, got strides {tensor.stride()}")


def check_logits(logits: Tensor) -> None:
    check("logits", logits, "BNV", FLOATS)
    if logits.shape[2] == 0:
        raise ValueError("logits must have a vocabulary of at least one token")
    check_unit_stride("logits", logits)


def check_nodes(nodes: int) -> None:
    if not 1 <= nodes <= MAX_NODES:
        raise ValueError(f"a tree has 1 to {MAX_NODES} nodes, got {nodes}")


def check_tree(tokens: Tensor, parents: Tensor, like: Tensor) -> None:
    """Require a tree with one node for each of the leading [B, N] entries of `like`."""
    check("tokens", tokens, like.shape[:2], device=like.device)
    check("parents", parents, like.shape[:2], device=like.device)
    check_nodes(like.shape[1])


def check_rows(name: str, tensor: Tensor, leading: int) -> None:
    """Require that all but the `leading` dimensions be contiguous."""
    if tensor.numel() and not tensor[(0,) * leading].is_contiguous():
        raise ValueError(f"{name} must be contiguous within a request, got strides {tensor.stride()}")


def check_visible(visible: Tensor, like: Tensor, room: int) -> None:
    """Require a mask [B, n, m] for the leading [B, n] of `like`, over at most `room` nodes."""
    check("visible", visible, (*like.shape[:2], "m"), torch.bool, like.device)
    _, new, nodes = visible.shape
    check_nodes(nodes)
    if not new <= nodes <= room:
        raise ValueError(f"visible must cover the {new} new nodes and at most the {room} that fit, got {nodes}")


def check_path(path: Tensor, count: Tensor, states: Tensor) -> None:
    """Require a verdict for each request of `states` [L, B, ...]."""
    check("path", path, (states.shape[1], "N"), device=states.device)
    check("count", count, (states.shape[1],), device=states.device)
    check_nodes(path.shape[1])
