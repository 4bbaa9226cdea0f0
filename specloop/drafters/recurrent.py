"""Decoding with, and training, a head that drafts one depth at a time."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from specloop.core.batch import TrainingBatch
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters.heads import RecurrentHead
from specloop.drafters.learned import HeadDrafter
from specloop.drafters.picking import Level, draft_tree
from specloop.drafters.unroll import unroll
from specloop.errors import require_int
from specloop.target import Block, CachedAttention, KVCache, LayerShape, Layout, TargetOutput

R = TypeVar("R", bound=RecurrentHead)
_PASSES = 3


class RecurrentDrafter(HeadDrafter[R]):
    """Its cache keeps committed text only, built from the target's true features; a draft's rows are overwritten.

    `passes` is how many depths training unrolls (3), if one module serves them all.
    """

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
        head, target, rows = self._decoder, self.target, len(sequences)
        like: dict[str, Any] = dict(dtype=target.dtype, device=target.device)
        width = head.config.hidden_size
        # The states of the tokens before those that the head has yet to read.
        self._pending = torch.zeros(rows, shape.depth + 1, width, **like)
        # Each stage's output at each node of the draft. Between steps, node 0 keeps that of the last token read.
        self._states = torch.zeros(head.stages, rows, shape.scratch_nodes, width, **like)
        self._cached = torch.zeros_like(sequences.lengths)
        layers, positions = self._layer_shapes(), sequences.max_length + shape.scratch_nodes + 1
        self._caches = [KVCache(layers, slots=rows, positions=positions, **like) for _ in range(head.stages)]

    def start_request(self, sequences: Sequences, row: int) -> None:
        self._pending[row], self._states[:, row] = 0, 0  # a failed request may have left NaN
        for cache in self._caches:
            cache.clear(row)

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        assert features is not None
        self._cached[rows] = span.stop
        if self.context_limit is None or span.stop < self.context_limit:
            states = torch.cat([self._pending[rows, :1], self._decoder.fuse(features)], dim=1)
            block = Block.prompt(sequences.tokens[rows, span], row=rows.start, start=span.start, score_last=True)
            self._read_text(block, states[:, :-1], rows)
            self._pending[rows, 0] = states[:, -1]

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        assert output.features is not None
        kept = verdict.path[:, : self._pending.shape[1], None].clamp(min=0)
        self._pending[:, : kept.shape[1]] = self._decoder.fuse(output.features.take_along_dim(kept, dim=1))

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        head = self._decoder

        def score(level: Level) -> Tensor:
            if level.depth:
                self._read_level(sequences, level)
            else:
                block = Block.uncached(sequences, self._cached, level.wanted, self._pending.shape[1])
                self._read_text(block, self._pending, slice(None))
                self._cached += (block.tokens != EMPTY).sum(1)
            return head.logits(self._states[level.depth if head.stages > 1 else 0, :, level.nodes])

        return draft_tree(sequences, budget, score, greedy=self._greedy, vocabulary=head.vocabulary)

    def _read_text(self, block: Block, states: Tensor, rows: slice) -> None:
        """Committed tokens pass through every stage. The last one's outputs are kept as the root's."""
        assert block.scored is not None
        layout = Layout(block)
        for stage, stored in enumerate(self._states[:, rows]):
            outputs = self._run(stage, layout, states)
            states = torch.cat([stored[:, :1], outputs[:, :-1]], dim=1)
            stored[:, :1] = outputs.take_along_dim(block.scored[..., None], dim=1)

    def _read_level(self, sequences: Sequences, level: Level) -> None:
        """With a module for each depth, the deeper modules read these nodes too: they will attend to them."""
        layout = Layout(Block.level(sequences, level.tree, level.nodes, level.wanted))
        parents = level.tree.parents[:, level.nodes, None].clamp(min=0)
        stages = self._decoder.stages
        for stage in range(level.depth, stages) if stages > 1 else [0]:
            above = self._states[max(stage - 1, 0)].take_along_dim(parents, dim=1)
            self._states[stage, :, level.nodes] = self._run(stage, layout, above)

    def _run(self, stage: int, layout: Layout, states: Tensor) -> Tensor:
        head, cache = self._decoder, self._caches[stage]
        cache.reserve(layout.context)
        attend = CachedAttention(cache, head.reaches(stage), [layout])
        outputs = head(layout.tokens[None], layout.from_grid(states)[None], layout.positions[None], attend, stage)
        return layout.to_grid(outputs[0])

    def _layer_shapes(self) -> list[LayerShape]:
        shapes = []

        def record(query: Tensor, key: Tensor, value: Tensor, _mask: None, **_options: Any) -> Tensor:
            shapes.append(LayerShape(key.shape[1], key.shape[3], value.shape[3]))
            return value.new_zeros(1, 1, query.shape[1], value.shape[3])

        zero = self._cached.new_zeros(1, 1)
        self._decoder(zero, self._pending[:1, :1], zero, record)
        return shapes
