"""Top-k, top-p and min-p as one threshold on each row's raw logits.

The threshold is found by a radix search, with no probability tensor. In Triton, a short row or a row in float64 takes
one launch, and a longer row is split over programs by `truncation_split`. The torch reference searches by histograms,
once for top-k and once for top-p, and sorts only short rows.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check_logits
from ..logits import compute_dtype, is_finite, load_logits, locate_row, row_max
from ..runtime import block_size, jit, launch, tl
from .params import MIN_TEMPERATURE, SamplingParams, check_params, floor_temperature
from .truncation_split import split_threshold, with_min_p

# Hex digits of the compute dtype that a logit can fill. The search finds one digit in each pass over the row.
_DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8, torch.float64: 16}
# The torch reference sorts rows shorter than this, which are smaller than its histograms.
_SHORT_ROW = 2048
_DIGIT_BITS = 11

# For one tensor of logits: weights [B, N, V] and a goal -> [B, N, 1], the largest logit such that the weights of those
# at or above it reach the goal. It may overwrite the weights.
_Search = Callable[[Tensor, Tensor], Tensor]


def truncation_threshold(
    logits: Tensor, params: SamplingParams, *, use_top_k: bool = True, use_top_p: bool = True, backend: str = "auto"
) -> Tensor:
    """Turn top-k, top-p and min-p into one threshold for each node. Tokens with a lower logit are dropped.

    `logits` [B, N, V] gives thresholds [B, N], in float32 (float64 for float64 logits).

    The filters apply in transformers' order: temperature, top-k, top-p over the renormalised survivors, min-p. All ties
    at the threshold are kept, and so is the best token. The threshold is -inf if the request is greedy, if its filters
    are off, or if the row is invalid (any NaN or +inf, or all -inf).

    `use_top_k` or `use_top_p` false turns that filter off for all requests. The torch back end cannot see that
    nobody uses a filter, and otherwise pays for a search that it throws away.

    A cumulative probability within rounding of `top_p` may fall on either side, and back ends may differ there.
    """
    check_logits(logits)
    check_params(params, logits)
    if resolve_backend(backend, logits.device) != "triton":
        return _threshold_torch(logits, params, use_top_k, use_top_p)
    batch, nodes, vocab = logits.shape
    block = block_size(logits.device, vocab, gpu=2048)
    if vocab > block and logits.dtype != torch.float64:
        return split_threshold(logits, params, use_top_k, use_top_p, block)
    thresholds = logits.new_empty((batch, nodes), dtype=compute_dtype(logits))
    args = (logits, *logits.stride()[:2], nodes, vocab, thresholds, *(field.contiguous() for field in params[:4]))
    constants = {"TOP_K": use_top_k, "TOP_P": use_top_p, "DIGITS": _DIGITS[logits.dtype], "BLOCK": block}
    launch(_threshold_kernel, (batch * nodes,), *args, **constants, num_warps=8)
    return thresholds


def _threshold_torch(logits: Tensor, params: SamplingParams, use_top_k: bool, use_top_p: bool) -> Tensor:
    vocab, dtype = logits.shape[2], compute_dtype(logits)
    temperature, top_k, top_p, min_p = (field[:, None, None] for field in params[:4])
    scale = temperature.clamp(min=MIN_TEMPERATURE)
    x = logits.to(dtype)
    best = x.amax(2, keepdim=True)
    threshold = torch.full_like(best, -torch.inf)
    if use_top_k or use_top_p:
        search = _sorted_search(x) if vocab < _SHORT_ROW else _radix_search(x)
    if use_top_k:
        threshold = search(x.new_ones(x.shape), top_k.to(dtype)).where((top_k > 0) & (top_k < vocab), threshold)
    if use_top_p:
        weights = (x - best).div_(scale.to(dtype)).exp_()
        if use_top_k:  # on a CPU a comparison is several times quicker into floats than into bools
            weights.mul_(torch.ge(x, threshold, out=torch.empty_like(weights)))
        weights = weights.double()
        threshold = search(weights, top_p * weights.sum(2, keepdim=True)).where(top_p < 1, threshold)
    threshold = threshold.maximum((best + scale * min_p.clamp(0, 1).log()).to(dtype))
    return threshold.where((temperature > 0) & best.isfinite(), -torch.inf).squeeze(2)


def _sorted_search(x: Tensor) -> _Search:
    ranked, order = x.sort(dim=2, descending=True)
    return lambda weights, goal: ranked.gather(2, _find_crossing(weights.gather(2, order), goal)[0])


def _radix_search(x: Tensor) -> _Search:
    """Finds the logit a digit at a time, from a histogram of the tokens that share the digits found so far."""
    width = 8 * x.itemsize
    integer = torch.int64 if width == 64 else torch.int32

    def reorder(bits: Tensor) -> Tensor:
        """A float's bits <-> an unsigned key that rises as the float falls."""
        return (bits >> (width - 1)).bitwise_not_().bitwise_and_(torch.iinfo(integer).max).bitwise_xor_(bits)

    keys = reorder(x.view(integer))
    # Reuse buffers: on a CPU, allocating costs more than the arithmetic.
    scratch, digits = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.int64)

    def search(weights: Tensor, goal: Tensor) -> Tensor:
        key, mask = keys.new_zeros(()), torch.empty_like(weights)
        for top in range(width, 0, -_DIGIT_BITS):
            shift = max(top - _DIGIT_BITS, 0)
            bins = 1 << (top - shift)
            digits.copy_(torch.bitwise_right_shift(keys, shift, out=scratch).bitwise_and_(bins - 1))
            found, goal = _find_crossing(weights.new_zeros(*x.shape[:2], bins).scatter_add_(2, digits, weights), goal)
            found = found.to(integer)
            key = key | (found << shift)
            if shift:
                weights.mul_(mask.copy_(scratch.eq_(found)))
        return reorder(key).view(x.dtype)

    return search


def _find_crossing(weights: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """The first entry with weight at which the running sum reaches `goal`, and the part of the goal left for it."""
    totals = torch.nn.functional.pad(weights, (1, 0)).cumsum(2)
    goal = goal.clamp(min=torch.finfo(goal.dtype).tiny).minimum(totals[:, :, -1:])  # rounding may put it out of reach
    index = torch.searchsorted(totals, goal).sub_(1).clamp_(0, weights.shape[2] - 1)
    return index, goal - totals.gather(2, index)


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
    TOP_K: tl.constexpr,
    TOP_P: tl.constexpr,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row that is short, or in float64. A row pays only for the filters that it uses."""
    row, request, logits = locate_row(logits, stride_b, stride_n, nodes)
    temperature, top_k = tl.load(temperatures + request), tl.load(top_ks + request)
    top_p, min_p = tl.load(top_ps + request), tl.load(min_ps + request)
    by_count, by_mass = (top_k > 0) & (top_k < vocab) & TOP_K, (top_p < 1) & TOP_P
    threshold = tl.full((), float("-inf"), thresholds.dtype.element_ty)
    if (temperature > 0) & (by_count | by_mass | (min_p > 0)):
        best, _ = row_max(logits, vocab, BLOCK)
        if is_finite(best):
            temperature = floor_temperature(temperature)
            scale = temperature.to(best.dtype)
            if by_count:
                threshold = search_cutoff(
                    logits, vocab, top_k.to(tl.float64), threshold, best, scale, False, DIGITS, BLOCK
                )
            if by_mass:
                threshold = search_cutoff(logits, vocab, top_p, threshold, best, scale, True, DIGITS, BLOCK)
            threshold = with_min_p(threshold, best, temperature, min_p)
    tl.store(thresholds + row, threshold)


@jit
def search_cutoff(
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
