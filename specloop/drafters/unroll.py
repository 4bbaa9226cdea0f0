"""Running a head over whole texts as it would run while drafting: Eagle3's training-time test, and DFlash's blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from specloop.core.batch import TrainingBatch
from specloop.drafters.heads import DFlashHead, RecurrentHead
from specloop.target.attention import without_cudnn

KeysAndValues = tuple[Tensor, Tensor]


class _Attention:
    """Serves the layers in turn. Each attends to its `earlier` keys and then its own, and `seen` keeps both."""

    def __init__(self, masks: Sequence[Tensor], earlier: Sequence[KeysAndValues]) -> None:
        self._masks, self._earlier = masks, earlier
        self.seen: list[KeysAndValues] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, _: None, *, scaling: float, **_rest: Any) -> Tensor:
        layer = len(self.seen)
        if self._earlier:
            key, value = (torch.cat(pair, dim=2) for pair in zip(self._earlier[layer], (key, value), strict=True))
        self.seen.append((key, value))
        # Repeated, because with a mask a GPU serves grouped heads only by its slowest kernel.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        with without_cudnn(query):
            return scaled_dot_product_attention(query, key, value, self._masks[layer], scale=scaling).transpose(1, 2)


def unroll(head: RecurrentHead, batch: TrainingBatch, passes: int, first: int = 0) -> Iterator[Tensor]:
    """For each depth from 1, the states [B, T - first, H] from which the rows from `first` on draft it.

    A row's earlier drafts are taken to be right. A module for each depth attends causally to its own rows. A reused
    module attends to the first pass, which stands for committed text, and to the same row of each later pass, which
    stands for its ancestors in the draft; so those passes can leave out the rows before `first`.
    """
    length, reused = batch.tokens.shape[1], head.stages == 1
    text = torch.arange(length, device=batch.tokens.device)
    states = head.fuse(batch.features)
    earlier: list[KeysAndValues] = []
    for index in range(passes):
        stage, rows = (0, text[first:]) if reused and index else (index, text)
        positions, related = rows + index + 1, rows[:, None] >= text
        key_positions = positions
        if reused:
            related = torch.cat([related, *[rows[:, None] == rows] * index], dim=1)
            key_positions = torch.cat([text + 1, *(rows + later + 2 for later in range(index))])
        masks = [related & span.allows(positions[:, None], key_positions) for span in head.spans(stage)]
        attend = _Attention(masks, earlier)
        states = head(batch.ahead(index + 1)[:, -len(rows) :], states[:, -len(rows) :], positions[None], attend, stage)
        earlier = attend.seen if reused else []
        yield states[:, first - length :]


def fill_blocks(head: DFlashHead, batch: TrainingBatch, rows: Tensor) -> Tensor:
    """The states [B, A, depth, H] of the blocks that `rows` [B, A] would draft, all in one pass."""
    text = torch.arange(batch.tokens.shape[1], device=rows.device)
    positions = (rows[..., None] + 1 + torch.arange(head.block_size, device=rows.device)).flatten(1)
    block = torch.arange(positions.shape[1], device=rows.device) // head.block_size
    own_block = (block[:, None] == block).expand(len(rows), -1, -1)
    related = torch.cat([text <= rows[:, block, None], own_block], dim=2)
    key_positions = torch.cat([text.expand(len(rows), -1), positions], dim=1)
    masks = [(related & span.allows(positions[..., None], key_positions[:, None]))[:, None] for span in head.spans()]
    attend = _Attention(masks, list(head.context(batch.features, text[None])))
    states = head(head.blocks(batch.ahead(1).gather(1, rows)).flatten(1), positions, attend)
    return states.unflatten(1, (-1, head.block_size))[:, :, -head.depth :]
