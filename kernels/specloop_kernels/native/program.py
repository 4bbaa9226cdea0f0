"""Fused ops, joined into a program that runs in one call. The ops are those of `layers`, a matmul and attention.

A matmul widens 16-bit weights in registers, and several rows share one pass over the weights. The norm before it, and
the bias, activation, gate and residual after it, are fused in. Values stay in fp32 between ops: for a 16-bit model,
only the KV cache and the program's results are rounded.
"""

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import check
from ..layers.rowwise import ACTIVATIONS, Norm
from .batch import Batch, address_of
from .library import call
from .panels import Panels

_NORMALISE, _MATMUL, _ACTIVATE, _ROTATE, _JOIN, _ATTEND = range(6)
_OUT_OF_MEMORY = 1
_CPU = torch.device("cpu")


class Operand(NamedTuple):
    """[T, heads, size]: `heads` runs of columns, `stride` apart, in a value whose rows are `width` long."""

    value: int
    width: int
    offset: int
    heads: int
    stride: int
    size: int

    def columns(self, offset: int, heads: int, stride: int, size: int) -> "Operand":
        """Another view of the same value."""
        if min(offset, stride, heads - 1, size - 1) < 0 or offset + (heads - 1) * stride + size > self.width:
            raise ValueError(f"{heads} runs of {size} columns, {stride} apart from {offset}, exceed {self.width}")
        return Operand(self.value, self.width, offset, heads, stride, size)


class _Norm(ctypes.Structure):
    _fields_ = (("tables", c_void_p * 2), ("sizes", c_int64 * 3), ("eps", c_double))


class _Matrix(ctypes.Structure):
    _fields_ = (("panels", c_void_p), ("bias", c_void_p), ("outputs", c_int64), ("type", c_int64))


class _Op(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        ("operands", c_int64 * len(Operand._fields) * 4),
        ("norm", _Norm),
        ("matrices", c_void_p),
        ("matrix_count", c_int64),
        ("activation", c_int64),
        ("gated", c_int64),
        ("pairs", c_void_p),
        ("layer", c_int64),
        ("scale", c_double),
        ("softcap", c_double),
        ("sinks", c_void_p),
    )


class Program:
    """Declare the inputs and ops, `finish` with the outputs, and then call it. Every value is fp32.

    All that is not a value is checked once, as the op is added.
    """

    def __init__(self) -> None:
        self._inputs: list[Operand] = []
        self._values: list[Operand] = []
        self._steps: list[tuple[_Op, list[Operand | None]]] = []
        self._alive: list[object] = []  # what the ops point to

    def input(self, heads: int, size: int) -> Operand:
        self._inputs.append(self._new_value(heads, size))
        return self._inputs[-1]

    def normalise(self, x: Operand, norm: Norm, *, residual: Operand | None = None) -> Operand:
        _require_shape("residual", residual, x.heads, x.size)
        return self._add(_NORMALISE, (x.heads, x.size), x, residual, norm=self._norm(norm, x))

    def multiply(
        self,
        x: Operand,
        matrices: Sequence[tuple[Panels, Tensor | None]],
        *,
        norm: Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
        residual: Operand | None = None,
    ) -> Operand:
        """activation(norm(x) times each matrix plus its bias, side by side) + residual.

        If `gated` there are two matrices, and the first's activation multiplies the second.
        """
        described = (_Matrix * len(matrices))()
        for matrix, (panels, bias) in zip(described, matrices, strict=True):
            _require_shape("x", x, 1, panels.inputs)
            matrix.panels, matrix.outputs, matrix.type = self._keep(panels.data), panels.outputs, panels.type
            matrix.bias = self._table("bias", bias, (panels.outputs,))
        widths = [panels.outputs for panels, _ in matrices]
        if not widths or (gated and widths != [widths[0]] * 2):
            raise ValueError(f"a matmul needs a matrix, and a gated one two of equal size; got outputs {widths}")
        shape = 1, widths[0] if gated else sum(widths)
        _require_shape("residual", residual, *shape)
        self._alive.append(described)
        fields = dict(matrices=ctypes.addressof(described), matrix_count=len(widths), gated=gated)
        return self._add(_MATMUL, shape, x, residual, norm=self._norm(norm, x), activation=_code(activation), **fields)

    def activate(self, x: Operand, kind: str, *, up: Operand | None = None) -> Operand:
        _require_shape("up", up, x.heads, x.size)
        return self._add(_ACTIVATE, (x.heads, x.size), x, up, activation=_code(kind))

    def rotate(self, x: Operand, pairs: Tensor, turns: Operand, *, norm: Norm | None = None) -> Operand:
        address = self._table("pairs", pairs, (2, x.size), torch.int32)
        if pairs.min() < 0 or pairs.max() >= x.size:
            raise ValueError(f"pairs must be from 0 to {x.size - 1}")
        _require_shape("turns", turns, 2, x.size)
        if turns.stride != x.size:
            raise ValueError("the two halves of turns must be adjacent")
        return self._add(_ROTATE, (x.heads, x.size), x, turns, norm=self._norm(norm, x), pairs=address)

    def join(self, x: Operand, y: Operand) -> Operand:
        _require_shape("y", y, x.heads, y.size)
        return self._add(_JOIN, (x.heads, x.size + y.size), x, y)

    def attend(
        self,
        layer: int,
        queries: Operand,
        keys: Operand,
        values: Operand,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Operand:
        """Write the keys and values to this layer of the batch's pool, and attend as `pooled_tree_attention` does."""
        _require_shape("keys", keys, values.heads, queries.size)
        if layer < 0 or queries.heads % keys.heads:
            raise ValueError(f"layer {layer} cannot share {keys.heads} KV heads among {queries.heads} query heads")
        fields = dict(layer=layer, scale=queries.size**-0.5 if scale is None else scale, softcap=softcap or 0)
        address = self._table("sinks", sinks, (queries.heads,))
        return self._add(_ATTEND, (queries.heads, values.size), queries, keys, values, sinks=address, **fields)

    def finish(self, *outputs: Operand, batched: Collection[Operand] = ()) -> "Program":
        """Each output is an op's whole result. A temporary's memory is used again after its last reader.

        The outputs in `batched` come as [1, T, heads * size], as a model's own layers would give them.
        """
        given = [*self._inputs, *outputs]
        slots, widths = {each.value: slot for slot, each in enumerate(given)}, [each.width for each in given]
        if not self._inputs or len(slots) < len(given) or any(each != self._values[each.value] for each in outputs):
            raise ValueError("a program needs an input, and its outputs must be distinct results of its ops")
        last_use = {each.value: index for index, (_, used) in enumerate(self._steps) for each in used if each}
        free: dict[int, list[int]] = defaultdict(list)
        for index, (op, operands) in enumerate(self._steps):
            used = {each.value: each for each in operands if each}
            for value in used.keys() - slots.keys():
                if not free[width := used[value].width]:
                    free[width].append(len(widths))
                    widths.append(width)
                slots[value] = free[width].pop()
            for place, each in enumerate(operands):
                op.operands[place] = (slots[each.value], *each[1:]) if each else ()
            for value, each in used.items():
                if last_use[value] == index and slots[value] >= len(given):
                    free[each.width].append(slots[value])
        self._outputs = [(each, each in batched) for each in outputs]
        ops, sizes = (_Op * len(self._steps))(*(op for op, _ in self._steps)), (c_int64 * len(widths))(*widths)
        self._alive += [ops, sizes]
        self._code = ctypes.addressof(ops), len(ops), ctypes.addressof(sizes), len(sizes)
        return self

    def __call__(self, *inputs: Tensor, batch: Batch | None = None) -> list[Tensor]:
        """[T, heads, size] for each input -> the same for each output. Attention needs `batch`.

        An input of one head may also be [1, T, size].
        """
        rows, values = inputs[0].numel() // self._inputs[0].width, []
        for x, declared in zip(inputs, self._inputs, strict=True):
            shape, size = x.shape, declared.size
            fits = shape == (rows, declared.heads, size) or (declared.heads == 1 and shape == (1, rows, size))
            if not fits or not x.is_cpu:
                expected = [rows, declared.heads, declared.size]
                raise ValueError(f"an input must be {expected} on a CPU, got {list(x.shape)} on {x.device}")
            values.append(x if x.dtype == torch.float32 and x.is_contiguous() else x.float().contiguous())
        outputs = []
        for each, is_batched in self._outputs:
            sizes = (1, rows, each.width) if is_batched else (rows, each.heads, each.size)
            outputs.append(values[0].new_empty(sizes))
        if rows:
            addresses = array("q", map(Tensor.data_ptr, values + outputs))
            place = address_of(addresses), len(addresses), rows, batch.address if batch else None
            if status := call("run_program", *self._code, *place, torch.get_num_threads()):
                if status == _OUT_OF_MEMORY:
                    raise MemoryError(f"no memory for a pass of {rows} tokens")
                raise IndexError(f"the {rows} rows of this pass do not match its batch, or lie outside its KV pool")
        return outputs

    def __deepcopy__(self, _memo: object) -> "Program":
        """A finished program never changes, and a copy's ops would point to the original's tables."""
        return self

    def _new_value(self, heads: int, size: int) -> Operand:
        self._values.append(Operand(len(self._values), heads * size, 0, 1, 0, 1).columns(0, heads, size, size))
        return self._values[-1]

    def _add(self, kind: int, shape: tuple[int, int], *operands: Operand | None, **fields: Any) -> Operand:
        for each in operands:
            if each and (each.value >= len(self._values) or self._values[each.value].width != each.width):
                raise ValueError("an operand must be a value of this program")
        out = self._new_value(*shape)
        self._steps.append((_Op(kind=kind, **fields), [out, *operands]))
        return out

    def _norm(self, norm: Norm | None, x: Operand) -> _Norm:
        if norm is None:
            return _Norm()
        heads = x.heads if any(table is not None and len(table) > 1 for table in norm[:2]) else 1
        tables = [table if table is None or len(table) > 1 else table.expand(heads, -1) for table in norm[:2]]
        addresses = tuple(self._table("a norm's weight", table, (heads, x.size)) for table in tables)
        return _Norm(addresses, (x.size, x.size if heads > 1 else 0, norm.centred), norm.eps)

    def _table(
        self, name: str, table: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> int | None:
        if table is None:
            return None
        check(name, table, shape, dtype, _CPU)
        return self._keep(table.detach().clone(memory_format=torch.contiguous_format))  # its owner may resize it

    def _keep(self, tensor: Tensor) -> int:
        self._alive.append(tensor)
        return tensor.data_ptr()


def _code(activation: str | None) -> int:
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"unknown activation {activation!r}: choose one of {', '.join(ACTIVATIONS)}")
    return (None, *ACTIVATIONS).index(activation)


def _require_shape(name: str, operand: Operand | None, heads: int, size: int) -> None:
    if operand is not None and (operand.heads, operand.size) != (heads, size):
        raise ValueError(f"{name} must be [T, {heads}, {size}], got [T, {operand.heads}, {operand.size}]")
