"""The target's choice after each node: an argmax, with or without Gumbel noise.

Each program takes the argmax of a slice of the vocabulary, and a second launch merges the slices. No noise is drawn for
a slice that lies wholly under the threshold. In a large call a program takes several slices in turn, and also skips
those that cannot beat an earlier slice. Neither shortcut changes a token.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check, check_logits
from ..logits import compute_dtype, divide, first_max, is_finite, load_logits, locate_row, nan_to_inf
from ..runtime import block_size, cdiv, contiguous, jit, launch, next_power_of_2, tl
from .noise import MAX_GUMBEL, gumbel, gumbel_ceiling, noise_torch, token_words
from .params import MIN_TEMPERATURE, SamplingParams, check_params, floor_temperature

# Enough to fill a GPU. Beyond this many, a sampling program takes several slices, and skips those that cannot win.
_PROGRAMS = 2048


def choose_tokens(
    logits: Tensor,
    params: SamplingParams | None = None,
    positions: Tensor | None = None,
    *,
    thresholds: Tensor | None = None,
    live: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """The target's token after each node: the argmax, or a sample by Gumbel noise.

    `logits` [B, N, V] gives choices [B, N]: the argmax of logit / temperature + gumbel(stream, position, token).

    params      None, like a temperature of 0, takes the plain argmax
    positions   [B, N], the absolute position of the token being chosen; needed with `params`
    thresholds  [B, N] from `truncation_threshold`. None truncates nothing, whatever the filters in `params`
    live        [B, N] bool; None is all true

    Ties go to the lowest id. A row that is not live, holds a NaN or +inf, or is all -inf gives -1.
    """
    check_choice(logits, params, positions, thresholds)
    if live is not None:
        check("live", live, logits.shape[:2], torch.bool, logits.device)
    if resolve_backend(backend, logits.device) != "triton":
        choices = choose_torch(logits, params, positions, thresholds)
        return choices if live is None else choices.where(live, -1)
    scores, ids = split_argmax(logits, params, positions, thresholds, live=live)
    choices = logits.new_empty(logits.shape[:2], dtype=torch.int64)
    rows, slices = scores.shape
    block = 32
    chunk = merge_chunk(scores, block)
    launch(_merge_kernel, (cdiv(rows, block),), scores, ids, choices, rows, slices, ROWS=block, CHUNK=chunk)
    return choices


def check_choice(
    logits: Tensor, params: SamplingParams | None, positions: Tensor | None, thresholds: Tensor | None
) -> None:
    check_logits(logits)
    if params is None:
        return
    check_params(params, logits)
    if positions is None:
        raise ValueError("sampling needs positions: they key the noise")
    check("positions", positions, logits.shape[:2], device=logits.device)
    if thresholds is not None:
        check("thresholds", thresholds, logits.shape[:2], compute_dtype(logits), logits.device)


def choose_torch(
    logits: Tensor, params: SamplingParams | None, positions: Tensor | None, thresholds: Tensor | None
) -> Tensor:
    scores = logits
    if params is not None and positions is not None:
        dtype = compute_dtype(logits)
        temperature = params.temperature[:, None, None]
        sampled = temperature > 0
        zero = positions.new_zeros(())
        noise = noise_torch(params.stream[:, None], positions, zero, zero, logits.shape[2])
        scale = temperature.clamp(min=MIN_TEMPERATURE).where(sampled, 1).to(dtype)
        scores = (logits.to(dtype) / scale).add_(noise.mul_(sampled))
        if thresholds is not None:
            scores.masked_fill_(logits < thresholds[:, :, None].where(sampled, -torch.inf), -torch.inf)
    best, choices = max_torch(scores)  # a NaN wins, so one test finds all three kinds of invalid row
    return choices.where(best.isfinite(), -1)


def max_torch(scores: Tensor, width: int = 256) -> tuple[Tensor, Tensor]:
    """`scores.max(2)`, which a CPU does not vectorise. It does vectorise `amax`, so find the best slice with that."""
    vocab = scores.shape[2]
    if vocab < 8 * width:
        return scores.max(2)
    tops = torch.cat([scores.unfold(2, width, width).amax(3), scores[:, :, -width:].amax(2, keepdim=True)], dim=2)
    first = (tops.argmax(2) * width).clamp_(max=vocab - width)
    best, offset = scores.gather(2, first[:, :, None] + torch.arange(width, device=scores.device)).max(2)
    return best, first + offset


def split_argmax(
    logits: Tensor,
    params: SamplingParams | None,
    positions: Tensor | None,
    thresholds: Tensor | None,
    *,
    live: Tensor | None = None,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The best score and its lowest token in each vocabulary slice, both [B * N, S], for `merge_slices`.

    A row is skipped, and scores -inf, if `live` is false there or `tokens` marks it as empty or idle. So may be a
    slice that cannot beat an earlier one.
    """
    batch, nodes, vocab = logits.shape
    # Register use limits a slice's size: Philox's state halves it, and so does float64.
    block = block_size(logits.device, vocab, gpu=(16384 if params is None else 8192) // compute_dtype(logits).itemsize)
    rows, slices = shape = batch * nodes, cdiv(vocab, block)
    span = 1 if params is None else min(max(rows * slices // _PROGRAMS, 1), slices)
    scores, ids = logits.new_empty(shape, dtype=compute_dtype(logits)), logits.new_empty(shape, dtype=torch.int32)
    sampling = (None,) * 4 if params is None else (params.temperature, params.stream, positions, thresholds)
    optional = map(contiguous, (*sampling, live, tokens))
    args = (logits, *logits.stride()[:2], nodes, vocab, span, scores, ids, *optional)
    registers = None if params is None else 80  # left to itself, ptxas may spill to stay within 64
    launch(_split_argmax_kernel, (rows, cdiv(slices, span)), *args, BLOCK=block, num_warps=8, maxnreg=registers)
    return scores, ids


def merge_chunk(scores: Tensor, rows: int) -> int:
    """How many slices `merge_slices` takes at once from each of `rows` rows."""
    slices = scores.shape[1]
    return min(next_power_of_2(slices), block_size(scores.device, slices, gpu=1024 // rows))


@jit
def _split_argmax_kernel(
    logits: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    span: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    temperatures: tl.tensor,
    streams: tl.tensor,
    positions: tl.tensor,
    thresholds: tl.tensor,
    live: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row and `span` slices. Arguments from `temperatures` on may be None."""
    row, request, logits = locate_row(logits, stride_b, stride_n, nodes)
    wanted = tl.full((), True, tl.int1)
    if live is not None:
        wanted &= tl.load(live + row) != 0
    if tokens is not None:
        wanted &= (tl.load(tokens + row) >= 0) & (tl.load(tokens + request * nodes) >= 0)
    lowest = tl.full((), float("-inf"), scores.dtype.element_ty)
    if temperatures is not None:
        temperature, floor = tl.load(temperatures + request), lowest
        stream, position = tl.load(streams + request), tl.load(positions + row)
        if thresholds is not None:
            floor = tl.load(thresholds + row)

    slices, part, leader = tl.cdiv(vocab, BLOCK), tl.program_id(1) * span, lowest
    end = tl.minimum(part + span, slices)
    while part < end:
        first = part * BLOCK
        best, offset = lowest, 0
        if wanted:
            x = nan_to_inf(load_logits(logits, first + tl.arange(0, BLOCK), vocab))
            if temperatures is None:
                best, offset = first_max(x)
            elif temperature > 0:
                scale = floor_temperature(temperature).to(x.dtype)
                best, offset = _sample_slice(x, scale, floor, stream, position, first, leader, BLOCK)
            else:
                best, offset = first_max(x)
        tl.store(scores + row * slices + part, best)
        tl.store(ids + row * slices + part, first + offset)
        leader = tl.maximum(leader, best)
        part += 1


@jit
def _sample_slice(
    x: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    stream: tl.tensor,
    position: tl.tensor,
    first: tl.tensor,
    leader: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The best noised score and its offset, or -inf if it cannot beat `leader`, the score of an earlier token.

    Rounding is monotonic, so a bound on the noise is a bound on the score, and skipping never changes the choice.
    """
    best, offset = tl.full((), float("-inf"), x.dtype), 0
    top = tl.max(x, 0)
    if ((top < floor) == 0) & (divide(top, scale) + MAX_GUMBEL > leader):
        words = token_words(stream, position, 0, 0, first, BLOCK)
        scores = tl.where(x < floor, float("-inf"), divide(x, scale))
        # The logarithms cost more than Philox does, so bound the noise again, now for each token.
        if tl.max(scores + gumbel_ceiling(words), 0) > leader:
            best, offset = first_max(scores + gumbel(words))
    return best, offset


@jit
def merge_slices(
    scores: tl.tensor, ids: tl.tensor, row: tl.tensor, mask: tl.tensor, slices: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The choice of each `row` from `split_argmax`'s output, int32, -1 where the row is invalid or masked."""
    best = tl.full(row.shape, float("-inf"), scores.dtype.element_ty)
    winner = tl.zeros(row.shape, tl.int32)
    first = 0
    while first < slices:
        part = first + tl.arange(0, CHUNK)[None, :]
        inside = mask[:, None] & (part < slices)
        score = tl.load(scores + row[:, None] * slices + part, mask=inside, other=float("-inf"))
        top, offset = tl.max(score, 1, return_indices=True, return_indices_tie_break_left=True)
        winner = tl.where(top > best, first + offset, winner)  # strict, so a tie stays with the earlier slice
        best = tl.maximum(best, top)
        first += CHUNK
    return tl.load(ids + row * slices + winner, mask=is_finite(best), other=-1)


@jit
def _merge_kernel(
    scores: tl.tensor,
    ids: tl.tensor,
    choices: tl.tensor,
    rows: tl.tensor,
    slices: tl.tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tl.store(choices + row, merge_slices(scores, ids, row, row < rows, slices, CHUNK), mask=row < rows)
