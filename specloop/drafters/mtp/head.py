"""Multi-token prediction modules, as in DeepSeek-V3 and Qwen3.5."""

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from specloop.compat.transformers import experts_implementation, set_experts_implementation
from specloop.drafters.head import Attend
from specloop.drafters.recurrent import RecurrentHead
from specloop.target import AttentionSpan

# Each family's modelling file, and the prefixes of its layer's and its rotary embedding's classes.
BLOCK_KINDS = {
    "deepseek_v3": ("deepseek_v3", "DeepseekV3", "DeepseekV3"),
    "glm4_moe": ("glm4_moe", "Glm4Moe", "Glm4Moe"),
    "llama": ("llama", "Llama", "Llama"),
    "qwen3_5_text": ("qwen3_5", "Qwen3_5", "Qwen3_5Text"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5Moe", "Qwen3_5MoeText"),
    "qwen3_next": ("qwen3_next", "Qwen3Next", "Qwen3Next"),
}
COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


def is_qwen(model_type: object) -> bool:
    """Qwen's norms multiply by 1 + weight, and its files keep the module under `mtp.`."""
    return model_type in BLOCK_KINDS and str(model_type).startswith("qwen")


class MTPModule(nn.Module):
    """Its tensors have the names of transformers' own MTP layer."""

    def __init__(self, config: PreTrainedConfig, block: nn.Module, norm_class: Any) -> None:
        super().__init__()
        norm = partial(norm_class, config.hidden_size, eps=config.rms_norm_eps)
        self.enorm, self.hnorm = norm(), norm()
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.mtp_block = block
        self.post_norm = norm()

    def forward(self, embeddings: Tensor, states: Tensor, **context: Any) -> Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], dim=-1))
        return self.post_norm(self.mtp_block(joined, **context))


class MTPHead(RecurrentHead):
    """The network of MTP modules, to subclass for `drafter.head`.

    `tap` is the target's last hidden state, after its final norm.
    """

    family = "mtp"

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        text = config.get("text_config") or config
        return is_qwen(text.get("model_type")) or any(config.get(key) for key in COUNT_KEYS)

    def __init__(self, config: PreTrainedConfig, *, tap: int, modules: int) -> None:
        super().__init__(config, [tap])
        config, self.stages = self.config, modules
        name, layer, rotary = BLOCK_KINDS[config.model_type]
        classes = vars(import_module(f"transformers.models.{name}.modeling_{name}"))
        norm = LlamaRMSNorm
        if is_qwen(config.model_type):
            norm = classes[f"{layer}RMSNorm"]
            config.layer_types = ["full_attention"] * config.num_hidden_layers
            config.mlp_only_layers, config.decoder_sparse_step = [], 1
        config.first_k_dense_replace = 0  # in the routed families, these blocks always have experts
        set_experts_implementation(config, experts_implementation(config) or "eager")
        self.layers = nn.ModuleList(
            MTPModule(config, classes[f"{layer}DecoderLayer"](config, 0), norm) for _ in range(modules)
        )
        self.rotary_emb = classes[f"{rotary}RotaryEmbedding"](config)
        self._mark_stock_weights()

    def set_output_size(self, rms: Tensor) -> None:
        weight = rms - 1 if is_qwen(self.config.model_type) else rms
        for module in self.layers:
            module.get_parameter("post_norm.weight").copy_(weight)

    def spans(self, stage: int) -> list[AttentionSpan]:
        return [AttentionSpan(first=stage + 1)]

    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
        rotation = self.rotary_emb(states, positions)
        return self.layers[stage](
            self.embed_tokens(tokens), states, position_embeddings=rotation, attention_mask=None, specloop=attend
        )
