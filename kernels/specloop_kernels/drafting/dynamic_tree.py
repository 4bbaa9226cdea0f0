"""EAGLE-2's dynamic tree: the best candidates of a level are expanded, and the best of all levels are kept."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import native
from ..ancestry import DOUBLINGS, node_block
from ..backend import resolve_backend
from ..checks import check, check_nodes
from ..logits import first_max, load_logits
from ..runtime import block_size, jit, launch, next_power_of_2, tl
from ..sampling.truncation import search_cutoff

SCORES = (torch.float32, torch.float64)
MAX_CANDIDATES = 4096


def best_candidates(scores: Tensor, count: int, *, backend: str = "auto") -> Tensor:
    """The indices of each request's `count` highest scores.

    `scores` [B, C] gives indices [B, count], in rising order of index and padded with -1. Ties go to the lower index,
    so a parent is kept before its child. A score of -inf or NaN is never kept, and `count` may exceed C.
    """
    check("scores", scores, "BC", SCORES)
    if count < 0:
        raise ValueError(f"count must not be negative, got {count}")
    select = _best_torch if resolve_backend(backend, scores.device) != "triton" else _best_triton
    if scores.numel() == 0 or count == 0:
        return scores.new_full((scores.shape[0], count), -1, dtype=torch.int64)
    return select(scores, count)


def prune_tree(
    tokens: Tensor, parents: Tensor, scores: Tensor, nodes: int, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Build EAGLE-2's draft tree from the `nodes` candidates with the highest scores.

    The candidates' tokens, parents and scores are [B, C]. The tree's tokens and parents are [B, nodes].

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
    backend = resolve_backend(backend, tokens.device)
    if backend == "native":
        inputs = tokens.contiguous(), parents.contiguous(), scores.contiguous()
        tree = tokens.new_empty(batch, nodes), tokens.new_empty(batch, nodes)
        native.call("prune_tree", *inputs, *tree, batch, candidates, nodes, int(scores.dtype == torch.float64))
        return tree
    kept = best_candidates(scores, nodes, backend=backend)
    if backend == "torch":
        return _relink_torch(tokens, parents, kept)
    tree = torch.empty_like(kept), torch.empty_like(kept)
    args = (tokens.contiguous(), parents.contiguous(), candidates, kept, *tree, nodes)
    launch(_relink_kernel, (batch,), *args, NODES=node_block(nodes))
    return tree


def new_candidates(roots: Tensor, capacity: int) -> Tensor:
    """roots [B] -> the table [5, B, capacity] of a search that has not begun.

    Planes 0 and 1 hold every candidate's token and parent. Planes 2 and 3 hold the scratch tree, of the candidates
    that get children, in a numbering of its own; plane 4 says which candidate each of its draft nodes is. The children
    of scratch node i are the candidates from 1 + i * width on.
    """
    table = roots.new_full((5, roots.shape[0], capacity), -1)
    table[0:3:2, :, 0] = roots
    return table


def grow_candidates(
    table: Tensor,
    scores: Tensor,
    children: Tensor,
    log_probabilities: Tensor,
    *,
    start: int,
    expanded: int,
    nodes: int,
    keep_floor: float = -torch.inf,
    expand_floor: float = -torch.inf,
    backend: str = "auto",
) -> None:
    """Add a level to the `table` of `new_candidates` and its `scores` [B, C], whose root has 0, in place.

    `children` and `log_probabilities` [B, n, width] follow the last n scratch nodes, from `start` on. A child's score
    is its path's log-probability, or -inf below `keep_floor`. The best `expanded` children join the scratch tree, in
    order, but for those below `expand_floor` and those whose own children could not be among the best `nodes`.
    """
    check("scores", scores, "BC", SCORES)
    (batch, capacity), device = scores.shape, scores.device
    check("table", table, (5, batch, capacity), device=device)
    check("children", children, (batch, "n", "W"), device=device)
    check("log_probabilities", log_probabilities, children.shape, scores.dtype, device)
    _, above, width = children.shape
    stop = start + above
    if min(start, expanded, above - 1, width - 1) < 0 or not stop * width < capacity >= stop + expanded:
        raise ValueError(f"{width} children of nodes {start} to {stop - 1} do not fit in {capacity} candidates")
    check_nodes(stop + expanded)
    if capacity > MAX_CANDIDATES or not (table.is_contiguous() and scores.is_contiguous()):
        raise ValueError(f"table and scores must be contiguous, with at most {MAX_CANDIDATES} candidates")
    floors = float(keep_floor), float(expand_floor)
    backend = resolve_backend(backend, table.device)
    if backend == "torch":
        _grow_torch(table, scores, children, log_probabilities, start, expanded, nodes, *floors)
        return
    tensors = table, scores, children.contiguous(), log_probabilities.contiguous()
    sizes = capacity, start, stop, width, expanded, nodes
    if backend != "native":
        launch(_grow_kernel, (batch,), *tensors, *sizes, *floors, BLOCK=next_power_of_2(max(capacity, 32)), num_warps=8)
    elif native.call("grow_candidates", *tensors, batch, *sizes, *floors, int(scores.dtype == torch.float64)):
        raise ValueError("the table links a scratch node to a candidate that does not exist yet")


def _grow_torch(
    table: Tensor,
    scores: Tensor,
    children: Tensor,
    log_probabilities: Tensor,
    start: int,
    expanded: int,
    nodes: int,
    keep_floor: float,
    expand_floor: float,
) -> None:
    _, above, width = children.shape
    stop = start + above
    first, end, frontier = 1 + start * width, 1 + stop * width, table[4, :, start:stop].clamp(min=0)
    level = scores.gather(1, frontier)[..., None] + log_probabilities
    kept = (children != -1) & (table[2, :, start:stop, None] != -1) & (level >= keep_floor)
    level, children = level.where(kept, -torch.inf).flatten(1), children.flatten(1)
    scores[:, first:end], table[0, :, first:end] = level, children
    table[1, :, first:end] = frontier[..., None].expand(-1, -1, width).flatten(1)
    if not expanded:
        return
    hopeless = level < expand_floor
    if end >= nodes:
        hopeless |= level <= scores[:, :end].topk(nodes).values[:, -1:]
    best = _best_torch(level.masked_fill(hopeless, -torch.inf), expanded)
    joined = torch.stack([children.gather(1, best.clamp(min=0)), start + best // width, first + best])
    table[2:, :, stop : stop + expanded] = joined.where(best >= 0, -1)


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
def _grow_kernel(
    table: tl.tensor,
    scores: tl.tensor,
    children: tl.tensor,
    log_probabilities: tl.tensor,
    capacity: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    width: tl.tensor,
    expanded: tl.tensor,
    nodes: tl.tensor,
    keep_floor: tl.tensor,
    expand_floor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each request, with a lane for each candidate."""
    request, plane = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64) * capacity
    table += request * capacity
    scores += request * capacity
    children += (request * (stop - start) - start) * width - 1  # so that a candidate's number indexes both
    log_probabilities += (request * (stop - start) - start) * width - 1
    lane = tl.arange(0, BLOCK)
    old = lane <= start * width
    new = (lane > start * width) & (lane <= stop * width)
    node = (lane - 1) // width
    parent = tl.maximum(tl.load(table + 4 * plane + node, mask=new, other=0), 0).to(tl.int32)
    tl.store(table + plane + lane, parent, mask=new)
    token = tl.load(children + lane, mask=new, other=-1)
    tl.store(table + lane, token, mask=new)
    kept = tl.load(table + 2 * plane + node, mask=token != -1, other=-1) != -1
    level = tl.load(scores + parent) + tl.load(log_probabilities + lane, mask=new, other=0)
    level = tl.where(kept & (level >= keep_floor), level, float("-inf"))
    tl.store(scores + lane, level, mask=new)

    score = tl.where(old, tl.load(scores + lane, mask=old, other=0), level)
    chosen = lane < 0
    rank = 0
    while rank < expanded:
        best, winner = first_max(tl.where(chosen | old, float("-inf"), score))
        hopeful = (best > float("-inf")) & (best >= expand_floor) & (tl.sum((score >= best).to(tl.int32), 0) < nodes)
        chosen |= lane == tl.where(hopeful, winner, -1)
        rank += 1
    place = table + (stop + tl.cumsum(chosen.to(tl.int32), 0) - 1)
    tl.store(place + 2 * plane, tl.load(children + lane, mask=chosen), mask=chosen)
    tl.store(place + 3 * plane, node, mask=chosen)
    tl.store(place + 4 * plane, lane, mask=chosen)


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
