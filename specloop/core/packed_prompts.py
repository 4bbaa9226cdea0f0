"""A step's prefill as a CUDA graph can hold it: a fixed number of tokens, whose layout is on the device."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY


class PackedPrompts(NamedTuple):
    """One step's prefill chunks, laid end to end in row order and padded to T tokens.

    Each of the B rows has at most one chunk.

    spans      [2, B]: the first position of each row's chunk, and its count of tokens, which is 0 for most rows.
    bounds     [B + 1]: row b has the tokens from bounds[b] to bounds[b + 1] - 1. The padding follows.
    tokens     [T]; the padding is -1.
    rows       [T]: each token's row. The padding has the last.
    positions  [T]; the padding has 0.
    """

    spans: Tensor
    bounds: Tensor
    tokens: Tensor
    rows: Tensor
    positions: Tensor

    @classmethod
    def of(cls, sequences: Sequences, spans: Tensor, size: int) -> Self:
        """The chunks of `sequences.tokens` that `spans` names, padded to `size` tokens."""
        starts, counts = spans
        bounds = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        order = torch.arange(size, device=spans.device)
        rows = (order[:, None] >= bounds[1:-1]).sum(1)
        live = order < bounds[-1]
        positions = (starts[rows] + order - bounds[rows]) * live
        tokens = sequences.tokens[rows, positions].masked_fill(~live, EMPTY)
        return cls(spans, bounds, tokens, rows, positions)

    @property
    def starts(self) -> Tensor:
        """[B]: the position of each chunk's first token."""
        return self.spans[0]

    @property
    def counts(self) -> Tensor:
        """[B]: each chunk's length."""
        return self.spans[1]

    @property
    def stops(self) -> Tensor:
        """[B]: the position after each chunk."""
        return self.starts + self.counts

    @property
    def present(self) -> Tensor:
        """[B] bool: the rows that have a chunk."""
        return self.counts > 0

    @property
    def last(self) -> Tensor:
        """[B]: the index of each chunk's last token. It is arbitrary for a row without a chunk."""
        return (self.bounds[1:] - 1).clamp(min=0)

    def previous(self, values: Tensor, before: Tensor) -> Tensor:
        """[T, C] -> [T, C]: each token's previous value.

        `before` [B, C] holds the value that precedes each chunk.
        """
        begins_chunk = self.positions == self.starts[self.rows]
        return torch.where(begins_chunk[:, None], before[self.rows], values.roll(1, 0))

    def below(self, limit: int | None) -> Self:
        """A copy whose positions are clamped below `limit`, for a model with no later positions.

        Such a model never drafts for a longer text, so the clamped positions do no harm.
        """
        return self if limit is None else self._replace(positions=self.positions.clamp(max=limit - 1))
