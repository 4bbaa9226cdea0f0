"""From torch's calls to the fused ops. A rewrite matches a formula, whichever family wrote it."""

import inspect
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from specloop.target.lowering.ops import activate, attend, columns, join, multiply, normalise, rotate
from specloop.target.lowering.quantisers import fuse_quantisers
from specloop.target.lowering.tracing import STATEFUL, Trace, name_of
from specloop.target.lowering.views import (
    call,
    drop_views,
    form,
    has_tokens,
    heads_of,
    is_fused,
    replace,
    rows,
    size_of,
    uncast,
    view_chain,
)
from specloop.target.matmul import Linear, Matmuls
from specloop_kernels.layers.rowwise import Norm


def fuse(trace: Trace, matmuls: Matmuls, numbers: Sequence[int] | None = None) -> None:
    """All but the rotations, which are found first. `numbers` are those of its calls of attention, if it skips some."""
    _fuse_matmuls(trace, matmuls)
    for rewrite in (
        *(
            _fuse_norms,
            _fuse_tanh_gelus,
            _fuse_activations,
            partial(_fuse_attention, numbers=numbers),
            _fuse_joins,
            drop_views,
        ),
        *(_fold_residuals, drop_views, _fold_norms_into_rotations, _merge_rotations, fuse_quantisers),
    ):
        rewrite(trace)
        drop_dead_nodes(trace.graph)


def drop_dead_nodes(graph: torch.fx.Graph) -> None:
    """Attention and mixers write their state, and an opaque module may have hooks."""
    for node in reversed(graph.nodes):
        if not node.users and node.op.startswith("call") and node.target not in (operator.call, attend, *STATEFUL):
            graph.erase_node(node)


def _fuse_matmuls(trace: Trace, matmuls: Matmuls) -> None:
    """Linear layers that read the same input become one matmul."""
    siblings: dict[object, list[tuple[Node, Linear]]] = defaultdict(list)
    for node in _named(trace, "linear", "addmm"):
        transposed = name_of(node) == "addmm"
        match _spelled(node):
            case ("linear", x, weight, bias) | ("addmm", bias, x, weight) if (
                weight in trace.constants
                and (bias is None or (bias in trace.constants and len(bias.meta["shape"]) == 1))
                and heads_of(node) == 1
            ):
                layer = Linear(trace.constants[weight], trace.constants.get(bias), transposed)
                siblings[x, bias is None, layer.kind].append((node, layer))
    for group in siblings.values():
        for layers in [group] if matmuls.merges else [[each] for each in group]:
            nodes, first = [node for node, _ in layers], layers[0][0]
            if (matmul := matmuls.of([layer for _, layer in layers])) is None:
                continue
            source: Any = first.args[name_of(first) == "addmm"]  # read again: an earlier matmul may have replaced it
            bounds = list(accumulate(map(size_of, nodes), initial=0))
            whole = call(
                first, multiply, (1, bounds[-1], source.meta["dtype"]), rows(first, source), trace.constant(matmul)
            )
            for node, (start, stop) in zip(nodes, pairwise(bounds), strict=True):
                place = start, 1, stop - start, stop - start
                replace(node, whole if len(nodes) == 1 else call(node, columns, form(node), whole, *place))


def _fuse_norms(trace: Trace) -> None:
    for node in _named(trace, "layer_norm", "rms_norm"):
        bound = inspect.signature(getattr(functional, str(name_of(node)))).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        x, shape, weight, bias, eps = map(bound.arguments.get, ["input", "normalized_shape", "weight", "bias", "eps"])
        if shape and len(shape) == 1 and eps is not None and {weight, bias} <= {None, *trace.constants}:
            tables = trace.constants.get(weight), trace.constants.get(bias)  # type: ignore[arg-type]
            _replace_by_norm(trace, node, x, *tables, eps, centred=name_of(node) == "layer_norm")
    for node in _named(trace, "rsqrt", "pow"):
        match _spelled(node, 4), list(node.users):
            case (
                ("rsqrt", ("add", ("mean", ("pow", Node() as x, 2), -1, True), float(eps)))
                | ("pow", ("add", ("mean", ("pow", Node() as x, 2), -1, True), float(eps)), -0.5),
                [scaled],
            ) if name_of(scaled) == "mul" and uncast(_other(scaled, node)) is uncast(x):
                end, weight = scaled, None
                while len(end.users) == 1 and name_of(user := next(iter(end.users))) == "to":
                    end = user
                if len(end.users) == 1 and name_of(user := next(iter(end.users))) == "mul":
                    factor = trace.constants.get(_other(user, end))
                    if factor is not None and factor.shape == (size_of(x),):
                        end, weight = user, factor
                _replace_by_norm(trace, end, x, weight, None, eps, centred=False)


def _replace_by_norm(
    trace: Trace, node: Node, x: Any, weight: Tensor | None, bias: Tensor | None, eps: float, *, centred: bool
) -> None:
    weight, bias = (trace.derived.compute(_fp32_row, table) for table in (weight, bias))
    source = rows(node, uncast(x))
    replace(node, call(node, normalise, form(source), source, trace.constant(Norm(weight, bias, eps, centred))))


def _fp32_row(table: Tensor | None) -> Tensor | None:
    return None if table is None else table.detach().float()[None].contiguous()


def _fuse_tanh_gelus(trace: Trace) -> None:
    """GPT-2 spells out x / 2 * (1 + tanh(√(2/π) (x + 0.044715 x³)))."""
    for node in _named(trace, "mul"):
        match node.args:
            case (Node(target="mul", args=(x, 0.5)), Node(target="add", args=(Node(target="tanh", args=(inner,)), 1))):
                cubic = ("add", x, ("mul", ("pow", x, 3), 0.044715))
                if _is_spelled(inner, ("mul", cubic, math.sqrt(2 / math.pi))):
                    _replace_by_activation(node, x, "gelu_tanh")


def _fuse_activations(trace: Trace) -> None:
    for node in _named(trace, "silu", "gelu", "relu", "tanh"):
        approximate = "tanh" in (*node.args, *node.kwargs.values())
        _replace_by_activation(node, node.args[0], "gelu_tanh" if approximate else str(name_of(node)))


def _replace_by_activation(node: Node, x: Any, kind: str) -> None:
    up = None
    if len(node.users) == 1 and name_of(user := next(iter(node.users))) == "mul":
        other = _other(user, node)
        if other is not node and _alike(other, node):
            node, up = user, rows(user, other)
    replace(node, call(node, activate, form(node), rows(node, x), kind, up=up))


def _fuse_attention(trace: Trace, numbers: Sequence[int] | None) -> None:
    calls = [node for node in _named(trace, "call") if node.args[0] in trace.arguments]
    for layer, node in zip(numbers or range(len(calls)), calls, strict=True):
        attention, *tensors = node.args
        operands = [rows(node, each) for each in tensors]  # type: ignore[arg-type]
        replace(node, call(node, attend, form(node), attention, layer, *operands, **node.kwargs))


def _fuse_joins(trace: Trace) -> None:
    for node in _named(trace, "cat"):
        match _spelled(node):
            case ("cat", [x, y], -1) if x.meta["dtype"] == y.meta["dtype"] and is_fused(view_chain(trace, y)[-1]):
                replace(node, call(node, join, form(node), rows(node, x), rows(node, y)))


def _fold_residuals(trace: Trace) -> None:
    for node in _named(trace, "add"):
        if node.kwargs or len(node.all_input_nodes) != 2 or not _alike(*node.all_input_nodes):
            continue
        for term, residual in (node.all_input_nodes[::-1], node.all_input_nodes):
            *views, op = chain = view_chain(trace, term)
            if (
                op.target in (multiply, normalise)
                and "residual" not in op.kwargs
                and form(op) == form(node)
                and all(len(each.users) == 1 for each in chain)
                and all(name_of(each) in ("from_rows", "reshape", "to") and not _moves_axes(each) for each in views)
                and math.prod(node.meta["shape"][: node.meta["shape"].index(op.meta["shape"][0])]) == 1
            ):
                replace(node, call(node, op.target, form(op), *op.args, residual=rows(node, residual)))
                break


def _moves_axes(view: Node) -> bool:
    return name_of(view) == "from_rows" and bool(view.args[1])


def _fold_norms_into_rotations(trace: Trace) -> None:
    for node in _calling(trace, rotate):
        x: Any = node.args[0]
        if x.target is normalise and len(x.users) == 1 and not x.kwargs:
            node.update_arg(0, x.args[0])
            node.update_kwarg("norm", x.args[1])


def _merge_rotations(trace: Trace) -> None:
    """Queries and keys that lie side by side turn in one op."""
    for first, second in pairwise(_calling(trace, rotate)):
        norms = [trace.constants.get(each.kwargs.get("norm")) for each in (first, second)]  # type: ignore[arg-type]
        kinds = {norm and (norm.weight is None, norm.bias is None, norm.eps, norm.centred) for norm in norms}
        match _spelled(first.args[0]), _spelled(second.args[0]):
            case ("columns", base, offset, heads, stride, size), ("columns", other, after, more, step, _) if (
                first.users
                and (other, after, second.args[1:]) == (base, offset + heads * stride, first.args[1:])
                and (step == stride or more == 1)
                and len(kinds) == 1
            ):
                like = heads + more, size, first.meta["dtype"]
                both = call(first, columns, like, base, offset, heads + more, stride, size)
                norm = norms[0] and trace.constant(trace.derived.compute(_stacked, norms, (heads, more)))
                turned = call(first, rotate, like, both, *first.args[1:], norm=norm)
                for node, start, count in [(first, 0, heads), (second, heads * size, more)]:
                    part = call(first, columns, form(node), turned, start, count, size, size)
                    node.replace_all_uses_with(part)


def _stacked(norms: list[Any], heads: tuple[int, int]) -> Norm:
    weight, bias = (
        None if tables[0] is None else torch.cat([t.expand(n, -1) for t, n in zip(tables, heads, strict=True)])
        for tables in zip(norms[0][:2], norms[1][:2], strict=True)
    )
    return norms[0]._replace(weight=weight, bias=bias)


def _named(trace: Trace, *names: str) -> Iterator[Node]:
    """Those that an earlier rewrite of the same pass has taken are left out."""
    for node in list(trace.graph.nodes):
        if name_of(node) in names and node.users and has_tokens(node):
            yield node


def _calling(trace: Trace, function: Callable[..., Any]) -> list[Node]:
    return trace.graph.find_nodes(op="call_function", target=function)


def _other(node: Node, operand: Node) -> Any:
    return node.args[1] if node.args[0] is operand else node.args[0]


def _alike(node: Any, other: Node) -> bool:
    return has_tokens(node) and all(node.meta[key] == other.meta[key] for key in ("shape", "dtype"))


def _spelled(node: Any, depth: int = 1) -> Any:
    """A call as (name, *arguments), and so the calls that made its arguments, to `depth`."""
    if not depth or name_of(node) is None:
        return node
    return (name_of(node), *(_spelled(argument, depth - 1) for argument in [*node.args, *node.kwargs.values()]))


def _is_spelled(node: Any, formula: Any) -> bool:
    if not isinstance(formula, tuple):
        return node == formula
    found = _spelled(node)
    return isinstance(found, tuple) and len(found) == len(formula) and all(map(_is_spelled, found, formula))
