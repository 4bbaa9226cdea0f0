"""The attention function that transformers calls in place of its own. It owns the KV cache and the tree mask.

It runs the Triton kernels or SDPA. A CPU's fused pass does not call it: there attention runs inside a native program,
which takes only the cache and the blocks from `CachedAttention`.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from specloop.errors import SpecloopError
from specloop.target.flat_block import FlatBlock
from specloop.target.kernel_attention import KernelAttention
from specloop.target.kv_cache import KVCache, KVLayer
from specloop.target.kv_dtype import rounded

IMPLEMENTATION = "specloop"


class _Current(threading.local):
    attend: Callable[..., Tensor] | None = None


_current = _Current()


@contextmanager
def attending_with(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Meanwhile `attend` serves this thread's attention. A keyword would not do: some families' layers drop them."""
    previous, _current.attend = _current.attend, attend
    try:
        yield
    finally:
        _current.attend = previous


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, T, D] each -> [1, T, heads, D], by the pass's `specloop` keyword or else by `attending_with`."""
    attend = options.pop("specloop", None) or _current.attend
    if attend is None:
        raise SpecloopError(f"{type(module).__name__} was called outside one of specloop's forward passes")
    return attend(query, key, value, attention_mask, module=module, **options), None


AttentionInterface.register(IMPLEMENTATION, attention)


class CachedAttention:
    """Serves the layers of one forward pass. It finds a layer's state by the layer's index, so a pass may skip some.

    A module that knows no index gets the next state in order.
    """

    def __init__(self, cache: KVCache, flats: Sequence[FlatBlock]) -> None:
        for flat in flats:
            flat.fit(cache)
        self.cache, self.flats = cache, flats
        self._calls: dict[int | None, Iterator[KVLayer]] = {}
        self._kernels: KernelAttention | None = None
        self._runs: list[FlatBlock] | None = None

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _mask: None = None,
        *,
        module: nn.Module | None = None,
        call: int | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_ignored: Any,
    ) -> Tensor:
        """A lowered pass has no modules, and names the `call`."""
        cache, layer = self.cache, self._state_of(module) if call is None else self.cache.calls[call]
        _, heads, total, key_size = query.shape
        _, kv_heads, _, value_size = value.shape
        group, dtype, span = heads // kv_heads, layer.dtype, layer.spec.span
        scale = key_size**-0.5 if scaling is None else scaling
        if not query.dtype == key.dtype == value.dtype == dtype:
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if cache.backend == "triton" and KernelAttention.serves(self.flats, query.device, key_size, value_size):
            self._kernels = self._kernels or KernelAttention(cache, self.flats)
            return self._kernels(query, key, value, layer.pool, span, scale=scale, softcap=softcap, sinks=s_aux)

        if self._runs is None:
            self._runs = [run for flat in self.flats for run in flat.by_context()]
        # A token attends to its own keys as later tokens will: rounded, and from the cache.
        every_new = rounded(torch.cat([key[0], value[0]], dim=-1), layer.pool.dtype)
        outputs, first = [], 0
        for flat in self._runs:
            queries, new = query, every_new
            if flat.count < total:
                queries, new = query.narrow(2, first, flat.count), new.narrow(1, first, flat.count)
            first += flat.count
            new, broken = _without_nan(flat, new)
            keys, values = flat.exchange(cache, layer, new)
            if keys.dtype != dtype:
                keys, values = keys.to(dtype), values.to(dtype)
            if not (line := flat.is_line):
                queries = flat.to_rectangle(queries[0].transpose(0, 1)).transpose(1, 2)
            height, _, width, _ = queries.shape
            # The query heads of a group become extra query rows, so K and V are read once and never repeated.
            folded, bias = queries.reshape(height, kv_heads, group * width, key_size), flat.bias(span, group, dtype)
            if softcap is None and s_aux is None:
                with without_cudnn(folded):
                    output = scaled_dot_product_attention(folded, keys, values, attn_mask=bias, scale=scale)
            else:
                output = _explicit_attention(folded, keys, values, bias, scale, softcap, s_aux)
            output = output.reshape(height, heads, width, value_size).transpose(1, 2)
            output = output if line else flat.from_rectangle(output)[None]
            outputs.append(output if broken is None else output.masked_fill(broken[:, None, None], torch.nan))
        return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _state_of(self, module: nn.Module | None) -> KVLayer:
        """A layer may attend more than once."""
        index, known = getattr(module, "layer_idx", None), self.cache.calls_of_layer
        index = index if index in known else None
        if index not in self._calls:
            self._calls[index] = iter(self.cache.calls if index is None else known[index])
        return next(self._calls[index])


def _without_nan(flat: FlatBlock, new: Tensor) -> tuple[Tensor, Tensor | None]:
    """A tree's keys and values, [KV heads, t, C], made finite; and which tokens' were not, if any might be.

    SDPA's mask does not stop a NaN, so a rejected node's would reach the root. The node's own output carries it on.
    """
    block = flat.block
    if block.is_prompt or block.depths.shape[1] == 1 or (block.context is None and math.isfinite(new.sum())):
        return new, None
    finite = new.isfinite()
    return new.where(finite, 0), ~finite.all((0, 2))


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
    wide = torch.promote_types(queries.dtype, torch.float32)  # as in SDPA: a score in 16 bits is the larger error
    scores = (queries.to(wide) @ keys.to(wide).mT) * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + bias
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        by_group = sinks.view(keys.shape[1], -1)
        by_row = by_group.repeat_interleave(queries.shape[2] // by_group.shape[1], dim=1)
        total = total.logaddexp(by_row[..., None].to(total.dtype))
    return (scores - total).exp().to(values.dtype) @ values
