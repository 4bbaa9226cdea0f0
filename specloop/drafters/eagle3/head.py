"""The Eagle3 network (Li et al., 2025), with the variants that published heads use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from specloop.drafters.head import Attend, Lower, layer_windows
from specloop.drafters.recurrent import RecurrentHead
from specloop.drafters.rotary import Rotary
from specloop.target import AttentionSpan

LAYER_KINDS: dict[str, Any] = {"llama": LlamaDecoderLayer, "qwen3": Qwen3DecoderLayer}
_SELF_ATTENTION_GAIN = 1.6


@dataclass(frozen=True, kw_only=True)
class Eagle3Variant:
    """The defaults are the original head."""

    norm_before_residual: bool = False  # the first residual is the normed state
    norm_before_fc: bool = False  # one norm over all taps
    fc_norm: bool = False  # one norm for each tap
    norm_states: bool = False  # the next depth gets the state after the final norm
    norm_logits: bool = True  # `lm_head` does too; SpecForge once trained heads without that


class Eagle3Head(RecurrentHead):
    """Eagle3's network, to subclass for `drafter.head`. Its tensors have the names of the speculators layout."""

    family = "eagle3"
    stores_window = True

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        architectures = str(config.get("architectures"))
        return "Eagle3" in architectures or ("draft_vocab_size" in config and "block_size" not in config)

    def __init__(
        self, config: PreTrainedConfig, *, taps: Sequence[int], tap_sizes: Sequence[int], variant: Eagle3Variant
    ) -> None:
        super().__init__(config, taps)
        config, width = self.config, config.hidden_size
        self.variant, self.tap_sizes = variant, list(tap_sizes)
        norm = partial(LlamaRMSNorm, eps=config.rms_norm_eps)
        if variant.norm_before_fc:
            self.input_norm = norm(sum(tap_sizes))
        if variant.fc_norm:
            self.fc_norm = nn.ModuleList(map(norm, tap_sizes))
        self.fc = nn.Linear(sum(tap_sizes), width, bias=False)
        layers = [LAYER_KINDS[config.model_type](config, index) for index in range(config.num_hidden_layers)]
        layers[0].hidden_norm = norm(width)
        for name in ("q_proj", "k_proj", "v_proj"):  # the first layer attends over embedding and state together
            narrow = getattr(layers[0].self_attn, name)
            setattr(layers[0].self_attn, name, nn.Linear(2 * width, narrow.out_features, bias=config.attention_bias))
        self.layers = nn.ModuleList(layers)
        self.norm = norm(width)
        self.rotary_emb = Rotary(config)
        self._mark_stock_weights()

    @torch.no_grad()
    def randomise(self) -> Self:
        """Draw fresh weights with Q equal to K, so that each position starts by attending to itself.

        A token reaches the residual stream only through attention.
        """
        super().randomise()
        attention: Any = self.layers[0].self_attn
        keys = attention.k_proj.weight.mul_(_SELF_ATTENTION_GAIN).unflatten(0, (-1, attention.head_dim))
        attention.q_proj.weight.copy_(keys.repeat_interleave(attention.num_key_value_groups, dim=0).flatten(0, 1))
        return self

    def fuse(self, features: Tensor) -> Tensor:
        """Combine the target's taps, [..., taps * H], into the state that the layers start from, [..., H]."""
        return self.fc(self.fc_input(features))

    def fc_input(self, features: Tensor) -> Tensor:
        """The taps after their norms and scales."""
        if self.variant.norm_before_fc:
            features = self.input_norm(features)
        if self.variant.fc_norm:
            parts = zip(self.fc_norm, features.split(self.tap_sizes, dim=-1), strict=True)
            features = torch.cat([norm(part) for norm, part in parts], dim=-1)
        return self.scaled(features)

    def _lowered_methods(self, lower: Lower) -> dict[str, Callable[..., Any]]:
        fuse = lower(self.fuse, sum(self.tap_sizes))
        return {**super()._lowered_methods(lower), "fuse": lambda features: fuse(features)[0]}

    def spans(self, stage: int) -> list[AttentionSpan]:
        return [AttentionSpan(window=window, first=1) for window in layer_windows(self.config)]

    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
        context = dict(position_embeddings=self.rotary_emb(states, positions), attention_mask=None, specloop=attend)
        first: Any = self.layers[0]
        normed = first.hidden_norm(states)
        joined = torch.cat([first.input_layernorm(self.embed_tokens(tokens)), normed], dim=-1)
        states = (normed if self.variant.norm_before_residual else states) + first.self_attn(joined, **context)[0]
        states = states + first.mlp(first.post_attention_layernorm(states))
        for layer in list(self.layers)[1:]:
            states = layer(states, **context)
        return self.norm(states) if self.variant.norm_states else states

    def logits(self, states: Tensor) -> Tensor:
        needs_norm = self.variant.norm_logits and not self.variant.norm_states
        return super().logits(self.norm(states) if needs_norm else states)
