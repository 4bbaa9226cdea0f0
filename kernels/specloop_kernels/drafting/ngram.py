"""Prompt lookup: drafts from a request's own history, by what followed its suffix before."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import native
from ..backend import resolve_backend
from ..checks import check, check_unit_stride
from ..runtime import block_size, cdiv, jit, launch, next_power_of_2, tl

MAX_MATCHES = 64
PICKS = ("earliest", "latest")


def ngram_search(
    history: Tensor,
    lengths: Tensor,
    *,
    min_ngram: int,
    max_ngram: int,
    depth: int,
    matches: int = 1,
    pick: str = "earliest",
    backend: str = "auto",
) -> Tensor:
    """Prompt lookup: draft the tokens that followed earlier occurrences of each request's suffix.

    `history` [B, C] and `lengths` [B] give drafts [B, matches, depth], padded with -1.

    Every earlier position is scored by how far the text before it matches the suffix, up to `max_ngram` tokens. Those
    with at least `min_ngram` are ranked by the longer match, then by `pick`. Draft m is the text from the m-th best on,
    cut at `lengths`. History past `lengths` may hold anything.
    """
    check("history", history, "BC")
    check_unit_stride("history", history)
    check("lengths", lengths, history.shape[:1], device=history.device)
    if not 1 <= min_ngram <= max_ngram:
        raise ValueError(f"need 1 <= min_ngram <= max_ngram, got {min_ngram} and {max_ngram}")
    if depth < 0:
        raise ValueError(f"depth must not be negative, got {depth}")
    if not 1 <= matches <= MAX_MATCHES:
        raise ValueError(f"matches must be 1 to {MAX_MATCHES}, got {matches}")
    if pick not in PICKS:
        raise ValueError(f"unknown pick {pick!r}: choose one of {', '.join(PICKS)}")
    searches = {"torch": _search_torch, "triton": _search_triton, "native": _search_native}
    search = searches[resolve_backend(backend, history.device)]
    if history.numel() == 0 or depth == 0:
        return history.new_full((history.shape[0], matches, depth), -1)
    return search(history, lengths, min_ngram, max_ngram, depth, matches, pick == "latest")


def _search_torch(
    history: Tensor, lengths: Tensor, min_ngram: int, max_ngram: int, depth: int, matches: int, latest: bool
) -> Tensor:
    device, capacity = history.device, history.shape[1]
    max_ngram = min(max_ngram, capacity)
    lengths = lengths[:, None].clamp(0, capacity)
    start = torch.arange(capacity, device=device)  # where a draft would begin
    # before[b, j, s] is the token max_ngram - j places before position s.
    before = torch.nn.functional.pad(history, (max_ngram, 0)).unfold(1, capacity + 1, 1)
    suffix = before.gather(2, lengths[:, None].expand(-1, max_ngram, 1))
    matched = (before[:, :, :-1] == suffix).flip(1).cumprod(1, dtype=torch.uint8).sum(1).minimum(start)

    # A key orders by match, then by pick, and is unique. 0 is no match.
    keys = matched * capacity + (start if latest else capacity - 1 - start)
    keys *= (matched >= min_ngram) & (start < lengths)
    if matches > capacity:
        keys = torch.nn.functional.pad(keys, (0, matches - capacity))
    keys, starts = keys.topk(matches)
    source = starts[:, :, None] + torch.arange(depth, device=device)
    drafts = history.gather(1, source.flatten(1).clamp(max=capacity - 1)).view_as(source)
    return drafts.where((keys[:, :, None] > 0) & (source < lengths[:, None]), -1)


def _search_native(
    history: Tensor, lengths: Tensor, min_ngram: int, max_ngram: int, depth: int, matches: int, latest: bool
) -> Tensor:
    batch, capacity = history.shape
    drafts = history.new_empty(batch, matches, depth)
    sizes = batch, capacity, min(min_ngram, capacity), min(max_ngram, capacity), depth, matches
    native.call("ngram_search", history, history.stride(0), lengths.contiguous(), drafts, *sizes, int(latest))
    return drafts


def _search_triton(
    history: Tensor, lengths: Tensor, min_ngram: int, max_ngram: int, depth: int, matches: int, latest: bool
) -> Tensor:
    batch, capacity = history.shape
    block = block_size(history.device, capacity, gpu=1024)
    slices = cdiv(capacity, block)
    keys, drafts = history.new_empty(batch, slices, matches), history.new_empty(batch, matches, depth)
    args = (history, history.stride(0), capacity, lengths.contiguous(), keys, matches)
    launch(_rank_kernel, (batch, slices), *args, min_ngram, max_ngram, LATEST=latest, BLOCK=block, num_warps=8)
    blocks = {"SLICES": next_power_of_2(max(slices, 32)), "DEPTH": next_power_of_2(max(depth, 32))}
    launch(_merge_kernel, (batch,), *args, slices, drafts, depth, LATEST=latest, **blocks)
    return drafts


@jit
def _preference(start: tl.tensor, LATEST: tl.constexpr) -> tl.tensor:
    """A position <-> the low 31 bits of its key, which are larger for the preferred one."""
    return start if LATEST else 0x7FFFFFFF - start


@jit
def _rank_kernel(
    history: tl.tensor,
    history_stride: tl.tensor,
    capacity: tl.tensor,
    lengths: tl.tensor,
    keys: tl.tensor,
    matches: tl.tensor,
    min_ngram: tl.tensor,
    max_ngram: tl.tensor,
    LATEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the best keys of one slice of the history, falling. A 0 ends the list early."""
    request = tl.program_id(0).to(tl.int64)
    history += request * history_stride
    length = tl.minimum(tl.load(lengths + request), capacity)
    start = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)

    matching = (start > 0) & (start < length)
    matched = tl.zeros_like(start)
    back = 1
    while (back <= max_ngram) & (tl.max(matching.to(tl.int32), 0) > 0):
        matching &= tl.load(history + start - back, mask=matching) == tl.load(history + length - back)
        matched += matching.to(tl.int32)
        back += 1
        matching &= start >= back
    key = tl.where(matched >= min_ngram, (matched.to(tl.int64) << 32) | _preference(start, LATEST), 0)

    keys += (request * tl.num_programs(1) + tl.program_id(1)) * matches
    rank = 0
    while rank < matches:
        best = tl.max(key, 0)
        tl.store(keys + rank, best)
        key = tl.where(key == best, 0, key)
        rank = tl.where(best > 0, rank + 1, matches)


@jit
def _merge_kernel(
    history: tl.tensor,
    history_stride: tl.tensor,
    capacity: tl.tensor,
    lengths: tl.tensor,
    keys: tl.tensor,
    matches: tl.tensor,
    history_slices: tl.tensor,
    drafts: tl.tensor,
    depth: tl.tensor,
    LATEST: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Merge one request's sorted lists, and copy the text that follows each winner."""
    request = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + request), capacity)
    part, offset = tl.arange(0, SLICES), tl.arange(0, DEPTH)
    cursor = (request * history_slices + part) * matches
    rank = 0
    while rank < matches:
        head = tl.load(keys + cursor, mask=part < history_slices, other=0)
        best = tl.max(head, 0)
        cursor += ((head == best) & (best > 0)).to(tl.int64)
        source = _preference(best & 0x7FFFFFFF, LATEST) + offset
        draft = tl.load(
            history + request * history_stride + source, mask=source < tl.where(best > 0, length, 0), other=-1
        )
        tl.store(drafts + (request * matches + rank) * depth + offset, draft, mask=offset < depth)
        rank += 1
