"""Stacked experts on a CPU: weights in the native kernels' layout, of which a pass reads only those that it routes to.

They run as an implementation of transformers' experts interface, so each family keeps its own router and gate.
"""

from collections.abc import Iterable, Iterator
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function
from transformers.integrations.moe import ExpertsInterface

from specloop.compat.torch import parameter_table, wrapper_tensor
from specloop.compat.transformers import (
    after_experts,
    experts_implementation,
    gated,
    is_routed,
    set_experts_implementation,
)
from specloop.target.experts_read import note_experts_read
from specloop.target.packed import PackedWeight, addresses_held, block_type, release_unless_shared, unpacked
from specloop.target.quantization import is_quantized
from specloop_kernels.native.blocks import BLOCK, TYPES, Blocks
from specloop_kernels.native.experts import StackedPanels

IMPLEMENTATION = "specloop_native"

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_SAME_ARITHMETIC = (None, "auto", "eager", "batched_mm", "grouped_mm", "specloop", IMPLEMENTATION)


class PackedExperts(PackedWeight):
    """A `PackedWeight` [experts, outputs, inputs], or if `transposed` [experts, inputs, outputs]."""

    panels: StackedPanels  # type: ignore[assignment]

    def __new__(cls, matrices: Iterable[Tensor | Blocks], dtype: torch.dtype, *, transposed: bool) -> "PackedExperts":
        """Each of `matrices` is [outputs, inputs] in any case."""
        panels = StackedPanels(matrices)
        sizes = (panels.inputs, panels.outputs) if transposed else (panels.outputs, panels.inputs)
        packed = wrapper_tensor(cls, torch.Size((len(panels.experts), *sizes)), dtype=dtype, device="cpu")
        packed.panels, packed.transposed = panels, transposed
        return packed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match func, *args:
            case (torch.bmm, x, PackedExperts(transposed=True) as weight) if not kwargs:
                # Llama 4 gives every token to every expert, as a row of zeros where it is not routed there.
                routes = torch.where(x.ne(0).any(2), torch.arange(len(x), device=x.device)[:, None], -1)
                return _multiply(x, weight.panels, routes).to(x.dtype)
            case (Tensor.__getitem__, PackedExperts() as weight, int() | Tensor(ndim=0) as expert):
                return weight.matrix(int(expert))
        return super().__torch_function__(func, types, args, kwargs)

    def matrix(self, expert: int) -> Tensor:
        """One expert's weight, as an ordinary tensor."""
        rows = self.panels.experts[expert].rows(torch.arange(self.panels.outputs, device="cpu")).to(self.dtype)
        return rows.T if self.transposed else rows

    def unpack(self) -> Tensor:
        stacked = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for expert in range(len(stacked)):
            stacked[expert] = self.matrix(expert)
        return stacked

    def repack(self, weight: Tensor) -> None:
        self.panels.repack(matrices_of(weight, transposed=self.transposed, rounded_to=self.panels.block_type))


def stacked_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The experts' weights that the native kernels can serve, each as its module and its name there."""
    for layer in filter(_is_covered, model.modules()):
        yield from ((layer, name) for name in _PROJECTIONS if parameter_table(layer).get(name) is not None)


def _is_transposed(layer: nn.Module) -> bool:
    """Whether its weights are [experts, inputs, outputs]."""
    return not is_routed(layer) or bool(layer.is_transposed)


@torch.inference_mode(False)
def pack_experts(model: nn.Module, *, widen: bool = False, quantization: str | None = None) -> None:
    """As `pack_weights`, for stacked experts. Their layers read the panels once `route_natively` has been called."""
    in_use = addresses_held(model) if widen else {}
    for layer, name in stacked_weights(model):
        weight, transposed = layer.get_parameter(name), _is_transposed(layer)
        is_packed = isinstance(weight, PackedExperts)
        if block_type(weight) or (is_packed and quantization is None):
            continue
        matrices = matrices_of(unpacked(weight), transposed=transposed, rounded_to=quantization)
        dtype = torch.float32 if widen else weight.dtype
        parameter_table(layer)[name] = PackedExperts(matrices, dtype, transposed=transposed)
        if widen and not is_packed:
            release_unless_shared(weight, (layer, name), in_use)


def route_natively(model: nn.Module) -> None:
    """For a model whose configs are its own."""
    layers: list[Any] = [layer for layer in model.modules() if is_routed(layer) and holds_packed_experts(layer)]
    for layer in layers:
        set_experts_implementation(layer.config, IMPLEMENTATION)


def holds_packed_experts(layer: nn.Module) -> bool:
    return isinstance(parameter_table(layer).get("down_proj"), PackedExperts)


def unserved_experts(model: nn.Module) -> str:
    """Names the stacked experts that `pack_experts` has left, if there are any."""
    names = {
        type(layer).__name__
        for name, layer in model.named_modules()
        if "expert" in f"{name} {type(layer).__name__}".lower()
        and any(weight.ndim == 3 and type(weight) is nn.Parameter for weight in layer.parameters(recurse=False))
    }
    return f"the native kernels do not cover the form of its {', '.join(sorted(names))}" if names else ""


def _is_covered(layer: Any) -> bool:
    weights = [weight for name, weight in parameter_table(layer).items() if name in _PROJECTIONS and weight is not None]
    if len(weights) != 2 or "forward" in vars(layer) or is_quantized(layer):
        return False
    for weight in weights:
        is_plain = type(weight) in (nn.Parameter, PackedExperts) and weight.dtype in TYPES
        if not is_plain or weight.ndim != 3 or not weight.numel():
            return False
    if is_routed(layer):
        return experts_implementation(layer.config) in _SAME_ARITHMETIC
    return "bmm" in unwrap(type(layer).forward).__code__.co_names


def matrices_of(weight: Tensor, *, transposed: bool, rounded_to: str | None) -> Iterator[Tensor | Blocks]:
    """Each expert's, as [outputs, inputs]. As for linear layers, rows that blocks do not fill stay in floats."""
    for matrix in weight.detach().mT if transposed else weight.detach():
        yield matrix if rounded_to is None or matrix.shape[1] % BLOCK else Blocks.round(matrix, rounded_to)


@wrap_torch_function(lambda x, *_args, **_options: (x,))  # one call to a torch function mode, and not dozens
def _multiply(x: Tensor, panels: StackedPanels, routes: Tensor, **options: Tensor | None) -> Tensor:
    result, read = panels.multiply(x, routes.long(), **options)
    note_experts_read(read, len(panels.experts))
    return result


def _forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[T, H], [T, R] and [T, R] -> [T, H]. The arguments have transformers' names."""
    if not holds_packed_experts(layer):  # it shares its config with layers that do
        return unwrap(type(layer).forward)(layer, hidden_states, top_k_index, top_k_weights)

    def project(x: Tensor, name: str, shares: Tensor | None = None) -> Tensor:
        bias = getattr(layer, f"{name}_bias") if layer.has_bias else None
        return _multiply(x, getattr(layer, name).panels, top_k_index, bias=bias, shares=shares)

    if layer.has_gate:
        inner = gated(layer, project(hidden_states[:, None], "gate_up_proj").flatten(0, 1))
    else:
        inner = layer.act_fn(project(hidden_states[:, None], "up_proj").flatten(0, 1))
    inner = inner.unflatten(0, top_k_index.shape)
    if not getattr(layer, "has_post_expert_norm", False):
        return project(inner, "down_proj", top_k_weights)[:, 0].to(hidden_states.dtype)
    outputs = project(inner, "down_proj").to(hidden_states.dtype)
    outputs = after_experts(layer, outputs.flatten(0, 1), top_k_index.flatten()).view_as(outputs)
    # The order of `sum` could depend on the count of tokens, and that of a running sum cannot.
    return (outputs * top_k_weights[:, :, None]).cumsum(1)[:, -1].to(hidden_states.dtype)


ExpertsInterface.register(IMPLEMENTATION, _forward)
