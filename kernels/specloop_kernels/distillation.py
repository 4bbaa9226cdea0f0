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

from .backend import resolve_backend
from .checks import FLOATS, check, check_unit_stride
from .logits import compute_dtype

KINDS = ("soft_ce", "lk_log", "lk_hybrid")
# Logits that the twin takes at once. On a CPU its work space stays in cache.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**24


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
    """draft_logits and target_logits [R, V] -> loss, acceptance and agrees, each [R]. Differentiable in draft_logits.

    With p and q the target's and the draft's softmax, acceptance is alpha = sum min(coverage * p, q). `coverage` [R] is
    the target's mass inside a reduced draft vocabulary, 1 by default. `agrees` is whether the argmaxes are equal.

    soft_ce    -sum p log q
    lk_log     -log alpha; constant once alpha is below the smallest normal number
    lk_hybrid  w KL(p || q) + (1 - w) (1 - alpha), with w = exp(-eta alpha) held constant

    Results are float32, or float64 if either input is. A target row that is all -inf has p = 0 and no gradient.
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
    resolve_backend(backend, draft_logits.device)
    if not torch.is_grad_enabled():
        draft_logits = draft_logits.detach()
    coverage = coverage.detach().to(dtype).contiguous()
    return Distillation(*_TorchLoss.apply(draft_logits, target_logits.detach(), coverage, kind, eta))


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
        for part, scale, out in zip(
            gradient.split(step), upstream[:, None].split(step), scaled.split(step), strict=True
        ):
            torch.mul(part, scale, out=out)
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
    best, choice = _max_torch(logits)
    logits -= best.clamp_(min=torch.finfo(best.dtype).min)
    totals = torch.exp(logits, out=weights).sum(2, keepdim=True)
    q_total, p_total = totals[0], totals[1].clamp(min=1)
    p_mass = totals[1] / p_total  # 1, or 0 if the row is all -inf

    if kind != "lk_log":  # nansum takes 0 * inf as 0; a NaN logit still reaches the loss through the totals
        surprise = x.sub_(y) if kind == "lk_hybrid" else x
        log_total = (q_total / p_total if kind == "lk_hybrid" else q_total).log()
        divergence = p_mass * log_total - surprise.mul_(p).nansum(1, keepdim=True) / p_total
    covered = torch.mul(p, coverage * q_total / p_total, out=y)
    alpha = torch.minimum(covered, q, out=x).sum(1, keepdim=True) / q_total

    if kind == "soft_ce":
        loss, pull = divergence, torch.ones_like(alpha)
    elif kind == "lk_log":
        tiny = torch.finfo(alpha.dtype).tiny
        loss, pull, push = (
            -alpha.clamp(min=tiny).log(),
            torch.zeros_like(alpha),
            alpha.reciprocal().where(alpha >= tiny, 0),
        )
    else:
        pull = torch.exp(-eta * alpha)
        push = 1 - pull
        loss = pull * divergence + push * (1 - alpha)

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
    return loss, alpha, choice[0] == choice[1]


def _max_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x.max(2, keepdim=True)`. On a CPU only `amax` is vectorised, so it first finds the block that wins."""
    width = math.gcd(x.shape[2], 128)
    blocks = x.unflatten(2, (x.shape[2] // width, width))
    best, block = blocks.amax(3).max(2, keepdim=True)
    return best, block * width + blocks.gather(2, block[..., None].expand(-1, -1, -1, width)).argmax(3)
