"""Weights that live only in the native kernels' layout, inside a model whose modules are unchanged."""

import copy
import ctypes
import mmap
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specloop.compat.torch import (
    buffer_table,
    mutates,
    parameter_table,
    tree_map_only,
    without_subclass_functions,
    wrapper_tensor,
)
from specloop.target.block_types import choose_block_types
from specloop.target.quantization import is_quantized
from specloop_kernels.native.blocks import Blocks
from specloop_kernels.native.panels import TYPES, Panels
from specloop_kernels.native.program import Program

Module = TypeVar("Module", bound=nn.Module)


class PackedWeight(Tensor):
    """To the model it is the weight as before, in `dtype`. Matmuls and lookups read its panels.

    Any other op gets an unpacked copy, which is slow but right. It cannot be written to.
    If the panels hold integer blocks, a matmul rounds its activations to int8.
    """

    panels: Panels
    transposed: bool  # as a Conv1D's is: [inputs, outputs]
    _matmul: tuple[Tensor | None, "NativeMatmul"] | None = None
    _is_param = True

    def __new__(cls, weight: Tensor | Blocks | Panels, dtype: torch.dtype, *, transposed: bool) -> "PackedWeight":
        """`Blocks` and `Panels` are always [outputs, inputs]. A tensor is [inputs, outputs] if `transposed`."""
        matrix = weight.T if transposed and isinstance(weight, Tensor) else weight
        panels = matrix if isinstance(matrix, Panels) else Panels(matrix)
        shape = (panels.inputs, panels.outputs) if transposed else (panels.outputs, panels.inputs)
        packed = wrapper_tensor(cls, torch.Size(shape), dtype=dtype, device=panels.data.device)
        packed.panels, packed.transposed = panels, transposed
        return packed

    def __repr__(self) -> str:  # type: ignore[override]
        held = self.panels.block_type or TYPES[self.panels.type]
        return f"PackedWeight({list(self.shape)}, {self.dtype}, held in {held})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match func, *args:
            case (nn.functional.linear, x, PackedWeight(transposed=False) as weight, bias):
                return weight.linear(x, bias)
            case (torch.addmm, Tensor(ndim=1) as bias, x, PackedWeight(transposed=True) as weight) if not kwargs:
                return weight.linear(x, bias)
            case (nn.functional.embedding, ids, PackedWeight(transposed=False) as weight) if not kwargs.get("max_norm"):
                return weight.lookup(ids)
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if mutates(func) and isinstance(args[0], cls):
            if kind := block_type(args[0]):
                raise TypeError(f"a weight in {kind} cannot be changed; change the 16-bit model, and quantise it again")
            raise TypeError("a packed weight cannot be changed; edit `target.model`, and call engine.refresh_weights()")
        args, kwargs = tree_map_only(PackedWeight, unpacked, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, _memo: object) -> "PackedWeight":
        return self

    def repack(self, weight: Tensor) -> None:
        """Take the values of the ordinary weight that it stands for. Integer blocks are rounded from them again."""
        matrix = weight.detach().T if self.transposed else weight.detach()
        kind = self.panels.block_type
        self.panels.repack(matrix if kind is None else Blocks.round(matrix, kind))
        self._matmul = None

    def unpack(self) -> Tensor:
        rows = self.lookup(torch.arange(self.panels.outputs, device=self.device))
        return rows.T.contiguous() if self.transposed else rows

    def lookup(self, ids: Tensor) -> Tensor:
        return self.panels.rows(ids.long()).to(self.dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._matmul is None or self._matmul[0] is not bias:
            self._matmul = bias, NativeMatmul([(self.panels, bias)])
        return self._matmul[1](x)


class NativeMatmul:
    """Several layers that read the same input; their outputs come side by side."""

    def __init__(self, matrices: Sequence[tuple[Panels, Tensor | None]]) -> None:
        self._sources = matrices
        self.update()

    def update(self) -> bool:
        """Read the biases and the panels' addresses again. As an update of `Derived`, it always succeeds."""
        self.matrices = [(panels, None if bias is None else bias.detach().float()) for panels, bias in self._sources]
        self._program: Program | None = None  # made on first use: it would keep replaced panels in memory
        return True

    def __call__(self, x: Tensor) -> Tensor:
        if self._program is None:
            program = Program()
            inputs = program.input(1, self.matrices[0][0].inputs)
            self._program = program.finish(program.multiply(inputs, self.matrices))
        (y,) = self._program(x.reshape(-1, 1, x.shape[-1]))
        return y.view(*x.shape[:-1], y.shape[2]).to(x.dtype)


def unpacked(weight: Tensor) -> Tensor:
    """An ordinary tensor with the same values: the weight itself, unless it is packed."""
    return weight.unpack() if isinstance(weight, PackedWeight) else weight


def block_type(weight: object) -> str | None:
    """Such as "q4_0", if the weight is packed in integer blocks."""
    return weight.panels.block_type if isinstance(weight, PackedWeight) else None


def describe_blocks(model: nn.Module) -> str | None:
    """The block types that a model holds, by falling count of matrices: "q4_0 with q8_0". None if it holds none."""
    counts = Counter(filter(None, map(block_type, model.parameters())))
    if not counts:
        return None
    commonest, *others = (kind for kind, _ in counts.most_common())
    return f"{commonest} with {', '.join(others)}" if others else commonest


def is_plain_linear(module: nn.Module) -> bool:
    """Quantised and patched layers, and most subclasses, have arithmetic of their own."""
    stock = type(module).forward in (nn.Linear.forward, Conv1D.forward) and "forward" not in vars(module)
    plain = type(parameter_table(module).get("weight")) in (nn.Parameter, PackedWeight)
    return stock and plain and not is_quantized(module)


def holds_matrix(module: nn.Module) -> bool:
    """Whether its weight can stay in a checkpoint's 16 bits."""
    return is_plain_linear(module) or (isinstance(module, nn.Embedding) and type(module.weight) is nn.Parameter)


@torch.inference_mode(False)
def pack_weights(model: nn.Module, *, widen: bool = False, quantization: str | None = None) -> None:
    """Pack the linear layers' weights, in place.

    `widen` is for a model that has just been read, with 16-bit matrices, and that nobody else holds. It becomes an
    fp32 model: its embeddings are packed too, and each matrix gives up its memory at once.
    `quantization`, q8_0 or q4_0, rounds the matrices that `choose_block_types` names. Integer blocks stay as they are.
    """
    modules = list(filter(holds_matrix if widen else is_plain_linear, model.modules()))
    kinds = {} if quantization is None else choose_block_types(model, quantization)
    in_use = addresses_held(model) if widen else {}
    weights = [module.get_parameter("weight") for module in modules]  # kept, so that no address is used twice
    done: dict[tuple[object, ...], PackedWeight] = {}
    for module, weight in zip(modules, weights, strict=True):
        kind, transposed = kinds.get(module), isinstance(module, Conv1D)
        is_packed = isinstance(weight, PackedWeight)
        if weight.dtype not in TYPES or not weight.numel() or block_type(weight) or (is_packed and kind is None):
            continue
        place = id(weight) if is_packed else weight.data_ptr()
        if (key := (place, weight.dtype, weight.shape, weight.stride(), transposed, kind)) not in done:
            done[key] = _packed(unpacked(weight).detach(), torch.float32 if widen else weight.dtype, transposed, kind)
        parameter_table(module)["weight"] = done[key]
        if widen and not is_packed:
            release_unless_shared(weight, (module, "weight"), in_use)


def _packed(weight: Tensor, dtype: torch.dtype, transposed: bool, kind: str | None) -> PackedWeight:
    if kind is None:
        return PackedWeight(weight, dtype, transposed=transposed)
    blocks = Blocks.round(weight.T if transposed else weight, kind)
    return PackedWeight(blocks, dtype, transposed=transposed)


@torch.inference_mode(False)
def repack_weights(packed: nn.Module, source: nn.Module) -> None:
    """Give the packed weights of one model the values that another model has under the same names."""
    values = dict(source.named_parameters(remove_duplicate=False))
    for name, weight in packed.named_parameters():
        if isinstance(weight, PackedWeight) and not isinstance(values[name], PackedWeight):
            weight.repack(values[name])


def addresses_held(model: nn.Module) -> dict[tuple[nn.Module, str], range]:
    """The memory of each module's tensors. A checkpoint's tensors may be overlapping views of one storage."""
    held = {}
    for module in model.modules():
        owned: dict[str, Any] = vars(module) | buffer_table(module) | parameter_table(module)
        for name, tensor in owned.items():
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                held[module, name] = range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
    return held


def release_unless_shared(
    weight: Tensor, place: tuple[nn.Module, str], in_use: dict[tuple[nn.Module, str], range]
) -> None:
    """Give up the memory of a weight that has been packed, and strike it from `in_use`."""
    if weight.is_contiguous():
        own = in_use.pop(place)
        if not any(other.start < own.stop and own.start < other.stop for other in in_use.values()):
            _release_pages(weight)


def _release_pages(weight: Tensor) -> None:
    """A checkpoint is mapped whole, and a page that was read would stay resident until the last tensor is gone."""
    first = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def sharing_tensors(module: Module) -> Module:
    """New modules around the same tensors, which can be packed without changing the original."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())})


@torch.inference_mode(False)
def with_unpacked_weights(model: Module) -> Module:
    """New modules around ordinary tensors. Integer blocks stay packed: as floats they would be another model."""
    tensors = {id(each): each for each in chain(model.parameters(), model.buffers())}
    packed = {key: nn.Parameter(unpacked(each)) for key, each in tensors.items() if is_packed_in_floats(each)}
    return copy.deepcopy(model, tensors | packed)


def is_packed_in_floats(weight: Tensor) -> bool:
    return isinstance(weight, PackedWeight) and block_type(weight) is None
