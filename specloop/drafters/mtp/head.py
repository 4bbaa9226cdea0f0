"""Multi-token prediction modules, as in DeepSeek-V3."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer, DeepseekV3RotaryEmbedding
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeDecoderLayer, Glm4MoeRotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

from specloop.drafters.head import Attend
from specloop.drafters.recurrent import RecurrentHead
from specloop.target import AttentionSpan

BLOCK_KINDS: dict[str, tuple[Any, Any]] = {
    "deepseek_v3": (DeepseekV3DecoderLayer, DeepseekV3RotaryEmbedding),
    "glm4_moe": (Glm4MoeDecoderLayer, Glm4MoeRotaryEmbedding),
    "llama": (LlamaDecoderLayer, LlamaRotaryEmbedding),
}


class MTPModule(nn.Module):
    """Its tensors have the names of transformers' own MTP layer."""

    def __init__(self, config: PreTrainedConfig, block: nn.Module) -> None:
        super().__init__()
        norm = partial(LlamaRMSNorm, config.hidden_size, eps=config.rms_norm_eps)
        self.enorm, self.hnorm = norm(), norm()
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.mtp_block = block
        self.post_norm = norm()

    def forward(self, embeddings: Tensor, states: Tensor, **context: Any) -> Tensor:
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], dim=-1))
        return self.post_norm(self.mtp_block(joined, **context))


class MTPHead(RecurrentHead):
    """`tap` is the target's last hidden state, after its final norm."""

    def __init__(self, config: PreTrainedConfig, *, tap: int, modules: int) -> None:
        super().__init__(config, [tap])
        config, self.stages = self.config, modules
        block, rotary = BLOCK_KINDS[config.model_type]
        config.first_k_dense_replace = 0  # in the routed families, these blocks always have experts
        config._experts_implementation = config._experts_implementation or "eager"
        self.layers = nn.ModuleList(MTPModule(config, block(config, 0)) for _ in range(modules))
        self.rotary_emb = rotary(config)

    @property
    def output_norms(self) -> list[nn.Module]:
        return [module.get_submodule("post_norm") for module in self.layers]

    def spans(self, stage: int) -> list[AttentionSpan]:
        return [AttentionSpan(first=stage + 1)]

    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, stage: int = 0) -> Tensor:
        rotation = self.rotary_emb(states, positions)
        return self.layers[stage](
            self.embed_tokens(tokens), states, position_embeddings=rotation, attention_mask=None, specloop=attend
        )
