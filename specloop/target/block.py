"""The unit of work in a forward pass: a prefill chunk, or a batch of trees."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from specloop.core.masks import integers
from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.tree import EMPTY, DraftTree
from specloop_kernels.bookkeeping.text import uncached_text

# With static shapes the attended context grows in steps of this many positions.
CONTEXT_BUCKET = 128


@dataclass(frozen=True)
class Block:
    """New tokens for b consecutive cache slots. They are the last n of m nodes that follow each slot's cached text.

    tokens    [b, n] int64; -1 is skipped.
    starts    [b] int64: the length of the cached text, and so the cache entry of node 0.
    depths    [b, m] int64: a node's position is `starts` plus its depth.
    visible   [b, n, m] bool: the nodes that each new token sees, besides all of the text.
    context   an upper bound on `starts` + m when shapes must be static; None lets the target read and trim.
    scored    [b, s] int64: the new tokens whose logits are wanted. None means all.
    first_row the slot of row 0.
    is_prompt whether it is a prefill chunk: causal text with no skipped token, whose rows all end at `context`.
    backend   "triton" lays it out in one launch, if shapes are static.
    packed    if it is a prefill of several slots in one padded row: where each slot's chunk lies.

    A recurrent state cannot go back, so it must be told what is committed:

    is_text       whether the tokens are committed as they are read. Otherwise they wait for `keep_path`.
    root_is_text  whether node 0 was read as text, before this level of its tree.
    """

    tokens: Tensor
    starts: Tensor
    depths: Tensor
    visible: Tensor
    context: int | None = None
    scored: Tensor | None = None
    first_row: int = 0
    is_prompt: bool = False
    backend: str = "torch"
    is_text: bool = False
    root_is_text: bool = False
    packed: PackedPrompts | None = None

    @classmethod
    def text(
        cls,
        tokens: Tensor,
        starts: Tensor,
        *,
        context: int | None = None,
        scored: Tensor | None = None,
        first_row: int = 0,
    ) -> Self:
        """Ordinary causal text."""
        rows, count = tokens.shape
        order = torch.arange(count, device=tokens.device)
        visible = (order[:, None] >= order).expand(rows, count, count)
        return cls(tokens, starts, order.expand(rows, count), visible, context, scored, first_row, is_text=True)

    @classmethod
    def prompt(cls, tokens: Tensor, *, row: int, start: int, score_last: bool) -> Self:
        """Tokens [b, n] of the prompts in the slots from `row` on, from position `start` on."""
        rows, count = tokens.shape
        scored = tokens.new_full((rows, int(score_last)), count - 1)
        text = cls.text(tokens, tokens.new_full((rows,), start), context=start + count, scored=scored, first_row=row)
        return replace(text, is_prompt=True)

    @classmethod
    def of_packed(cls, prompts: PackedPrompts) -> Self:
        """One row of T tokens, scored at each slot's last. `packed` stands in for `starts` and `visible`."""
        tokens, positions = prompts.tokens[None], prompts.positions[None]
        starts, visible = tokens.new_zeros(1), tokens.new_empty(*tokens.shape, 0, dtype=torch.bool)
        size, scored = tokens.shape[1], prompts.last[None]
        return cls(tokens, starts, positions, visible, size, scored, is_prompt=True, is_text=True, packed=prompts)

    @classmethod
    def after(
        cls,
        sequences: Sequences,
        tokens: Tensor,
        starts: Tensor,
        depths: Tensor,
        visible: Tensor,
        scored: Tensor | None = None,
        *,
        is_text: bool = False,
        root_is_text: bool = False,
    ) -> Self:
        """A block for every row of `sequences`, with the context and the back end that they call for."""
        context = cls.context_for(sequences, depths.shape[1])
        layout = tokens, starts, depths, visible, context, scored, sequences.first_row
        return cls(*layout, backend=sequences.backend, is_text=is_text, root_is_text=root_is_text)

    @classmethod
    def level(
        cls, sequences: Sequences, tree: DraftTree, nodes: slice, wanted: Tensor, *, root_is_text: bool = False
    ) -> Self:
        """The last nodes of a growing tree, whose earlier nodes are cached, for the rows that are `wanted` [B]."""
        depths, visible = tree.ancestry(sequences.backend)
        tokens = tree.tokens[:, nodes]
        if sequences.static or not all(wanted.tolist()):
            tokens = tokens.masked_fill(~wanted[:, None], EMPTY)
        if sequences.static:
            starts = sequences.lengths - 1
        else:  # after a pass has emptied the CPU's caches, torch's arithmetic takes longer than this
            starts = integers([length - 1 for length in sequences.lengths.tolist()], tokens)
        return cls.after(sequences, tokens, starts, depths, visible[:, nodes], root_is_text=root_is_text)

    @classmethod
    def uncached(cls, sequences: Sequences, cached: Tensor, wanted: Tensor, width: int, *, root: bool = True) -> Self:
        """At most `width` tokens of each wanted row after its first `cached` [B], scored at the newest.

        `cached` advances past them, in place.
        """
        text = sequences.tokens, sequences.lengths
        parts = uncached_text(*text, cached, wanted, width=width, root=root, backend=sequences.backend)
        return cls.after(sequences, *parts, is_text=True)

    @staticmethod
    def context_for(sequences: Sequences, nodes: int) -> int | None:
        """The `context` of a block that puts this many nodes after the text of each of `sequences`."""
        if not sequences.static:
            return None
        if sequences.backend == "triton":  # its attention reads the lengths on the device, so one graph serves them all
            return sequences.max_length + nodes
        return min(-(-sequences.longest // CONTEXT_BUCKET) * CONTEXT_BUCKET, sequences.max_length) + nodes

    def of_rows(self, start: int, stop: int) -> Self:
        """The same block for some of its rows."""
        tensors = {name: getattr(self, name) for name in ("tokens", "starts", "depths", "visible", "scored")}
        cut: dict[str, Any] = {name: tensor[start:stop] for name, tensor in tensors.items() if tensor is not None}
        return replace(self, first_row=self.first_row + start, **cut)

    @property
    def rows(self) -> slice:
        """Its slots."""
        return slice(self.first_row, self.first_row + self.tokens.shape[0])

    @property
    def span(self) -> slice:
        """A prefill chunk's positions."""
        assert self.context is not None
        return slice(self.context - self.tokens.shape[1], self.context)

    @property
    def ends_prompt(self) -> bool:
        """Whether a prefill chunk's last token is scored."""
        return self.scored is not None and self.scored.shape[1] > 0

    @property
    def first_node(self) -> int:
        return self.depths.shape[1] - self.tokens.shape[1]

    @property
    def positions(self) -> Tensor:
        """[b, n]. Skipped tokens get 0, which every position table has."""
        return torch.where(self.tokens == EMPTY, 0, self.starts[:, None] + self.depths[:, self.first_node :])
