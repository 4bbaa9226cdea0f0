"""Which storages lie on the device or in pinned memory, and how much of the device they take."""

import threading
import weakref

import torch

from .state import plain_cpu

_MOST_POISONED = 2**26  # bytes. A larger `empty` stays untouched, and so takes none of the host's memory.


def storage_of(tensor):
    """None for a tensor that has none, such as a sparse one."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def on_device(tensor):
    return hasattr(storage_of(tensor), "allocation")


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pinned", False)


def pin(tensor):
    storage_of(tensor).pinned = True
    return tensor


def poison(storage):
    """All bits set: NaN as a float, and -1 as an integer."""
    if storage.nbytes() <= _MOST_POISONED:
        with plain_cpu():
            storage.fill_(0xFF)


class Pool:
    """The memory of the graphs that share it. It keeps as much as it ever held at once, until the last graph goes."""

    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.used = self.peak = 0


class Allocation:
    """A storage's share of the device. The storage holds it as an attribute, so the two go together.

    last_write  the `Moment` of the last work that wrote it.
    """

    def __init__(self, memory, size, pool):
        self.memory, self.size, self.pool = memory, size, pool
        self.last_write = None

    def __del__(self):
        self.memory.release(self)


class Memory:
    """In bytes, with no rounding and no fragmentation."""

    def __init__(self, total):
        self.total, self.used, self.peak = total, 0, 0
        self.pools = weakref.WeakValueDictionary()  # by handle
        self._lock = threading.RLock()  # a collection may free a tensor while this thread allocates

    @property
    def reserved(self):
        return self.used + sum(pool.peak - pool.used for pool in self.pools.values() if pool.graphs)

    def allocate(self, storage, pool=None, size=None):
        size = storage.nbytes() if size is None else size
        with self._lock:
            free = self.total - (self.reserved if self.pools else self.used)
            reusable = 0 if pool is None else pool.peak - pool.used
            if size > free + reusable:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {size} bytes, and {free} of {self.total} are free."
                )
            self.used += size
            self.peak = max(self.peak, self.used)
            if pool is not None:
                pool.used += size
                pool.peak = max(pool.peak, pool.used)
        storage.allocation = Allocation(self, size, pool)

    def release(self, allocation):
        with self._lock:
            self.used -= allocation.size
            if allocation.pool is not None:
                allocation.pool.used -= allocation.size
