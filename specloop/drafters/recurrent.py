"""Decoding with, and training, a head that drafts one depth at a time."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from specloop.core.masks import on_host
from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.drafters.base import overrides_prompt_hooks
from specloop.drafters.batch import TrainingBatch
from specloop.drafters.head import Attend, Head, KeysAndValues, Lower, TrainingAttention
from specloop.drafters.learned import HeadDrafter
from specloop.drafters.picking import Level, Scores, draft_tree
from specloop.errors import require_int
from specloop.target import AttentionSpan, Block, CachedAttention, FlatBlock, KVCache, KVSpec
from specloop.target.survey import ShapeRecorder

_PASSES = 3


class RecurrentHead(Head):
    """A head that drafts one depth at a time.

    The row at position s joins token s with the state of the row before it, and predicts token s + 1. On committed text
    that state comes from the target's features; in a draft, it is the head's own output at the parent.

    stages  1 if one module serves every depth; otherwise depth d has module d, which reads module d - 1's states.
    """

    stages = 1

    def fuse(self, features: Tensor) -> Tensor:
        """The target's taps, side by side -> a state."""
        return features

    @abstractmethod
    def spans(self, stage: int) -> list[AttentionSpan]:
        """One for each layer of the stage."""

    @abstractmethod
    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
        """[b, t], [b, t, H] and [b, t] -> the next states, which `logits` reads."""

    def layer_shapes(self) -> list[KVSpec]:
        """Of one stage's cache."""
        recorder, zero = ShapeRecorder(), self.embed_tokens.weight.new_zeros(1, 1, self.config.hidden_size)
        type(self).forward(self, zero[..., 0].long(), zero, zero[..., 0].long(), recorder)
        return recorder.shapes

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        arguments = "tokens", self.config.hidden_size, "positions", "attend"
        stages = [lower(partial(self.forward, stage=stage), *arguments) for stage in range(self.stages)]

        def forward(tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
            return stages[stage](tokens, states, positions, attend)[0]

        return {**super()._lowered_methods(lower), "forward": forward}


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
        stage = 0 if reused else index
        rows = text[first:] if reused and index else text
        positions = rows + index + 1
        related = rows[:, None] >= text
        key_positions = positions
        if reused:
            same_row = rows[:, None] == rows
            related = torch.cat([related, same_row.repeat(1, index)], dim=1)
            key_positions = torch.cat([text + 1, *(rows + later + 2 for later in range(index))])
        masks = [related & span.allows(positions[:, None], key_positions) for span in head.spans(stage)]
        attend = TrainingAttention(masks, earlier)
        tokens = batch.ahead(index + 1)[:, -len(rows) :]
        states = head(tokens, states[:, -len(rows) :], positions[None], attend, stage)
        earlier = attend.seen if reused else []
        yield states[:, first - length :]


R = TypeVar("R", bound=RecurrentHead)


class RecurrentDrafter(HeadDrafter[R]):
    """Its cache keeps committed text only, built from the target's true features; a draft's rows are overwritten.

    `passes` is how many depths training unrolls (3), if one module serves them all.
    """

    capturable, observes_packed, remembers = True, True, False

    def __init__(self, *, passes: int | None, **options: Any) -> None:
        super().__init__(**options)
        if passes is not None:
            require_int("drafter.passes", passes, 1)
        self._passes = passes

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, passes={self._passes}"

    def loss(self, batch: TrainingBatch) -> Tensor:
        self.widen()
        head, losses = self.head, []
        passes = (self._passes or _PASSES) if head.stages == 1 else head.stages
        first_answer = int(on_host(batch.supervised).any(0).int().argmax())
        first = max(0, first_answer - 1 - passes)  # no earlier row drafts an answer
        for depth, states in enumerate(unroll(head, batch, passes, first), start=1):
            logits = head.logits(batch.select(states, on_host(batch.rows(depth))[:, first:]))
            loss = batch.distil(logits, depth=depth, vocabulary=head.vocabulary)
            losses.append(self._decay ** (depth - 1) * loss)
        return torch.stack(losses).sum()

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        super().allocate(sequences, shape)
        head, target = self._decoder, self.target
        # Each stage's output at each node of the draft. Between steps, node 0 keeps that of the last token read.
        size = (head.stages, len(sequences), shape.scratch_nodes, head.config.hidden_size)
        self._states = torch.zeros(size, dtype=target.dtype, device=target.device)
        for stage in range(head.stages):
            self._add_cache(sequences, head.layer_shapes(), head.spans(stage), shape.scratch_nodes)

    def start_request(self, sequences: Sequences, row: int) -> None:
        super().start_request(sequences, row)
        self._states[:, row].zero_()

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        assert features is not None
        self._cached[rows].fill_(span.stop)
        if self.context_limit is None or span.stop < self.context_limit:
            block = Block.prompt(sequences.tokens[rows, span], row=rows.start, start=span.start, score_last=True)
            before = self._backlog.entry(rows, span.start - 1)[:, None]
            self._read_text(FlatBlock(block), torch.cat([before, features[:, :-1]], dim=1).flatten(0, 1), rows)
            self._backlog.entry(rows, span.stop - 1).copy_(features[:, -1])

    def observe_packed(self, sequences: Sequences, prompts: PackedPrompts, features: Tensor | None) -> None:
        assert features is not None
        torch.where(prompts.present, prompts.stops, self._cached, out=self._cached)
        before = self._backlog.exchange(prompts, features[prompts.last])
        flat = FlatBlock(Block.of_packed(prompts.below(self.context_limit)))
        states = self._decoder.fuse(prompts.previous(features, before)[None])[0]
        for stage in range(self._decoder.stages):
            outputs, stored = self._run(stage, flat, states), self._states[stage, :, 0]
            if stage + 1 < self._decoder.stages:
                states = prompts.previous(outputs, stored)
            stored.copy_(torch.where(prompts.present[:, None], outputs[prompts.last], stored))

    def prompt_pools(self) -> Sequence[KVCache]:
        # A later stage also needs the earlier stage's output at the last token, which no cache holds.
        if self._decoder.stages > 1 or overrides_prompt_hooks(self, RecurrentDrafter):
            return ()
        return self._caches

    def skip_prompt(self, sequences: Sequences, row: int, length: int, features: Tensor | None) -> None:
        assert features is not None
        self._cached[row : row + 1].fill_(length)
        self._backlog.entry(slice(row, row + 1), length - 1).copy_(features)

    def catch_up(self, sequences: Sequences, missed: int) -> None:
        self._read_backlog(sequences, self._within_limit(sequences), self._backlog.step + missed, root=False)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        head = self._decoder

        def score(level: Level) -> Scores:
            if level.depth:
                self._read_level(sequences, level)
            else:
                self._read_backlog(sequences, level.wanted, self._backlog.step, root=True)
            states = self._states[level.depth if head.stages > 1 else 0, : len(sequences), level.nodes]
            return Scores(head.logits(states), states=states)

        return draft_tree(sequences, budget, score, greedy=self._greedy, vocabulary=head.vocabulary, stop=self._stop)

    def _read_backlog(self, sequences: Sequences, wanted: Tensor, width: int, *, root: bool) -> None:
        rows = slice(len(sequences))
        flat = FlatBlock(Block.uncached(sequences, self._cached[rows], wanted, width, root=root))
        if flat.count:
            self._read_text(flat, self._backlog.at(flat.rows, flat.positions - 1), rows)

    def _read_text(self, flat: FlatBlock, features: Tensor, rows: slice) -> None:
        """Committed tokens, each with the features [t, width] of the one before, pass through every stage."""
        stages, states, scored = self._decoder.stages, self._decoder.fuse(features[None])[0], flat.scored_tokens()
        for stage in range(stages):
            outputs, stored = self._run(stage, flat, states), self._states[stage, rows, 0]
            newest = outputs.index_select(0, scored)
            if stage + 1 < stages:  # the next stage starts from the stored state, so an idle row keeps it
                states = flat.from_grid(torch.cat([stored[:, None], flat.to_grid(outputs)[:, :-1]], dim=1))
                newest = torch.where(flat.block.tokens[:, :1] == EMPTY, stored, newest)
            stored.copy_(newest)

    def _read_level(self, sequences: Sequences, level: Level) -> None:
        """With a module for each depth, the deeper modules read these nodes too: they will attend to them."""
        flat = FlatBlock(Block.level(sequences, level.tree, level.nodes, level.wanted))
        parents, stages = level.tree.parents[:, level.nodes], self._decoder.stages
        for stage in range(level.depth, stages) if stages > 1 else [0]:
            above = flat.pick(self._states[max(stage - 1, 0)], parents)
            self._states[stage, : len(sequences), level.nodes] = flat.to_grid(self._run(stage, flat, above))

    def _run(self, stage: int, flat: FlatBlock, states: Tensor) -> Tensor:
        """[t, H] -> [t, H]"""
        head, attend = self._decoder, CachedAttention(self._caches[stage], [flat])
        return head(flat.tokens[None], states[None], flat.positions[None], attend, stage)[0]
