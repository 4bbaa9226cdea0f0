"""The most that a lossless rule can accept from a chain, and the law of the drafts that it is computed from."""

import numpy as np
import torch

from specloop.audit.law import Table
from specloop.audit.models import VOCAB_SIZE
from specloop.core.sequences import Sequences
from specloop.core.tree import DraftTree
from specloop.verifiers.probabilities import draft_probabilities


def chain_optimum(target: list[Table], draft: list[Table]) -> float:
    """The most tokens that a step can emit on average, if the text up to its end must have the target's law.

    Let a(x) be the chance that a step accepts a draft that begins with x. It is at most q(x), the chance of drafting x.
    A step that accepts x emits one more token t, which must follow p, so a(xt) is at most a(x) p(t | x). Taking the
    smaller bound at every x gives the optimum, and block verification attains it.

    Both lists are next-token tables. The step follows the first token, so the draft's begin with two axes.
    """
    accepted = drafted = target[0]
    emitted = 1.0
    for p, q in zip(target[1:], draft, strict=False):
        drafted = drafted[..., None] * q
        accepted = np.minimum(drafted, accepted[..., None] * p)
        emitted += accepted.sum()
    return float(emitted)


class FirstBranches:
    """The law of the first branch of each request's first draft, taken from the run so that it suits any drafter.

    Each draft adds the q that it was drawn from, so the law is exact wherever the drafter states its q or is certain.
    """

    def __init__(self, depth: int) -> None:
        shapes = [[VOCAB_SIZE] * (level + 1) for level in range(depth)]
        self._visits = [np.zeros(shape) for shape in shapes]
        self._mass = [np.zeros([*shape, VOCAB_SIZE]) for shape in shapes]

    def add(self, tree: DraftTree, sequences: Sequences) -> None:
        first = tree.live[:, 0] & (sequences.lengths == sequences.prompt_lengths + 1)
        if not first.any():
            return
        q = draft_probabilities(tree, sequences, VOCAB_SIZE, torch.float64).cpu().numpy()
        tokens, parents = tree.tokens.cpu().numpy(), tree.parents.cpu().numpy()
        rows = first.cpu().numpy().nonzero()[0]
        nodes, texts = np.zeros_like(rows), tokens[rows, :1]
        for visits, mass in zip(self._visits, self._mass, strict=True):
            np.add.at(visits, tuple(texts.T), 1)
            children = parents[rows] == nodes[:, None]
            rows, nodes, texts = (part[children.any(1)] for part in (rows, children.argmax(1), texts))
            np.add.at(mass, tuple(texts.T), q[rows, nodes])
            texts = np.column_stack([texts, tokens[rows, nodes]])

    def tables(self) -> list[Table]:
        return [mass / visits.clip(min=1)[..., None] for visits, mass in zip(self._visits, self._mass, strict=True)]
