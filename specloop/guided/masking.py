"""Masking each tree node by the grammar state of its own path."""

from collections.abc import Mapping

import torch
from torch import Tensor

from specloop.core.tree import EMPTY, DraftTree
from specloop.guided.state import GrammarState


def mask_logits(
    roots: Mapping[int, GrammarState],
    vocab_size: int,
    logits: Tensor,
    tree: DraftTree,
    nodes: slice = slice(None),
    d2t: Tensor | None = None,
) -> Tensor:
    """The logits [B, nodes, Vq] after these nodes of `tree`, with -inf for what is forbidden. It reads the tree.

    `roots` holds the state after each guided row's root. Column i is target id i + d2t[i], or i without `d2t`.
    A node that follows a forbidden token or an EOS is left as it is: the former has p = 0 at its parent, and the
    commit cuts at the latter. Removing such nodes from a sampled tree instead would bias rejection sampling.
    """
    rows, count, size = logits.shape
    width = (max(vocab_size, size) + 7) // 8
    packed = bytearray(b"\xff") * (rows * count * width)
    tokens, parents = tree.tokens.tolist(), tree.parents.tolist()
    for row, root in roots.items():
        for index, node in enumerate(range(len(tokens[row]))[nodes], start=row * count):
            if state := _state_at(node, root, tokens[row], parents[row]):
                packed[index * width : (index + 1) * width] = state.allowed.to_bytes(width, "little")

    octets = torch.frombuffer(packed, dtype=torch.uint8).to(logits.device).view(rows, count, width, 1)
    forbidden = (octets & (1 << torch.arange(8, dtype=torch.uint8, device=logits.device)) == 0).flatten(2)
    columns = slice(size) if d2t is None else torch.arange(size, device=logits.device) + d2t
    return logits.masked_fill(forbidden[:, :, columns], -torch.inf)


def _state_at(node: int, root: GrammarState, tokens: list[int], parents: list[int]) -> GrammarState | None:
    if tokens[node] == EMPTY:
        return None
    if node == 0:
        return root
    above = _state_at(parents[node], root, tokens, parents)
    return above and above.after(tokens[node])
