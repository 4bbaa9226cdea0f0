"""A weight matrix in the layout that the native matmul reads."""

import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

from ..checks import check
from ..runtime import cdiv
from .library import call

TYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of vectors.h


class Panels:
    """A copy of `weight` [outputs, inputs], in the narrowest of `TYPES` that holds it exactly."""

    def __init__(self, weight: Tensor) -> None:
        check("weight", weight, "NK", TYPES, torch.device("cpu"))
        if not weight.numel():
            raise ValueError(f"weight must not be empty, got shape {list(weight.shape)}")
        self.outputs, self.inputs = weight.shape
        self.type = stored = TYPES.index(weight.dtype)
        if weight.dtype == torch.float32:
            weight = weight if weight.T.is_contiguous() else weight.contiguous()
            self.type = call("narrowest_type", weight, weight.numel())
        width = call("panel_width")
        self.data = _HUGE_PAGES.take(cdiv(self.outputs, width) * width * self.inputs * TYPES[self.type].itemsize)
        call(
            "pack_panels",
            weight,
            stored,
            *weight.shape,
            *weight.stride(),
            self.data,
            self.type,
            torch.get_num_threads(),
        )

    def rows(self, ids: Tensor) -> Tensor:
        """ids [...] -> those rows of the weight, fp32 [..., inputs]."""
        check("ids", ids, ids.shape, device=self.data.device)
        rows = self.data.new_empty((*ids.shape, self.inputs), dtype=torch.float32)
        shape = self.outputs, self.inputs
        if call(
            "unpack_rows", self.data, self.type, *shape, ids.contiguous(), ids.numel(), rows, torch.get_num_threads()
        ):
            raise IndexError(f"ids must be from 0 to {self.outputs - 1}")
        return rows


class _HugePages:
    """A step reads every weight once, so with 4 KB pages each page is a TLB miss. Matrices share huge ones.

    A mapping is freed with the last tensor in it.
    """

    _MAPPING_BYTES = 32 * 2**20

    def __init__(self) -> None:
        self._free, self._lock = torch.empty(0, dtype=torch.uint8, device="cpu"), threading.Lock()

    def take(self, size: int) -> Tensor:
        size = cdiv(size, 64) * 64
        if size > self._MAPPING_BYTES // 4:
            return self._map(size)
        with self._lock:
            if size > len(self._free):
                self._free = self._map(self._MAPPING_BYTES)
            taken, self._free = self._free[:size], self._free[size:]
        return taken

    @staticmethod
    def _map(size: int) -> Tensor:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # this system has no transparent huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)


_HUGE_PAGES = _HugePages()
