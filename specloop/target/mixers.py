"""Intercepts the convolutions and scans of transformers' recurrent mixers, as `attention` does attention.

transformers has no registry for them. Each modelling file defines functions of the same names and looks them up at
each call, so those are wrapped. Outside `mixing_by` a wrapper calls the original, and the user's model is unchanged.

So any family that calls those functions works. `survey` refuses a layer that mixes tokens in another way.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.overrides import handle_torch_function, has_torch_function
from transformers.activations import ACT2FN

from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.target.block import Block
from specloop.target.flat_block import FlatBlock
from specloop.target.recurrent import CachedRecurrence, ConvolutionPool, RecurrentSpec, ScanPool, new_layers
from specloop_kernels.layers.convolution import prefill_convolution
from specloop_kernels.layers.scan import Rule, prefill_scan


class _Current(threading.local):
    recurrence: Any = None  # what serves this thread's pass: it has `convolve` and `scan`


_current = _Current()
_originals: dict[Callable[..., Any], Callable[..., Any]] = {}  # by their wrappers


@contextmanager
def mixing_by(recurrence: object) -> Iterator[None]:
    """Meanwhile `recurrence` serves this thread's convolutions and scans. None is transformers' own."""
    previous, _current.recurrence = _current.recurrence, recurrence
    try:
        yield
    finally:
        _current.recurrence = previous


# A trace records each of these two as one call.


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """[T, C] and [W, C] -> [T, C]"""
    if has_torch_function((x,)):
        return handle_torch_function(convolve, (x,), x, weight, bias, silu)
    return _current.recurrence.convolve(x, weight, bias, silu=silu)


def scan(*inputs: Tensor, skip: Tensor | None, **rule: Any) -> Tensor:
    """`tree_scan`'s five inputs, each [T, ...] -> [T, H, Dv]"""
    if has_torch_function(inputs):
        return handle_torch_function(scan, inputs, *inputs, skip=skip, **rule)
    return _current.recurrence.scan(*inputs, rule=Rule(**rule), skip=skip)


# The replacements take transformers' arguments, for a pass without a cache.


def _causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None, **_ignored: Any
) -> Tensor:
    fused = activation in ("silu", "swish")
    output = convolve(x.squeeze(0).transpose(0, 1), weight.T, bias, fused).transpose(0, 1)[None]
    return output if fused or activation is None else ACT2FN[activation](output)


def _gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, use_qk_l2norm_in_kernel: bool = False, **_ignored: Any
) -> tuple[Tensor, None]:
    inputs = (x.squeeze(0) for x in (q, k, v, g, beta))
    return scan(*inputs, skip=None, delta=True, normalise=use_qk_l2norm_in_kernel, scale=q.shape[-1] ** -0.5)[
        None
    ], None


def _mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_ignored: Any,
) -> Tensor:
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    return scan(*(each.squeeze(0) for each in (C, B, x, A * dt, dt)), skip=D, delta=False)[None]


class _Replacement(NamedTuple):
    """`over_tokens` are the arguments that have an entry for each token, along `axis`, as the result has."""

    function: Callable[..., Any]
    over_tokens: tuple[str, ...]
    axis: int


_REPLACEMENTS = {
    "causal_conv1d_fn": _Replacement(_causal_conv1d, ("x",), 2),
    "torch_chunk_gated_delta_rule": _Replacement(_gated_delta_rule, ("q", "k", "v", "g", "beta"), 1),
    "mamba2_chunk_scan": _Replacement(_mamba2_scan, ("x", "dt", "B", "C"), 1),
}


def _known_functions(model: nn.Module) -> list[tuple[ModuleType, str]]:
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    return [(file, name) for file in files for name in _REPLACEMENTS if file and callable(getattr(file, name, None))]


def has_known_mixers(model: nn.Module) -> bool:
    return bool(_known_functions(model))


def intercept(model: nn.Module) -> None:
    for file, name in _known_functions(model):
        if (function := getattr(file, name)) not in _originals:
            _originals[wrapper := _wrapped(function, _REPLACEMENTS[name])] = function
            setattr(file, name, wrapper)


def _wrapped(original: Callable[..., Any], replacement: _Replacement) -> Callable[..., Any]:
    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _current.recurrence is None:
            return original(*args, **kwargs)
        if isinstance(_current.recurrence, MixerRecorder):
            kwargs.pop("specloop", None)
            bound = inspect.signature(replacement.function).bind(*args, **kwargs)
            _current.recurrence.calls.append(MixerCall(original, replacement, bound))
        return replacement.function(*args, **kwargs)

    return wrapper


@dataclass(frozen=True)
class MixerCall:
    """A call of one of transformers' functions, as the survey saw it."""

    original: Callable[..., Any]
    replacement: _Replacement
    arguments: inspect.BoundArguments


class MixerRecorder:
    """Stands in for the convolutions and scans, mixes no tokens, and notes each call's shapes."""

    def __init__(self) -> None:
        self.layer: int | None = None
        self.specs: list[RecurrentSpec] = []
        self.calls: list[MixerCall] = []

    def convolve(self, x: Tensor, weight: Tensor, _bias: Tensor | None, **_options: Any) -> Tensor:
        width, channels = weight.shape
        self.specs.append(RecurrentSpec(ConvolutionPool, (width - 1, channels), ((channels,),), self.layer, weight))
        return x.contiguous()

    def scan(self, _queries: Tensor, keys: Tensor, values: Tensor, *_gates: Tensor, **_options: Any) -> Tensor:
        (_, groups, key_size), (_, heads, value_size) = keys.shape, values.shape
        node = (groups, key_size), (heads, value_size), (heads,)
        self.specs.append(RecurrentSpec(ScanPool, (heads, key_size, value_size), node, self.layer))
        return values.contiguous()

    def error(self, **options: Any) -> float:
        """The largest relative error of specloop's ops against the family's own functions, over each shape of call."""
        distinct = dict(zip(self.specs, self.calls, strict=True))
        errors = [_error(call, spec, **options) for spec, call in distinct.items()]
        return float(torch.tensor([0.0, *errors]).max())  # which keeps a NaN


class OneText:
    """Serves a pass whose tokens are one whole text, and keeps no state: for tracing a pass, and checking the trace."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        state = x.new_zeros(1, len(weight) - 1, x.shape[1], dtype=torch.float32)
        return prefill_convolution(x[None], weight, bias, state, _all_of(x), silu=silu, backend="torch")[0]

    def scan(self, *inputs: Tensor, **options: Any) -> Tensor:
        queries, keys, values, decays, rates = (x[None] for x in inputs)
        state = keys.new_zeros(1, values.shape[2], keys.shape[3], values.shape[3], dtype=torch.float32)
        counts = _all_of(inputs[0])
        return prefill_scan(queries, keys, values, decays, rates, state, counts, backend="torch", **options)[0]


def _all_of(x: Tensor) -> Tensor:
    return torch.full((1,), len(x), device=x.device)


def _error(call: MixerCall, spec: RecurrentSpec, *, dtype: torch.dtype, device: torch.device, backend: str) -> float:
    """Over a prefill, a tree, its commit and one more token.

    Its tensors are drawn at random, with slow decays: under a model's own weights, the state may matter too little to
    the logits for a fault to show.
    """
    (function, over_tokens, axis), generator = call.replacement, torch.Generator().manual_seed(0)
    given = dict(call.arguments.arguments)
    for name, value in given.items():
        if isinstance(value, Tensor):
            shape = [9 if name in over_tokens and at == axis else size for at, size in enumerate(value.shape)]
            unit = torch.rand(shape, generator=generator)
            given[name] = {"g": -unit / 2, "A": -unit / 2, "beta": unit}.get(name, 2 * unit - 1).to(value)

    def run(function: Callable[..., Any], tokens: list[int]) -> Tensor:
        picked = {name: given[name].index_select(axis, torch.tensor(tokens, device=device)) for name in over_tokens}
        bound = inspect.BoundArguments(call.arguments.signature, given | picked)
        output = function(*bound.args, **bound.kwargs)
        return (output[0] if isinstance(output, tuple) else output).movedim(axis, 0).double()

    layers = new_layers([replace(spec, weight=None)], slots=1, dtype=dtype, device=device, backend=backend)

    def ours(tokens: list[int], parents: list[int] | None = None) -> Tensor:
        ids = torch.tensor([tokens], device=device)
        block = Block.text(ids, ids[:, 0])
        if parents:
            block = Block(ids, ids[:, 0], *DraftTree(ids, ids.new_tensor([parents])).ancestry("torch"))
        with mixing_by(CachedRecurrence(layers, [FlatBlock(block)])):
            return run(function, tokens)

    found = [ours([0, 1, 2]), ours([3, 4, 5, 6, 7], [-1, 0, 0, 1, 2])]
    path = torch.tensor([[0, 2, 4]], device=device)
    layers[0].pool.keep_path(path[:, 0], Verdict(path, path, path[:, 0] + 3), backend)
    outputs, paths = torch.cat([*found, ours([8], [-1])]), ([0, 1, 2, 3, 4, 6], [0, 1, 2, 3, 5, 7, 8])
    expected = torch.cat([run(call.original, each) for each in paths])
    return float((torch.cat([outputs[each] for each in paths]) - expected).norm() / expected.norm())
