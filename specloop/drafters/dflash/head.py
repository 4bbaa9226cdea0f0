"""The DFlash network: a few Qwen3 layers that fill a block of mask tokens in one pass."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3DecoderLayer,
    Qwen3RMSNorm,
    Qwen3RotaryEmbedding,
    apply_rotary_pos_emb,
)

from specloop.core.batch import TrainingBatch
from specloop.drafters.head import Attend, Head, Lower, TrainingAttention, layer_windows
from specloop.target import AttentionSpan


class DFlashHead(Head):
    """A block is the root (the anchor) and then mask tokens. It attends to itself and to the target's features.

    causal_windows  whether sliding-window layers hide the later tokens of the block.
    from_anchor     row j predicts the token after its position, not at it, so that the anchor's row drafts too.
    """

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
    ) -> None:
        super().__init__(config, taps)
        own: Any = self.config
        self.tap_sizes, self.block_size, self.mask_token_id = list(tap_sizes), block_size, mask_token_id
        self.causal_windows, self.from_anchor = causal_windows, from_anchor
        self.fc = nn.Linear(sum(tap_sizes), own.hidden_size, bias=False)
        self.hidden_norm = Qwen3RMSNorm(own.hidden_size, eps=own.rms_norm_eps)
        self.layers = nn.ModuleList(Qwen3DecoderLayer(own, index) for index in range(own.num_hidden_layers))
        self.norm = Qwen3RMSNorm(own.hidden_size, eps=own.rms_norm_eps)
        self.rotary_emb = Qwen3RotaryEmbedding(own)

    @property
    def depth(self) -> int:
        """The draft tokens in a block: they come from its last `depth` rows."""
        return self.block_size - (not self.from_anchor)

    def spans(self) -> list[AttentionSpan]:
        windows = layer_windows(self.config)
        return [AttentionSpan(window=window, causal=self.causal_windows and window is not None) for window in windows]

    def blocks(self, anchors: Tensor) -> Tensor:
        """[...] -> [..., block_size]"""
        return torch.nn.functional.pad(anchors[..., None], (0, self.block_size - 1), value=self.mask_token_id)

    def context(self, features: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """[b, t, taps * H] and [b, t] -> each layer's keys and values, [b, KV heads, t, D]."""
        fused = self.hidden_norm(self.fc(self._scaled(features)))
        rotation = self.rotary_emb(fused, positions)
        for layer in self.layers:
            attention: Any = layer.self_attn
            keys = attention.k_norm(attention.k_proj(fused).unflatten(-1, (-1, attention.head_dim))).transpose(1, 2)
            values = attention.v_proj(fused).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            yield apply_rotary_pos_emb(keys, keys, *rotation)[0], values

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[b, t] each -> the states that `logits` reads."""
        states = self.embed_tokens(tokens).to(self.norm.weight.dtype)
        rotation = self.rotary_emb(states, positions)
        for layer in self.layers:
            states = layer(states, position_embeddings=rotation, attention_mask=None, specloop=attend)
        return self.norm(states)

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        forward = lower(self.forward, "tokens", "positions", "attend")
        flat = lower(lambda *given: [*chain(*type(self).context(self, *given))], sum(self.tap_sizes), "positions")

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
