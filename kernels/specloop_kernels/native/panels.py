"""A weight matrix in the layout that the native matmul reads."""

import copy

import torch
from torch import Tensor

from ..checks import check
from ..runtime import cdiv
from .blocks import BLOCK_TYPES, TYPES, Blocks
from .library import call


class Panels:
    """A copy of `weight` [outputs, inputs]: a tensor in the narrowest of `TYPES` that holds it exactly, or `Blocks`."""

    def __init__(self, weight: Tensor | Blocks) -> None:
        if not isinstance(weight, Blocks):
            check("weight", weight, "NK", TYPES, torch.device("cpu"))
        if 0 in weight.shape:
            raise ValueError(f"weight must not be empty, got shape {list(weight.shape)}")
        self.outputs, self.inputs = weight.shape
        self.data = torch.empty(0, device="cpu")
        self.repack(weight)

    @property
    def block_type(self) -> str | None:
        """One of `BLOCK_TYPES`, or None if the weights are floats."""
        return None if self.type < len(TYPES) else list(BLOCK_TYPES)[self.type - len(TYPES)]

    def repack(self, weight: Tensor | Blocks) -> None:
        """Take new values. If they need another type the data moves, so make every program over it again."""
        if isinstance(weight, Blocks):
            self._pack_blocks(weight)
        else:
            self._pack_floats(weight)

    def _bytes_for(self, outputs: int) -> int:
        """The size of the whole panels that hold this many rows of the weight."""
        return cdiv(outputs, call("panel_width")) * call("panel_bytes", self.type, self.inputs)

    def _pack_blocks(self, blocks: Blocks) -> None:
        if blocks.shape != (self.outputs, self.inputs):
            raise ValueError(f"weight must have shape {[self.outputs, self.inputs]}, got {list(blocks.shape)}")
        self.type = blocks.type_code
        size = self._bytes_for(self.outputs)
        if self.data.dtype != torch.uint8 or len(self.data) != size:
            self.data = blocks.data.new_empty(size)
        rows = blocks.data.contiguous()
        call("pack_blocks", rows, rows.shape[1], *blocks.shape, self.data, self.type, torch.get_num_threads())

    def _pack_floats(self, weight: Tensor) -> None:
        check("weight", weight, (self.outputs, self.inputs), TYPES, torch.device("cpu"))
        self.type = stored = TYPES.index(weight.dtype)
        if weight.dtype == torch.float32:
            weight = weight if weight.T.is_contiguous() else weight.contiguous()
            self.type = call("narrowest_type", weight, weight.numel())
        dtype = TYPES[self.type]
        if not self.data.numel() or self.data.dtype != dtype:
            self.data = weight.new_empty(self._bytes_for(self.outputs) // dtype.itemsize, dtype=dtype)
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

    def __deepcopy__(self, _memo: object) -> "Panels":
        """A copy of a model shares its panels."""
        return self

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

    def select(self, ids: Tensor) -> "Panels":
        """ids [n] -> a matrix of those rows alone, with the values that they have here."""
        check("ids", ids, "N", device=self.data.device)
        if self.block_type is None or not len(ids):
            return Panels(self.rows(ids))
        selected = copy.copy(self)
        selected.outputs = len(ids)
        selected.data = self.data.new_zeros(self._bytes_for(len(ids)))
        shape = self.outputs, self.inputs
        if call("select_block_rows", self.data, self.type, *shape, ids.contiguous(), len(ids), selected.data):
            raise IndexError(f"ids must be from 0 to {self.outputs - 1}")
        return selected
