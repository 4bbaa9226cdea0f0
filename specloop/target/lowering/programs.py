"""For a CPU: each run of fused ops becomes one native program, so that no Python runs between them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.nn.functional import embedding

from specloop.target.attention import CachedAttention
from specloop.target.lowering.ops import (
    activate,
    attend,
    columns,
    from_rows,
    join,
    multiply,
    normalise,
    rotate,
    to_rows,
)
from specloop.target.lowering.rewrites import drop_dead_nodes
from specloop.target.lowering.tracing import TOKENS, Trace, name_of
from specloop.target.lowering.views import VIEWS, form, heads_of, is_fused, size_of
from specloop.target.packed import PackedWeight
from specloop_kernels.native.batch import Batch, Nodes
from specloop_kernels.native.program import Operand, Program


def gather_programs(trace: Trace, planes: Sequence[int]) -> None:
    """A torch call ends a run only if it reads a value of that run. Otherwise it goes before it.

    `planes` has each attention call's place in the KV pool.
    """
    last = [trace.graph.output_node()]
    for node in list(reversed(trace.graph.nodes)):  # a tap is only returned, so its views need not end a run
        if name_of(node) in VIEWS and node.users.keys() <= set(last):
            last[-1].prepend(node)
            last.append(node)
    run: dict[Node, None] = {}  # an ordered set of fused ops, and of the columns of their values
    for node in list(trace.graph.nodes):
        if is_fused(node) or (node.target is columns and node.args[0] in run):
            run[node] = None
        elif run and (node.op == "output" or run.keys() & node.all_input_nodes):
            _Builder(trace, run, planes).replace(before=node)
            run = {}
    for node in trace.graph.find_nodes(op="call_function", target=to_rows):
        if not node.users:
            trace.graph.erase_node(node)


def simplify_selections(trace: Trace, selects_all: int | None) -> None:
    """`x[:, indices]` becomes the quicker `index_select`, where the indices are an argument.

    If that is argument `selects_all`, the selection goes, and the programs on both sides of it become one.
    """
    for node in trace.graph.find_nodes(op="call_function", target=operator.getitem):
        source, index = node.args
        if not isinstance(index, tuple) or len(index) < 2 or index[1] not in trace.arguments:
            continue
        indices, others = index[1], [index[0], *index[2:]]
        if len(indices.meta["shape"]) != 1 or any(each != slice(None) for each in others):
            continue
        if trace.arguments.index(indices) == selects_all and source.meta.get("shape") == node.meta["shape"]:
            node.replace_all_uses_with(source)
            for user in list(source.users):
                if source.target is from_rows and user.target is to_rows:
                    _cancel_reshapes(source, user)
        else:
            with trace.graph.inserting_before(node):
                selected = trace.graph.call_method("index_select", (source, 1, indices))
            node.replace_all_uses_with(selected, propagate_meta=True)
    drop_dead_nodes(trace.graph)


def _cancel_reshapes(there: Any, back: Node) -> None:
    rows = there.args[0]
    if there.args[1] == back.args[1] == 0 and form(rows) == form(back):
        back.replace_all_uses_with(rows)


def look_up_directly(trace: Trace) -> None:
    """A packed embedding's rows, without torch's dispatch to its subclass."""
    for node in [node for node in trace.graph.nodes if node.target is embedding]:
        weight = trace.constants.get(node.args[1]) if len(node.args) == 2 else None
        if not isinstance(weight, PackedWeight) or weight.transposed or node.kwargs.get("max_norm"):
            continue
        if weight.dtype == torch.float32 and node.args[0] in trace.arguments:  # so nothing needs a cast
            with trace.graph.inserting_before(node):
                rows = trace.graph.call_function(_rows_of, node.args)
            node.replace_all_uses_with(rows, propagate_meta=True)
            trace.graph.erase_node(node)


def _rows_of(ids: Tensor, weight: PackedWeight) -> Tensor:
    return weight.panels.rows(ids)


def _without_reshape(rows: Any) -> Node:
    """A program takes [1, T, size] as it is."""
    if rows.target is to_rows and tuple(rows.args[0].meta.get("shape", ())) == (1, TOKENS, size_of(rows)):
        return rows.args[0]
    return rows


def _batch_of(attention: CachedAttention) -> Batch:
    cache, blocks = attention.cache, []
    for flat in attention.flats:
        block = flat.block
        blocks.append(Nodes(flat.cells, block.tokens, block.starts, block.depths, block.visible, block.first_row))
    return Batch(cache.store, cache.offsets, cache.positions, cache.spans, blocks)


class _Builder:
    def __init__(self, trace: Trace, inside: dict[Node, None], planes: Sequence[int]) -> None:
        self._trace, self._inside, self._planes, self._program = trace, inside, planes, Program()
        self._operands: dict[Node, Operand] = {}
        self._inputs: list[Node] = []

    def replace(self, before: Node) -> None:
        graph, run = self._trace.graph, [node for node in self._inside if is_fused(node)]
        # A user of a view of a value is a user of the value.
        leaving = {node for node in self._inside if not node.users.keys() <= self._inside.keys()}
        kept = {node if is_fused(node) else node.args[0] for node in leaving}
        outputs = [node for node in run if node in kept]
        folded = {node.args[0] for node in run if node.target is multiply and self._is_prologue(node.args[0])}
        for node in run:
            if node not in folded and node not in self._operands:
                self._add(node, folded)
        batched = {node for node in outputs if self._leaves_batched(node)}
        program = self._program.finish(*map(self._operand, outputs), batched=set(map(self._operand, batched)))
        attention = next((node.args[0] for node in run if node.target is attend), None)
        with graph.inserting_before(before):
            batch = attention and graph.call_function(_batch_of, (attention,))
            arguments = self._trace.constant(program), *map(_without_reshape, self._inputs)
            results = graph.call_function(Program.__call__, arguments, {"batch": batch})
            copies = {node: graph.call_function(operator.getitem, (results, at)) for at, node in enumerate(outputs)}
            for node in self._inside:
                if node in leaving and node not in copies:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
        for node, copy in copies.items():
            copy.meta = node.meta
            node.replace_all_uses_with(copy, delete_user_cb=lambda user: user not in self._inside)
        for node in reversed(self._inside):
            graph.erase_node(node)
        for node in batched:
            for reshape in list(copies[node].users):
                copies[node].meta = reshape.meta
                reshape.replace_all_uses_with(copies[node])
                graph.erase_node(reshape)

    def _leaves_batched(self, node: Node) -> bool:
        """Whether all that reads it after the program first reshapes it to [1, T, width]."""
        reshaped = node, 0, (1, -1, heads_of(node) * size_of(node))
        readers = [user for user in node.users if not (user in self._inside and is_fused(user))]
        return all(user.target is from_rows and user.args == reshaped for user in readers)

    def _is_prologue(self, node: Any) -> bool:
        return node in self._inside and node.target is normalise and len(node.users) == 1 and not node.kwargs

    def _operand(self, node: Any) -> Any:
        if node in self._trace.constants:
            return self._trace.constants[node]
        if node.target is columns:
            return self._operand(node.args[0]).columns(*node.args[1:])
        if node not in self._operands:
            self._inputs.append(node)
            self._operands[node] = self._program.input(heads_of(node), size_of(node))
        return self._operands[node]

    def _resolved(self, arguments: Any) -> Any:
        return map_arg(arguments, self._operand)

    def _add(self, node: Any, folded: set[Any]) -> None:
        program = self._program
        if node.target is multiply:
            self._add_matmul(node, node.args[0] in folded)
        elif node.target is attend:
            (call, *tensors), options = self._resolved(node.args[1:]), self._resolved(node.kwargs)
            sinks: Tensor | None = options["s_aux"]
            self._operands[node] = program.attend(
                self._planes[call],
                *tensors,
                scale=options["scaling"],
                softcap=options["softcap"],
                sinks=_in_fp32(sinks),
            )
        else:
            methods: dict[Any, Callable[..., Operand]] = {
                normalise: program.normalise,
                activate: program.activate,
                rotate: program.rotate,
                join: program.join,
            }
            args, kwargs = self._resolved((node.args, node.kwargs))
            self._operands[node] = methods[node.target](*args, **kwargs)

    def _add_matmul(self, node: Any, with_norm: bool) -> None:
        """The norm before it and the activation after it become parts of the matmul, if nothing else reads those."""
        x, norm = node.args[0].args if with_norm else (node.args[0], None)
        matrices, options = self._operand(node.args[1]).matrices, dict(self._resolved(node.kwargs))
        readers = {reader for user in node.users for reader in (user.users if user.target is columns else [user])}
        if (
            len(readers) == 1
            and not options
            and (reader := readers.pop()).target is activate
            and reader in self._inside
        ):
            gate, up, half = reader.args[0], reader.kwargs["up"], size_of(node) // 2
            halves = [(node, start, 1, half, half) for start in (0, half)]
            if gate is node and up is None:
                node, options = reader, dict(activation=reader.args[1])
            elif [panels.outputs for panels, _ in matrices] == [half, half] and up and [gate.args, up.args] == halves:
                node, options = reader, dict(activation=reader.args[1], gated=True)
        self._operands[node] = self._program.multiply(
            self._operand(x), matrices, norm=norm and self._operand(norm), **options
        )


def _in_fp32(table: Tensor | None) -> Tensor | None:
    return None if table is None else table.to(torch.float32)
