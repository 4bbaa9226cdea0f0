"""A forward pass as one straight function, for a CPU: there a small model spends half a step outside its products."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention

from specloop.target import rewrites
from specloop.target.matmul import FP32_ROUNDING, pack, packers_for
from specloop.target.tracing import TOKENS, Trace, Untraceable, record

_CHECKED_COUNTS = (1, 4)
_TOLERANCE = 1e-4


class Flat(NamedTuple):
    run: Callable[..., Tensor]
    matmul: dict[str, int]  # its linear layers, by product


@torch.inference_mode()
def flatten(
    module: nn.Module,
    function: Callable[..., Tensor],
    example: Callable[[int], Sequence[Any]],
    matmul: str,
    tolerance: float = FP32_ROUNDING,
) -> Flat:
    """Trace `function`, which runs `module`, and shorten it. `example(t)` gives its arguments for t tokens.

    Raises `Untraceable` unless the result equals the function's own, at other counts of tokens than the recorded one.
    """
    _require_plain(module)
    packers = packers_for(matmul)
    if not packers:
        raise Untraceable("no packed product works on this machine")
    trace = record(function, example(TOKENS))
    rewrites.shorten_norms(trace)
    rewrites.shorten_rotations(trace)
    used = rewrites.pack_products(trace, partial(pack, packers=packers, tolerance=tolerance))
    run = _as_function(trace)
    for count in _CHECKED_COUNTS:
        arguments = example(count)
        expected = function(*arguments)
        try:
            found = run(*arguments)
        except (IndexError, RuntimeError, TypeError) as error:
            raise Untraceable(f"its trace does not fit {count} tokens") from error
        if found.shape != expected.shape or not (found - expected).norm() <= _TOLERANCE * expected.norm():
            raise Untraceable(f"its trace gives other values for {count} tokens")
    return Flat(run, used)


def attend_without_cache(query: Tensor, key: Tensor, value: Tensor, _mask: None, **_options: Any) -> Tensor:
    """An attention for `example`."""
    return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)


def _require_plain(model: nn.Module) -> None:
    if any(weight.device.type != "cpu" or weight.dtype != torch.float32 for weight in model.parameters()):
        raise Untraceable("it is not in fp32 on a CPU")
    for module in model.modules():
        # A trace would drop what their Python does. transformers' own hooks act only when asked for more outputs.
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if "forward" in vars(module) or any(not hook.__module__.startswith("transformers.") for hook in hooks):
            raise Untraceable(f"its {type(module).__name__} is hooked or patched")


def _as_function(trace: Trace) -> Callable[..., Tensor]:
    graph = trace.graph
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or node.target is operator.call)
    forward = GraphModule(nn.Module(), graph).forward
    constants = [value.detach() if isinstance(value, Tensor) else value for value in trace.constants.values()]
    return lambda *arguments: forward(*arguments, *constants)
