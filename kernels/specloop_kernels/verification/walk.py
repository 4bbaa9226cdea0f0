"""The accepted path through a tree, given the target's choice after each node."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ancestry import DOUBLINGS, node_block, tree_mask_torch
from ..backend import resolve_backend
from ..checks import check, check_tree
from ..logits import first_max
from ..runtime import jit, launch, tl


def walk_tree(
    choices: Tensor, tokens: Tensor, parents: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """Find each tree's accepted path and bonus token, given the target's choice after each node.

    `choices`, `tokens` and `parents` are [B, N]. The results are path [B, N], emitted [B, N] and count [B].

    A node is accepted if its parent is and its token is its parent's choice. The longest accepted path wins, then the
    lowest last node. `path` holds its nodes, root first, and `emitted` the choice after each: the accepted draft tokens
    and the bonus token. Both have `count` entries and are padded with -1. An idle request has count 0. If the last
    node's choice is -1, so is `emitted[count - 1]`: the request has failed.
    """
    check("choices", choices, "BN")
    check_tree(tokens, parents, choices)
    if resolve_backend(backend, choices.device) != "triton":
        return walk_torch(choices, tokens, parents)
    batch, nodes = tokens.shape
    verdict = empty_verdict(tokens)
    inputs = (tensor.contiguous() for tensor in (choices, tokens, parents))
    launch(_walk_kernel, (batch,), *inputs, *verdict, nodes, NODES=node_block(nodes))
    return verdict


def empty_verdict(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return tokens.new_empty(tokens.shape), tokens.new_empty(tokens.shape), tokens.new_empty(tokens.shape[0])


def walk_torch(choices: Tensor, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    path, count = longest_path_torch(matches_torch(choices, tokens, parents), tokens, parents)
    return path, choices.gather(1, path.clamp(min=0)).masked_fill_(path < 0, -1), count


def matches_torch(choices: Tensor, tokens: Tensor, parents: Tensor) -> Tensor:
    """bool [B, N]: the nodes that hold their parent's choice."""
    return tokens == choices.gather(1, parents.clamp(min=0))


def longest_path_torch(right: Tensor, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    """The longest path [B, N] whose draft nodes are all `right`, padded with -1, and its length [B]."""
    nodes = tokens.shape[1]
    node = torch.arange(nodes, device=tokens.device)
    wrong = ((~right | (parents < 0)) & (node > 0)) | (tokens < 0)
    visible = tree_mask_torch(parents)
    count, last = visible.sum(2).masked_fill_((visible & wrong[:, None]).any(2), 0).max(1)
    on_path = visible.gather(1, last[:, None, None].expand(-1, 1, nodes)).squeeze(1)
    return on_path.argsort(dim=1, descending=True, stable=True).masked_fill_(node >= count[:, None], -1), count


def last_node_torch(path: Tensor) -> Tensor:
    """[B, 1]: where each path ends, or 0 for an idle request."""
    return path.amax(1, keepdim=True).clamp_(min=0)


def emit_torch(path: Tensor, bonus: Tensor, tokens: Tensor) -> Tensor:
    """[B, N]: the path's draft tokens, then `bonus` [B, 1], padded with -1."""
    following = torch.nn.functional.pad(path[:, 1:], (0, 1), value=-1)
    return tokens.gather(1, following.clamp(min=0)).where(following >= 0, bonus).masked_fill_(path < 0, -1)


@jit
def load_tree(
    tokens: tl.tensor, parents: tl.tensor, nodes: tl.tensor, NODES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens and int32 parents of request `program_id(0)`, padded with empty slots."""
    node = tl.arange(0, NODES)
    row = tl.program_id(0).to(tl.int64) * nodes + node
    token = tl.load(tokens + row, mask=node < nodes, other=-1)
    return token, tl.load(parents + row, mask=node < nodes, other=-1).to(tl.int32)


@jit
def matches(choice: tl.tensor, token: tl.tensor, parent: tl.tensor) -> tl.tensor:
    """The nodes that hold their parent's choice."""
    return token == tl.gather(choice, tl.maximum(parent, 0), 0)


@jit
def walk(
    right: tl.tensor,
    choice: tl.tensor,
    token: tl.tensor,
    parent: tl.tensor,
    path: tl.tensor,
    emitted: tl.tensor,
    count: tl.tensor,
    nodes: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    """Store the verdict of request `program_id(0)`: the longest path of `right` nodes, then the last one's choice."""
    request = tl.program_id(0).to(tl.int64)
    node = tl.arange(0, NODES)
    row = request * nodes + node
    up = tl.where(parent < 0, node, parent)
    right = (token >= 0) & ((node == 0) | ((parent >= 0) & right))

    # Sum along each path by pointer doubling. A wrong node counts NODES, which no true depth reaches.
    depth = tl.where(right, (node > 0).to(tl.int32), NODES)
    jump = up
    for level in tl.static_range(DOUBLINGS):
        if (1 << level) < NODES:
            depth += tl.gather(depth, jump, 0)
            jump = tl.gather(jump, jump, 0)
    length, last = first_max(tl.where(depth < NODES, depth + 1, 0))

    # Entry k of the path lies length - 1 - k steps above the last node: climb them bit by bit.
    steps = tl.maximum(length - 1 - node, 0)
    entry = tl.zeros_like(node) + last
    for level in tl.static_range(DOUBLINGS):
        if (1 << level) < NODES:
            entry = tl.where((steps >> level) & 1 == 1, tl.gather(up, entry, 0), entry)
            up = tl.gather(up, up, 0)
    tl.store(path + row, tl.where(node < length, entry, -1), mask=node < nodes)
    following = tl.gather(token, tl.gather(entry, tl.minimum(node + 1, NODES - 1), 0), 0)
    output = tl.where(node + 1 < length, following, tl.gather(choice, entry, 0))
    tl.store(emitted + row, tl.where(node < length, output, -1), mask=node < nodes)
    tl.store(count + request, length)


@jit
def _walk_kernel(
    choices: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    path: tl.tensor,
    emitted: tl.tensor,
    count: tl.tensor,
    nodes: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    node = tl.arange(0, NODES)
    choice = tl.load(choices + tl.program_id(0).to(tl.int64) * nodes + node, mask=node < nodes, other=-1)
    token, parent = load_tree(tokens, parents, nodes, NODES)
    walk(matches(choice, token, parent), choice, token, parent, path, emitted, count, nodes, NODES)
