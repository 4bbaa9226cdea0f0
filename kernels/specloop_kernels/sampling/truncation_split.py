"""The truncation threshold of a long row, split over programs: a radix search that finds a digit in each launch.

In a pass, each program makes a histogram of the next digit of those logits in its slice that share the digits found so
far. The next launch adds the histograms in a fixed order and picks the digit. Every program does that for itself, so
there are no atomics and no launches in between. Top-k's passes come first, then top-p's, then one launch that finishes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..logits import is_finite, load_logits, locate_row, nan_to_inf
from ..runtime import cdiv, jit, launch, next_power_of_2, tl
from .params import SamplingParams, floor_temperature

# More bins mean fewer launches, but a comparison each for every token. Up to this many programs, launches cost more.
_FEW_PROGRAMS = 512


def split_threshold(logits: Tensor, params: SamplingParams, use_top_k: bool, use_top_p: bool, size: int) -> Tensor:
    """`truncation_threshold` for logits of 16 or 32 bits, in slices of `size` tokens."""
    batch, nodes, vocab = logits.shape
    rows, slices = batch * nodes, cdiv(vocab, size)
    bits = 6 if rows * slices <= _FEW_PROGRAMS else 4
    digits = cdiv(8 * logits.itemsize, bits)
    passes = max(digits * (use_top_k + use_top_p), 1)  # min-p alone needs the slices' maxima
    thresholds = logits.new_empty((batch, nodes), dtype=torch.float32)
    # A launch reads one half of `histograms` and `states`, and writes the other.
    histograms, maxima = thresholds.new_empty((rows, 2, slices, 2**bits)), thresholds.new_empty((rows, slices))
    states = thresholds.new_empty((rows, 2, 3), dtype=torch.float64)
    settings = (field.contiguous() for field in params[:4])
    args = (logits, *logits.stride()[:2], nodes, vocab, thresholds, histograms, maxima, states, *settings)
    constants = {"TOP_K": use_top_k, "TOP_P": use_top_p, "SLICES": slices, "SLICE_BLOCK": next_power_of_2(slices)}
    constants |= {"PASSES": passes, "DIGITS": digits, "BITS": bits, "SIZE": size}
    for index in range(passes + 1):
        launch(_search_pass_kernel, (rows, slices if index < passes else 1), *args, index, **constants)
    return thresholds


@jit
def with_min_p(threshold: tl.tensor, best: tl.tensor, temperature: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    if min_p > 0:
        threshold = tl.maximum(threshold, (best + temperature * tl.log(tl.minimum(min_p, 1.0))).to(best.dtype))
    return threshold


@jit
def _search_pass_kernel(
    logits: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    thresholds: tl.tensor,
    histograms: tl.tensor,
    maxima: tl.tensor,
    states: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    search_pass: tl.tensor,
    TOP_K: tl.constexpr,
    TOP_P: tl.constexpr,
    SLICES: tl.constexpr,
    SLICE_BLOCK: tl.constexpr,
    PASSES: tl.constexpr,
    DIGITS: tl.constexpr,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """One program for each row and slice. A row pays only for the filters that it uses.

    A row's state is the digits found so far, what is left of the goal, and the cutoff of the last finished search.
    """
    BINS: tl.constexpr = 2**BITS
    COUNT_PASSES: tl.constexpr = DIGITS if TOP_K else 0
    row, request, logits = locate_row(logits, stride_b, stride_n, nodes)
    temperature, top_k = tl.load(temperatures + request), tl.load(top_ks + request)
    top_p, min_p = tl.load(top_ps + request), tl.load(min_ps + request)
    by_count, by_mass = (top_k > 0) & (top_k < vocab) & TOP_K, (top_p < 1) & TOP_P
    if not ((temperature > 0) & (by_count | by_mass | (min_p > 0))):
        if search_pass == PASSES:
            tl.store(thresholds + row, float("-inf"))
        return
    temperature = floor_temperature(temperature)
    scale = temperature.to(tl.float32)
    maxima += row * SLICES

    prefix, goal, cutoff = tl.zeros((), tl.int32), tl.zeros((), tl.float64), tl.full((), float("-inf"), tl.float32)
    if search_pass > 0:
        last = search_pass - 1
        half = 2 * row + last % 2
        prefix, goal = tl.load(states + 3 * half).to(tl.int32), tl.load(states + 3 * half + 1)
        cutoff = tl.load(states + 3 * half + 2).to(tl.float32)
        part = tl.arange(0, SLICE_BLOCK)
        best = tl.max(tl.load(maxima + part, mask=part < SLICES, other=float("-inf")), 0)
        counted = last < COUNT_PASSES
        if tl.where(counted, by_count, by_mass):
            totals = _add_slices(histograms + half * SLICES * BINS, maxima, best, scale, counted, SLICES, BINS)
            if last % DIGITS == 0:
                goal = tl.where(counted, top_k.to(tl.float64), top_p * tl.sum(totals, 0))
            digit, goal = _find_crossing(totals, goal, BINS)
            prefix |= digit << (BITS * (DIGITS - 1 - last % DIGITS))
            if search_pass % DIGITS == 0:
                cutoff = tl.maximum(cutoff, _from_key(prefix, logits.dtype.element_ty))
                prefix = tl.zeros((), tl.int32)
        if search_pass == PASSES:
            threshold = with_min_p(cutoff, best, temperature, min_p)
            tl.store(thresholds + row, tl.where(is_finite(best), threshold, float("-inf")))
    if search_pass == PASSES:
        return

    half, part = 2 * row + search_pass % 2, tl.program_id(1)
    if part == 0:
        tl.store(states + 3 * half, prefix.to(tl.float64))
        tl.store(states + 3 * half + 1, goal)
        tl.store(states + 3 * half + 2, cutoff.to(tl.float64))
    counting = search_pass < COUNT_PASSES
    searching = tl.where(counting, by_count, by_mass)
    if searching | (search_pass == 0):
        token = part * SIZE + tl.arange(0, SIZE)
        x = load_logits(logits, token, vocab)
        top = tl.max(nan_to_inf(x), 0)
        if search_pass == 0:
            tl.store(maxima + part, top)
        if searching:
            key = _to_key(tl.load(logits + token, mask=token < vocab))
            shift = BITS * (DIGITS - 1 - search_pass % DIGITS)
            weight = tl.where(counting, 1.0, tl.where(x > float("-inf"), tl.exp((x - top) / scale), 0.0))
            member = (token < vocab) & (x >= cutoff) & (((key ^ prefix) & (-BINS << shift)) == 0)
            digits = tl.where(member, (key >> shift) & (BINS - 1), -1)
            _store_histogram(histograms + (half * SLICES + part) * BINS, digits, weight, BINS)


@jit
def _store_histogram(histogram: tl.tensor, digits: tl.tensor, weight: tl.tensor, BINS: tl.constexpr) -> None:
    """Sixteen bins at a time. As the search narrows, most slices have no member, and pay for none."""
    highest = tl.max(digits, 0)
    for first in range(0, BINS, 16):
        bins = first + tl.arange(0, 16)
        totals = tl.zeros((16,), tl.float32)
        if first <= highest:
            totals = tl.sum(tl.where(digits[None, :] == bins[:, None], weight[None, :], 0.0), 1)
        tl.store(histogram + bins, totals)


@jit
def _add_slices(
    histograms: tl.tensor,
    maxima: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    counted: tl.tensor,
    SLICES: tl.constexpr,
    BINS: tl.constexpr,
) -> tl.tensor:
    """The row's histogram, float64. Weights are rescaled from each slice's maximum to the row's."""
    totals = tl.zeros((BINS,), tl.float64)
    for first in range(0, SLICES, 64):
        part = first + tl.arange(0, 64)[:, None]
        top = tl.load(maxima + part, mask=part < SLICES, other=float("-inf"))
        bins = tl.load(histograms + part * BINS + tl.arange(0, BINS), mask=part < SLICES, other=0.0)
        totals += tl.sum(bins * tl.where(counted, 1.0, tl.exp((top - best) / scale)), 0).to(tl.float64)
    return totals


@jit
def _find_crossing(totals: tl.tensor, goal: tl.tensor, BINS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first bin with weight at which the running sum reaches `goal`, and the part of the goal left for it."""
    digit = tl.arange(0, BINS)
    last = tl.max(tl.where(totals > 0, digit, 0), 0)  # rounding may put the goal out of reach
    found = tl.min(tl.where((tl.cumsum(totals, 0) >= goal) & (totals > 0), digit, last), 0)
    return found, goal - tl.sum(tl.where(digit < found, totals, 0.0), 0)


@jit
def _to_key(x: tl.tensor) -> tl.tensor:
    """A float -> as many bits, in an int32, that rise as an unsigned number while the float falls."""
    if x.dtype == tl.float32:
        key = _reorder(x.to(tl.int32, bitcast=True), 32)
    else:
        key = _reorder(x.to(tl.uint16, bitcast=True).to(tl.int32), 16)
    return key


@jit
def _from_key(key: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    bits = _reorder(key, DTYPE.primitive_bitwidth)
    if DTYPE.is_fp16():
        x = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = (bits << (32 - DTYPE.primitive_bitwidth)).to(tl.float32, bitcast=True)
    return x


@jit
def _reorder(bits: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.where((bits >> (WIDTH - 1)) == 0, bits ^ (2 ** (WIDTH - 1) - 1), bits)
