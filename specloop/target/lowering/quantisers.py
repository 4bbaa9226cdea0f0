"""Giving each FP8 matmul its quantised input, in the launch of the op that makes that input."""

import operator
from typing import Any

from torch.fx import Node

from specloop.target.fp8 import Fp8Matmul
from specloop.target.lowering.ops import activate, multiply, normalise, quantise
from specloop.target.lowering.tracing import Trace
from specloop_kernels.layers.fp8 import Quantised


def fuse_quantisers(trace: Trace) -> None:
    """The last rewrite, since the others take a matmul's input for a tensor."""
    for node in trace.graph.find_nodes(op="call_function", target=multiply):
        if (matmul := _fp8_matmul(trace, node)) is None:
            continue
        x, options = _with_prologue(node.args[0])
        options["least_peak"] = matmul.recipe.least_peak
        if "kind" not in options and _fp8_matmul(trace, x) and "residual" in x.kwargs:
            node.update_arg(0, _adding_residual(x, options))
        else:
            with trace.graph.inserting_before(node):
                node.update_arg(0, trace.graph.call_function(quantise, (x,), options))


def _fp8_matmul(trace: Trace, node: Any) -> Fp8Matmul | None:
    matmul = trace.constants[node.args[1]] if node.target is multiply else None
    return matmul if isinstance(matmul, Fp8Matmul) else None


def _with_prologue(x: Any) -> tuple[Node, dict[str, Any]]:
    """The arguments of `quantise`, which takes over a norm or an activation that nothing else reads."""
    if len(x.users) == 1 and x.target is activate:
        return x.args[0], {"kind": x.args[1], "up": x.kwargs["up"]}
    if len(x.users) == 1 and x.target is normalise and not x.kwargs:
        return x.args[0], {"norm": x.args[1]}
    return x, {}


def _adding_residual(product: Node, options: dict[str, Any]) -> Node:
    """An FP8 matmul cannot add a residual in its own launch, so the next quantiser adds it."""
    graph = product.graph
    with graph.inserting_before(product.next):
        quantised = graph.call_function(quantise, (product,), {**options, "residual": product.kwargs["residual"]})
        total = graph.call_function(operator.getitem, (quantised, Quantised._fields.index("total")))
    total.meta.update(product.meta)
    product.replace_all_uses_with(total, delete_user_cb=lambda user: user is not quantised)
    product.kwargs = {}
    return quantised
