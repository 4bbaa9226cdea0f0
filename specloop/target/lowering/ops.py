"""What a lowered graph calls: the fused ops, over [T, heads, size], and the views between them and torch's calls.

`normalise`, `rotate`, `activate` and `quantise` are the kernels' own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specloop.target.matmul import Matmul, TorchMatmul
from specloop_kernels.layers.fp8 import quantise
from specloop_kernels.layers.rowwise import activate, normalise, rotate

Attend = Callable[..., Tensor]


def multiply(x: Tensor, matmul: Matmul, *, residual: Tensor | None = None, overwrite: bool = False) -> Tensor:
    """`overwrite` says that nothing reads `residual` later, so that cuBLAS can add to it in the same launch."""
    if residual is None:
        return matmul(x)
    if overwrite and isinstance(matmul, TorchMatmul) and matmul.bias is None:
        residual[:, 0].addmm_(x[:, 0], matmul.weight.T)
        return residual
    return matmul(x).add_(residual)


def attend(attention: Attend, call: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    return attention(*(x.transpose(0, 1)[None] for x in (queries, keys, values)), None, call=call, **options)[0]


def join(x: Tensor, y: Tensor) -> Tensor:
    return torch.cat([x, y], dim=2)


def columns(x: Tensor, offset: int, heads: int, stride: int, size: int) -> Tensor:
    """`heads` runs of a fused op's columns, `stride` apart."""
    flat = x.flatten(1)
    return flat.as_strided((len(flat), heads, size), (flat.stride(0), stride, 1), flat.storage_offset() + offset)


def to_rows(x: Tensor, axis: int, heads: int) -> Tensor:
    """Any tensor with its tokens along `axis` -> [T, heads, size]."""
    rows = (x.movedim(axis, 0) if axis else x).reshape(-1, heads, x.shape[-1])
    return rows if rows.stride(2) == 1 else rows.contiguous()


def from_rows(rows: Tensor, axis: int, shape: tuple[int, ...]) -> Tensor:
    return rows.reshape(shape).movedim(0, axis) if axis else rows.reshape(shape)


FUSED = (normalise, multiply, activate, rotate, join, attend)
WITH_BACKEND = (normalise, activate, rotate, quantise)
