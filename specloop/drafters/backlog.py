"""The target's features, kept from the step that computes them until a head reads them."""

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import TreeShape
from specloop.core.tree import EMPTY
from specloop.core.verdict import Verdict

# A head that is not drafting reads the text once in this many steps, which costs about as much as one draft level.
STEPS = 32


class Backlog:
    """A ring for each row, indexed by position. `step` is the most positions that one step adds."""

    def __init__(self, sequences: Sequences, shape: TreeShape, *, width: int, dtype: torch.dtype) -> None:
        self.step = shape.depth + 1
        self.size = self.step + STEPS
        # One more entry takes the writes of padding.
        self._features = sequences.tokens.new_zeros((len(sequences), self.size + 1, width), dtype=dtype)
        self._rows = torch.arange(len(sequences), device=self._features.device)[:, None]

    def clear(self, row: int) -> None:
        self._features[row] = 0

    def add(self, sequences: Sequences, features: Tensor, verdict: Verdict) -> None:
        """Keep the features [b, N, width] of a committed step's path."""
        path, rows = verdict.path[:, : self.step], self._rows[: len(sequences)]
        positions = (sequences.lengths - verdict.count - 1)[:, None] + torch.arange(path.shape[1], device=path.device)
        self._features[rows, torch.where(path == EMPTY, self.size, positions % self.size)] = features[rows, path]

    def at(self, first: Tensor, count: int) -> Tensor:
        """[b] -> [b, count, width], from those positions on. Any that has not been added holds stale values."""
        positions = first[:, None] + torch.arange(count, device=first.device)
        return self._features[self._rows[: len(first)], positions % self.size]

    def entry(self, rows: slice, position: int) -> Tensor:
        """[rows, width], to read or write."""
        return self._features[rows, position % self.size]
