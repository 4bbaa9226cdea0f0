"""Acceptance that is set, not earned: a head with dummy weights guesses nothing right."""

import torch
from torch import Tensor

from specloop import DraftTree, Match, Sequences, Verdict
from specloop.core.tree import EMPTY


class SyntheticAcceptance(Match):
    """Does all of `Match`'s work, and then accepts the first `accepted` draft tokens of a chain, right or not.

    So a step costs what a real one does, and the text means nothing.
    """

    lossless = identical = False
    capturable = True

    def __init__(self, accepted: int) -> None:
        super().__init__()
        self.accepted = accepted

    def __call__(self, logits: Tensor, tree: DraftTree, sequences: Sequences, depths: Tensor) -> Verdict:
        choice = super().__call__(logits, tree, sequences, depths).emitted[:, :1]
        kept = tree.live & (depths <= self.accepted)
        count = kept.sum(1)
        emitted = torch.where(depths == count[:, None] - 1, choice, tree.tokens.roll(-1, dims=1))
        return Verdict(depths.where(kept, EMPTY), emitted.where(kept, EMPTY), count)
