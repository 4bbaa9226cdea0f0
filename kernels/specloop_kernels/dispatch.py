"""Cheap dispatch for the ops that every step calls, which have a Triton, a C and a torch implementation."""

import torch
from torch import Tensor

from .backend import resolve_backend


def unit_stride(tree: Tensor) -> Tensor:
    """[B, N] with adjacent nodes. A part of a wider tree is not copied."""
    return tree if tree.stride(1) == 1 else tree.contiguous()


def state_backend(backend: str, state: Tensor) -> str:
    """`resolve_backend` for a recurrent state. The kernels keep one in fp32, so float64 runs in torch."""
    backend = resolve_backend(backend, state.device)
    return backend if state.dtype == torch.float32 else "torch"


def token_rows(x: Tensor) -> Tensor:
    """[B, n, ...] -> [B * n, C] with unit stride in C. A slice of a wider matmul's output is not copied."""
    rows = x.flatten(2).flatten(0, 1)
    return rows if rows.stride(1) == 1 else rows.contiguous()
