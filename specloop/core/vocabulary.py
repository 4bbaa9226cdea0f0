"""The subset of the target's tokens that a draft head predicts."""

from typing import Self

import torch
from torch import Tensor

from specloop.errors import SpecloopError


class DraftVocabulary:
    """A drafter's reduced vocabulary, in which draft id i is target id `ids[i]`.

    Checkpoints store the map as offsets: `ids[i] = i + d2t[i]`.
    """

    def __init__(self, d2t: Tensor, target_size: int) -> None:
        if d2t.ndim != 1 or not len(d2t) or d2t.is_floating_point() or d2t.dtype == torch.bool:
            raise SpecloopError(f"d2t must be a list of integers, got {d2t.dtype} of shape {list(d2t.shape)}")
        self.d2t, self.target_size = d2t.long(), target_size
        self.ids = self.d2t + torch.arange(len(d2t), device=d2t.device)
        if d2t.is_meta:  # it has no values to check
            return
        if len(outside := self.ids[(self.ids < 0) | (self.ids >= target_size)]):
            raise SpecloopError(
                f"d2t maps a draft id to {int(outside[0])}, outside the vocabulary (0 to {target_size - 1}); "
                "it must hold offsets, not ids"
            )
        if len(self.ids.unique()) < len(self.ids):
            raise SpecloopError("d2t maps two draft ids to one target id")

    @classmethod
    def of(cls, kept_ids: Tensor, target_size: int) -> Self:
        """The vocabulary that keeps these target ids."""
        return cls(kept_ids.sort().values - torch.arange(len(kept_ids), device=kept_ids.device), target_size)

    @classmethod
    def spread(cls, size: int, target_size: int) -> Self | None:
        """A vocabulary of evenly spaced ids, for random weights. None if it would hold every id."""
        return cls.of(torch.arange(size) * target_size // size, target_size) if size < target_size else None

    @classmethod
    def commonest(cls, counts: Tensor, size: int) -> Self:
        """The vocabulary of the `size` most frequent tokens.

        Ties go to the lower id, which in a BPE vocabulary is the commoner token.
        """
        return cls.of(counts.argsort(descending=True, stable=True)[:size], len(counts))

    @property
    def t2d(self) -> Tensor:
        """[V] bool: the target ids that are kept."""
        return self.ids.new_zeros(self.target_size, dtype=torch.bool).index_fill_(0, self.ids, True)

    def __len__(self) -> int:
        return len(self.ids)
