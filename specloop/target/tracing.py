"""Recording the torch calls of one forward pass as a graph that serves any number of tokens.

A pass runs for real, so transformers' Python needs no support from a tracer, and recording costs one pass.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

# The tokens in a recorded pass. Wherever this number appears, it is taken for the count; the caller checks that guess.
TOKENS = 11

# These have no side effect, and the shape of each result follows from shapes alone. Routing to experts needs others.
_PURE = frozenset(
    """__getitem__ add addmm cat chunk contiguous cos div dropout embedding expand flatten float gelu layer_norm linear
    matmul mean mul neg permute pow relu reshape rms_norm rsqrt sigmoid silu sin split stack sub tanh to transpose
    type_as unflatten unsqueeze view""".split()  # noqa: SIM905
)
_QUERIES = frozenset(["__get__", "dim", "size", "is_floating_point"])
_LITERALS = (int, float, str, torch.dtype, torch.device, torch.Size, type(None), type(...))


class Untraceable(Exception):
    """The pass does something that a fixed list of calls cannot repeat."""


class Trace(NamedTuple):
    """The graph's placeholders are the function's arguments, and then `constants`. Each tensor's node has a shape."""

    graph: Graph
    constants: dict[Node, Any]

    def constant(self, value: object) -> Node:
        with self.graph.inserting_after(self.graph.find_nodes(op="placeholder", sort=False)[-1]):
            node = self.graph.placeholder(f"constant_{len(self.constants)}")
        self.constants[node] = value
        return node


def record(function: Callable[..., Tensor], arguments: Sequence[Tensor | Callable[..., Any]]) -> Trace:
    """The first argument is [1, TOKENS]. Those that are functions stay opaque: the graph calls whatever it is given."""
    recorder = _Recorder(arguments)
    with recorder:
        result = function(*recorder.arguments)
    recorder.trace.graph.output(recorder.node_of(result))
    return recorder.trace


class _Recorder(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Tensor | Callable[..., Any]]) -> None:
        self.trace = Trace(graph := Graph(), {})
        self._nodes: dict[int, Node] = {}  # by the id of a tensor
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._calls: dict[str, Node] = {}
        self._paused = False
        inputs = [graph.placeholder(f"argument_{index}") for index in range(len(arguments))]
        self._count = graph.call_method("size", (inputs[0], 1))
        self.arguments = [
            self._bind(value, node) if isinstance(value, Tensor) else self._opaque(value, node)
            for value, node in zip(arguments, inputs, strict=True)
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), func.__name__
        if self._paused or (name in _QUERIES and not isinstance(result, Tensor)):
            return result
        tensors = _tensors_in((args, kwargs))
        if not any(self._varies(tensor) for tensor in tensors):
            return result  # a constant, such as Gemma's 1 + weight
        if name not in _PURE or kwargs.get("inplace") or "out" in kwargs or any(t.dtype == torch.bool for t in tensors):
            raise Untraceable(f"it calls {name}")
        if result is not tensors[0]:
            self._bind(result, self._call(func, *self.node_of((args, kwargs))))
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Node:
        """One spelling for each op, and one node for equal calls."""
        graph = self.trace.graph
        name = "reshape" if func.__name__ == "view" else func.__name__  # a rewrite may change strides
        if (key := repr((name, args, kwargs))) not in self._calls:
            if name == "__getitem__":
                self._calls[key] = graph.call_function(operator.getitem, args)
            elif func in (getattr(Tensor, func.__name__, None), getattr(torch, name, None)) and hasattr(Tensor, name):
                self._calls[key] = graph.call_method(name, args, dict(kwargs))
            else:
                self._calls[key] = graph.call_function(func, args, dict(kwargs))
        return self._calls[key]

    def _opaque(self, function: Callable[..., Any], node: Node) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._paused = True
            result = function(*args, **kwargs)
            self._paused = False
            # A literal here is the caller's own, such as the index of a layer, and never the count of tokens.
            args, kwargs = map_aggregate((args, kwargs), lambda x: x if isinstance(x, int) else self.node_of(x))
            return self._bind(result, self.trace.graph.call_function(operator.call, (node, *args), dict(kwargs)))

        return call

    def _bind(self, value: Any, node: Node) -> Any:
        if isinstance(value, Tensor):
            self._nodes[id(value)], node.meta["shape"] = node, value.shape
            self._alive.append(value)
        elif value is not None:
            for index, part in enumerate(value):
                self._bind(part, self.trace.graph.call_function(operator.getitem, (node, index)))
        return value

    def _varies(self, tensor: Tensor) -> bool:
        return id(tensor) in self._nodes and self._nodes[id(tensor)] not in self.trace.constants

    def node_of(self, value: Any) -> Any:
        def leaf(item: Any) -> Any:
            if isinstance(item, Tensor):
                if id(item) not in self._nodes:
                    self._bind(item, self.trace.constant(item))
                return self._nodes[id(item)]
            if not isinstance(item, _LITERALS):
                raise Untraceable(f"it passes on a {type(item).__name__}")
            return self._count if type(item) is int and item == TOKENS else item

        return map_aggregate(value, leaf)


def _tensors_in(value: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
