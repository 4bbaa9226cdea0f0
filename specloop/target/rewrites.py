"""The same fp32 arithmetic in fewer calls. A rewrite matches a formula, whichever family wrote it."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import linear

from specloop.target.matmul import Product
from specloop.target.tracing import Trace

Pack = Callable[[Tensor, Tensor | None], tuple[str, Product]]


def shorten_norms(trace: Trace) -> None:
    """w * x * rsqrt(mean(x²) + eps) is x / hypot(|x|, √(n eps)) * (√n w)."""
    for node in trace.graph.find_nodes(op="call_method", target="rsqrt"):
        match _spelled(node, 4), list(node.users):
            case ("rsqrt", ("add", ("mean", ("pow", Node() as x, 2), -1, True), float(eps))), [scaled] if (
                _spelled(scaled) == ("mul", x, node) and len(scaled.users) == 1
            ):
                (weighted,) = scaled.users
                weights = [trace.constants[each] for each in weighted.all_input_nodes if each in trace.constants]
                if weighted.target == "mul" and weights and weights[0].shape == (width := x.meta["shape"][-1],):
                    floor, gain = weights[0].new_tensor(width * eps).sqrt(), weights[0].detach() * width**0.5
                    _replace(weighted, _rms_norm, x, trace.constant(floor), trace.constant(gain))


def _rms_norm(x: Tensor, floor: Tensor, gain: Tensor) -> Tensor:
    return x.div(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)).mul_(gain)


def shorten_rotations(trace: Trace) -> None:
    """cat(-x2, x1) * sin is roll(x) * cat(-sin1, sin2), and every layer shares the second factor."""
    signed: dict[Node, Node] = {}
    for node in trace.graph.find_nodes(op="call_method", target="add"):
        match _spelled(node, 2):
            case ("add", ("mul", Node() as x, Node() as cos), ("mul", Node() as turned, Node() as sin)):
                half = x.meta["shape"][-1] // 2
                first, second = (("getitem", x, (..., part)) for part in (slice(None, half), slice(half, None)))
                match _spelled(turned):
                    case ("cat", (Node(target="neg", args=(Node() as x2,)), Node() as x1), -1) if (
                        _spelled(x1) == first and _spelled(x2) == second and sin.meta["shape"][-1] == 2 * half
                    ):
                        if sin not in signed:
                            with trace.graph.inserting_before(node):
                                signed[sin] = trace.graph.call_function(_negate_first_half, (sin,))
                        _replace(node, _rotate, x, cos, signed[sin], half)


def _negate_first_half(sin: Tensor) -> Tensor:
    first, second = sin.chunk(2, -1)
    return torch.cat([-first, second], -1)


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor, half: int) -> Tensor:
    return x.roll(half, -1).mul_(signed_sin).addcmul_(x, cos)


def pack_products(trace: Trace, pack: Pack) -> dict[str, int]:
    """Linear layers that read the same input become one packed product. Counts the layers by product."""
    graph, used = trace.graph, Counter[str]()
    siblings: dict[tuple[Node, bool], list[tuple[Node, Tensor, Tensor | None]]] = defaultdict(list)
    for node in graph.nodes:
        match _spelled(node):
            case ("linear", x, weight, bias) if node.target is linear and _are_constant(trace, weight, bias):
                siblings[x, bias is None].append((node, trace.constants[weight], trace.constants.get(bias)))
            case ("addmm", bias, x, weight) if _are_constant(trace, weight, bias) and len(bias.meta["shape"]) == 1:
                siblings[x, False].append((node, trace.constants[weight].T, trace.constants[bias]))
    scratch = torch.empty(0)  # one for all: a new tensor each time leaves holes in the heap between the packed ones
    for (_, unbiased), layers in siblings.items():
        nodes, weights, biases = zip(*layers, strict=True)
        joined = torch.cat(weights, out=scratch.resize_(0)) if len(weights) > 1 else weights[0].detach().contiguous()
        name, product = pack(joined, None if unbiased else torch.cat(biases))
        if name == "torch":  # this product keeps the tensor that it was given
            scratch = torch.empty(0)
        used[name] += len(nodes)
        x = nodes[0].args[nodes[0].target == "addmm"]  # read again, because an earlier product may have replaced it
        packed = trace.constant(product)
        if len(nodes) == 1:
            _replace(nodes[0], operator.call, packed, x)
            continue
        with graph.inserting_before(nodes[0]):
            whole = graph.call_function(operator.call, (packed, x))
            parts = graph.call_method("split_with_sizes", (whole, [len(weight) for weight in weights], -1))
        for index, node in enumerate(nodes):
            _replace(node, operator.getitem, parts, index)
    return dict(used)


def _are_constant(trace: Trace, weight: Node, bias: Node | None) -> bool:
    return weight in trace.constants and (bias is None or bias in trace.constants)


def _spelled(node: Any, depth: int = 1) -> Any:
    """A call as (name, *arguments), and so the calls that made its arguments, to `depth`."""
    if not depth or not isinstance(node, Node) or node.op == "placeholder":
        return node
    name = getattr(node.target, "__name__", node.target)
    arguments = [*node.args, *node.kwargs.values()]
    return (name, *(_spelled(argument, depth - 1) for argument in arguments))


def _replace(node: Node, function: Callable[..., Any], *arguments: Any) -> None:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, arguments)
    new.meta = node.meta
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
