"""A weight matrix in the layout that the native matmul reads."""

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
        self.data = weight.new_empty(0)
        self.repack(weight)

    def repack(self, weight: Tensor) -> None:
        """Take new values. If they need another type the data moves, so make every program over it again."""
        check("weight", weight, (self.outputs, self.inputs), TYPES, torch.device("cpu"))
        self.type = stored = TYPES.index(weight.dtype)
        if weight.dtype == torch.float32:
            weight = weight if weight.T.is_contiguous() else weight.contiguous()
            self.type = call("narrowest_type", weight, weight.numel())
        width = call("panel_width")
        if not self.data.numel() or self.data.dtype != TYPES[self.type]:
            self.data = weight.new_empty(cdiv(self.outputs, width) * width * self.inputs, dtype=TYPES[self.type])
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
