"""Losses that teach a drafter the target's distribution, with no probability tensor for the whole batch.

Every kind has the gradient of `pull * KL(p || q) - push * alpha`, for two weights that are constant in each row:

    d loss / d logit = pull * (q - p) + push * q * (short_mass - short)

A token is `short` if q < coverage * p, so that raising q raises alpha, and `short_mass` is q's mass on those tokens.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import native
from ..backend import resolve_backend
from ..checks import FLOATS, check, check_unit_stride
from ..logits import compute_dtype, load_logits
from ..runtime import block_size, cdiv, jit, launch, tl
from ..sampling.choose import max_torch

KINDS = ("soft_ce", "lk_log", "lk_hybrid")
# Logits that the torch reference takes at once, so that on a CPU its workspace stays in cache.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**24
_NATIVE_TYPES = {torch.float32: 0, torch.bfloat16: 1}  # as in vectors.h


class Distillation(NamedTuple):
    """One value for each row. Only `loss` has a gradient."""

    loss: Tensor
    acceptance: Tensor
    agrees: Tensor


def distillation_loss(
    draft_logits: Tensor,
    target_logits: Tensor,
    *,
    kind: str,
    eta: float = 3.0,
    coverage: Tensor | None = None,
    backend: str = "auto",
) -> Distillation:
    """The loss that trains a drafter towards the target's distribution, with each row's acceptance rate.

    `draft_logits` and `target_logits` are [R, V]. The results are [R].
    The loss is differentiable in `draft_logits`.

    With p and q the target's and the draft's softmax, acceptance is alpha = sum min(coverage * p, q). `coverage` [R] is
    the target's mass inside a reduced draft vocabulary, 1 by default. `agrees` is whether the argmaxes are equal.

    soft_ce    -sum p log q
    lk_log     -log alpha; constant once alpha is below the smallest normal number
    lk_hybrid  w KL(p || q) + (1 - w) (1 - alpha), with w = exp(-eta alpha) held constant

    Results are float32, or float64 if either input is. A target row that is all -inf has p = 0 and no gradient.
    `backend="native"` has a C kernel for float32 and bfloat16 logits.

    Target logits may be -inf. A NaN makes its row's loss and gradient NaN, even at a weight of 0, so pass only the rows
    that are supervised.
    """
    check("draft_logits", draft_logits, "RV", FLOATS)
    check("target_logits", target_logits, draft_logits.shape, FLOATS, draft_logits.device)
    check_unit_stride("draft_logits", draft_logits)
    check_unit_stride("target_logits", target_logits)
    rows, vocab = draft_logits.shape
    if vocab == 0:
        raise ValueError("draft_logits must have a vocabulary of at least one token")
    if kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}: choose one of {', '.join(KINDS)}")
    if not 0 <= eta < math.inf:
        raise ValueError(f"eta must be finite and not negative, got {eta}")
    dtype = torch.promote_types(compute_dtype(draft_logits), compute_dtype(target_logits))
    if coverage is None:
        coverage = draft_logits.new_ones(rows, dtype=dtype)
    check("coverage", coverage, (rows,), FLOATS, draft_logits.device)
    backend = resolve_backend(backend, draft_logits.device)
    in_triton = backend == "triton"
    in_c = backend == "native" and {draft_logits.dtype, target_logits.dtype} <= _NATIVE_TYPES.keys()
    if not torch.is_grad_enabled():
        draft_logits = draft_logits.detach()
    coverage = coverage.detach().to(dtype).contiguous()
    arguments = draft_logits, target_logits.detach(), coverage, kind, eta
    return Distillation(*(_FusedLoss.apply(*arguments, in_c) if in_triton or in_c else _TorchLoss.apply(*arguments)))


def _objective(kind: str, eta: float, alpha: Tensor, divergence: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, pull and push. `divergence` is the cross-entropy for soft_ce, and KL(p || q) for lk_hybrid."""
    if kind == "soft_ce":
        return divergence, torch.ones_like(alpha), torch.zeros_like(alpha)
    if kind == "lk_log":
        tiny = torch.finfo(alpha.dtype).tiny
        return -alpha.clamp(min=tiny).log(), torch.zeros_like(alpha), alpha.reciprocal().where(alpha >= tiny, 0)
    pull, push = torch.exp(-eta * alpha), -torch.expm1(-eta * alpha)
    return pull * divergence + push * (1 - alpha), pull, push


class _TorchLoss(torch.autograd.Function):
    """Computes each row's gradient while the row is in cache, and leaves only its scaling to the backward pass."""

    @staticmethod
    def forward(ctx: Any, draft: Tensor, target: Tensor, coverage: Tensor, kind: str, eta: float) -> tuple[Tensor, ...]:
        rows, vocab = draft.shape
        step = _chunk_rows(draft)
        # In float16, small gradients would vanish before a loss scale could lift them.
        kept_dtype = torch.float32 if draft.dtype == torch.float16 else draft.dtype
        gradient = draft.new_empty(draft.shape, dtype=kept_dtype) if ctx.needs_input_grad[0] else None
        space = coverage.new_empty(4, min(step, rows), vocab)
        chunks = []
        for first in range(0, max(rows, 1), step):
            part = slice(first, first + step)
            out = None if gradient is None else gradient[part]
            chunks.append(_chunk_torch(draft[part], target[part], coverage[part, None], kind, eta, space, out))
        loss, acceptance, agrees = (torch.cat(column).squeeze(1) for column in zip(*chunks, strict=True))
        ctx.save_for_backward(gradient)
        ctx.dtype = draft.dtype
        ctx.mark_non_differentiable(acceptance, agrees)
        return loss, acceptance, agrees

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        scaled, step = torch.empty_like(gradient, dtype=ctx.dtype), _chunk_rows(gradient)
        space = upstream.new_empty(gradient[:step].shape)
        for part, scale, out in zip(*(x.split(step) for x in (gradient, upstream[:, None], scaled)), strict=True):
            out.copy_(space[: len(part)].copy_(part).mul_(scale))
        return scaled, None, None, None, None


def _chunk_rows(logits: Tensor) -> int:
    return max((CPU_CHUNK if logits.device.type == "cpu" else GPU_CHUNK) // logits.shape[1], 1)


def _chunk_torch(
    draft: Tensor, target: Tensor, coverage: Tensor, kind: str, eta: float, space: Tensor, gradient: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Loss, acceptance and agrees, each [R, 1]; fills `gradient` if given. Index 0 is the draft and 1 the target.

    The probabilities stay unnormalised: their totals are folded into the factors of each row.
    """
    logits, weights = space[:, : len(draft)].split(2)
    (x, y), (q, p) = logits, weights
    x.copy_(draft)
    y.copy_(target)
    best, choice = max_torch(logits)
    logits -= best[..., None].clamp_(min=torch.finfo(best.dtype).min)
    # On a CPU exp2 is several times faster than exp, which is slower still where it underflows.
    totals = torch.mul(logits, math.log2(math.e), out=weights).exp2_().sum(2, keepdim=True)
    q_total, p_total = totals[0], totals[1].clamp(min=1)
    p_mass = totals[1] / p_total  # 1, or 0 if the row is all -inf

    divergence = p_mass  # lk_log does not read it
    if kind != "lk_log":  # nansum takes 0 * inf as 0; a NaN logit still reaches the loss through the totals
        surprise = x.sub_(y) if kind == "lk_hybrid" else x
        log_total = (q_total / p_total if kind == "lk_hybrid" else q_total).log()
        divergence = p_mass * log_total - surprise.mul_(p).nansum(1, keepdim=True) / p_total
    covered = torch.mul(p, coverage * q_total / p_total, out=y)
    alpha = torch.minimum(covered, q, out=x).sum(1, keepdim=True) / q_total
    loss, pull, push = _objective(kind, eta, alpha, divergence)

    if gradient is not None:
        if kind == "soft_ce":
            q *= p_mass / q_total
        else:
            short = torch.lt(q, covered, out=x).mul_(q)
            push = push / q_total
            q.mul_((pull * p_mass + push * short.sum(1, keepdim=True)) / q_total).addcmul_(short, push, value=-1)
        if kind != "lk_log":
            q.addcmul_(p, pull / p_total, value=-1)
        gradient.copy_(q)
    return loss, alpha, (choice[0] == choice[1])[:, None]


class _FusedLoss(torch.autograd.Function):
    """Keeps a few numbers for each row, from which the backward pass rebuilds p and q in registers."""

    @staticmethod
    def forward(
        ctx: Any, draft: Tensor, target: Tensor, coverage: Tensor, kind: str, eta: float, in_c: bool
    ) -> tuple[Tensor, ...]:
        rows, vocab = draft.shape
        softmaxes = coverage.new_empty(rows, 4)
        alpha, short_mass, divergence = (torch.empty_like(coverage) for _ in range(3))
        agrees = torch.empty_like(coverage, dtype=torch.bool)
        inputs = (draft, draft.stride(0), target, target.stride(0), vocab, coverage)
        outputs = (softmaxes, alpha, short_mass, divergence, agrees)
        if in_c:
            _call_native("distillation_forward", draft, target, *inputs, *outputs, int(kind == "lk_hybrid"))
        else:
            block = block_size(draft.device, vocab, gpu=2048)
            launch(_forward_kernel, (rows,), *inputs, *outputs, KL=kind == "lk_hybrid", BLOCK=block, num_warps=8)
        ctx.in_c = in_c
        loss, pull, push = _objective(kind, eta, alpha, divergence)
        ctx.save_for_backward(draft, target, coverage, softmaxes, short_mass, pull, push)
        ctx.mark_non_differentiable(alpha, agrees)
        return loss, alpha, agrees

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        draft, target, *statistics = ctx.saved_tensors
        rows, vocab = draft.shape
        gradient = draft.new_empty(rows, vocab)
        args = (draft, draft.stride(0), target, target.stride(0), vocab, *statistics, upstream.contiguous(), gradient)
        if ctx.in_c:
            _call_native("distillation_backward", draft, target, *args)
        else:
            block = block_size(draft.device, vocab, gpu=2048)
            launch(_backward_kernel, (rows, cdiv(vocab, block)), *args, BLOCK=block, num_warps=8)
        return gradient, None, None, None, None, None


def _call_native(name: str, draft: Tensor, target: Tensor, *arguments: Tensor | int) -> None:
    if status := native.call(name, *arguments, len(draft), _NATIVE_TYPES[draft.dtype], _NATIVE_TYPES[target.dtype]):
        raise MemoryError(f"{name} ran out of memory") if status == 2 else ValueError(f"{name} refused its arguments")


@jit
def _scan_row(
    logits: tl.tensor, vocab: tl.tensor, dtype: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's shift, its total of exp(logit - shift) and its argmax. The shift is the maximum, or 0 if that is -inf."""
    best = tl.full((), float("-inf"), dtype)
    shift, total = tl.zeros((), dtype), tl.zeros((), dtype)
    choice = 0
    first = 0
    while first < vocab:
        token = first + tl.arange(0, BLOCK)
        x = load_logits(logits, token, vocab).to(dtype)
        peak = tl.max(x, 0)
        previous = best
        if peak > best:
            choice = tl.min(tl.where(x == peak, token, vocab), 0)
            best = peak
            shift = peak
        total = total * tl.exp(previous - shift) + tl.sum(tl.exp(x - shift), 0)
        first += BLOCK
    return shift, total, choice


@jit
def _forward_kernel(
    draft: tl.tensor,
    draft_stride: tl.tensor,
    target: tl.tensor,
    target_stride: tl.tensor,
    vocab: tl.tensor,
    coverages: tl.tensor,
    softmaxes: tl.tensor,
    alphas: tl.tensor,
    short_masses: tl.tensor,
    divergences: tl.tensor,
    agrees: tl.tensor,
    KL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row, in two passes: alpha compares p with q, so it needs both totals first."""
    row = tl.program_id(0).to(tl.int64)
    draft += row * draft_stride
    target += row * target_stride
    coverage = tl.load(coverages + row)
    q_shift, q_total, q_choice = _scan_row(draft, vocab, coverage.dtype, BLOCK)
    p_shift, p_total, p_choice = _scan_row(target, vocab, coverage.dtype, BLOCK)
    q_scale, p_scale = 1 / q_total, tl.where(p_total == 0, 0.0, 1 / p_total)
    log_total = tl.log(q_total / p_total) if KL else tl.log(q_total)

    alpha = tl.zeros((BLOCK,), coverage.dtype)
    short_mass, divergence = alpha, alpha
    first = 0
    while first < vocab:
        token = first + tl.arange(0, BLOCK)
        x = load_logits(draft, token, vocab) - q_shift
        y = load_logits(target, token, vocab) - p_shift
        q, p = tl.exp(x) * q_scale, tl.exp(y) * p_scale
        alpha += tl.minimum(q, coverage * p, propagate_nan=tl.PropagateNan.ALL)
        short_mass += tl.where(q < coverage * p, q, 0.0)
        divergence += tl.where(p == 0, 0.0, p * (log_total - (x - y if KL else x)))
        first += BLOCK

    tl.store(softmaxes + 4 * row, q_shift)
    tl.store(softmaxes + 4 * row + 1, q_scale)
    tl.store(softmaxes + 4 * row + 2, p_shift)
    tl.store(softmaxes + 4 * row + 3, p_scale)
    tl.store(alphas + row, tl.sum(alpha, 0))
    tl.store(short_masses + row, tl.sum(short_mass, 0))
    tl.store(divergences + row, tl.sum(divergence, 0))
    tl.store(agrees + row, q_choice == p_choice)


@jit
def _backward_kernel(
    draft: tl.tensor,
    draft_stride: tl.tensor,
    target: tl.tensor,
    target_stride: tl.tensor,
    vocab: tl.tensor,
    coverages: tl.tensor,
    softmaxes: tl.tensor,
    short_masses: tl.tensor,
    pulls: tl.tensor,
    pushes: tl.tensor,
    upstream: tl.tensor,
    gradients: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row and slice of the vocabulary."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    q_shift, q_scale = tl.load(softmaxes + 4 * row), tl.load(softmaxes + 4 * row + 1)
    p_shift, p_scale = tl.load(softmaxes + 4 * row + 2), tl.load(softmaxes + 4 * row + 3)
    q = tl.exp(load_logits(draft + row * draft_stride, token, vocab) - q_shift) * q_scale
    p = tl.exp(load_logits(target + row * target_stride, token, vocab) - p_shift) * p_scale
    short = (q < tl.load(coverages + row) * p).to(q.dtype)
    pull = tl.where(p_scale == 0, 0.0, tl.load(pulls + row))
    gradient = pull * (q - p) + tl.load(pushes + row) * q * (tl.load(short_masses + row) - short)
    tl.store(gradients + row * vocab + token, gradient * tl.load(upstream + row), mask=token < vocab)
