"""All that the host needs of a step, packed so that one copy brings it over."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import native
from ..ancestry import node_block
from ..backend import resolve_backend
from ..checks import check, check_nodes
from ..runtime import constant, jit, launch, tl

COUNTS = 6
_COUNTS = constant(COUNTS)


def pack_result(
    tokens: Tensor,
    parents: Tensor,
    draft_tokens: Tensor,
    draft_parents: Tensor,
    flaws: Tensor,
    path: Tensor,
    count: Tensor,
    kept_path: Tensor,
    kept_emitted: Tensor,
    kept_count: Tensor,
    active: Tensor,
    *,
    backend: str = "auto",
) -> Tensor:
    """A validated tree, the draft and its flaws, the verdict, and what `commit_tokens` kept -> [B, 6 + 4 N].

    A row holds the tokens kept, accepted, tried and proposed, `active` and the flaw. Then come the kept tokens, their
    path, and the tree's tokens and parents, which for a flawed request are the draft's.
    """
    check("tokens", tokens, "BN")
    shape, device = tokens.shape, tokens.device
    batch, nodes = shape
    check_nodes(nodes)
    grids = {"parents": parents, "draft_tokens": draft_tokens, "draft_parents": draft_parents, "path": path}
    for name, grid in (*grids.items(), ("kept_path", kept_path), ("kept_emitted", kept_emitted)):
        check(name, grid, shape, device=device)
    for name, column in (("flaws", flaws), ("count", count), ("kept_count", kept_count)):
        check(name, column, (batch,), device=device)
    check("active", active, (batch,), torch.bool, device)
    backend = resolve_backend(backend, tokens.device)
    if backend == "torch":
        accepted, flawed = (count - 1).clamp(min=0), flaws[:, None] >= 0
        refused_next = (parents == path.gather(1, accepted[:, None])).any(1)
        counts = [kept_count, accepted, accepted + refused_next, (tokens[:, 1:] != -1).sum(1), active, flaws]
        shown = draft_tokens.where(flawed, tokens), draft_parents.where(flawed, parents)
        return torch.cat([torch.stack(counts, dim=1), kept_emitted, kept_path, *shown], dim=1)
    trees = tokens, parents, draft_tokens, draft_parents, flaws
    inputs = map(Tensor.contiguous, (*trees, path, count, kept_path, kept_emitted, kept_count, active))
    table = tokens.new_empty(batch, COUNTS + 4 * nodes)
    if backend == "native":
        native.call("pack_result", *inputs, table, batch, nodes)
    else:
        launch(_pack_kernel, (batch,), *inputs, table, nodes, NODES=node_block(nodes))
    return table


@jit
def _pack_kernel(
    tokens: tl.tensor,
    parents: tl.tensor,
    draft_tokens: tl.tensor,
    draft_parents: tl.tensor,
    flaws: tl.tensor,
    path: tl.tensor,
    count: tl.tensor,
    kept_path: tl.tensor,
    kept_emitted: tl.tensor,
    kept_count: tl.tensor,
    active: tl.tensor,
    table: tl.tensor,
    nodes: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    node = tl.arange(0, NODES)
    row, inside = request * nodes + node, node < nodes
    token, parent = tl.load(tokens + row, mask=inside, other=-1), tl.load(parents + row, mask=inside, other=-2)
    accepted, flaw = tl.maximum(tl.load(count + request) - 1, 0), tl.load(flaws + request)
    refused_next = tl.max((parent == tl.load(path + request * nodes + accepted)).to(tl.int32), 0)

    table += request * (_COUNTS + 4 * nodes)
    tl.store(table, tl.load(kept_count + request))
    tl.store(table + 1, accepted)
    tl.store(table + 2, accepted + refused_next)
    tl.store(table + 3, tl.sum(((node > 0) & (token != -1)).to(tl.int32), 0))
    tl.store(table + 4, tl.where(tl.load(active + request) != 0, 1, 0))
    tl.store(table + 5, flaw)
    part = table + _COUNTS + node
    tl.store(part, tl.load(kept_emitted + row, mask=inside), mask=inside)
    tl.store(part + nodes, tl.load(kept_path + row, mask=inside), mask=inside)
    tl.store(part + 2 * nodes, tl.where(flaw >= 0, tl.load(draft_tokens + row, mask=inside), token), mask=inside)
    tl.store(part + 3 * nodes, tl.where(flaw >= 0, tl.load(draft_parents + row, mask=inside), parent), mask=inside)
