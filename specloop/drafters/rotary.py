"""Partial and interleaved RoPE for Llama and Qwen3 layers, which rotate whole heads by halves.

Attention scores do not change if queries and keys share any order of channels. So a checkpoint's channels are put in
the order that pairs them as those layers do, and the channels that do not rotate get an angle of 0.
"""

import copy
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

INTERLEAVING_KEYS = ("is_neox_style", "rope_is_neox_style")  # false: adjacent channels turn together


class Rotary(LlamaRotaryEmbedding):
    def __init__(self, config: Any) -> None:
        rotated = copy.deepcopy(config)
        rotated.head_dim = _rotated_size(config)
        rotated.rope_parameters = {**config.rope_parameters, "partial_rotary_factor": 1.0}
        rotated.partial_rotary_factor = 1.0
        super().__init__(rotated)
        self._still = (config.head_dim - rotated.head_dim) // 2

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = super().forward(x, position_ids)
        if not self._still:
            return cos, sin
        cos, sin = (pad(each.chunk(2, dim=-1)[0], (0, self._still), value=fill) for each, fill in ((cos, 1), (sin, 0)))
        return torch.cat([cos, cos], dim=-1), torch.cat([sin, sin], dim=-1)


def reordered(tensors: dict[str, Tensor], config: PreTrainedConfig, *, to_file: bool) -> dict[str, Tensor]:
    """The tensors, with the channels of queries and keys put into a file's order, or back from it."""
    size, rotated = config.head_dim, _rotated_size(config)
    turning, still = torch.arange(size).split([rotated, size - rotated])
    interleaved = any(getattr(config, key, None) is False for key in INTERLEAVING_KEYS)
    firsts, seconds = (turning[::2], turning[1::2]) if interleaved else turning.chunk(2)
    order = torch.cat([firsts, still[::2], seconds, still[1::2]])
    if torch.equal(order, torch.arange(size)):
        return tensors
    order = order.argsort() if to_file else order
    return {
        name: tensor.unflatten(0, (-1, size))[:, order].flatten(0, 1) if _has_channels(name, tensor, size) else tensor
        for name, tensor in tensors.items()
    }


def _has_channels(name: str, tensor: Tensor, size: int) -> bool:
    return bool(re.search(r"self_attn\.[qk]_(proj|norm)\.", name)) and tensor.ndim > 0 and len(tensor) % size == 0


def _rotated_size(config: Any) -> int:
    return int(config.head_dim * (config.rope_parameters.get("partial_rotary_factor") or 1)) // 2 * 2
