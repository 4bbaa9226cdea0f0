"""Keeping a malformed draft from the target, and a malformed verdict from the text, without a read on the host."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop_kernels.screening import find_flaws, screen_tree


class Screened(NamedTuple):
    """A tree that is safe to score, with its `DraftTree.ancestry`.

    flaw   [B]: each row's first node that breaks a tree's rules, or -1.
    draft  the drafter's own tree, which the host is shown for a flawed row.
    """

    tree: DraftTree
    depths: Tensor
    visible: Tensor
    flaw: Tensor
    draft: DraftTree

    @classmethod
    def of_roots(cls, roots: Tensor) -> Self:
        tree = DraftTree.from_roots(roots)
        depths = torch.zeros_like(tree.tokens)
        return cls(tree, depths, (depths == 0)[..., None], tree.parents[:, 0], tree)

    def rooted_at(self, roots: Tensor) -> "Screened":
        """`of_roots` without a launch, from its result for at least as many other roots."""
        parts = self.tree.parents, self.depths, self.visible, self.flaw
        parents, depths, visible, flaw = (
            parts if roots.shape == self.flaw.shape else (part[: len(roots)] for part in parts)
        )
        tree = DraftTree(roots.view(-1, 1), parents)
        return Screened(tree, depths, visible, flaw, tree)


def screen(draft: DraftTree, roots: Tensor, depth: Tensor, vocab_size: int, backend: str) -> Screened:
    """Drop the drafts of idle and flawed rows, and the nodes that are deeper than each row's `depth`."""
    tokens, parents, depths, visible, flaw = screen_tree(
        draft.tokens, draft.parents, roots, depth, vocab_size, covered=_covered(draft, vocab_size), backend=backend
    )
    return Screened(DraftTree(tokens, parents, draft.proposal), depths, visible, flaw, draft)


def check_layout(tree: object, roots: Tensor, vocab_size: int, drafter: str) -> DraftTree:
    """What can be checked without a value."""
    if not isinstance(tree, DraftTree):
        raise SpecloopError(f"drafter {drafter} returned {type(tree).__name__}, not a DraftTree")
    for name, part in (("tokens", tree.tokens), ("parents", tree.parents)):
        if not isinstance(part, Tensor) or part.dtype != torch.int64 or part.device != roots.device:
            raise SpecloopError(f"drafter {drafter} must return its tree's {name} as an int64 tensor on {roots.device}")
        if (
            part.ndim != 2
            or part.shape != (roots.shape[0], tree.tokens.shape[-1])
            or not 1 <= part.shape[1] <= MAX_NODES
        ):
            raise SpecloopError(
                f"drafter {drafter} returned {name} of shape {list(part.shape)}; tokens and parents must both be "
                f"[{len(roots)}, N], a row for each slot, with N from 1 to {MAX_NODES}"
            )
    if (proposal := tree.proposal) is not None:
        size = vocab_size if proposal.d2t is None else len(proposal.d2t)
        shape = list(proposal.logits.shape)
        fits = shape[-1] <= size if proposal.d2t is None else shape[-1] == size
        if len(shape) != 3 or shape[0] != len(roots) or shape[1] > tree.tokens.shape[1] or not fits:
            raise SpecloopError(
                f"drafter {drafter} returned proposal logits of shape {shape}; expected {[*tree.tokens.shape, size]}"
            )
    return tree


def _find_flaws(tree: DraftTree, roots: Tensor, vocab_size: int) -> Tensor:
    """[B, N] bool: the nodes that break a tree's rules. Idle rows have none."""
    return find_flaws(tree.tokens, tree.parents, roots, vocab_size, _covered(tree, vocab_size))


def _covered(tree: DraftTree, vocab_size: int) -> Tensor | None:
    return None if tree.proposal is None else tree.proposal.covers(tree.tokens, tree.parents, vocab_size)


def describe_flaw(
    tokens: list[int], parents: list[int], row: int, node: int, vocab_size: int, drafter: str
) -> SpecloopError:
    token, parent = tokens[node], parents[node]
    if node == 0:
        flaw = f"token {token} with parent {parent} as the root, which must be `sequences.roots` with parent -1"
    elif not EMPTY <= token < vocab_size:
        flaw = f"token id {token}, outside the vocabulary (0 to {vocab_size - 1})"
    elif token != EMPTY and 0 <= parent < node and tokens[parent] != EMPTY:
        flaw = f"token {token} with parent {parent}, which its proposal logits do not cover"
    else:
        flaw = f"token {token} with parent {parent}; a parent is an earlier, non-empty node, or -1 for an empty slot"
    return SpecloopError(f"drafter {drafter} returned {flaw} (row {row}, node {node})")


def check_verdict(result: object, tree: DraftTree, vocab_size: int, verifier: str, static: bool) -> Verdict:
    """Where values may not be read, a row with an impossible verdict fails its request instead."""
    rows, nodes = shape = tree.tokens.shape
    parts = result if isinstance(result, tuple | list) else ()
    found = [(part.shape, part.dtype) if isinstance(part, Tensor) else None for part in parts]
    if found != [(size, torch.int64) for size in (shape, shape, (rows,))]:
        raise SpecloopError(
            f"verifier {verifier} must return (path, emitted, count) as int64 tensors of shapes [{rows}, {nodes}], "
            f"[{rows}, {nodes}] and [{rows}]"
        )
    path, emitted, count = parts
    first, live = torch.arange(nodes, device=path.device) == 0, tree.live[:, 0]
    sound = ((path != EMPTY).sum(1) == count) & ((count > 0) == live)
    sound &= ((path >= EMPTY) & (path < nodes) & (emitted >= EMPTY) & (emitted < vocab_size)).all(1)
    if not static and len(unsound := (live & ~sound).nonzero()):
        row = int(unsound[0])
        raise SpecloopError(
            f"verifier {verifier} returned path {path[row].tolist()}, emitted {emitted[row].tolist()} and count "
            f"{int(count[row])}; the path starts at node 0, count is its length, and each of its nodes emits one token "
            f"id from 0 to {vocab_size - 1}"
        )
    if not static and sound.all():
        return Verdict(path, emitted, count)
    return Verdict(
        torch.where(sound[:, None], path, torch.where(first & live[:, None], 0, EMPTY)),
        torch.where(sound[:, None], emitted, EMPTY),
        torch.where(sound, count, live.long()),
    )
