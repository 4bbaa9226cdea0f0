"""The DFlash network: a few Qwen3 layers that fill a block of mask tokens in one pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3DecoderLayer,
    Qwen3RMSNorm,
    apply_rotary_pos_emb,
)

from specloop.core.vocabulary import DraftVocabulary
from specloop.drafters.batch import TrainingBatch
from specloop.drafters.head import Attend, Head, Lower, TrainingAttention, layer_windows
from specloop.drafters.picking import Level, Scores
from specloop.drafters.rotary import Rotary
from specloop.target import AttentionSpan
from specloop.target.packed import sharing_tensors


class Slot(NamedTuple):
    """One depth of the A blocks that training drew from each of B texts.

    states    [B, A, H], which `logits` reads.
    previous  [B, A]: the true token before the one that it drafts.
    used      [B, A] bool: the blocks whose draft at this depth belongs to an answer.
    rows      the same blocks as `TrainingBatch.distil` takes them.
    """

    depth: int
    states: Tensor
    previous: Tensor
    used: Tensor
    rows: Tensor


class DFlashHead(Head):
    """DFlash's network, to subclass for `drafter.head`.

    A block is the root (the anchor) followed by mask tokens. It attends to itself and to the target's features.

    causal_windows  whether sliding-window layers hide the later tokens of the block.
    from_anchor     row j predicts the token after its position, not at it, so that the anchor's row drafts too.
    embedding_scale  the factor on the embeddings of a block's tokens.
    draft_size      the tokens that its `lm_head` predicts.
    options         the values of the family's own config keys.
    mask_embedding  if it is set, the mask token's embedding in place of the table's.

    A family that shares this backbone overrides `scorer` and `losses`, and declares how its checkpoints look:

    architectures   its name in each layout's config, the preferred layout first.
    defaults        its own config keys, which are then `options`, with the value of each that a config leaves out.
    assumed         the same for `sample_from_anchor` and `sliding_window_non_causal`; and keys that change nothing.
    others_read_reduced  whether other programs read its heads if they have a reduced vocabulary.
    """

    family = "dflash"
    stores_window = True
    architectures: ClassVar[dict[str, str]] = dict.fromkeys(["specforge", "speculators"], "DFlashDraftModel")
    defaults: ClassVar[dict[str, Any]] = {}
    assumed: ClassVar[dict[str, Any]] = {}
    others_read_reduced: ClassVar[bool] = True
    mask_embedding: Tensor | None

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        architectures = str(config.get("architectures") or "")
        if "DSparkModel" in architectures:  # DeepSpec's DFlash is its DSpark without the two heads
            return config.get("markov_rank") == 0 and not config.get("enable_confidence_head")
        return "DFlashDraftModel" in architectures or ("dflash_config" in config and not architectures)

    def __init__(
        self,
        config: Qwen3Config,
        *,
        taps: Sequence[int],
        tap_sizes: Sequence[int],
        block_size: int,
        mask_token_id: int,
        causal_windows: bool = False,
        from_anchor: bool = False,
        draft_size: int | None = None,
        embedding_scale: float = 1,
        **options: Any,
    ) -> None:
        super().__init__(config, taps)
        own: Any = self.config
        self.tap_sizes, self.block_size, self.mask_token_id = list(tap_sizes), block_size, mask_token_id
        self.causal_windows, self.from_anchor, self.embedding_scale = causal_windows, from_anchor, embedding_scale
        self.draft_size = draft_size or own.vocab_size
        self.fc = nn.Linear(sum(tap_sizes), own.hidden_size, bias=False)
        self.hidden_norm = Qwen3RMSNorm(own.hidden_size, eps=own.rms_norm_eps)
        self.layers = nn.ModuleList(Qwen3DecoderLayer(own, index) for index in range(own.num_hidden_layers))
        self.norm = Qwen3RMSNorm(own.hidden_size, eps=own.rms_norm_eps)
        self.rotary_emb, self.options = Rotary(own), self.defaults | options
        self.register_buffer("mask_embedding", None)
        self._mark_stock_weights()

    @property
    def depth(self) -> int:
        """The number of draft tokens in a block. They come from the block's last `depth` rows."""
        return self.block_size - (not self.from_anchor)

    def spans(self) -> list[AttentionSpan]:
        """How far back each layer attends."""
        windows = layer_windows(self.config)
        return [AttentionSpan(window=window, causal=self.causal_windows and window is not None) for window in windows]

    def blocks(self, anchors: Tensor) -> Tensor:
        """[...] -> [..., block_size]: each root, followed by mask tokens."""
        return torch.nn.functional.pad(anchors[..., None], (0, self.block_size - 1), value=self.mask_token_id)

    def fuse(self, features: Tensor) -> Tensor:
        """Combine the target's taps, [..., taps * H], into the state that keys and values are made from."""
        return self.hidden_norm(self.fc(self.scaled(features)))

    def embed(self, tokens: Tensor) -> Tensor:
        """Embed tokens [b, t] as the states that the first layer reads."""
        states = self.embed_tokens(tokens).to(self.norm.weight.dtype)
        if self.mask_embedding is not None:
            masks = (tokens == self.mask_token_id)[..., None]
            states = torch.where(masks, self.mask_embedding.to(states.dtype), states)
        return states if self.embedding_scale == 1 else states * self.embedding_scale

    def run_layer(self, layer: Any, states: Tensor, **context: Any) -> Tensor:
        """Run one layer over whole blocks laid end to end, [b, t, H]."""
        return layer(states, **context)

    def scorer(self, states: Tensor) -> Callable[[Level], Scores]:
        """Return the `score` function for `draft_tree`, given each row's block of states, [B, depth, H]."""
        logits = self.logits(states)
        return lambda level: Scores(logits[:, level.depth, None], states=states[:, level.depth, None])

    def losses(self, batch: TrainingBatch, slots: Sequence[Slot]) -> Iterator[Tensor]:
        """Each depth's loss, summed over its blocks."""
        for slot in slots:
            logits = self.logits(batch.select(slot.states, slot.used))
            yield batch.distil(logits, depth=slot.depth, rows=slot.rows, vocabulary=self.vocabulary)

    def restricted_to(self, vocabulary: DraftVocabulary) -> Self:
        """A view of a whole-vocabulary head that predicts these tokens alone. Its gradients reach this head."""
        view = sharing_tensors(self)
        view.vocabulary = vocabulary
        for layer in view.output_layers():
            rows = layer.weight.index_select(0, vocabulary.ids)
            del layer.weight
            layer.register_buffer("weight", rows)
        return view

    @torch.no_grad()
    def clear_rows_outside(self, vocabulary: DraftVocabulary) -> None:
        """Zero the trained output rows of tokens that the loss seldom reaches.

        They would otherwise keep their random starting values, and add noise to the logits.
        """
        for layer in self.output_layers():
            if layer.weight.requires_grad:
                layer.weight[~vocabulary.t2d] = 0

    def context(self, features: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's keys and values for committed text, [b, KV heads, t, D].

        The features are [b, t, taps * H], and the positions [b, t].
        """
        fused = self.fuse(features)
        rotation = self.rotary_emb(fused, positions)
        for layer in self.layers:
            attention: Any = layer.self_attn
            keys = attention.k_norm(attention.k_proj(fused).unflatten(-1, (-1, attention.head_dim))).transpose(1, 2)
            values = attention.v_proj(fused).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            yield apply_rotary_pos_emb(keys, keys, *rotation)[0], values

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run the layers over blocks of tokens and positions, both [b, t]. Return the states for `logits`."""
        states = self.embed(tokens)
        rotation = self.rotary_emb(states, positions)
        for layer in self.layers:
            states = self.run_layer(layer, states, position_embeddings=rotation, attention_mask=None, specloop=attend)
        return self.norm(states)

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        forward = lower(self.forward, "tokens", "positions", "attend")
        flat = lower(
            lambda *given: [*chain(*type(self).context(self, *given))], sum(self.tap_sizes), "positions", reuses=True
        )

        def context(features: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            results = flat(features.flatten(0, 1)[None], positions.reshape(1, -1))
            by_row = (each[0].unflatten(1, positions.shape).transpose(0, 1) for each in results)
            return zip(by_row, by_row, strict=True)

        return dict(super()._lowered_methods(lower), forward=lambda *given: forward(*given)[0], context=context)


def fill_blocks(head: DFlashHead, batch: TrainingBatch, rows: Tensor) -> Tensor:
    """The states [B, A, depth, H] of the blocks that `rows` [B, A] would draft, all in one pass."""
    text = torch.arange(batch.tokens.shape[1], device=rows.device)
    positions = (rows[..., None] + 1 + torch.arange(head.block_size, device=rows.device)).flatten(1)
    block = torch.arange(positions.shape[1], device=rows.device) // head.block_size
    own_block = (block[:, None] == block).expand(len(rows), -1, -1)
    related = torch.cat([text <= rows[:, block, None], own_block], dim=2)
    key_positions = torch.cat([text.expand(len(rows), -1), positions], dim=1)
    masks = [(related & span.allows(positions[..., None], key_positions[:, None]))[:, None] for span in head.spans()]
    attend = TrainingAttention(masks, list(head.context(batch.features, text[None])))
    states = head(head.blocks(batch.ahead(1).gather(1, rows)).flatten(1), positions, attend)
    return states.unflatten(1, (-1, head.block_size))[:, :, -head.depth :]
