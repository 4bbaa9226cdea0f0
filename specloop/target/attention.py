"""The attention function that transformers calls in place of its own. It owns the KV cache and the tree mask."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from specloop.errors import SpecloopError
from specloop.target.cache import KVCache
from specloop.target.kernel_attention import KernelAttention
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
        self.cache, self.reaches, self.layouts = cache, reaches, layouts
        self._layers = enumerate(reaches)
        self._kernels: KernelAttention | None = None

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
        cached = self.cache.layer(index)
        _, heads, total, key_size = query.shape
        _, kv_heads, _, value_size = value.shape
        group, dtype = heads // kv_heads, cached.dtype
        scale = key_size**-0.5 if scaling is None else scaling
        if not query.dtype == key.dtype == value.dtype == dtype:
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if self.cache.backend == "triton" and KernelAttention.serves(self.layouts, cached.device, key_size, value_size):
            self._kernels = self._kernels or KernelAttention(self.cache, self.layouts)
            pool = self.cache.pool(index)
            return self._kernels(query, key, value, pool, reach, scale=scale, softcap=softcap, sinks=s_aux)

        outputs, first = [], 0
        for layout in self.layouts:
            queries, keys, values = query, key, value
            if layout.count < total:
                queries, keys, values = (x.narrow(2, first, layout.count) for x in (query, key, value))
            first += layout.count
            new = torch.cat([keys, values], dim=-1)
            rows = cached if layout.slots.stop - layout.slots.start == cached.shape[0] else cached[layout.slots]
            if line := layout.is_line:
                rows.index_copy_(2, layout.cache_entries, new)
            else:
                cached[layout.cache_slots, :, layout.cache_entries] = new[0].transpose(0, 1)
                queries = layout.to_rectangle(queries[0].transpose(0, 1)).transpose(1, 2)
            keys, values = rows.narrow(2, 0, layout.context).split_with_sizes([key_size, value_size], -1)
            height, _, width, _ = queries.shape
            # The query heads of a group become extra query rows, so K and V are read once and never repeated.
            folded, bias = queries.reshape(height, kv_heads, group * width, key_size), layout.bias(reach, group, dtype)
            if softcap is None and s_aux is None:
                with without_cudnn(folded):
                    output = scaled_dot_product_attention(folded, keys, values, attn_mask=bias, scale=scale)
            else:
                output = _explicit_attention(folded, keys, values, bias, scale, softcap, s_aux)
            output = output.reshape(height, heads, width, value_size).transpose(1, 2)
            outputs.append(output if line else layout.from_rectangle(output)[None])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def without_cudnn(queries: Tensor) -> AbstractContextManager[object]:
    """An H100 prefers cuDNN, which builds a plan for each new pair of lengths: nearly every prompt, on the clock."""
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if queries.is_cuda else nullcontext()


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
        by_row = by_group.repeat_interleave(queries.shape[2] // by_group.shape[1], dim=1)
        total = total.logaddexp(by_row[..., None].to(total.dtype))
    return (scores - total).exp().to(values.dtype) @ values
