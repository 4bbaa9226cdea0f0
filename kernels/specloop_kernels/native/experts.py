"""Stacked experts in the native matmul's layout, and a router's arithmetic. No row's values depend on another row."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..checks import check
from ..layers.rowwise import ACTIVATIONS
from .blocks import TYPES, Blocks
from .library import call
from .panels import Panels

_CPU = torch.device("cpu")
_ACTIVATION_CODES = {"sigmoid": -1} | {name: 1 + index for index, name in enumerate(ACTIVATIONS)}


class StackedPanels:
    """One `Panels` for each expert's matrix [outputs, inputs]. The twin of `multiply` is `routed_matmul`."""

    def __init__(self, matrices: Iterable[Tensor | Blocks]) -> None:
        self.experts = [Panels(matrix) for matrix in matrices]
        shapes = {(panels.outputs, panels.inputs) for panels in self.experts}
        if len(shapes) != 1:
            raise ValueError(f"the experts must have one shape, got {sorted(shapes)}")
        self.outputs, self.inputs = shapes.pop()
        self._list_addresses()

    @property
    def type(self) -> int:
        """The first expert's. Floats are narrowed expert by expert, so another's may differ."""
        return self.experts[0].type

    @property
    def block_type(self) -> str | None:
        return self.experts[0].block_type

    def repack(self, matrices: Iterable[Tensor | Blocks]) -> None:
        try:
            for panels, matrix in zip(self.experts, matrices, strict=True):
                panels.repack(matrix)
        finally:
            self._list_addresses()

    def _list_addresses(self) -> None:
        self._table = torch.tensor([(panels.data.data_ptr(), panels.type) for panels in self.experts], device=_CPU)

    def __deepcopy__(self, _memo: object) -> "StackedPanels":
        """A copy of a model shares its panels."""
        return self

    def multiply(
        self, x: Tensor, routes: Tensor, *, bias: Tensor | None = None, shares: Tensor | None = None
    ) -> tuple[Tensor, int]:
        """x [T, 1 or R, inputs] and routes [T, R] -> fp32 [T, R, outputs], and how many experts were read.

        With `shares` [T, R], it is [T, 1, outputs]: each token's weighted sum, in the order of its routes.
        `bias` is [experts, outputs]. A route that names no expert gives zeros.
        """
        check("routes", routes, "TR", torch.int64, _CPU)
        tokens, width = routes.shape
        is_shared = x.shape[1:2] == (1,)
        check("x", x, (tokens, 1 if is_shared else width, self.inputs), TYPES, _CPU)
        if bias is not None:
            check("bias", bias, (len(self.experts), self.outputs), TYPES, _CPU)
            bias = _floats(bias)
        if shares is not None:
            check("shares", shares, (tokens, width), TYPES, _CPU)
            shares = _floats(shares)
        out = x.new_empty((tokens, width if shares is None else 1, self.outputs), dtype=torch.float32)
        if not routes.numel():
            return out.zero_(), 0
        weights = self._table, len(self.experts), self.outputs, self.inputs, bias
        rows = _floats(x), width if is_shared else 1, routes.contiguous(), tokens * width
        sums = shares, 1 if shares is None else width, out
        read = call("multiply_routed", *weights, *rows, *sums, torch.get_num_threads())
        if read < 0:
            raise MemoryError(f"no memory to route {tokens} tokens")
        return out, read


def unpacked_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, which is its twin, for a weight with few outputs."""
    check("weight", weight, "NK", TYPES, _CPU)
    outputs, inputs = weight.shape
    check("x", x, (*x.shape[:-1], inputs), TYPES, _CPU)
    out = x.new_empty((*x.shape[:-1], outputs), dtype=torch.float32)
    rows = x.shape[:-1].numel()
    call("multiply_unpacked", _floats(x), rows, inputs, _floats(weight), outputs, out, torch.get_num_threads())
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def activate_all(x: Tensor, kind: str) -> Tensor:
    """`kind` is "sigmoid" or one of `ACTIVATIONS`, and torch's function of that name is the twin."""
    check("x", x, x.shape, TYPES, _CPU)
    out = x.new_empty(x.shape, dtype=torch.float32)
    call("activate_all", _floats(x), x.numel(), _ACTIVATION_CODES[kind], out, torch.get_num_threads())
    return out.to(x.dtype)


def _floats(x: Tensor) -> Tensor:
    return x.float().contiguous()
