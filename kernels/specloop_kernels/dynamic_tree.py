"""EAGLE-2's dynamic tree: the best candidates of a level are expanded, and the best of all levels are kept."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .ancestry import DOUBLINGS, node_block
from .backend import resolve_backend
from .checks import check, check_nodes
from .logits import load_logits
from .runtime import block_size, jit, launch, tl
from .truncation import search_cutoff

SCORES = (torch.float32, torch.float64)


def best_candidates(scores: Tensor, count: int, *, backend: str = "auto") -> Tensor:
    """scores [B, C] -> the indices [B, count] of the highest scores, in rising order of index and padded with -1.

    Ties go to the lower index. A score of -inf or NaN is never kept, and `count` may exceed C.
    """
    check("scores", scores, "BC", SCORES)
    if count < 0:
        raise ValueError(f"count must not be negative, got {count}")
    select = _best_torch if resolve_backend(backend, scores.device) == "torch" else _best_triton
    if scores.numel() == 0 or count == 0:
        return scores.new_full((scores.shape[0], count), -1, dtype=torch.int64)
    return select(scores, count)


def prune_tree(
    tokens: Tensor, parents: Tensor, scores: Tensor, nodes: int, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Candidates' tokens, parents and scores [B, C] -> the tree of the best: tokens and parents [B, nodes].

    Candidate 0 is the root, parents come before children and no child outscores its parent, so the choice of
    `best_candidates` is connected. Nodes keep their order, and empty slots come last. An idle request's tree is empty.
    """
    check("tokens", tokens, "BC")
    check("parents", parents, tokens.shape, device=tokens.device)
    check("scores", scores, tokens.shape, SCORES, tokens.device)
    check_nodes(nodes)
    batch, candidates = tokens.shape
    if candidates == 0:
        raise ValueError("tokens must hold at least one candidate, the root")
    kept = best_candidates(scores, nodes, backend=backend)
    if resolve_backend(backend, tokens.device) == "torch":
        return _relink_torch(tokens, parents, kept)
    tree = torch.empty_like(kept), torch.empty_like(kept)
    args = (tokens.contiguous(), parents.contiguous(), candidates, kept, *tree, nodes)
    launch(_relink_kernel, (batch,), *args, NODES=node_block(nodes))
    return tree


def _best_torch(scores: Tensor, count: int) -> Tensor:
    candidates = scores.shape[1]
    scores = scores.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    ranked, order = scores.sort(dim=1, descending=True, stable=True)
    kept = order[:, :count].masked_fill(ranked[:, :count] == -torch.inf, candidates).sort(1).values
    kept = kept.masked_fill_(kept == candidates, -1)
    return pad(kept, (0, count - candidates), value=-1) if count > candidates else kept


def _relink_torch(tokens: Tensor, parents: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    empty = (kept < 0) | (tokens[:, :1] < 0)
    source = kept.clamp(min=0)
    links = torch.searchsorted(kept.masked_fill(empty, tokens.shape[1]), parents.gather(1, source), right=True) - 1
    return tokens.gather(1, source).masked_fill_(empty, -1), links.masked_fill_(empty, -1)


def _best_triton(scores: Tensor, count: int) -> Tensor:
    batch, candidates = scores.shape
    kept = scores.new_empty((batch, count), dtype=torch.int64)
    block = block_size(scores.device, candidates, gpu=1024)
    args = (scores.contiguous(), candidates, kept, count)
    launch(_best_kernel, (batch,), *args, DIGITS=2 * scores.element_size(), BLOCK=block, num_warps=8)
    return kept


@jit
def _best_kernel(
    scores: tl.tensor,
    candidates: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    DIGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each request. It finds the lowest score that is kept, so nothing is sorted."""
    request = tl.program_id(0).to(tl.int64)
    scores += request * candidates
    kept += request * count
    lane = tl.arange(0, BLOCK)
    unused = tl.zeros((), scores.dtype.element_ty)
    cutoff = search_cutoff(scores, candidates, count, unused, unused, unused, False, DIGITS, BLOCK)

    places_for_ties = tl.zeros((), tl.int32) + count
    first = 0
    while first < candidates:
        places_for_ties -= tl.sum((load_logits(scores, first + lane, candidates) > cutoff).to(tl.int32), 0)
        first += BLOCK

    filled = 0
    first = 0
    while first < candidates:
        score = load_logits(scores, first + lane, candidates)
        tied = ((score == cutoff) & (score > float("-inf"))).to(tl.int32)
        keep = tl.where(tl.cumsum(tied, 0) <= places_for_ties, tied, 0) | (score > cutoff).to(tl.int32)
        tl.store(kept + filled + tl.cumsum(keep, 0) - 1, first + lane, mask=keep > 0)
        places_for_ties -= tl.sum(tied, 0)
        filled += tl.sum(keep, 0)
        first += BLOCK

    while filled < count:
        tl.store(kept + filled + lane, -1, mask=filled + lane < count)
        filled += BLOCK


@jit
def _relink_kernel(
    tokens: tl.tensor,
    parents: tl.tensor,
    candidates: tl.tensor,
    kept: tl.tensor,
    tree_tokens: tl.tensor,
    tree_parents: tl.tensor,
    nodes: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    """One program for each request. Each node finds its parent among the kept candidates by binary search."""
    request = tl.program_id(0).to(tl.int64)
    root = request * candidates
    node = tl.arange(0, NODES)
    row = request * nodes + node
    source = tl.load(kept + row, mask=node < tl.where(tl.load(tokens + root) < 0, 0, nodes), other=-1)
    parent = tl.load(parents + root + source, mask=source >= 0, other=-1)
    rising = tl.where(source < 0, candidates, source)
    link = tl.zeros_like(node)
    for level in tl.static_range(1, DOUBLINGS + 1):
        if (NODES >> level) > 0:
            probe = link + (NODES >> level)
            link = tl.where(tl.gather(rising, probe, 0) <= parent, probe, link)
    tl.store(tree_tokens + row, tl.load(tokens + root + source, mask=source >= 0, other=-1), mask=node < nodes)
    tl.store(tree_parents + row, tl.where(parent < 0, -1, link), mask=node < nodes)
