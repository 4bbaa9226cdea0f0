"""The prompt tokens of one step: which they are, and how they are laid out for the forward pass."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from specloop.core.masks import upload
from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.target import Block

_LEAST_BUCKET_STEP = 64  # tokens; below this a matmul takes no less time


class Prefill(NamedTuple):
    """spans   the positions that the step reads, by row.
    ending  the rows whose prompts they complete.
    """

    spans: Mapping[int, range]
    ending: frozenset[int]

    @classmethod
    def take(cls, unread: Mapping[int, range], room: int, most_rows: int | None = None) -> Self:
        """At most `room` of the rows' unread positions, first come, first served."""
        spans: dict[int, range] = {}
        for row, positions in unread.items():
            if room == 0 or len(spans) == most_rows:
                break
            spans[row] = positions[:room]
            room -= len(spans[row])
        return cls(spans, frozenset(row for row, span in spans.items() if span == unread[row]))

    @property
    def tokens(self) -> int:
        return sum(map(len, self.spans.values()))

    def chunks(self, text: Tensor) -> list[Block]:
        """A block for each chunk of `text` [B, C]. Neighbouring rows with the same span share one."""
        runs: list[tuple[int, int, range, bool]] = []  # first and end row, positions, and whether they end the prompt
        for row, span in self.spans.items():
            ends = row in self.ending
            first = runs.pop()[0] if runs and runs[-1][1:] == (row, span, ends) else row
            runs.append((first, row + 1, span, ends))
        return [
            Block.prompt(text[first:end, span.start : span.stop], row=first, start=span.start, score_last=ends)
            for first, end, span, ends in runs
        ]

    def upload(self, sequences: Sequences) -> Tensor:
        """`PackedPrompts.spans`."""
        spans = [self.spans.get(row, range(0)) for row in range(len(sequences))]
        starts_and_counts = [[span.start for span in spans], [len(span) for span in spans]]
        return upload(torch.tensor(starts_and_counts, dtype=torch.int64), sequences.lengths.device)


NO_PREFILL = Prefill({}, frozenset())


def packed_block(sequences: Sequences, spans: Tensor, size: int) -> Block:
    return Block.of_packed(PackedPrompts.of(sequences, spans, size))


def padded_size(prompt_tokens: int, tree_tokens: int, budget: int) -> int:
    """The size to pad the prompt tokens to, so that their pass fills a bucket. A doubling has four buckets."""
    total = prompt_tokens + tree_tokens
    step = max(1 << (total - 1).bit_length() >> 3, _LEAST_BUCKET_STEP)
    return min(-(-total // step) * step, budget) - tree_tokens


def padded_sizes(tree_tokens: int, budget: int) -> list[int]:
    """Every result of `padded_size`, largest first."""
    counts = range(1, budget - tree_tokens + 1)
    return sorted({padded_size(count, tree_tokens, budget) for count in counts}, reverse=True)
