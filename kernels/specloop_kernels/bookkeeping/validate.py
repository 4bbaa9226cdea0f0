"""Validating a drafter's tree on the device, so that the target never scores a malformed one."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import native
from ..ancestry import empty_tree_mask, node_block, store_tree_mask, tree_mask, tree_mask_grid
from ..backend import resolve_backend
from ..checks import check, check_nodes
from ..runtime import contiguous, jit, launch, tl


def validate_tree(
    tokens: Tensor,
    parents: Tensor,
    roots: Tensor,
    room: Tensor,
    vocab_size: int,
    *,
    covered: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A draft [B, N] with any values -> a valid tree's tokens and parents, its `tree_mask`, and flaws [B].

    A request's flaw is its first node that `find_flaws` marks, or -1. A flawed or idle request keeps only its entry of
    `roots` [B]. Nodes deeper than `room` [B] are emptied, after the mask is made.
    """
    check("tokens", tokens, "BN")
    shape, device = tokens.shape, tokens.device
    batch, nodes = shape
    check_nodes(nodes)
    check("parents", parents, shape, device=device)
    check("roots", roots, (batch,), device=device)
    check("room", room, (batch,), device=device)
    if covered is not None:
        check("covered", covered, shape, torch.bool, device)
    backend = resolve_backend(backend, tokens.device)
    if backend == "torch":
        return _validate_torch(tokens, parents, roots, room, vocab_size, covered)
    inputs = map(contiguous, (tokens, parents, roots, room, covered))
    outputs = tokens.new_empty(shape), tokens.new_empty(shape), *empty_tree_mask(tokens), tokens.new_empty(batch)
    if backend == "native":
        native.call("validate_tree", *inputs, *outputs, batch, nodes, vocab_size)
    else:
        launch(_validate_kernel, tree_mask_grid(tokens), *inputs, *outputs, nodes, vocab_size, NODES=node_block(nodes))
    return outputs


def find_flaws(tokens: Tensor, parents: Tensor, roots: Tensor, vocab_size: int, covered: Tensor | None) -> Tensor:
    """[B, N] bool: the nodes that break a tree's rules, or whose token is not `covered`. Idle rows have none."""
    nodes, live = torch.arange(tokens.shape[1], device=roots.device), tokens != -1
    has_parent = (parents >= 0) & (parents < nodes) & live.gather(1, parents.clamp(0, len(nodes) - 1))
    sound = torch.where(live, has_parent & (tokens >= 0) & (tokens < vocab_size), parents == -1)
    if covered is not None:
        sound &= ~live | covered
    sound = torch.where(nodes == 0, (tokens == roots[:, None]) & (parents == -1), sound)
    return ~sound & (roots != -1)[:, None]


def _validate_torch(
    tokens: Tensor, parents: Tensor, roots: Tensor, room: Tensor, vocab_size: int, covered: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    flawed, node = find_flaws(tokens, parents, roots, vocab_size, covered).max(1)
    dropped = (flawed | (roots == -1))[:, None]
    tokens, parents = tokens.masked_fill(dropped, -1), parents.masked_fill(dropped, -1)
    tokens[:, 0] = roots
    depths, visible = tree_mask(parents, backend="torch")
    deep = depths > room[:, None]
    return tokens.masked_fill_(deep, -1), parents.masked_fill_(deep, -1), depths, visible, node.where(flawed, -1)


@jit
def _validate_kernel(
    draft_tokens: tl.tensor,
    draft_parents: tl.tensor,
    roots: tl.tensor,
    room: tl.tensor,
    covered: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    depths: tl.tensor,
    visible: tl.tensor,
    flaws: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    node = tl.arange(0, NODES)
    row, inside, root = request * nodes + node, node < nodes, tl.load(roots + request)
    token = tl.load(draft_tokens + row, mask=inside, other=-1)
    parent = tl.load(draft_parents + row, mask=inside, other=-1)
    linked = (parent >= 0) & (parent < node)
    sound = (tl.load(draft_tokens + request * nodes + parent, mask=linked, other=-1) != -1) & (token >= 0)
    sound &= token < vocab
    if covered is not None:
        sound &= tl.load(covered + row, mask=inside, other=0) != 0
    sound = tl.where(node == 0, (token == root) & (parent == -1), sound | ((token == -1) & (parent == -1)))
    flaw = tl.min(tl.where(sound | (root == -1), NODES, node), 0)

    kept = (flaw == NODES) & (root != -1)
    token, parent = tl.where(node == 0, root, tl.where(kept, token, -1)), tl.where(kept, parent, -1)
    shallow = store_tree_mask(parent, depths, visible, nodes, NODES) <= tl.load(room + request)
    if tl.program_id(1) == 0:
        tl.store(tokens + row, tl.where(shallow, token, -1), mask=inside)
        tl.store(parents + row, tl.where(shallow, parent, -1), mask=inside)
        tl.store(flaws + request, tl.where(flaw == NODES, -1, flaw))
