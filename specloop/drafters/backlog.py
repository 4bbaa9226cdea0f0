"""The target's features, kept from the step that computes them until a head reads them."""

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import TreeShape
from specloop.core.verdict import Verdict
from specloop_kernels.ring import store_path

# A head that is not drafting reads the text once in this many steps, which costs about as much as one draft level.
STEPS = 32


class Backlog:
    """A ring for each row, indexed by position. `step` is the most positions that one step adds."""

    def __init__(self, sequences: Sequences, shape: TreeShape, *, width: int, dtype: torch.dtype) -> None:
        self.step = shape.depth + 1
        self.size = self.step + STEPS
        # One more entry takes the writes of padding.
        self._features = sequences.tokens.new_zeros((len(sequences), self.size + 1, width), dtype=dtype)

    def clear(self, row: int) -> None:
        self._features[row] = 0

    def add(self, sequences: Sequences, features: Tensor, verdict: Verdict) -> None:
        """Keep the features [b, N, width] of a committed step's path."""
        ring, path = self._features[: len(sequences)], (verdict.path, verdict.count, sequences.lengths)
        store_path(ring, features, *path, most=self.step, backend=sequences.kernels)

    def at(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Two tensors that broadcast to [...] -> [..., width]. A position that was not added holds stale values."""
        return self._features[rows, positions % self.size]

    def entry(self, rows: slice, position: int) -> Tensor:
        """[rows, width], to read or write."""
        return self._features[rows, position % self.size]
