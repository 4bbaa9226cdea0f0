"""Guesses from a request's own history: what followed its suffix before."""

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import check, check_unit_stride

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
    """history [B, C] and lengths [B], at most C -> guesses [B, matches, depth], padded with -1.

    Every earlier position is scored by how far the text before it matches the suffix, up to `max_ngram` tokens. Those
    with at least `min_ngram` are ranked by the longer match, then by `pick`. Guess m is the text from the m-th best on,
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
    resolve_backend(backend, history.device)
    if history.numel() == 0 or depth == 0:
        return history.new_full((history.shape[0], matches, depth), -1)
    return _search_torch(history, lengths, min_ngram, max_ngram, depth, matches, pick == "latest")


def _search_torch(
    history: Tensor, lengths: Tensor, min_ngram: int, max_ngram: int, depth: int, matches: int, latest: bool
) -> Tensor:
    device, capacity = history.device, history.shape[1]
    max_ngram = min(max_ngram, capacity)
    lengths = lengths[:, None]
    start = torch.arange(capacity, device=device)  # where a guess would begin
    # before[b, j, s] is the token max_ngram - j places before position s.
    before = torch.nn.functional.pad(history, (max_ngram, 0)).unfold(1, capacity + 1, 1)
    suffix = before.gather(2, lengths[:, None].expand(-1, max_ngram, 1))
    matched = (before[:, :, :-1] == suffix).flip(1).cumprod(1, dtype=torch.uint8).sum(1).minimum(start)

    # A key orders by match, then by pick, and is unique. 0 is no match.
    keys = (matched * capacity + (start if latest else capacity - 1 - start)) * (
        (matched >= min_ngram) & (start < lengths)
    )
    if matches > capacity:
        keys = torch.nn.functional.pad(keys, (0, matches - capacity))
    keys, starts = keys.topk(matches)
    source = starts[:, :, None] + torch.arange(depth, device=device)
    guesses = history.gather(1, source.flatten(1).clamp(max=capacity - 1)).view_as(source)
    return guesses.where((keys[:, :, None] > 0) & (source < lengths[:, None]), -1)
