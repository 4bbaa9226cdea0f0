"""Decoding with, and training, a head that drafts one depth at a time."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from specloop.core.batch import TrainingBatch
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.drafters.heads import RecurrentHead
from specloop.drafters.learned import HeadDrafter
from specloop.drafters.picking import Level, draft_tree
from specloop.drafters.unroll import unroll
from specloop.errors import require_int
from specloop.target import Block, CachedAttention, FlatBlock

R = TypeVar("R", bound=RecurrentHead)
_PASSES = 3


class RecurrentDrafter(HeadDrafter[R]):
    """Its cache keeps committed text only, built from the target's true features; a draft's rows are overwritten.

    `passes` is how many depths training unrolls (3), if one module serves them all.
    """

    capturable = True

    def __init__(self, *, passes: int | None, **options: Any) -> None:
        super().__init__(**options)
        if passes is not None:
            require_int("drafter.passes", passes, 1)
        self._passes = passes

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, passes={self._passes}"

    def loss(self, batch: TrainingBatch) -> Tensor:
        head, losses = self.head, []
        passes = (self._passes or _PASSES) if head.stages == 1 else head.stages
        first = max(0, int(batch.supervised.any(0).int().argmax()) - 1 - passes)  # no earlier row drafts an answer
        for depth, states in enumerate(unroll(head, batch, passes, first), start=1):
            logits = head.logits(states[batch.rows(depth)[:, first:]])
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

    def catch_up(self, sequences: Sequences, missed: int) -> None:
        self._read_backlog(sequences, self._within_limit(sequences), self._backlog.step + missed, root=False)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        head = self._decoder

        def score(level: Level) -> Tensor:
            if level.depth:
                self._read_level(sequences, level)
            else:
                self._read_backlog(sequences, level.wanted, self._backlog.step, root=True)
            return head.logits(self._states[level.depth if head.stages > 1 else 0, : len(sequences), level.nodes])

        return draft_tree(sequences, budget, score, greedy=self._greedy, vocabulary=head.vocabulary)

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
        parents, stages = flat.from_grid(level.tree.parents[:, level.nodes]), self._decoder.stages
        for stage in range(level.depth, stages) if stages > 1 else [0]:
            above = self._states[max(stage - 1, 0)][flat.rows, parents]
            self._states[stage, : len(sequences), level.nodes] = flat.to_grid(self._run(stage, flat, above))

    def _run(self, stage: int, flat: FlatBlock, states: Tensor) -> Tensor:
        """[t, H] -> [t, H]"""
        head, attend = self._decoder, CachedAttention(self._caches[stage], [flat])
        return head(flat.tokens[None], states[None], flat.positions[None], attend, stage)[0]
