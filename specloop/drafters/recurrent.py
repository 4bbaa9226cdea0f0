"""Decoding with, and training, a head that drafts one depth at a time."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from specloop.core.masks import on_host
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import MAX_NODES, DraftTree
from specloop.drafters.batch import TrainingBatch
from specloop.drafters.caching import CachingDrafter, DrafterCache, NewTokens
from specloop.drafters.head import Attend, Head, Lower, TrainingAttention
from specloop.drafters.learned import HeadDrafter
from specloop.drafters.picking import Level, Scores, draft_tree
from specloop.errors import require_int
from specloop.target import AttentionSpan, KVSpec

_PASSES = 3


class RecurrentHead(Head):
    """A head that drafts one depth at a time.

    The row at position s joins token s with the state of the row before it, and predicts token s + 1. On committed text
    that state comes from the target's features; in a draft, it is the head's own output at the parent.

    stages  1 if one module serves every depth; otherwise depth d has module d, which reads module d - 1's states.
    """

    stages = 1

    def fuse(self, features: Tensor) -> Tensor:
        """Turn the target's concatenated taps into the head's input state."""
        return features

    @abstractmethod
    def spans(self, stage: int) -> list[AttentionSpan]:
        """One for each layer of the stage."""

    @abstractmethod
    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
        """Return the next states, for `logits`. `tokens` and `positions` are [b, t], and `states` is [b, t, H]."""

    def layer_shapes(self) -> list[KVSpec]:
        """The KV spec of each layer in one stage's cache."""
        shapes: list[KVSpec] = []

        def record(query: Tensor, key: Tensor, value: Tensor, _mask: object = None, **_options: Any) -> Tensor:
            shapes.append(KVSpec(key.shape[1], key.shape[3], value.shape[3]))
            return value.new_zeros(1, 1, query.shape[1], value.shape[3])

        zero = self.embed_tokens.weight.new_zeros(1, 1, self.config.hidden_size)
        type(self).forward(self, zero[..., 0].long(), zero, zero[..., 0].long(), record)
        return shapes

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        arguments = "tokens", self.config.hidden_size, "positions", "attend"
        stages = [lower(partial(self.forward, stage=stage), *arguments) for stage in range(self.stages)]

        def forward(tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
            return stages[stage](tokens, states, positions, attend)[0]

        return {**super()._lowered_methods(lower), "forward": forward}


def unroll(head: RecurrentHead, batch: TrainingBatch, passes: int, first: int = 0) -> Iterator[Tensor]:
    """For each depth from 1, the states [B, T - first, H] from which the rows from `first` on draft it.

    A row's earlier drafts are taken to be right. A module for each depth attends causally to its own rows.
    """
    length = batch.tokens.shape[1]
    if head.stages == 1:
        attentions = TrainingAttention.unrolled(batch, head.spans(0), passes, first=first)
    else:
        attentions = _attention_by_stage(head, batch, passes)
    states = head.fuse(batch.features)
    for depth, (positions, attend) in enumerate(attentions, start=1):
        rows, stage = positions.shape[1], 0 if head.stages == 1 else depth - 1
        states = head(batch.ahead(depth)[:, -rows:], states[:, -rows:], positions, attend, stage)
        yield states[:, first - length :]


def first_drafting_row(batch: TrainingBatch, passes: int) -> int:
    """No earlier row of the batch drafts an answer token within `passes` depths."""
    first_answer = int(on_host(batch.supervised).any(0).int().argmax())
    return max(0, first_answer - 1 - passes)


def _attention_by_stage(
    head: RecurrentHead, batch: TrainingBatch, stages: int
) -> Iterator[tuple[Tensor, TrainingAttention]]:
    rows = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    for stage in range(stages):
        positions = rows + stage + 1
        yield positions[None], TrainingAttention.causal(positions, head.spans(stage))


R = TypeVar("R", bound=RecurrentHead)


class RecurrentDrafter(HeadDrafter[R], CachingDrafter):
    """A head drafter that runs one forward pass per tree level, as Eagle3 and MTP do.

    Its cache keeps only committed text, built from the target's true features. A draft's entries are overwritten.
    `passes` is how many draft steps training unrolls, if one module serves them all. Default: 3.
    """

    capturable, observes_packed, remembers = True, True, False
    _allocated = ("cache", "_states")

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
        first = first_drafting_row(batch, passes)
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
        layers = head.layer_shapes()
        networks = [
            [replace(layer, span=span) for layer, span in zip(layers, head.spans(stage), strict=True)]
            for stage in range(head.stages)
        ]
        self.cache = DrafterCache(sequences, shape, target, *networks, taps=self.taps, window=self.window)
        head.reserve(self.cache.positions + MAX_NODES)

    def start_request(self, sequences: Sequences, row: int) -> None:
        super().start_request(sequences, row)
        self._states[:, row].zero_()

    def read(self, new: NewTokens) -> Tensor:
        """Run committed tokens through every stage, and return the last stage's outputs."""
        outputs = self._run(0, new, self._decoder.fuse(new.features))
        for stage in range(1, self._decoder.stages):
            outputs = self._run(stage, new, new.previous(outputs, self._states[stage - 1, :, 0]))
        return outputs

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        head, rows = self._decoder, len(sequences)

        def score(level: Level) -> Scores:
            new = self.cache.level(sequences, level)
            if level.depth:
                # With a module for each depth, the deeper modules read these nodes too: they will attend to them.
                for stage in range(level.depth, head.stages) if head.stages > 1 else [0]:
                    above = new.at_parents(self._states[max(stage - 1, 0)])
                    self._states[stage, :rows, level.nodes] = new.at_nodes(self._run(stage, new, above))
            elif new:
                self._states[-1, :rows, :1] = new.at_nodes(self.read(new))
            states = self._states[level.depth if head.stages > 1 else 0, :rows, level.nodes]
            return Scores(head.logits(states), states=states)

        return draft_tree(sequences, budget, score, greedy=self._greedy, vocabulary=head.vocabulary, stop=self._stop)

    def _run(self, stage: int, new: NewTokens, states: Tensor) -> Tensor:
        """[1, t, H] -> [1, t, H]"""
        return self._decoder(new.tokens, states, new.positions, new.attention(stage), stage)
