"""The RoPE of a target's keys, for a drafter whose queries attend to them."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Self

import torch
from torch import Tensor, nn

from specloop.target.block import Block
from specloop.target.target import Target

_PROBE_TOKENS = 4
_PROBE_POSITION = 100  # far enough to tell apart the frequencies of sliding and full layers


class KeyRotation(nn.Module):
    """The RoPE of a target layer's keys, for a drafter whose queries attend to those keys.

    `KeyRotation.of(target, layer)` builds it. It rotates vectors of `size` channels.

    frequencies  the angle of each pair of channels at position 1. The channels outside the pairs do not rotate.
    interleaved  whether a pair is two adjacent channels, and not one from each half.
    last         whether the pairs lie in the last channels, and not the first.
    """

    partners: Tensor
    frequencies: Tensor

    def __init__(
        self, size: int, frequencies: Sequence[float] = (), *, interleaved: bool = False, last: bool = False
    ) -> None:
        super().__init__()
        count = len(frequencies)
        start = size - 2 * count if last else 0
        rotated = torch.arange(start, start + 2 * count)
        firsts, seconds = (rotated[::2], rotated[1::2]) if interleaved else (rotated[:count], rotated[count:])
        partners = torch.arange(size)
        partners[firsts], partners[seconds] = seconds, firsts
        signed = torch.zeros(size, dtype=torch.float32)
        signed[seconds] = torch.tensor(frequencies, dtype=torch.float32)
        signed[firsts] = -signed[seconds]
        self.register_buffer("partners", partners, persistent=False)
        self.register_buffer("frequencies", signed, persistent=False)

    @classmethod
    def of(cls, target: Target, layer: int) -> Self:
        """The rotation that this layer of the target applies to its keys.

        Families configure RoPE in many ways, so this takes the candidate that best explains the layer's own keys.
        """
        if target.device.type == "meta":  # a projection's target has no keys, and every rotation costs the same
            return cls(target.kv_specs[layer].key_size)
        position = min(_PROBE_POSITION, target.context_limit - 1)
        before, after = _lone_keys(target, layer, 0), _lone_keys(target, layer, position)
        positions = torch.full((1, 1), position)
        candidates = cls._candidates(target, before.shape[-1])
        return min(candidates, key=lambda rotation: float((rotation(before, positions) - after).norm()))

    @classmethod
    def _candidates(cls, target: Target, size: int) -> Iterator[Self]:
        yield cls(size)  # learned positions, or none
        buffers = target.held_model.named_buffers()
        tables = dict.fromkeys(tuple(each.flatten().tolist()) for name, each in buffers if name.endswith("inv_freq"))
        for frequencies, interleaved, last in product(tables, (False, True), (False, True)):
            if 2 * len(frequencies) <= size:
                yield cls(size, frequencies, interleaved=interleaved, last=last)

    def forward(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """Rotate `vectors` [B, N, heads, size] to their `positions`, [B, N] or [B, 1]."""
        angles = positions[..., None, None].float() * self.frequencies
        cos, sin = angles.cos().to(vectors.dtype), angles.sin().to(vectors.dtype)
        return vectors * cos + vectors.index_select(-1, self.partners) * sin


@torch.inference_mode()
def _lone_keys(target: Target, layer: int, position: int) -> Tensor:
    """[tokens, 1, KV heads, size]: the keys of tokens that see only themselves, so that only RoPE moves them."""
    tokens = (torch.arange(_PROBE_TOKENS, device=target.device)[:, None] * 37 + 101) % target.vocab_size
    state = target.new_cache(slots=_PROBE_TOKENS, positions=position + 1)
    visible = torch.ones_like(tokens, dtype=torch.bool)[..., None]
    target.forward(state, [Block(tokens, torch.zeros_like(tokens[:, 0]), torch.full_like(tokens, position), visible)])
    keys, _ = state.attention(layer).read(slice(0, _PROBE_TOKENS), 1)
    return keys.transpose(1, 2).float().cpu()
