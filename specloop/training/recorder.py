"""A drafter that proposes nothing and keeps the target's hidden states, so that answers need no second pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters import Drafter
from specloop.target import Target, TargetOutput
from specloop.training.corpus import storage_dtype


class Recorder(Drafter):
    """`recorded` maps each finished request's stream to its taps, each [tokens - 1, H], on the host."""

    def __init__(self, taps: Sequence[int]) -> None:
        self.taps = tuple(taps)
        self.recorded: dict[int, Sequence[Tensor]] = {}

    def attach(self, target: Target, shape: TreeShape) -> None:
        self._sizes, self._dtype = list(map(target.feature_size, self.taps)), storage_dtype(target)

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        size = (len(sequences), sequences.max_length, sum(self._sizes))
        self._features = sequences.tokens.new_zeros(size, dtype=self._dtype)

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        if features is not None:
            self._features[rows, span] = features

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        return DraftTree.from_roots(sequences.roots)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        if output.features is not None:
            rows = torch.arange(len(sequences), device=verdict.count.device)
            self._features[rows, sequences.lengths - verdict.count - 1] = output.features[:, 0].to(self._dtype)

    def end_request(self, sequences: Sequences, row: int) -> None:
        features = self._features[row, : int(sequences.lengths[row]) - 1].to("cpu", copy=True)
        self.recorded[int(sequences.params.stream[row])] = features.split(self._sizes, dim=1) if self.taps else ()
