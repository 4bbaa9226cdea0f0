"""One memory budget for the KV pools of an engine and its variants, which run in turn."""

from typing import Protocol
from weakref import WeakSet

import torch

from specloop.core.memory import free_memory
from specloop.engine.prefix_store import PrefixStore

_KV_SHARE = 0.9  # of the free memory; the rest is for activations and graphs
# A shared budget keeps its size until it is past this share of the memory, or under that share of a fresh measurement.
_MOST_KV_SHARE, _LEAST_OF_FRESH = 0.97, 0.8
_IDLE_SHARE = 0.5  # of the budget, which idle engines may keep, so that they need not capture their graphs again
_PREFIX_SHARE = 0.2  # of the budget, for each prefix cache
_MOST_HOST_PREFIX_BYTES = 2**32  # other programs share a host's memory


class Holder(Protocol):
    """One engine's buffers."""

    prefixes: PrefixStore

    @property
    def busy(self) -> bool: ...

    @property
    def pool_bytes(self) -> int: ...

    def evict(self) -> None: ...


class KVBudget:
    """The memory that the KV pools of an engine and its variants share.

    The running engine may use the whole budget. Idle engines keep their pools and graphs only while all the pools
    together take under half of it. The budget's size stays fixed while it is shared, so that both sides of a comparison
    get the same bytes. The prefix caches hold only what the pools leave.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._holders: WeakSet[Holder] = WeakSet()
        self._size: int | None = None

    def join(self, holder: Holder) -> None:
        if len(self._holders) < 2:
            self._size = None
        self._holders.add(holder)

    def measure(self, holder: Holder, activations: int) -> int:
        """The bytes that this holder's pools may take. Its largest step needs `activations` bytes beside them."""
        shared = self._size if len(self._holders) > 1 else None
        if shared is not None and shared > _MOST_KV_SHARE * self._available(holder):
            self._evict_idle(holder)  # their graphs and recurrent states take memory too
        available = self._available(holder)
        fresh = max(min(int(_KV_SHARE * available), available - activations), 0)
        if shared is None or not _LEAST_OF_FRESH * fresh <= shared <= _MOST_KV_SHARE * available:
            shared = fresh
        self._size = shared
        return shared

    def reclaimable(self, holder: Holder) -> int:
        """The bytes of its own pools, of those that it may evict, and of the prefix caches."""
        pools = sum(each.pool_bytes for each in self._holders if each is holder or not each.busy)
        return pools + self._cached_bytes()

    def prefix_capacity(self, store: PrefixStore, size: int, most: int | None) -> int:
        """The bytes that this prefix cache may hold now, of a budget of `size`. `most` is the user's limit."""
        if most is None:
            most = int(_PREFIX_SHARE * size)
            if self._device.type == "cpu":
                most = min(most, _MOST_HOST_PREFIX_BYTES)
        others = self._cached_bytes() - store.nbytes
        return max(min(most, size - self._pool_bytes() - others), 0)

    def make_room(self, holder: Holder, size: int) -> None:
        """This holder's pools are about to take `size` bytes."""
        others = sum(each.pool_bytes for each in self._holders if each is not holder)
        if self._size is not None and others + size > _IDLE_SHARE * self._size:
            self._evict_idle(holder)
        if self._size is not None:
            while_copying = self._pool_bytes() + size  # the old pools and the new ones exist together
            self._shrink_prefix_caches(self._size - while_copying)

    def rest(self, holder: Holder) -> None:
        """This holder's engine is idle. What follows, such as the lossless check, may need memory outside any pool."""
        shared = self._size is not None and len(self._holders) > 1
        if shared and holder.pool_bytes > _IDLE_SHARE * (self._size or 0):
            holder.evict()

    def _pool_bytes(self) -> int:
        return sum(each.pool_bytes for each in self._holders)

    def _cached_bytes(self) -> int:
        return sum(each.prefixes.nbytes for each in self._holders)

    def _shrink_prefix_caches(self, room: int) -> None:
        """Each gets an even share, so that neither side of a comparison is favoured."""
        if self._cached_bytes() > max(room, 0):
            stores = [each.prefixes for each in self._holders if each.prefixes.nbytes]
            for store in stores:
                store.shrink(room // len(stores))

    def _available(self, holder: Holder) -> int:
        return free_memory(self._device) + self.reclaimable(holder)

    def _evict_idle(self, holder: Holder) -> None:
        for other in self._holders:
            if other is not holder and not other.busy:
                other.evict()
