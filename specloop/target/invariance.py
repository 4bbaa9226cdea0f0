"""Keeps a token's values from depending on what shares its pass, in the ops that the native kernels leave to torch.

torch picks the order of a sum by the tensor's shape, and computes the ragged end of an `exp` with other code than the
rest. That moves a last bit of fp32, which an integer matmul's rounding can make a whole step of int8. Such ops run in
float64 here, so their differences lie 29 bits below the last one that is kept. A router's matmul and the common
activations run in C, where they have no such difference and cost less.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from specloop.compat.torch import tree_map_only
from specloop.target.packed import PackedWeight, describe_blocks
from specloop.target.packed_experts import holds_packed_experts
from specloop.target.quantization import is_quantized
from specloop_kernels.native.blocks import TYPES
from specloop_kernels.native.experts import activate_all, unpacked_linear

_SUMS = """addmm baddbmm bmm einsum group_norm layer_norm linalg_vector_norm linear log_softmax logsumexp matmul mean mm
    norm normalize rms_norm scaled_dot_product_attention softmax std sum var __matmul__"""
_CURVES = """cos elu erf exp expm1 gelu log log1p log_sigmoid logaddexp mish polar pow sigmoid silu sin softplus tanh
    __pow__"""
_SHAPE_DEPENDENT = frozenset((_SUMS + " " + _CURVES).split())
_NATIVE_CURVES = {
    torch.sigmoid: "sigmoid",
    Tensor.sigmoid: "sigmoid",
    nn.functional.silu: "silu",
    nn.functional.gelu: "gelu",
}


def needs_invariance(model: nn.Module) -> bool:
    """Whether it has integer blocks or native experts. A quantised layer's library keeps its own arithmetic."""
    if describe_blocks(model):
        return True
    return any(map(holds_packed_experts, model.modules())) and not any(map(is_quantized, model.modules()))


def _invariantly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if function is nn.functional.linear and len(args) > 1 and all(map(_is_plain, args[:2])) and args[1].ndim == 2:
        return unpacked_linear(*args, **kwargs)
    is_default = kwargs in ({}, {"inplace": False}, {"approximate": "none"})
    if function in _NATIVE_CURVES and len(args) == 1 and _is_plain(args[0]) and is_default:
        return activate_all(args[0], _NATIVE_CURVES[function])
    return in_float64(function, *args, **kwargs)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in TYPES and tensor.is_cpu


def in_float64(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` in float64, and rounds its result to the type that it would have had."""
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point()]
    is_native = any(isinstance(each, PackedWeight) for each in tensors)
    if not tensors or is_native or kwargs.get("inplace") or kwargs.get("out") is not None:
        return function(*args, **kwargs)
    dtype = kwargs.pop("dtype", None) or tensors[0].dtype
    args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
    result = function(*args, **kwargs)
    return result.to(dtype.to_complex() if result.is_complex() else dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


class Invariant(TorchFunctionMode):
    """Under it, every op that depends on shapes runs in C or `in_float64`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _SHAPE_DEPENDENT:
            return _invariantly(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def _call_invariantly(module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with Invariant():
        return module(*args, **kwargs)


def make_invariant(graph: Graph) -> None:
    """The same for a lowered graph, whose other calls then pay nothing. `call` runs a module that is called whole."""
    for node in graph.nodes:
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", None)
        if name == "call":
            node.target = _call_invariantly
        elif name in _SHAPE_DEPENDENT:
            function = getattr(Tensor, name) if node.op == "call_method" else node.target
            node.op, node.target = "call_function", _wide_call(function)


def _wide_call(function: Callable[..., Any]) -> Callable[..., Any]:
    def wide_call(*args: Any, **kwargs: Any) -> Any:
        return _invariantly(function, *args, **kwargs)

    return wide_call
