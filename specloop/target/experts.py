"""Routed experts that a CUDA graph can hold, at any count of tokens.

transformers' `grouped_mm` reads its offsets on the host wherever torch has no native kernel for it, and `batched_mm`
copies an expert's weights for every token sent to it. There specloop registers an implementation of its own.

In bf16 on sm_90 and sm_100, torch's `grouped_mm` serves. Elsewhere `routed_matmul` does, once it has matched
transformers' experts at load. If that check fails, or Triton is missing, the model's own experts run outside any graph.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from specloop.compat.transformers import (
    after_experts,
    experts_implementation,
    gated,
    is_routed,
    set_experts_implementation,
)
from specloop.target.quantization import is_quantized
from specloop_kernels.backend import HAS_TRITON
from specloop_kernels.layers.routed import routed_matmul

IMPLEMENTATION = "specloop"

_CHECK_TOLERANCE = 0.03  # of one layer's output: several bf16 roundings, or TF32's
_CHECKED_TOKENS = 3


class ExpertsSwitch:
    """For a module whose configs are its own. A choice of `eager`, or of another kernel, is left alone.

    slowdown  why a pass reads its routes on the host, if it does.
    """

    def __init__(self, module: nn.Module) -> None:
        self.slowdown = ""
        self._choices: list[tuple[Any, str]] = []
        layers: list[Any] = [each for each in module.modules() if is_routed(each)]
        if not layers or not next(layers[0].parameters()).is_cuda or any(map(is_quantized, layers)):
            return
        usual, weight = experts_implementation(layers[0].config), layers[0].down_proj
        if usual in ("auto", "grouped_mm") and _has_native_grouped_mm(weight):
            chosen = "grouped_mm"  # `auto` would copy weights to save launches, which a graph has already saved
        elif usual in ("auto", "grouped_mm") or weight.dtype == torch.float64:  # in float64, eager was no choice
            chosen = IMPLEMENTATION
            if failure := _kernel_failure(layers):
                self.slowdown = f"its experts read their routes on the host, outside any CUDA graph: {failure}"
                return
        else:
            if usual == "eager":
                self.slowdown = "its experts are set to eager, which no CUDA graph can hold"
            return
        configs = {id(layer.config): layer.config for layer in layers}
        self._choices = [(config, chosen) for config in configs.values()]

    def for_good(self) -> None:
        """For a module that only decodes."""
        for config, name in self._choices:
            set_experts_implementation(config, name)

    @contextmanager
    def for_pass(self) -> Iterator[None]:
        """Outside a pass the model keeps its own implementation, which is then an independent reference."""
        usual = [(config, experts_implementation(config)) for config, _ in self._choices]
        self.for_good()
        try:
            yield
        finally:
            for config, name in usual:
                set_experts_implementation(config, name)


def _has_native_grouped_mm(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)


def _kernel_failure(layers: Sequence[Any]) -> str | None:
    """Tries the kernel on each shape of layer, against transformers' arithmetic."""
    if not HAS_TRITON:
        return "Triton is not installed"
    for layer in {(type(layer), layer.down_proj.shape): layer for layer in layers}.values():
        try:
            error = _kernel_error(layer)
        except Exception as failure:  # Triton's compiler has errors of its own
            return f"the routed matmul raised {type(failure).__name__}: {failure}"
        if not error <= _CHECK_TOLERANCE:
            return f"the routed matmul failed its check at load by {error:.2%}"
    return None


@torch.inference_mode()
def _kernel_error(layer: Any) -> float:
    weight, generator = layer.down_proj, torch.Generator().manual_seed(0)
    width = weight.shape[2 if layer.is_transposed else 1]
    states = torch.randn(_CHECKED_TOKENS, width, generator=generator).to(weight)
    experts = torch.randint(len(weight), (_CHECKED_TOKENS, 2), generator=generator).to(weight.device)
    shares = torch.rand(_CHECKED_TOKENS, 2, generator=generator).to(weight)
    found = _routed_forward(layer, states, experts, shares).double()
    # One route at a time, since `batched_mm` copies an expert for each.
    expected = torch.zeros_like(found)
    for token in range(_CHECKED_TOKENS):
        for route in range(2):
            one = slice(token, token + 1), slice(route, route + 1)
            expected[token] += ALL_EXPERTS_FUNCTIONS["batched_mm"](layer, states[one[0]], experts[one], shares[one])[0]
    return float((found - expected).norm() / expected.norm().clamp(min=1e-300))


def _routed_forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[T, H], [T, R] and [T, R] -> [T, H]. The arguments have transformers' names."""
    experts = top_k_index.long()

    def project(x: Tensor, name: str) -> Tensor:
        weights, bias = getattr(layer, name), getattr(layer, f"{name}_bias") if layer.has_bias else None
        multiply = _routed_op if torch.compiler.is_compiling() else _routed
        return multiply(x.to(weights.dtype), weights.mT if layer.is_transposed else weights, experts, bias)

    if layer.has_gate:
        inner = gated(layer, project(hidden_states[:, None], "gate_up_proj").flatten(0, 1))
    else:
        inner = layer.act_fn(project(hidden_states[:, None], "up_proj").flatten(0, 1))
    outputs = project(inner.unflatten(0, experts.shape), "down_proj")
    outputs = after_experts(layer, outputs.flatten(0, 1), experts.flatten()).view_as(outputs)
    return (outputs * top_k_weights[:, :, None]).sum(1).to(hidden_states.dtype)


def _routed(x: Tensor, weights: Tensor, experts: Tensor, bias: Tensor | None) -> Tensor:
    return routed_matmul(x, weights, experts, bias=bias)


_routed_op = torch.library.custom_op("specloop::routed_matmul", _routed, mutates_args=())  # opaque to torch.compile


@_routed_op.register_fake
def _routed_shape(x: Tensor, weights: Tensor, experts: Tensor, _bias: Tensor | None) -> Tensor:
    return x.new_empty(*experts.shape, weights.shape[1])


ExpertsInterface.register(IMPLEMENTATION, _routed_forward)
