"""The attention function that transformers calls in place of its own. It owns the KV cache and the tree mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from specloop.errors import SpecloopError
from specloop.target.cache import KVCache
from specloop.target.layout import Layout, Reach

IMPLEMENTATION = "specloop"


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, T, D] each -> [1, T, heads, D], by whatever the forward pass was given as its `specloop` keyword."""
    attend = options.pop("specloop", None)
    if attend is None:
        raise SpecloopError(f"{type(module).__name__} is not given the keywords of the model's forward pass")
    return attend(query, key, value, attention_mask, **options), None


AttentionInterface.register(IMPLEMENTATION, attention)


class CachedAttention:
    """Serves the layers of one forward pass, in the order in which they call."""

    def __init__(self, cache: KVCache, reaches: Sequence[Reach], layouts: Sequence[Layout]) -> None:
        self._cache = cache
        self._layers = enumerate(reaches)
        self._layouts = layouts

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _mask: None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_ignored: Any,
    ) -> Tensor:
        index, reach = next(self._layers)
        cached = self._cache.layer(index)
        _, heads, _, key_size = query.shape
        kv_heads = key.shape[1]
        group = heads // kv_heads
        scale = key_size**-0.5 if scaling is None else scaling
        queries = query[0].transpose(0, 1)
        entries = torch.cat([key, value], dim=-1)[0].transpose(0, 1).to(cached.dtype)

        outputs, first = [], 0
        for layout in self._layouts:
            mine = slice(first, first + layout.count)
            first = mine.stop
            cached[layout.cache_slots, :, layout.cache_entries] = entries[mine]
            keys, values = cached[layout.slots, :, : layout.context].tensor_split([key_size], dim=-1)
            # The query heads of a group become extra query rows, so K and V are read once and never repeated.
            folded = layout.to_rectangle(queries[mine]).unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)
            folded, bias = folded.to(cached.dtype), layout.bias(reach, group, cached.dtype)
            if softcap is None and s_aux is None:
                output = scaled_dot_product_attention(folded, keys, values, attn_mask=bias, scale=scale)
            else:
                output = _explicit_attention(folded, keys, values, bias, scale, softcap, s_aux)
            outputs.append(layout.from_rectangle(output.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]


def _explicit_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """What SDPA cannot express: capped scores, and a sink for each head that takes weight and gives no value."""
    scores = (queries @ keys.mT).to(torch.promote_types(queries.dtype, torch.float32)) * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + bias
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        by_group = sinks.view(keys.shape[1], -1)
        total = total.logaddexp(by_group.repeat(1, queries.shape[2] // by_group.shape[1])[..., None].to(total.dtype))
    return (scores - total).exp().to(values.dtype) @ values
