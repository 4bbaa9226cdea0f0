"""Recording the torch calls of one forward pass as a graph that serves any number of tokens.

A pass runs for real, so transformers' Python needs no support from a tracer, and recording costs one pass. A module
that does what a fixed list of calls cannot repeat, such as routing to experts, is recorded as one opaque call.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode

from specloop.compat.torch import forward_hooks, is_erased
from specloop.target.derived import Derived
from specloop.target.mixers import convolve, scan

# The tokens in a recorded pass. Wherever this number appears, it is taken for the count; the caller checks that guess.
TOKENS = 11

# These have no side effect, and the shape of each result follows from shapes alone.
_PURE = frozenset(
    """__getitem__ add addmm cat chunk clamp contiguous cos div dropout embedding expand flatten float gelu layer_norm
    linear matmul max mean mul neg new_empty ones_like permute polar pow relu repeat_interleave reshape rms_norm rsqrt
    sigmoid silu sin softplus split squeeze stack sub tanh tensor_split to transpose type_as unflatten unsqueeze view
    view_as_complex view_as_real""".split()  # noqa: SIM905
)
STATEFUL = (convolve, scan)  # each is recorded whole, and finds its layer's state when it runs
_QUERIES = frozenset(["__get__", "dim", "size", "is_floating_point"])
_LITERALS = (int, float, str, torch.dtype, torch.device, torch.Size, type(None), type(...))


class Untraceable(Exception):
    """The pass does something that a fixed list of calls cannot repeat."""


@dataclass
class Trace:
    """The graph's placeholders are the function's `arguments`, and then `constants`.

    A tensor's node has its `shape` and `dtype` in `meta`. `opaque` has the modules that the graph calls whole, and why.
    `derived` records how the constants follow from the weights.
    """

    graph: Graph
    arguments: list[Node]
    count: Node
    constants: dict[Node, Any] = field(default_factory=dict)
    opaque: dict[nn.Module, str] = field(default_factory=dict)
    derived: Derived = field(default_factory=Derived)

    def constant(self, value: object) -> Node:
        with self.graph.inserting_after(next(reversed(self.constants), self.arguments[-1])):
            node = self.graph.placeholder(f"constant_{len(self.constants)}")
        self.constants[node] = value
        return node

    def evaluate(self, node: Node, known: dict[Node, Any]) -> Any:
        """A node's value, given those of the nodes that it follows from. `known` gains all that is computed."""
        if node in self.constants:
            return self.constants[node]
        if node not in known:
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: self.evaluate(each, known))
            function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
            known[node] = function(*args, **kwargs)
        return known[node]


def name_of(node: Any) -> str | None:
    """The name of the function or method that a node calls."""
    if not isinstance(node, Node) or node.op == "placeholder":
        return None
    return getattr(node.target, "__name__", str(node.target))


def record(
    module: nn.Module, function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any], derived: Derived
) -> Trace:
    """Trace `function`, which runs `module`. Its first argument is [1, TOKENS, ...].

    An argument that is a function is attention: the graph calls whatever it is given there.
    """
    recorder = _Recorder(arguments, derived)
    with ExitStack() as hooks:
        for each in module.modules():
            recorder.watch(each, hooks)
        with recorder:
            results = function(*recorder.arguments)
    if reason := recorder.frames[0].untraceable:
        raise Untraceable(reason)
    recorder.trace.graph.output(recorder.node_of(tuple(results)))
    return recorder.trace


@dataclass
class _Frame:
    """A module that is running. Once it is `untraceable`, nothing is recorded until it returns."""

    name: str = "it"
    inputs: Any = None
    first_node: int = 0
    derived_before: int = 0
    attentions_before: int = 0
    untraceable: str | None = None


class _Recorder(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Any], derived: Derived) -> None:
        graph = Graph()
        inputs = [graph.placeholder(f"argument_{index}") for index in range(len(arguments))]
        self.trace = Trace(graph, inputs, graph.call_method("size", (inputs[0], 1)), derived=derived)
        self.frames = [_Frame()]
        self._nodes: dict[int, Node] = {}  # by the id of a tensor
        self._alive: dict[Node, list[Tensor]] = defaultdict(list)  # so that no id is used twice
        self._calls: dict[str, Node] = {}
        self._made: list[Node] = []
        self._attentions, self._paused = 0, False
        self.arguments = [
            self._bind(value, node) if isinstance(value, Tensor) else self._attention(value, node)
            for value, node in zip(arguments, inputs, strict=True)
        ]

    def watch(self, module: nn.Module, hooks: ExitStack) -> None:
        # A trace would drop what their Python does. transformers' own hooks act only when asked for more outputs.
        own = forward_hooks(module)
        foreign = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in own)
        name = f"its {type(module).__name__}"
        patched = f"{name} is hooked or patched" if foreign or "forward" in vars(module) else None

        def enter(_module: nn.Module, args: Any, kwargs: Any) -> None:
            reason = self.frames[-1].untraceable or patched
            # Only a module that does not attend can be opaque, so it has no use for attention's keyword.
            kwargs = {key: value for key, value in kwargs.items() if key != "specloop"}
            derived = len(self.trace.derived)
            self.frames.append(_Frame(name, (args, kwargs), len(self._made), derived, self._attentions, reason))

        hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
        hooks.enter_context(module.register_forward_hook(lambda module, _args, output: self._leave(module, output)))

    def _leave(self, module: nn.Module, output: Any) -> None:
        frame, parent = self.frames.pop(), self.frames[-1]
        if not frame.untraceable or parent.untraceable:
            return
        leaves = _leaves((frame.inputs, output))
        if self._attentions > frame.attentions_before or not all(isinstance(x, (Tensor, *_LITERALS)) for x in leaves):
            parent.untraceable = frame.untraceable
            return
        while len(self._made) > frame.first_node:
            self.trace.graph.erase_node(self._made.pop())
        self.trace.derived.truncate(frame.derived_before)
        inside = set(module.modules())
        self.trace.opaque = {each: why for each, why in self.trace.opaque.items() if each not in inside}
        self.trace.opaque[module] = frame.untraceable
        args, kwargs = self.node_of(frame.inputs)
        self._bind(output, self._add("call_function", operator.call, (self.trace.constant(module), *args), kwargs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, frame = kwargs or {}, self.frames[-1]
        result, name = func(*args, **kwargs), func.__name__
        if self._paused or frame.untraceable or (name in _QUERIES and not isinstance(result, Tensor)):
            return result
        tensors = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(map(self._varies, tensors)):
            self.trace.derived.record(result, partial(func, *args, **kwargs))  # a constant, such as Gemma's 1 + weight
            return result
        if name == "copy_" and self._fill(*args):
            return result
        if func in STATEFUL:
            return self._bind(result, self._add("call_function", func, *self.node_of((args, kwargs))))
        if name not in _PURE or kwargs.get("inplace") or "out" in kwargs or any(t.dtype == torch.bool for t in tensors):
            frame.untraceable = f"{frame.name} calls {name}"
        elif result is not tensors[0]:
            if name in ("float", "type_as"):
                func, args, kwargs = Tensor.to, (args[0], result.dtype), {}
            self._bind(result, self._call(func, *self.node_of((args, kwargs))))
        return result

    def _fill(self, part: Tensor, source: Tensor) -> bool:
        """Records `whole[..., a:b].copy_(source)` on a tensor from `new_empty` as making a new whole."""
        node = self.node_of(part)
        match node.args:
            case (Node(target="new_empty" | "slice_scatter") as whole, (dots, slice(step=None) as span)) if dots is ...:
                arguments = whole, self.node_of(source), -1, span.start, span.stop
                self._bind(self._alive[whole][-1], self._add("call_method", "slice_scatter", arguments, {}))
                return True
        return False

    def _call(self, func: Any, args: Any, kwargs: Any) -> Node:
        """One spelling for each op, and one node for equal calls."""
        name = "reshape" if func.__name__ == "view" else func.__name__  # a rewrite may change strides
        key = repr((name, args, kwargs))
        if key not in self._calls or is_erased(self._calls[key]):
            if name == "__getitem__":
                self._calls[key] = self._add("call_function", operator.getitem, args, {})
            elif func in (getattr(Tensor, func.__name__, None), getattr(torch, name, None)) and hasattr(Tensor, name):
                self._calls[key] = self._add("call_method", name, args, kwargs)
            else:
                self._calls[key] = self._add("call_function", func, args, kwargs)
        return self._calls[key]

    def _add(self, op: str, target: Any, args: Any, kwargs: Any) -> Node:
        self._made.append(self.trace.graph.create_node(op, target, tuple(args), dict(kwargs)))
        return self._made[-1]

    def _attention(self, attend: Callable[..., Tensor], node: Node) -> Callable[..., Tensor]:
        def call(query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any) -> Tensor:
            self._attentions, self._paused = self._attentions + 1, True
            result = attend(query, key, value, mask, **options)
            self._paused = False
            if self.frames[-1].untraceable:
                return result
            used = {name: options.get(name) for name in ("scaling", "softcap", "s_aux")}
            args, kwargs = self.node_of(((query, key, value), used))
            return self._bind(result, self._add("call_function", operator.call, (node, *args), kwargs))

        return call

    def _bind(self, value: Any, node: Node) -> Any:
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
            node.meta.update(shape=value.shape, dtype=value.dtype)
            self._alive[node].append(value)
        elif isinstance(value, tuple | list | dict):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                self._bind(part, self._add("call_function", operator.getitem, (node, key), {}))
        return value

    def _varies(self, tensor: Tensor) -> bool:
        return id(tensor) in self._nodes and self._nodes[id(tensor)] not in self.trace.constants

    def node_of(self, value: Any) -> Any:
        def leaf(item: Any) -> Any:
            if isinstance(item, Tensor):
                if id(item) not in self._nodes:
                    self._bind(item, self.trace.constant(item))
                if is_erased(self._nodes[id(item)]):
                    raise Untraceable("a value leaves an untraceable module other than as its output")
                return self._nodes[id(item)]
            if not isinstance(item, _LITERALS):
                raise Untraceable(f"it passes on a {type(item).__name__}")
            return self.trace.count if type(item) is int and item == TOKENS else item

        return map_aggregate(value, leaf)


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return leaves
