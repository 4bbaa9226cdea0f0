"""Keeping a malformed draft from the target, and a malformed verdict from the text, without a read on the host."""

from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from specloop.core.shapes import Budget
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop_kernels.bookkeeping.validate import find_flaws, validate_tree


class CheckedDraft(NamedTuple):
    """A tree that is safe to score, with its roots' positions [B] and its `DraftTree.ancestry`.

    flaw      [B]: each row's first node that breaks a tree's rules, or -1.
    proposed  the drafter's own tree, which the host is shown for a flawed row.
    """

    tree: DraftTree
    starts: Tensor
    depths: Tensor
    visible: Tensor
    flaw: Tensor
    proposed: DraftTree

    @classmethod
    def of_roots(cls, roots: Tensor) -> Self:
        """A draft of one node for each row, which `rooted_at` reuses."""
        tree = DraftTree.from_roots(roots)
        depths = torch.zeros_like(tree.tokens)
        return cls(tree, depths[:, 0], depths, (depths == 0)[..., None], tree.parents[:, 0], tree)

    def rooted_at(self, roots: Tensor, starts: Tensor) -> "CheckedDraft":
        """The trees of one node, without a launch, from `of_roots` for at least as many rows."""
        some = self.of_rows(0, roots.shape[0])
        tree = DraftTree(roots.view(-1, 1), some.tree.parents)
        return CheckedDraft(tree, starts, some.depths, some.visible, some.flaw, tree)

    def of_rows(self, start: int, stop: int) -> "CheckedDraft":
        if stop - start == self.flaw.shape[0]:
            return self
        rows, proposal = slice(start, stop), self.tree.proposal
        tree = DraftTree(self.tree.tokens[rows], self.tree.parents[rows], proposal and proposal.of_rows(start, stop))
        proposed = DraftTree(self.proposed.tokens[rows], self.proposed.parents[rows])
        return CheckedDraft(tree, self.starts[rows], self.depths[rows], self.visible[rows], self.flaw[rows], proposed)


def check_draft(
    draft: DraftTree, roots: Tensor, starts: Tensor, budget: Budget, vocab_size: int, backend: str
) -> CheckedDraft:
    """Drop the drafts of idle and flawed rows, and the nodes that are past each row's budget."""
    validate = partial(validate_tree, roots=roots, room=budget.depth, vocab_size=vocab_size, backend=backend)
    tokens, parents, depths, visible, flaw = validate(draft.tokens, draft.parents, covered=_covered(draft, vocab_size))
    if budget.nodes is not None:  # parents come first, so any first nodes are a tree
        tree = DraftTree(tokens, parents)
        tree = tree.keep(tree.live.cumsum(1) <= budget.nodes[:, None])
        tokens, parents, depths, visible, _ = validate(tree.tokens, tree.parents)
    return CheckedDraft(
        DraftTree(tokens, parents, draft.proposal, draft.confidence), starts, depths, visible, flaw, draft
    )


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
    if (own := tree.confidence) is not None and not (
        isinstance(own, Tensor)
        and own.is_floating_point()
        and (own.shape, own.device) == (tree.tokens.shape, roots.device)
    ):
        raise SpecloopError(f"drafter {drafter} must give its confidence as floats of shape {list(tree.tokens.shape)}")
    if (proposal := tree.proposal) is not None:
        size = vocab_size if proposal.d2t is None else len(proposal.d2t)
        shape = list(proposal.logits.shape)
        fits = shape[-1] <= size if proposal.d2t is None else shape[-1] == size
        if len(shape) != 3 or shape[0] != len(roots) or shape[1] > tree.tokens.shape[1] or not fits:
            raise SpecloopError(
                f"drafter {drafter} returned proposal logits of shape {shape}; expected {[*tree.tokens.shape, size]}"
            )
    return tree


def flawed_nodes(tree: DraftTree, roots: Tensor, vocab_size: int) -> Tensor:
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
