"""Keeping a malformed draft away from the target, without reading it on the host."""

import torch
from torch import Tensor

from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.errors import SpecloopError


def check_layout(tree: object, roots: Tensor, vocab_size: int, drafter: str) -> DraftTree:
    """What can be checked without a value."""
    if not isinstance(tree, DraftTree):
        raise SpecloopError(f"drafter {drafter} returned {type(tree).__name__}, not a DraftTree")
    for name, part in (("tokens", tree.tokens), ("parents", tree.parents)):
        if not isinstance(part, Tensor) or part.dtype != torch.int64 or part.device != roots.device:
            raise SpecloopError(f"drafter {drafter} must return its tree's {name} as an int64 tensor on {roots.device}")
        if part.ndim != 2 or part.shape != (len(roots), tree.tokens.shape[-1]) or not 1 <= part.shape[1] <= MAX_NODES:
            raise SpecloopError(
                f"drafter {drafter} returned {name} of shape {list(part.shape)}; tokens and parents must both be "
                f"[{len(roots)}, N], a row for each slot, with N from 1 to {MAX_NODES}"
            )
    if (proposal := tree.proposal) is not None:
        size = vocab_size if proposal.d2t is None else len(proposal.d2t)
        shape = list(proposal.logits.shape)
        if len(shape) != 3 or shape[0] != len(roots) or shape[1] > tree.tokens.shape[1] or shape[2] > size:
            raise SpecloopError(
                f"drafter {drafter} returned proposal logits of shape {shape}; expected {[*tree.tokens.shape, size]}"
            )
    return tree


def find_flaws(tree: DraftTree, roots: Tensor, vocab_size: int) -> Tensor:
    """[B, N] bool: the nodes that break a tree's rules. Idle rows have none."""
    nodes = torch.arange(tree.tokens.shape[1], device=roots.device)
    has_parent = (
        (tree.parents >= 0) & (tree.parents < nodes) & tree.live.gather(1, tree.parents.clamp(0, len(nodes) - 1))
    )
    sound = torch.where(tree.live, has_parent & (tree.tokens >= 0) & (tree.tokens < vocab_size), tree.parents == EMPTY)
    sound = torch.where(nodes == 0, (tree.tokens == roots[:, None]) & (tree.parents == EMPTY), sound)
    return ~sound & (roots != EMPTY)[:, None]


def describe_flaw(tree: DraftTree, flaws: Tensor, vocab_size: int, drafter: str) -> SpecloopError:
    row, node = flaws.nonzero()[0].tolist()
    token, parent = int(tree.tokens[row, node]), int(tree.parents[row, node])
    if node == 0:
        flaw = f"token {token} with parent {parent} as the root, which must be `sequences.roots` with parent -1"
    elif not EMPTY <= token < vocab_size:
        flaw = f"token id {token}, outside the vocabulary (0 to {vocab_size - 1})"
    else:
        flaw = f"token {token} with parent {parent}; a parent is an earlier, non-empty node, or -1 for an empty slot"
    return SpecloopError(f"drafter {drafter} returned {flaw} (row {row}, node {node})")
