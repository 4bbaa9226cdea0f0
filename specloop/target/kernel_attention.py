"""One layout's attention through the `tree_attention` kernel, which also writes the cache."""

import torch
from torch import Tensor

import specloop_kernels
from specloop.core.tree import EMPTY, MAX_NODES
from specloop.target.layout import Layout, Reach

# The kernel holds whole heads in registers.
_MAX_HEAD_SIZE = 256


class KernelAttention:
    """Made once for a layout, and called by every layer."""

    def __init__(self, layout: Layout) -> None:
        block, rows, new = layout._block, layout._span, layout._width
        old = block.first_node
        skipped = torch.nn.functional.pad(block.tokens[rows, :new] == EMPTY, (old, 0))
        self._layout = layout
        self._starts = block.starts[rows].contiguous()
        self._depths = block.depths[rows, : old + new].masked_fill(skipped, -1).contiguous()
        self._ancestors = _pack_bits(block.visible[rows, :new, : old + new])

    @staticmethod
    def serves(layout: Layout, key_size: int, value_size: int) -> bool:
        """Trees and short pieces of text. A long prompt chunk has rows enough to fill a GPU through SDPA."""
        fits = layout._block.depths.shape[1] <= MAX_NODES and max(key_size, value_size) <= _MAX_HEAD_SIZE
        return fits and layout.count > 0

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cached: Tensor,
        reach: Reach,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The layout's tokens, [1, heads, t, D] each, and a layer's cache -> [1, t, heads, value size]."""
        layout = self._layout
        queries, keys, values = (
            layout.to_rectangle(x[0].transpose(0, 1).to(cached.dtype)) for x in (queries, keys, values)
        )
        output = specloop_kernels.tree_attention(
            queries,
            keys,
            values,
            cached[layout.slots],
            self._starts,
            self._depths,
            self._ancestors,
            scale=scale,
            window=reach.window,
            chunk=reach.chunk,
            first=reach.first,
            causal=reach.causal,
            softcap=softcap,
            sinks=sinks,
            backend="triton",
        )
        return layout.from_rectangle(output)[None]


def _pack_bits(visible: Tensor) -> Tensor:
    """[b, n, m] bool -> [b, n, ceil(m / 64)] int64, as `tree_ancestry` packs them."""
    bits = visible << (torch.arange(visible.shape[2], device=visible.device) & 63)
    words = [word.sum(2, keepdim=True) for word in bits.split(64, dim=2)]
    return words[0] if len(words) == 1 else torch.cat(words, dim=2)
