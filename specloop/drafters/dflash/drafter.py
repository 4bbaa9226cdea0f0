"""DFlash: a whole block of tokens drafted in one pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3Config

from specloop.core.masks import on_host, upload, upload_mask
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.batch import Statistics, TrainingBatch
from specloop.drafters.caching import CachingDrafter, DrafterCache, NewTokens
from specloop.drafters.checkpoints.engines import Serving
from specloop.drafters.checkpoints.files import Config, Files, Tensors
from specloop.drafters.checkpoints.layouts import LAYOUTS, is_speculators
from specloop.drafters.dflash.checkpoint import export_dflash, load_dflash
from specloop.drafters.dflash.head import DFlashHead, Slot, fill_blocks
from specloop.drafters.dflash.pacing import paced_losses
from specloop.drafters.dflash.serving import block_limits
from specloop.drafters.head import default_taps, layer_sizes, tap_sizes
from specloop.drafters.learned import HeadDrafter, Source
from specloop.drafters.picking import Level, Scores, StopRule, draft_tree
from specloop.errors import SpecloopError, require_choice, require_int
from specloop.target import KVSpec, Target

_LAYERS, _BLOCK_SIZE, _DECAY = 2, 6, 0.7
_COMMON_PER_RARE, _SAMPLED_STATES = 8, 128
_SERVED_FAMILIES = ("dflash", "dspark", "dflash2")


class DFlash(HeadDrafter[DFlashHead], CachingDrafter):
    """The DFlash block drafter, which fills a block of mask tokens in one forward pass.

    The block's logits do not depend on earlier draft tokens, so all nodes of a level get the same children.

    A fresh head has `layers` layers (default: 2) and `block_size` tokens per block (default: 6, including the root).
    Training draws up to `anchors` blocks from each text. `taps` and `layout` are as for `Eagle3`, and `HeadDrafter`
    describes the other options.

    A fresh head drafts the whole vocabulary unless `vocab_size` is set, because some engines need that. On a CPU its
    loss then covers only the 8,192 commonest tokens, plus the 1,024 others that the head scores highest in each pass.
    Without a `decay`, a fresh DFlash head weights its slots by D-PACE, and any other block head by a decay of 0.7.

    A subclass for another family sets `head_class`, and puts the user's settings for that family in `head_options`.
    """

    head_class: type[DFlashHead] = DFlashHead
    capturable, observes_packed, remembers = True, True, False

    def __init__(
        self,
        *,
        checkpoint: Source | None = None,
        revision: str | None = None,
        load_format: str = "auto",
        vocab_size: int | None = None,
        quantization: str | None = None,
        taps: Sequence[int] | None = None,
        layers: int | None = None,
        block_size: int | None = None,
        greedy: bool = False,
        anchors: int = 64,
        decay: float | None = None,
        layout: str = "auto",
        head: "str | type[DFlashHead] | None" = None,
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
            head=head,
            context_limit=context_limit,
            window=window,
            stop=stop,
            config_overrides=config_overrides,
            engine=engine,
            decay=_DECAY if decay is None else decay,
        )
        for key, value, least in [("layers", layers, 1), ("block_size", block_size, 2), ("anchors", anchors, 1)]:
            if value is not None:
                require_int(f"drafter.{key}", value, least)
        require_choice("drafter.layout", layout, LAYOUTS)
        self._taps, self._layers, self._block_size = taps, layers, block_size
        self._anchors, self._layout = anchors, layout
        self.head_options: dict[str, Any] = {}
        self._loss_vocabulary: DraftVocabulary | None = None
        self._has_own_decay = decay is not None

    @property
    def _is_paced(self) -> bool:
        """Whether D-PACE weighs the slots. A head with `losses` of its own, as DSpark's, has the decay by depth."""
        is_fresh = self._checkpoint is None and not self._dummy and not self._as_released
        return is_fresh and not self._has_own_decay and self.head_class.losses is DFlashHead.losses

    @property
    def _is_whole_for_engines(self) -> bool:
        """Whether a fresh head has the whole vocabulary by default. One that no engine runs is cheaper without."""
        is_served = self.head_class.family in _SERVED_FAMILIES and not self.head_class.is_changed()
        return is_served and self._checkpoint is None and self._vocab_size is None and not self._as_released

    def _draft_size(self, target: Target) -> int:
        return target.vocab_size if self._is_whole_for_engines else super()._draft_size(target)

    def _loss_size(self) -> int | None:
        """How many tokens a fresh head's loss covers, if that is fewer than the head drafts."""
        target = self._target
        if target is None or target.device.type != "cpu" or not self._is_whole_for_engines:
            return None
        size = super()._draft_size(target)
        return size if size < target.vocab_size else None

    def _fresh(self, target: Target) -> DFlashHead:
        taps = default_taps(target) if self._taps is None else self._taps
        mask = getattr(target.tokenizer, "mask_token_id", None)
        chosen = {key: value for key, value in self.head_options.items() if value is not None}
        return self.head_class(
            Qwen3Config(**layer_sizes(target, layers=self._layers or _LAYERS)),
            taps=taps,
            tap_sizes=tap_sizes(target, taps),
            block_size=self._block_size or _BLOCK_SIZE,
            mask_token_id=target.vocab_size - 1 if mask is None else mask,  # any rare token serves
            draft_size=self._draft_size(target),
            from_anchor=self.head_class.assumed.get("sample_from_anchor", False),
            **(self.fresh_options(target) | chosen),
        )

    def fresh_options(self, target: Target) -> dict[str, Any]:
        """The `options` of a fresh head that differ from the head's `defaults`.

        The user's `head_options` override them.
        """
        return {}

    def _from_files(self, files: Files, target: Target, *, dummy: bool) -> DFlashHead:
        head = load_dflash(files, target, self.head_class, taps=self._taps, dummy=dummy)
        for key, value in self.head_options.items():
            self._require_as_stored(key, value, head.options[key])
        self._require_as_stored("layers", self._layers, len(head.layers))
        self._require_as_stored("block_size", self._block_size, head.block_size)
        return head

    def _to_files(self, head: DFlashHead) -> tuple[Config, Tensors]:
        return export_dflash(head, self.target, self._layout)

    def _serving(self, head: DFlashHead, config: Config) -> Serving:
        limits = block_limits(head, self.target, is_speculators=is_speculators(config))
        return Serving(head.family, head.depth, list(limits))

    def default_depth(self, target: Target) -> int:
        self._bind(target)
        return min(self._held_head.depth, MAX_NODES - 1)

    def _check_shape(self, shape: TreeShape) -> None:
        head = self._held_head
        if shape.depth > head.depth:
            raise SpecloopError(
                f"a {self.name} block of {head.block_size} drafts {head.depth} tokens, but tree.depth is "
                f"{shape.depth}; lower it, or train with a larger drafter.block_size"
            )

    def extra_repr(self) -> str:
        options = "".join(f", {key}={value}" for key, value in self.head_options.items())
        if self._is_paced:
            options += ", paced"
        if size := self._loss_size():
            options += f", loss_vocab_size={size}"
        return f"{super().extra_repr()}, block_size={self._block_size}, anchors={self._anchors}{options}"

    @torch.no_grad()
    def prepare(self, statistics: Statistics) -> None:
        super().prepare(statistics)
        self._loss_vocabulary = None
        if self._random and (size := self._loss_size()):
            counts = statistics.token_counts.to(self.target.device)
            self._loss_vocabulary = DraftVocabulary.commonest(counts, size)
            self.head.clear_rows_outside(self._loss_vocabulary)

    def adapt_vocabulary(self, token_counts: Tensor) -> None:
        super().adapt_vocabulary(token_counts)
        if self._loss_vocabulary is not None:
            counts = token_counts.to(self.target.device)
            self._loss_vocabulary = DraftVocabulary.commonest(counts, len(self._loss_vocabulary))

    def loss(self, batch: TrainingBatch) -> Tensor:
        self.widen()
        device = batch.tokens.device
        usable = on_host(batch.rows(1))
        anchors = self._draw_anchors(usable)
        rows = upload(anchors, device)
        states = fill_blocks(self.head, batch, rows)
        drawn = torch.zeros_like(usable).scatter(1, anchors, True)
        slots = []
        for depth in range(1, self.head.depth + 1):
            drawn = drawn & on_host(batch.rows(depth))
            previous = batch.ahead(depth).gather(1, rows)
            used = upload_mask(drawn.gather(1, anchors), device)
            slots.append(Slot(depth, states[:, :, depth - 1], previous, used, upload_mask(drawn, device)))
        head = self.head
        if self.training and self._loss_vocabulary is not None:
            head = head.restricted_to(self._with_hard_negatives(self._loss_vocabulary, slots))
        if self._is_paced:
            return torch.stack(list(paced_losses(head, batch, slots))).sum()
        losses = [self._decay**index * loss for index, loss in enumerate(head.losses(batch, slots))]
        return torch.stack(losses).sum()

    @torch.no_grad()
    def _with_hard_negatives(self, common: DraftVocabulary, slots: Sequence[Slot]) -> DraftVocabulary:
        """The common tokens, and the others that come nearest to being drafted from a sample of these states.

        Nothing else lowers a rare token's logit. With tied tables, the mask token itself would win most drafts.
        """
        states = torch.cat([slot.states[slot.used] for slot in slots])
        if not len(states):
            return common
        logits = self.head.logits(states[:: math.ceil(len(states) / _SAMPLED_STATES)]).float()
        nearness = (logits - logits.amax(1, keepdim=True)).amax(0).masked_fill(common.t2d, -math.inf)
        count = min(len(common) // _COMMON_PER_RARE, common.target_size - len(common))
        return DraftVocabulary.of(torch.cat([common.ids, nearness.topk(count).indices]), common.target_size)

    def _draw_anchors(self, usable: Tensor) -> Tensor:
        """[B, T] bool -> [B, A] random rows. Only usable rows take a random number, so padding changes no draw."""
        count = max(1, min(self._anchors, int(usable.sum(1).max())))
        keys = torch.full(usable.shape, -1.0).masked_scatter(usable, torch.rand(int(usable.sum())))
        return keys.topk(count).indices.sort().values

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        super().allocate(sequences, shape)
        head, config = self._decoder, self._decoder.config
        layers = [KVSpec(config.num_key_value_heads, config.head_dim, config.head_dim, span) for span in head.spans()]
        options: dict[str, Any] = {"taps": self.taps, "window": self.window, "nodes": head.block_size}
        self.cache = DrafterCache(sequences, shape, self.target, layers, own_features=True, **options)
        head.reserve(self.cache.positions + MAX_NODES)

    def read(self, new: NewTokens) -> None:
        new.write(self._decoder.context(new.features, new.positions))

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        head = self._decoder
        scorers: list[Callable[[Level], Scores]] = []

        def score(level: Level) -> Scores:
            if level.depth == 0:
                if new := self.cache.level(sequences, level):
                    self.read(new)
                states = self._fill(sequences, level.wanted)[:, -head.depth :]
                scorers.append(head.scorer(states[:, : budget.shape.depth]))
            return scorers[-1](level)

        wide = replace(budget, shape=budget.shape.for_block_drafter())
        return draft_tree(sequences, wide, score, greedy=self._greedy, vocabulary=head.vocabulary, stop=self._stop)

    def _fill(self, sequences: Sequences, wanted: Tensor) -> Tensor:
        head = self._decoder
        roots, starts, _ = sequences.bounds()
        block = self.cache.block(sequences, torch.where(wanted[:, None], head.blocks(roots), EMPTY), starts)
        return block.at_nodes(head(block.tokens, block.positions, block.attention()))
