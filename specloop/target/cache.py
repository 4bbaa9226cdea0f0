"""The keys and values of every layer, in one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specloop.core.memory import free_memory
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError
from specloop_kernels.compact import compact_pool

_ALWAYS_FITS = 2**26  # bytes; below this, asking would cost more than allocating


@dataclass(frozen=True)
class LayerShape:
    kv_heads: int
    key_size: int
    value_size: int


class KVCache:
    """One pool of [layers, KV heads, entries, key size + value size], so that one launch compacts all layers.

    Slot s owns `positions` entries from `offsets[s]` on. Its entry i holds position i of its text, and a tree's nodes
    lie after the text in node order. Rejected nodes need no clearing: they are masked, then overwritten.
    """

    backend = "torch"  # of the attention over it
    store: Tensor
    offsets: Tensor  # [slots] int64, on the pool's device

    def __init__(
        self, layers: Sequence[LayerShape], *, slots: int, positions: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._layers = layers
        heads = max(layer.kv_heads for layer in layers)
        channels = max(layer.key_size + layer.value_size for layer in layers)
        self._by_slot = torch.empty((len(layers), slots, heads, 0, channels), dtype=dtype, device=device)
        self.reserve(positions)

    def reserve(self, positions: int) -> None:
        """Make room for this many positions in each slot. It grows only for a tree wider than its shape promised."""
        old = self._by_slot
        layers, slots, heads, held, channels = old.shape
        if positions <= held:
            return
        size = layers * slots * heads * positions * channels * old.element_size()
        if size > _ALWAYS_FITS and size > (free := free_memory(old.device)):
            raise SpecloopError(
                f"a KV cache for {slots} requests of {positions} tokens needs {size / 1e9:.1f} GB, and {old.device} "
                f"has {free / 1e9:.1f} GB free; lower engine.batch_size or max_new_tokens"
            )
        # Zeros, because a masked entry is still multiplied by its weight of 0, and stale memory may hold NaN.
        self.store = old.new_zeros((layers, heads, slots * positions, channels))
        self._by_slot = self.store.unflatten(2, (slots, positions)).transpose(1, 2)
        self._by_slot[:, :, :, :held] = old
        self.offsets = torch.arange(slots, device=old.device) * positions
        self._pools = [
            self.store[index, : layer.kv_heads, :, : layer.key_size + layer.value_size]
            for index, layer in enumerate(self._layers)
        ]
        self._views = [pool.unflatten(1, (slots, positions)).transpose(0, 1) for pool in self._pools]

    @property
    def positions(self) -> int:
        """A slot's room. It grows on each reallocation: compare this, since a freed address can be reused."""
        return self._by_slot.shape[3]

    def pool(self, layer: int) -> Tensor:
        """[KV heads, entries, key size + value size]"""
        return self._pools[layer]

    def layer(self, index: int) -> Tensor:
        """The layer's pool, viewed as [slots, KV heads, positions, key size + value size]."""
        return self._views[index]

    def keep_path(self, starts: Tensor, verdict: Verdict, backend: str) -> None:
        """Move the accepted nodes of the trees rooted at `starts` [B] to the end of the text."""
        if verdict.path.shape[1] > 1:
            offsets = self.offsets if starts.shape == self.offsets.shape else self.offsets[: starts.shape[0]]
            compact_pool(self.store, offsets, starts, verdict.path, verdict.count, backend=backend)

    def clear(self, row: int) -> None:
        self._by_slot[:, row] = 0
