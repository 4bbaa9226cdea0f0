"""The target's tapped hidden states of every running request, which the prefix cache shows the drafter again."""

import torch
from torch import Tensor

from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY
from specloop.core.verdict import Verdict
from specloop.target import KVCache, KVSpec
from specloop.target.kv_cache import SPARE_ENTRY


class TapPool(KVCache):
    """A pool of one layer and one head, whose entry at a position is that token's features, [width]."""

    def __init__(self, sequences: Sequences, *, width: int, dtype: torch.dtype) -> None:
        slots, device = len(sequences), sequences.tokens.device
        spec = KVSpec(kv_heads=1, key_size=width, value_size=0)
        super().__init__(
            [spec], slots=slots, max_length=sequences.max_length, margin=0, dtype=dtype, device=device, backend="torch"
        )
        self.most_packed = slots

    def features(self, row: int, span: range) -> Tensor:
        """A copy of one row's features, [1, span, width]. A drafter may keep it."""
        return self.row_entries(row)[0, :, span.start : span.stop].clone()

    def add_chunk(self, rows: slice, span: slice, features: Tensor) -> None:
        """Keep a prefill chunk's features, [rows, span, width]."""
        for row, own in enumerate(features, rows.start):
            self.row_entries(row)[0, 0, span] = own

    def add_packed(self, prompts: PackedPrompts, features: Tensor) -> None:
        """Keep packed prompts' features, [T, width]."""
        self._write(self.offsets[prompts.rows] + prompts.positions, prompts.tokens != EMPTY, features)

    def add_path(self, starts: Tensor, kept: Verdict, features: Tensor, first_row: int) -> None:
        """Keep the features [b, N, width] of the committed nodes of the trees rooted at `starts` [b]."""
        rows, nodes = kept.path.shape
        order = torch.arange(nodes, device=starts.device)
        along_path = features.gather(1, kept.path.clamp(min=0)[:, :, None].expand(-1, -1, features.shape[2]))
        roots = self.offsets[first_row : first_row + rows] + starts
        self._write(roots[:, None] + order, order < kept.count[:, None], along_path.flatten(0, 1))

    def _write(self, entries: Tensor, live: Tensor, features: Tensor) -> None:
        self.store[0, 0].index_copy_(0, entries.where(live, SPARE_ENTRY).flatten(), features.to(self.store.dtype))
