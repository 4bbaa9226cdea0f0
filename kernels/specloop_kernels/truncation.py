"""Top-k, top-p and min-p as one threshold on each row's raw logits."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import check_logits
from .logits import compute_dtype, is_finite, load_logits, locate_row, nan_to_inf
from .runtime import block_size, jit, launch, tl
from .sampling import MIN_TEMPERATURE, SamplingParams, check_params, floor_temperature

# Hex digits of the compute dtype that a logit can fill. The search finds one digit in each pass over the row.
_DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8, torch.float64: 16}


def truncation_threshold(logits: Tensor, params: SamplingParams, *, backend: str = "auto") -> Tensor:
    """logits [B, N, V] -> thresholds [B, N], float32 (float64 for float64 logits). Keep a token iff logit >= threshold.

    The filters apply in transformers' order: temperature, top-k, top-p over the renormalised survivors, min-p. All ties
    at the threshold are kept, and so is the best token. The threshold is -inf if the request is greedy, if its filters
    are off, or if the row is invalid (any NaN or +inf, or all -inf).
    """
    check_logits(logits)
    check_params(params, logits)
    if resolve_backend(backend, logits.device) == "torch":
        return _threshold_torch(logits, params)
    batch, nodes, vocab = logits.shape
    thresholds = logits.new_empty((batch, nodes), dtype=compute_dtype(logits))
    args = (logits, *logits.stride()[:2], nodes, vocab, thresholds, *(field.contiguous() for field in params[:4]))
    block = block_size(logits.device, vocab, gpu=2048)
    launch(_threshold_kernel, (batch * nodes,), *args, DIGITS=_DIGITS[logits.dtype], BLOCK=block, num_warps=8)
    return thresholds


def _threshold_torch(logits: Tensor, params: SamplingParams) -> Tensor:
    vocab, dtype = logits.shape[2], compute_dtype(logits)
    temperature, top_k, top_p, min_p = (field[:, None, None] for field in params[:4])
    scale = temperature.clamp(min=MIN_TEMPERATURE)
    ranked = _sort_descending(logits.to(dtype))
    best = ranked.amax(2, keepdim=True)  # NaN if there is one, wherever it was sorted to

    kth = ranked.gather(2, (top_k - 1).clamp(0, vocab - 1).expand_as(best))
    by_count = kth.where((top_k > 0) & (top_k < vocab), -torch.inf)

    weights = (ranked - best).div_(scale.to(dtype)).exp_().masked_fill_(ranked < by_count, 0)
    mass = weights.cumsum(2, dtype=torch.float64)
    last = torch.searchsorted(mass, top_p * mass[:, :, -1:]).clamp_(max=vocab - 1)
    by_mass = ranked.gather(2, last).where(top_p < 1, -torch.inf)

    by_ratio = (best + scale * min_p.clamp(0, 1).log()).to(dtype)
    threshold = by_count.maximum(by_mass).maximum(by_ratio)
    return threshold.where((temperature > 0) & best.isfinite(), -torch.inf).squeeze(2)


def _sort_descending(x: Tensor) -> Tensor:
    if x.device.type != "cpu" or x.dtype != torch.float32 or x.shape[2] < 2**15 or x.numel() == 0:
        return x.sort(dim=2, descending=True).values

    def reorder(bits: Tensor) -> Tensor:
        """Float bits <-> integers in the same order."""
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    # On a CPU torch radix-sorts long 1-D integer tensors, several times faster than it sorts anything else.
    rows = [row.sort().values for row in reorder(x.view(torch.int32)).flatten(0, 1)]
    return reorder(torch.stack(rows)).view(torch.float32).view(x.shape).flip(2)


@jit
def _threshold_kernel(
    logits: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    thresholds: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row. A row pays only for the filters that it uses."""
    row, request, logits = locate_row(logits, stride_b, stride_n, nodes)
    temperature, top_k = tl.load(temperatures + request), tl.load(top_ks + request)
    top_p, min_p = tl.load(top_ps + request), tl.load(min_ps + request)
    by_count = (top_k > 0) & (top_k < vocab)
    threshold = tl.full((), float("-inf"), thresholds.dtype.element_ty)
    if (temperature > 0) & (by_count | (top_p < 1) | (min_p > 0)):
        best = threshold
        first = 0
        while first < vocab:
            best = tl.maximum(best, tl.max(nan_to_inf(load_logits(logits, first + tl.arange(0, BLOCK), vocab)), 0))
            first += BLOCK
        if is_finite(best):
            temperature = floor_temperature(temperature)
            scale = temperature.to(best.dtype)
            if by_count:
                threshold = _search(logits, vocab, top_k.to(tl.float64), threshold, best, scale, False, DIGITS, BLOCK)
            if top_p < 1:
                threshold = _search(logits, vocab, top_p, threshold, best, scale, True, DIGITS, BLOCK)
            if min_p > 0:
                threshold = tl.maximum(threshold, (best + temperature * tl.log(tl.minimum(min_p, 1.0))).to(best.dtype))
    tl.store(thresholds + row, threshold)


@jit
def _search(
    logits: tl.tensor,
    vocab: tl.tensor,
    goal: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The largest logit such that those at or above it reach `goal`, by radix search from the leading digit.

    `goal` is a number of tokens or, BY_MASS, a share of the probability of the tokens at or above `floor`.
    """
    WIDTH: tl.constexpr = best.dtype.primitive_bitwidth
    digit = tl.arange(0, 16).to(tl.int64)
    rank = tl.full((), -1, tl.int64) << (WIDTH - 1)
    for place in range(DIGITS):
        ranks = rank + (digit << (WIDTH - 4 - 4 * place))
        pivots = _from_rank(ranks, best.dtype)
        totals = tl.zeros((16,), tl.float64)
        first = 0
        while first < vocab:
            x = load_logits(logits, first + tl.arange(0, BLOCK), vocab)
            # Lanes past the vocabulary are counted only by a pivot of -inf, which reaches any goal without them.
            weight = tl.where(x >= floor, tl.exp((x - best) / scale), 0.0) if BY_MASS else tl.full(x.shape, 1, x.dtype)
            totals += tl.sum(tl.where(x[None, :] >= pivots[:, None], weight[None, :], 0.0), 1).to(tl.float64)
            first += BLOCK
        if BY_MASS:  # the very first pivot is -inf, so its total is the whole mass, summed like all the others
            goal = tl.where(place == 0, goal * tl.max(totals, 0), goal)
        rank = tl.max(tl.where((totals >= goal) & (totals > 0), ranks, rank), 0)
    return _from_rank(rank, best.dtype)


@jit
def _from_rank(rank: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Floats in order: rank r >= 0 is the float with bits r, and -r its negative. Ranks of NaNs give infinities."""
    if dtype == tl.float64:
        bits = tl.abs(tl.minimum(tl.maximum(rank, -(0x7FF << 52)), 0x7FF << 52))
    else:
        bits = tl.minimum(tl.abs(rank), 0xFF << 23).to(tl.int32)
    magnitude = bits.to(dtype, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)
