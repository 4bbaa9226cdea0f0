"""CUDA graphs. A capture runs nothing. A replay repeats the work, with the same host values, at the same addresses."""

import weakref
from contextlib import contextmanager

import torch

from .memory import Pool, is_pinned, on_device, poison, storage_of
from .state import CPU, DeviceFault, plain_cpu, replace_each, tensors_in, thread
from .streams import on_stream


class _Block:
    """The memory of one storage, on which a graph has no claim unless the graph allocated it."""

    def __init__(self, storage, own):
        self.own, self.live = own, weakref.ref(storage)
        self._pointer, self._size, self._scratch = storage.data_ptr(), storage.nbytes(), None

    def storage(self):
        """None if it was freed or moved."""
        storage = self.live()
        if storage is not None and storage.data_ptr() == self._pointer:
            return storage
        if self.own and self._scratch is None:
            self._scratch = torch.UntypedStorage(self._size)
            poison(self._scratch)
        return self._scratch


class _Address:
    def __init__(self, block, tensor):
        self._block, self._dtype = block, tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        """A tensor over the block's memory that does not keep it alive."""
        if (storage := self._block.storage()) is None:
            raise DeviceFault(f"a graph is replayed over freed memory: {self._dtype} {list(self._layout[1])}")
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        return torch.empty(0, dtype=self._dtype).set_(alias, *self._layout)


class Graph:
    """`torch.cuda.CUDAGraph`."""

    gpu = None

    def __init__(self, keep_graph=False):
        self.reset()

    def reset(self):
        if getattr(self, "_pool", None) is not None:
            self._pool.graphs.discard(self)
        self.invalidated, self._complete, self._has_results = False, False, False
        self._pool = self._handle = None
        self._blocks, self._block_of = [], weakref.WeakKeyDictionary()
        self._work = []  # functions, and their arguments and results as addresses
        self._bound_work, self._bound_to = [], None  # the same with tensors, and the pointers that those assume

    def pool(self):
        return self._handle

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        gpu = self.gpu
        if gpu.current_stream() is gpu.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        gpu.refuse_in_capture("capture_begin")
        self._handle = PoolHandle() if pool is None else pool
        self._pool = gpu.memory.pools.setdefault(self._handle, Pool())
        self._pool.graphs.add(self)
        gpu.counts.captures += 1
        self._rank = self._handle.next_rank()
        thread.capture = self
        if capture_error_mode == "global":
            gpu.global_capture = self

    def capture_end(self):
        thread.capture = self.gpu.global_capture = None
        self._poison_results()
        if self.invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._complete = True

    def allocate(self, storage):
        self.gpu.memory.allocate(storage, self._pool)
        self._add_block(storage, own=True)

    def add(self, function, args, kwargs, results=()):
        """At each replay, call `function` and put what it returns into `results`."""
        with plain_cpu():
            self._work.append((function, replace_each(torch.Tensor, self._address, (args, kwargs, results))))

    def replay(self):
        if not self._complete:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if thread.capture is not None:
            self.gpu.refuse_in_capture("replay")
        self.gpu.counts.replays += 1
        for other in self._pool.graphs:
            # A later capture may have put its results where this graph has its temporaries.
            if other._rank > self._rank and other._has_results:
                other._poison_results()
        self._has_results = True
        storages = [block.storage() for block in self._blocks]  # held until the replay ends
        results = [storage for storage, block in zip(storages, self._blocks, strict=True) if block.own]
        self.gpu.enqueue_storages(storages, results)
        with plain_cpu():
            pointers = [None if storage is None else storage.data_ptr() for storage in storages]
            if pointers != self._bound_to:
                self._bound_work = replace_each(_Address, _Address.tensor, self._work)
                self._bound_to = pointers
            for function, (args, kwargs, results) in self._bound_work:
                fill(results, function(*args, **kwargs))

    def _add_block(self, storage, *, own):
        self._blocks.append(_Block(storage, own))
        self._block_of[storage] = self._blocks[-1]

    def _address(self, tensor):
        if not on_device(tensor) and not (is_pinned(tensor) and tensor.ndim):
            return tensor.clone()  # a host scalar is an argument of the kernel, and so a constant of the graph
        storage = storage_of(tensor)
        if storage not in self._block_of:
            self._add_block(storage, own=False)
        return _Address(self._block_of[storage], tensor)

    def _poison_results(self):
        self._has_results = False
        for block in self._blocks:
            if block.own and (storage := block.live()) is not None:
                poison(storage)


class PoolHandle:
    """What `torch.cuda.graph_pool_handle` returns."""

    def __init__(self):
        self._captures = 0

    def next_rank(self):
        self._captures += 1
        return self._captures


def fill(results, values):
    """Copy what a function returned into the tensors that stand for its results, if there are any."""
    if not (results := tensors_in(results)):
        return
    for result, value in zip(results, tensors_in(values), strict=True):
        if (result.shape, result.dtype) != (value.shape, value.dtype):
            raise DeviceFault(f"expected {result.dtype} {list(result.shape)}, got {value.dtype} {list(value.shape)}")
        if result.data_ptr() == value.data_ptr() and result.stride() == value.stride():
            continue
        if 0 in result.stride():  # an expanded tensor takes each value once
            once = tuple(slice(None) if stride else slice(1) for stride in result.stride())
            result, value = result[once], value[once]
        result.copy_(value)


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global", **_):
    """`torch.cuda.graph`."""
    graph.gpu.synchronize()
    with on_stream(stream or graph.gpu.Stream()):
        graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            graph.capture_end()
