"""Decoding with, training and storing a head that keeps no KV cache of its own."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specloop.core.masks import on_host
from specloop.core.packed_prompts import PackedPrompts
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters.batch import TrainingBatch
from specloop.drafters.checkpoints.engines import ASSISTANT, CHAIN_DEPTH, Serving, assistant_limits
from specloop.drafters.checkpoints.files import Config, Files, Tensors
from specloop.drafters.checkpoints.layouts import building, check_target, stamp
from specloop.drafters.checkpoints.weights import exported, filled, randomised
from specloop.drafters.head import Head, Lower
from specloop.drafters.learned import HeadDrafter, Source
from specloop.drafters.picking import Level, Scores, StopRule, draft_tree
from specloop.drafters.recurrent import first_drafting_row
from specloop.errors import SpecloopError, require_int
from specloop.target import Target, TargetKV, TargetOutput


class CachelessHead(Head):
    """A head with no KV cache: each node's whole state is its token and one vector.

    A tree therefore needs no attention mask.

    The root's vector is the target's taps at the token before it. A child's is its parent's output.
    A subclass is built as `Subclass(stored, target)`, where `stored` is its config.json, and has a `family`.

    target_kv_layers  the target's layers whose keys and values `forward` gets.
    """

    target_kv_layers: tuple[int, ...] = ()

    @abstractmethod
    def forward(self, tokens: Tensor, states: Tensor, target_kv: Mapping[int, TargetKV]) -> tuple[Tensor, Tensor]:
        """Return the hidden states for `logits`, and the states to pass to the children.

        The tokens are [B, N], and the states [B, N, taps * H].
        """

    def target_kv_window(self, layer: int) -> int | None:
        """The most positions that the head attends to in that target layer, including the root's.

        Decoding copies no older keys.
        """
        return None

    def segment(self, index: int, *inputs: Tensor) -> Sequence[Tensor]:
        """Run one part of `forward` that treats each token alone, so that decoding can fuse its ops.

        Its inputs are [B, N, ...].
        """
        raise NotImplementedError

    def segment_inputs(self) -> Sequence[Sequence[str | int]]:
        """For each segment, its inputs: "tokens", or the width of a state."""
        return []

    def scores(self, hidden: Tensor) -> Scores:
        """The scores that decoding drafts from. A head may return only its best candidates."""
        return Scores(self.logits(hidden), states=hidden)

    def loss(self, batch: TrainingBatch, hidden: Tensor, depth: int) -> Tensor:
        """The loss at one depth, from the hidden states [R, H] at `batch.rows(depth)`."""
        return batch.distil(self.logits(hidden), depth=depth, vocabulary=self.vocabulary)

    def from_layout(self, tensors: Tensors) -> Tensors:
        """A checkpoint's tensors, under the names of this head's `state_dict`."""
        return tensors

    @abstractmethod
    def to_layout(self, tensors: Tensors, target: Target) -> tuple[Config, Tensors]:
        """The head's config.json and tensors, as its checkpoint stores them.

        `tensors` lacks any table that the head borrows whole from the target.
        """

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        all_inputs = enumerate(self.segment_inputs())
        segments = [lower(partial(self.segment, index), *inputs) for index, inputs in all_inputs]

        def segment(index: int, *inputs: Tensor) -> Sequence[Tensor]:
            outputs = segments[index](*(each.flatten(0, 1)[None] for each in inputs))
            return [each[0].unflatten(0, inputs[0].shape[:2]) for each in outputs]

        return {"segment": segment}


class CachelessDrafter(HeadDrafter[CachelessHead]):
    """A drafter that runs, trains and saves a `CachelessHead`. A subclass sets `head_class` and defines `fresh_config`.

    `passes` is how many draft steps training unrolls. Default: 3.
    """

    capturable, observes_packed, remembers, reads_logits = True, True, False, False
    backlog = None
    _allocated = (*HeadDrafter._allocated, "_states")  # noqa: SLF001

    def __init__(
        self,
        *,
        checkpoint: Source | None = None,
        revision: str | None = None,
        load_format: str = "auto",
        vocab_size: int | None = None,
        quantization: str | None = None,
        greedy: bool = False,
        passes: int | None = None,
        decay: float = 0.8,
        head: "str | type[CachelessHead] | None" = None,
        context_limit: int | str | None = None,
        window: int | None = None,
        stop: str | StopRule | None = None,
        config_overrides: Mapping[str, Any] | None = None,
        engine: str | None = None,
    ) -> None:
        super().__init__(
            checkpoint=checkpoint,
            revision=revision,
            load_format=load_format,
            vocab_size=vocab_size,
            quantization=quantization,
            greedy=greedy,
            decay=decay,
            head=head,
            context_limit=context_limit,
            window=window,
            stop=stop,
            config_overrides=config_overrides,
            engine=engine,
        )
        self._passes = 3 if passes is None else passes
        require_int("drafter.passes", self._passes, 1)

    @abstractmethod
    def fresh_config(self, target: Target) -> Config:
        """The config.json of a fresh head.

        Its `draft_vocab_size`, if it has one, is the default of `vocab_size`.
        """

    def check_config(self, stored: Config) -> None:
        """Refuse a checkpoint whose config.json contradicts the drafter's own settings."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, passes={self._passes}"

    def _draft_size(self, target: Target) -> int:
        default = None if self._vocab_size else self.fresh_config(target).get("draft_vocab_size")
        return default or super()._draft_size(target)

    def _new_head(self, stored: Config, target: Target) -> CachelessHead:
        kind: Any = self.head_class
        with building():
            head: CachelessHead = kind(stored, target)
        if head.target_kv_layers and target.replica.is_split:
            raise SpecloopError(f"{self.name} reads the target's keys and values, so the target cannot be split")
        return head

    def _fresh(self, target: Target) -> CachelessHead:
        return self._new_head(self.fresh_config(target), target)

    def _from_files(self, files: Files, target: Target, *, dummy: bool) -> CachelessHead:
        head = self._new_head(files.config, target)
        check_target(files.config, head.config, target)
        self.check_config(files.config)
        if dummy:
            return randomised(head, files.config, target)
        filled(head, head.from_layout(files.tensors()), files.config, target)
        return head.set_origin(files.provenance())

    def _to_files(self, head: CachelessHead) -> tuple[Config, Tensors]:
        config, tensors = head.to_layout(exported(head), self.target)
        sizes = {"draft_vocab_size": head.lm_head.out_features}
        return config | sizes | stamp(head.family, head, self.target), tensors

    def _serving(self, head: CachelessHead, config: Config) -> Serving:
        return Serving(ASSISTANT, CHAIN_DEPTH, list(assistant_limits(head, config)))

    def _adopt(self, head: CachelessHead) -> None:
        super()._adopt(head)
        self.target_kv_layers = head.target_kv_layers

    def loss(self, batch: TrainingBatch) -> Tensor:
        self.widen()
        first = first_drafting_row(batch, self._passes)
        target_kv = {layer: replace(kv, positions=kv.positions[:, first:]) for layer, kv in batch.target_kv.items()}
        head, states, losses = self.head, batch.features[:, first:], []
        for depth in range(1, self._passes + 1):
            hidden, states = head(batch.ahead(depth)[:, first:], states, target_kv)
            hidden = batch.select(hidden, on_host(batch.rows(depth))[:, first:])
            losses.append(self._decay ** (depth - 1) * head.loss(batch, hidden, depth))
        return torch.stack(losses).sum()

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        super().allocate(sequences, shape)
        target = self.target
        # Entry 0 of a row is its root's state, and entry n + 1 the state of node n's children.
        size = len(sequences), 1 + shape.scratch_nodes, sum(map(target.feature_size, self.taps))
        self._states = torch.zeros(size, dtype=target.dtype, device=target.device)

    def start_request(self, sequences: Sequences, row: int) -> None:
        self._states[row].zero_()  # a failed request may have left NaN

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        assert features is not None
        self._states[rows, 0] = features[:, -1]

    def observe_packed(self, sequences: Sequences, prompts: PackedPrompts, features: Tensor | None) -> None:
        assert features is not None
        self._set_root_states(features[prompts.last], prompts.present)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        assert output.features is not None
        last_nodes = verdict.path.gather(1, (verdict.count[:, None] - 1).clamp(min=0)).clamp(min=0)
        self._set_root_states(output.features.take_along_dim(last_nodes[..., None], dim=1)[:, 0], verdict.count > 0)

    def _set_root_states(self, features: Tensor, changed: Tensor) -> None:
        """[b, width], for those of the first b rows that have `changed`."""
        stored = self._states[: len(features), 0]
        stored.copy_(torch.where(changed[:, None], features, stored))

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        head, states = self._decoder, self._states[: len(sequences)]
        target_kv = {}
        for layer in self.target_kv_layers:
            windows = [each for each in (self.window, head.target_kv_window(layer)) if each is not None]
            target_kv[layer] = TargetKV.from_sequences(sequences, layer, window=min(windows, default=None))

        def score(level: Level) -> Scores:
            tokens, parents = level.tree.tokens[:, level.nodes], level.tree.parents[:, level.nodes]
            given = states.take_along_dim(parents[..., None] + 1, dim=1)
            hidden, states[:, 1:][:, level.nodes] = head(tokens.clamp(min=0), given, target_kv)
            return head.scores(hidden)

        return draft_tree(sequences, budget, score, greedy=self._greedy, vocabulary=head.vocabulary, stop=self._stop)
