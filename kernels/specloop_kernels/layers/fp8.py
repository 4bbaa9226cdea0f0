"""The input of an FP8 matmul: each token's activations as e4m3 codes and one scale, by torchao's per-row formula.

The residual, the norm or the gated activation that comes before the matmul is part of the same launch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check, check_unit_stride
from ..runtime import constant, jit, launch, next_power_of_2, tl
from .rowwise import ACTIVATIONS, Norm, activate, activation_of, check_norm, normalise

CODES = torch.float8_e4m3fn
LEAST_PEAK = 1e-12  # so that a row of zeros has a scale to divide by
_LARGEST_CODE = torch.finfo(CODES).max
_LARGEST = constant(_LARGEST_CODE)
_LEAST_EXPONENT = constant(127 - 6)  # of a normal code, with float32's bias


class Quantised(NamedTuple):
    """codes   [T, D] e4m3
    scales  [T, 1] float32. It is not finite for a token with a value that is not, and so neither is the product.
    total   [T, 1, D]: x plus the residual, if there is one.
    """

    codes: Tensor
    scales: Tensor
    total: Tensor | None


def quantise(
    x: Tensor,
    *,
    residual: Tensor | None = None,
    norm: Norm | None = None,
    kind: str | None = None,
    up: Tensor | None = None,
    least_peak: float = LEAST_PEAK,
    backend: str = "auto",
) -> Quantised:
    """x [T, 1, D] in bf16 -> the codes of `activate(normalise(x + residual, norm), kind, up=up)`.

    Each of those three steps is optional, and rounds to bf16 as it would alone. A token's scale is its largest
    magnitude, or `least_peak` if that is more, over the largest code.
    """
    check("x", x, ("T", 1, "D"), torch.bfloat16)
    others = {name: other for name, other in [("residual", residual), ("up", up)] if other is not None}
    for name, tensor in {"x": x, **others}.items():
        check(name, tensor, x.shape, x.dtype, x.device)
        check_unit_stride(name, tensor)
    if x.shape[2] == 0:
        raise ValueError("x must have a width of at least 1")
    if norm is not None:
        check_norm(norm, x)
    if (kind is not None or up is not None) and kind not in ACTIVATIONS:
        raise ValueError(f"unknown activation {kind!r}: choose one of {', '.join(ACTIVATIONS)}")
    if not least_peak > 0:
        raise ValueError(f"least_peak must be positive, got {least_peak}")
    if resolve_backend(backend, x.device) != "triton":
        return _quantise_torch(x, residual, norm, kind, up, least_peak)

    tokens, _, width = x.shape
    codes, scales = x.new_empty(tokens, width, dtype=torch.uint8), x.new_empty(tokens, 1, dtype=torch.float32)
    total = None if residual is None else x.new_empty(x.shape)
    # A stride may follow T, so Triton must not specialise on it. ALIGN tells it what it needs for vector loads.
    strides = [0 if tensor is None else tensor.stride(0) for tensor in (x, residual, up)]
    align, block = math.gcd(8, width, *strides), next_power_of_2(width)
    weight, bias, eps, centred = norm or Norm(None, None, 0.0, False)
    launch(
        _quantise_kernel,
        (tokens,),
        *(x, residual, up, weight, bias, codes, scales, total),
        *(stride // align for stride in strides),
        float(eps),
        float(least_peak),
        NORM=norm is not None,
        CENTRED=centred,
        KIND=kind,
        WIDTH=width,
        BLOCK=block,
        ALIGN=align,
        num_warps=min(max(block // 256, 4), 16),
    )
    return Quantised(codes.view(CODES), scales, total)


def _quantise_torch(
    x: Tensor, residual: Tensor | None, norm: Norm | None, kind: str | None, up: Tensor | None, least_peak: float
) -> Quantised:
    total = None
    if residual is not None:
        x = total = (x + residual).contiguous()
    if norm is not None:
        x = normalise(x, norm, backend="torch")
    if kind is not None:
        x = activate(x, kind, up=up, backend="torch")
    rows = x[:, 0].contiguous()
    scales = (rows.abs().amax(1, keepdim=True).clamp(min=least_peak) / _LARGEST_CODE).float()
    return Quantised((rows.float() / scales).clamp(-_LARGEST_CODE, _LARGEST_CODE).to(CODES), scales, total)


@jit
def _as_bf16(x: tl.tensor) -> tl.tensor:
    """The nearest bf16 value, ties to even, as float32. The interpreter's own cast truncates."""
    bits = x.to(tl.int32, bitcast=True)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@jit
def _e4m3_bits(x: tl.tensor) -> tl.tensor:
    """The nearest e4m3 code, ties to even. Triton has no such cast before sm_89, and its interpreter's is wrong.

    Added to a power of two that is 2^20 times its own, a magnitude rounds to a whole count of e4m3's steps.
    """
    bits = x.to(tl.int32, bitcast=True)
    exponent = tl.maximum((bits >> 23) & 0xFF, _LEAST_EXPONENT)
    large = (exponent + 20) << 23
    steps = (tl.abs(x) + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
    return (((bits >> 24) & 0x80) | (8 * (exponent - _LEAST_EXPONENT) + steps)).to(tl.uint8)


@jit
def _quantise_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    up: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    x_token: tl.tensor,
    residual_token: tl.tensor,
    up_token: tl.tensor,
    eps: tl.tensor,
    least_peak: tl.tensor,
    NORM: tl.constexpr,
    CENTRED: tl.constexpr,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """One program for each token, which it holds in registers."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = column < WIDTH
    y = tl.load(x + token * x_token * ALIGN + column, mask=mask, other=0.0).to(tl.float32)
    if residual is not None:
        y = _as_bf16(
            y + tl.load(residual + token * residual_token * ALIGN + column, mask=mask, other=0.0).to(tl.float32)
        )
        tl.store(total + token * WIDTH + column, y, mask=mask)
    if NORM:
        if CENTRED:
            y = tl.where(mask, y - tl.sum(y, 0) / WIDTH, 0.0)
        y *= tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps)
        if weight is not None:
            y *= tl.load(weight + column, mask=mask, other=0.0)
        if bias is not None:
            y += tl.load(bias + column, mask=mask, other=0.0)
        y = _as_bf16(y)
    if KIND is not None:
        y = activation_of(y, KIND)
        if up is not None:
            y *= tl.load(up + token * up_token * ALIGN + column, mask=mask, other=0.0).to(tl.float32)
        y = _as_bf16(y)

    # A GPU's maximum of floats drops NaN. As an integer, NaN is the largest magnitude.
    peak = tl.max(tl.where(mask, y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0), 0).to(tl.float32, bitcast=True)
    scale = _as_bf16(_as_bf16(tl.where(peak < least_peak, least_peak, peak)) / _LARGEST)
    tl.store(scales + token, scale)
    y = tl.minimum(tl.maximum(tl.div_rn(y, scale), -_LARGEST), _LARGEST)
    tl.store(codes + token * WIDTH + column, _e4m3_bits(y), mask=mask)
