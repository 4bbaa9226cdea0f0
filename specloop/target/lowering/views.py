"""Putting a fused op in place of a node, and removing the views that then lie between two fused ops."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.fx import Node

from specloop.target.lowering.ops import FUSED, columns, from_rows, to_rows
from specloop.target.lowering.tracing import TOKENS, Trace, name_of

VIEWS = frozenset(
    """chunk columns contiguous expand flatten from_rows getitem permute reshape split squeeze to to_rows transpose
    unflatten unsqueeze""".split()  # noqa: SIM905
)


def has_tokens(node: Any) -> bool:
    """Whether it is a tensor of floats that can be read as [T, heads, size]."""
    meta = node.meta if isinstance(node, Node) and node.op != "output" else {}
    return TOKENS in meta.get("shape", ())[:-1] and meta["dtype"].is_floating_point


def heads_of(node: Node) -> int:
    return prod(node.meta["shape"][:-1]) // TOKENS


def size_of(node: Node) -> int:
    return node.meta["shape"][-1]


def is_fused(node: Any) -> bool:
    return isinstance(node, Node) and node.target in FUSED


def call(
    before: Node, function: Callable[..., Any], like: tuple[int, int, torch.dtype], *args: Any, **kwargs: Any
) -> Node:
    """A new node whose result has the heads, size and dtype in `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args, kwargs)
    node.meta.update(shape=(TOKENS, *like[:2]), dtype=like[2])
    return node


def form(node: Node) -> tuple[int, int, torch.dtype]:
    return heads_of(node), size_of(node), node.meta["dtype"]


def rows(before: Node, node: Node) -> Node:
    return call(before, to_rows, form(node), node, _axis_to_move(node), heads_of(node))


def replace(node: Node, fused: Node) -> None:
    """The node's users get `fused`, in the node's own shape and dtype."""
    graph, shape, dtype = node.graph, list(node.meta["shape"]), node.meta["dtype"]
    shape[at := shape.index(TOKENS)] = -1
    if axis := _axis_to_move(node):
        shape.insert(0, shape.pop(at))
    with graph.inserting_before(node):
        result = graph.call_function(from_rows, (fused, axis, tuple(shape)))
        result.meta.update(node.meta, dtype=fused.meta["dtype"])
        if not dtype == fused.meta["dtype"] == torch.float32:  # a native program's values are fp32 in any model
            result = graph.call_method("to", (result, dtype))
            result.meta.update(node.meta)
    node.replace_all_uses_with(result)
    graph.erase_node(node)


def _axis_to_move(node: Node) -> int:
    """The tokens' axis, or 0 if a reshape alone brings it to the front."""
    axis = node.meta["shape"].index(TOKENS)
    return axis if prod(node.meta["shape"][:axis]) > 1 else 0


def uncast(node: Any) -> Any:
    """Fused ops compute in fp32, so the casts around a formula are theirs to make."""
    while name_of(node) == "to" and node.args[0].meta["dtype"].is_floating_point:
        node = node.args[0]
    return node


def view_chain(trace: Trace, node: Node) -> list[Node]:
    """The node, and back from it through views to the first node that is not one."""
    chain = [node]
    while name_of(node) in VIEWS and set(node.all_input_nodes) <= {node.args[0], trace.count}:
        chain.append(node := node.args[0])  # type: ignore[assignment, arg-type]
    return chain


def drop_views(trace: Trace) -> None:
    """Where rows are views of a fused op's result, say which columns they are.

    The views run on the indices of that result, so any chain of them is understood, however a family writes it.
    """
    for node in trace.graph.find_nodes(op="call_function", target=to_rows):
        *views, base = view_chain(trace, node)
        if not is_fused(base) or base.meta["dtype"] != node.meta["dtype"]:
            continue
        indices = torch.arange(prod(base.meta["shape"])).view(base.meta["shape"])
        found = indices
        for view in reversed(views):
            known = {trace.count: TOKENS, view.args[0]: found}
            found = found if name_of(view) == "to" else trace.evaluate(view, known)  # type: ignore[arg-type]
        _, heads, size = found.shape
        offset = int(found[0, 0, 0])
        place = offset, heads, int(found[0, 1, 0]) - offset if heads > 1 else size, size
        if found.equal(indices):
            node.replace_all_uses_with(base)
        elif place[2] >= 0 and offset + (heads - 1) * place[2] + size <= indices[0].numel():  # noqa: SIM102
            if found.equal(columns(indices, *place)):
                node.replace_all_uses_with(call(node, columns, form(node), base, *place))
