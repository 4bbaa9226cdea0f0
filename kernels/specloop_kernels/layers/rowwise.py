"""What a layer computes between its matmuls: norms, RoPE and gated activations, each in one launch.

Activations are [T, H, D], with unit stride in D and any other strides. H is 1 for a whole hidden state. Arithmetic is
float32, rounded once, into a new contiguous tensor of the input's dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check, check_unit_stride
from ..runtime import block_size, cdiv, jit, launch, next_power_of_2, tl

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": torch.relu,
    "tanh": torch.tanh,
}
ACTIVATIONS = tuple(_FUNCTIONS)


class Norm(NamedTuple):
    """LayerNorm if `centred`, else RMSNorm. `weight` and `bias` are float32 and contiguous, [1, D] or [H, D]."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool


def normalise(x: Tensor, norm: Norm, *, residual: Tensor | None = None, backend: str = "auto") -> Tensor:
    """x [T, H, D] -> its norm over D, plus `residual` [T, H, D], which is added after the norm."""
    _check_activations(x, residual=residual)
    check_norm(norm, x)
    if resolve_backend(backend, x.device) != "triton":
        y = _normalise_torch(x, norm)
        return (y if residual is None else y.add_(residual)).to(x.dtype).contiguous()
    return _launch_tiles(_normalise_kernel, x, residual, widest=8192, **_norm_arguments(norm))


def rotate(x: Tensor, pairs: Tensor, turns: Tensor, *, norm: Norm | None = None, backend: str = "auto") -> Tensor:
    """RoPE: x [T, H, D] -> the sum over j of y[t, h, pairs[j, i]] * turns[t, j, i], where y is x after `norm`, if any.

    pairs  [2, D] int32, contiguous, in [0, D): the two inputs of each output
    turns  [T, 2, D] float32, contiguous: their factors

    This covers half, interleaved and partial RoPE: an output that is not rotated has the factors 1 and 0.
    """
    _check_activations(x)
    _check_table("pairs", pairs, (2, x.shape[2]), torch.int32, x.device)
    _check_table("turns", turns, (x.shape[0], 2, x.shape[2]), torch.float32, x.device)
    if norm is not None:
        check_norm(norm, x)
    if resolve_backend(backend, x.device) != "triton":
        y = x.float() if norm is None else _normalise_torch(x, norm)
        terms = y.index_select(2, pairs.view(-1)).mul_(turns.flatten(1)[:, None])
        return torch.add(*terms.chunk(2, dim=2)).to(x.dtype).contiguous()
    options = _norm_arguments(norm or Norm(None, None, 0.0, False))
    return _launch_tiles(_rotate_kernel, x, None, widest=2048, pairs=pairs, turns=turns, NORM=bool(norm), **options)


def activate(x: Tensor, kind: str, *, up: Tensor | None = None, backend: str = "auto") -> Tensor:
    """x [T, H, D] -> the activation `kind`, one of `ACTIVATIONS`, times `up` [T, H, D]. NaN propagates."""
    _check_activations(x, up=up)
    if kind not in ACTIVATIONS:
        raise ValueError(f"unknown activation {kind!r}: choose one of {', '.join(ACTIVATIONS)}")
    if resolve_backend(backend, x.device) != "triton":
        y = _FUNCTIONS[kind](x.float())
        return (y if up is None else y.mul_(up)).to(x.dtype).contiguous()
    return _launch_tiles(_activate_kernel, x, up, widest=1024, split=True, KIND=kind)


def _check_activations(x: Tensor, **others: Tensor | None) -> None:
    check("x", x, "THD", _DTYPES)
    check_unit_stride("x", x)
    if x.shape[2] == 0:
        raise ValueError("x must have a width of at least 1")
    for name, other in others.items():
        if other is not None:
            check(name, other, x.shape, _DTYPES, x.device)
            check_unit_stride(name, other)


def _check_table(name: str, table: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    check(name, table, shape, dtype, device)
    if not table.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {table.stride()}")


def check_norm(norm: Norm, x: Tensor) -> None:
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a Norm, got {type(norm).__name__}")
    for name, table in (("weight", norm.weight), ("bias", norm.bias)):
        if table is not None:
            shared = isinstance(table, Tensor) and table.shape[:1] == (1,)
            _check_table(name, table, (1 if shared else x.shape[1], x.shape[2]), torch.float32, x.device)


def _normalise_torch(x: Tensor, norm: Norm) -> Tensor:
    y = (F.layer_norm if norm.centred else F.rms_norm)(x.float(), x.shape[2:], eps=norm.eps)
    if norm.weight is not None:
        y.mul_(norm.weight)
    return y if norm.bias is None else y.add_(norm.bias)


def _norm_arguments(norm: Norm) -> dict[str, Any]:
    def head_stride(table: Tensor | None) -> int:
        return 0 if table is None or len(table) == 1 else table.shape[1]

    strides = {"WEIGHT_STRIDE": head_stride(norm.weight), "BIAS_STRIDE": head_stride(norm.bias)}
    return {"weight": norm.weight, "bias": norm.bias, "eps": float(norm.eps), "CENTRED": norm.centred, **strides}


def _launch_tiles(
    kernel: Any, x: Tensor, other: Tensor | None, *, widest: int, split: bool = False, **arguments: Any
) -> Tensor:
    """Give each program ROWS of the T * H rows, BLOCK columns at a time. With `split` it takes one such block only."""
    tokens, heads, width = x.shape
    out = x.new_empty(x.shape)
    block = block_size(x.device, width, gpu=min(next_power_of_2(width), widest))
    rows = max(block_size(x.device, tokens * heads * block, gpu=512) // block, 1)
    # A stride may follow T, so Triton must not specialise on it. ALIGN tells it what it needs for vector loads.
    strides = {"x_token": x.stride(0), "x_head": x.stride(1)}
    if other is not None:
        strides |= {"other_token": other.stride(0), "other_head": other.stride(1)}
    align = math.gcd(8, width, *strides.values())
    arguments |= {name: stride // align for name, stride in strides.items()}
    if other is not None:
        arguments["other"] = other
    grid = (cdiv(tokens * heads, rows), cdiv(width, block) if split else 1)
    sizes = {"HEADS": heads, "WIDTH": width, "ROWS": rows, "BLOCK": block, "ALIGN": align}
    launch(kernel, grid, x, out, tokens * heads, **arguments, **sizes, num_warps=min(max(block // 256, 4), 16))
    return out


@jit
def _tile_rows(row_count: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows, their tokens and heads, and whether they exist, each [ROWS, 1]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row // HEADS, row % HEADS, row < row_count


@jit
def _load(rows: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(rows + column, mask=mask, other=0.0).to(tl.float32)


@jit
def _moments(
    x: tl.tensor, live: tl.tensor, eps: tl.tensor, CENTRED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's mean, which is 0 unless CENTRED, and the reciprocal of its deviation from that."""
    mean = tl.zeros(live.shape, tl.float32)
    if CENTRED:  # in a pass of its own, since the mean of squares less the squared mean cancels badly
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            mean += tl.sum(_load(x, column, live & (column < WIDTH)), 1, keep_dims=True)
        mean /= WIDTH
    squares = tl.zeros(live.shape, tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        centred = tl.where(column < WIDTH, _load(x, column, live & (column < WIDTH)) - mean, 0.0)
        squares += tl.sum(centred * centred, 1, keep_dims=True)
    return mean, tl.rsqrt(squares / WIDTH + eps)


@jit
def _affine(
    y: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
) -> tl.tensor:
    if weight is not None:
        y *= _load(weight + head * WEIGHT_STRIDE, column, mask)
    if bias is not None:
        y += _load(bias + head * BIAS_STRIDE, column, mask)
    return y


@jit
def _normalise_kernel(
    x: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    other: tl.tensor = None,
    other_token: tl.tensor = 0,
    other_head: tl.tensor = 0,
) -> None:
    """`other` is the residual."""
    row, token, head, live = _tile_rows(row_count, HEADS, ROWS)
    x += (token * x_token + head * x_head) * ALIGN
    mean, scale = _moments(x, live, eps, CENTRED, WIDTH, BLOCK)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        mask = live & (column < WIDTH)
        y = _affine(
            (_load(x, column, mask) - mean) * scale, head, column, mask, weight, bias, WEIGHT_STRIDE, BIAS_STRIDE
        )
        if other is not None:
            y += _load(other + (token * other_token + head * other_head) * ALIGN, column, mask)
        tl.store(out + row * WIDTH + column, y, mask=mask)


@jit
def _rotate_kernel(
    x: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    pairs: tl.tensor,
    turns: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    CENTRED: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    row, token, head, live = _tile_rows(row_count, HEADS, ROWS)
    x += (token * x_token + head * x_head) * ALIGN
    if NORM:
        mean, scale = _moments(x, live, eps, CENTRED, WIDTH, BLOCK)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        mask = live & (column < WIDTH)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for term in tl.static_range(2):
            source = tl.load(pairs + term * WIDTH + column, mask=column < WIDTH, other=0)
            known = mask & (source >= 0) & (source < WIDTH)  # a bad table must not read outside the row
            y = _load(x, source, known)
            if NORM:
                y = _affine((y - mean) * scale, head, source, known, weight, bias, WEIGHT_STRIDE, BIAS_STRIDE)
            total += y * _load(turns + (2 * token + term) * WIDTH, column, mask)
        tl.store(out + row * WIDTH + column, total, mask=mask)


@jit
def _activate_kernel(
    x: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    other: tl.tensor = None,
    other_token: tl.tensor = 0,
    other_head: tl.tensor = 0,
) -> None:
    """`other` is the up projection."""
    row, token, head, live = _tile_rows(row_count, HEADS, ROWS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = live & (column < WIDTH)
    y = activation_of(_load(x + (token * x_token + head * x_head) * ALIGN, column, mask), KIND)
    if other is not None:
        y *= _load(other + (token * other_token + head * other_head) * ALIGN, column, mask)
    tl.store(out + row * WIDTH + column, y, mask=mask)


@jit
def activation_of(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        y = x / (1 + tl.exp(-x))
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 sqrt(2 / pi)
        y = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "relu":
        y = tl.where(x < 0, 0.0, x)  # a GPU's maximum drops NaN
    else:  # the interpreter has no tanh. Near 0, where the exponential form cancels, take the series
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        y = tl.where(tl.abs(x) < 0.25, series, 1 - 2 / (1 + tl.exp(2 * x)))
    return y
