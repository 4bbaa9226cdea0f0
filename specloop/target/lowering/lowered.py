"""Lowering a function, checking the result against it, and running that."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from specloop.target.attention import CachedAttention
from specloop.target.block import Block
from specloop.target.flat_block import FlatBlock
from specloop.target.invariance import make_invariant
from specloop.target.kv_cache import KVCache, KVSpec, planes_of
from specloop.target.lowering.ops import WITH_BACKEND, multiply
from specloop.target.lowering.programs import gather_programs, look_up_directly, simplify_selections
from specloop.target.lowering.rewrites import drop_dead_nodes, fuse
from specloop.target.lowering.rotations import Turns, fuse_rotations
from specloop.target.lowering.tracing import TOKENS, Trace, Untraceable, record
from specloop.target.lowering.views import is_fused
from specloop.target.matmul import Matmuls
from specloop.target.packed import describe_blocks
from specloop.target.rounding import layers_agree
from specloop.target.survey import ShapeRecorder, rounding_tolerance
from specloop_kernels import resolve_backend

_CHECKED_COUNTS = (1, 4)

Function = Callable[..., Sequence[Tensor]]


class Lowered:
    """`opaque` has the modules that it calls whole, each with the reason. `invariant` applies `make_invariant`."""

    def __init__(
        self, trace: Trace, tables: Sequence[Turns], planes: Sequence[int], native: bool, *, invariant: bool = False
    ) -> None:
        self._planes, self._invariant = planes, invariant
        self._trace, self._tables, self._native, self.opaque = trace, tables, native, trace.opaque
        self._functions: dict[object, Function] = {}

    def __deepcopy__(self, _memo: object) -> "Lowered":
        """It holds addresses and graph nodes, which no copy can follow, and nothing that its users change."""
        return self

    def reserve(self, positions: int) -> None:
        """Call it before a pass that may reach past the first 1,024 positions."""
        for table in self._tables:
            table.reserve(positions)

    def drop_programs(self) -> None:
        """Native programs hold the panels' addresses and copies of the small weights. The next pass makes new ones."""
        if self._native:
            self._functions.clear()

    def function(
        self, backend: str, outputs: tuple[int, ...] | None = None, selects_all: int | None = None
    ) -> Function:
        """The lowered function, for some of its outputs or all. Native programs need native matmuls.

        `selects_all` names an argument of indices that the caller knows to be 0, 1, ... for all of the tokens.
        """
        has_programs = self._native and backend == "native"
        key = backend, outputs, selects_all if has_programs else None
        if key not in self._functions:
            trace = _copy(self._trace, outputs)
            if has_programs:
                simplify_selections(trace, selects_all)
                look_up_directly(trace)
                gather_programs(trace, self._planes)
                if self._invariant:
                    make_invariant(trace.graph)
            _mark_dead_residuals(trace.graph)
            for node in trace.graph.nodes:
                if node.target in WITH_BACKEND:
                    node.update_kwarg("backend", backend)
            self._functions[key] = _as_function(trace)
        return self._functions[key]


@torch.inference_mode()
def lower(
    module: nn.Module,
    function: Function,
    example: Callable[[int], Iterable[Tensor]],
    matmuls: Matmuls,
    dtype: torch.dtype,
    *,
    positions: int | None = None,
    attends: bool = True,
    specs: Sequence[KVSpec] | None = None,
    numbers: Sequence[int] | None = None,
    layers: Sequence[nn.Module] = (),
    invariant: bool = False,
) -> Lowered:
    """Trace `function`, which runs `module`, and rewrite it into fused ops.

    example    its tensor arguments for t tokens. If it `attends`, a `CachedAttention` follows them.
    positions  which argument holds the positions, [1, t], if one does.
    specs      its calls of attention, if more is known of them than their shapes.
    numbers    which of those it makes, if not all.
    layers     its decoder layers, if it returns logits and then each one's input. Each can then be checked alone.
    invariant  whether the torch calls between native programs must give a token the same bits in any pass.

    Raises `Untraceable` unless the kernels that will run give the function's own values, at other counts of tokens.
    """
    arguments, recorder = list(example(TOKENS)), ShapeRecorder()
    device = arguments[0].device
    trace = record(module, function, [*arguments, recorder] if attends else arguments, matmuls.derived)
    backend, calls = resolve_backend("auto", device), specs or recorder.shapes
    precision = torch.bfloat16 if describe_blocks(module) else dtype  # int8 activations are about as coarse

    def attention(count: int, backend: str) -> list[CachedAttention]:
        if not attends:
            return []
        cache = KVCache(calls, slots=1, max_length=count, margin=count, dtype=dtype, device=device, backend=backend)
        cache.resize(count)
        cache.open(0, count)
        tokens = torch.zeros((1, count), dtype=torch.int64, device=device)
        return [CachedAttention(cache, [FlatBlock(Block.text(tokens, tokens[:, 0], context=count))])]

    def run(function: Function, backend: str, count: int) -> Sequence[Tensor]:
        return function(*example(count), *attention(count, backend))

    def only_rounds(count: int) -> bool:
        checked = partial(run, lowered.function(backend), backend, count)
        return precision.itemsize < 4 and layers_agree(layers, checked, lambda: run(function, "torch", count)[0])

    try:
        tables = [] if positions is None else fuse_rotations(trace, trace.arguments[positions], device)
        fuse(trace, matmuls, numbers)
        lowered = Lowered(trace, tables, planes_of(calls), matmuls.native, invariant=invariant)
        found = [run(lowered.function(backend), backend, count) for count in _CHECKED_COUNTS]
    except Exception as error:  # a size that equals TOKENS can raise anything, and so can a compiler
        raise Untraceable(f"its trace does not fit other counts of tokens ({type(error).__name__}: {error})") from error
    for count, results in zip(_CHECKED_COUNTS, found, strict=True):
        pairs = list(zip(results, run(function, "torch", count), strict=True))
        same_shapes = all(result.shape == expected.shape for result, expected in pairs)
        if not same_shapes or not (_are_close(pairs, rounding_tolerance(precision, device)) or only_rounds(count)):
            raise Untraceable(f"its trace gives other values for {count} tokens")
    return lowered


def _are_close(pairs: Iterable[tuple[Tensor, Tensor]], tolerance: float) -> bool:
    return all((result.float() - expected).norm() <= tolerance * expected.float().norm() for result, expected in pairs)


def _copy(trace: Trace, outputs: tuple[int, ...] | None) -> Trace:
    graph, copies = Graph(), dict[Node, Node]()
    results: Any = graph.graph_copy(trace.graph, copies)
    graph.output(tuple(results) if outputs is None else tuple(results[index] for index in outputs))
    drop_dead_nodes(graph)
    constants = {copies[node]: value for node, value in trace.constants.items()}
    return Trace(graph, [copies[node] for node in trace.arguments], trace.count, constants)


def _mark_dead_residuals(graph: Graph) -> None:
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.find_nodes(op="call_function", target=multiply):
        residual: Any = node.kwargs.get("residual")
        # A fused op's result is its own memory, and no view of it is alive if only fused ops read it.
        if is_fused(residual) and residual is not node.args[0]:
            node.update_kwarg(
                "overwrite", all(is_fused(user) and order[user] <= order[node] for user in residual.users)
            )


def _as_function(trace: Trace) -> Function:
    for node in [node for node in trace.constants if not node.users]:
        trace.graph.erase_node(node)
        del trace.constants[node]
    forward, constants = GraphModule(nn.Module(), trace.graph).forward, list(trace.constants.values())
    return lambda *arguments: forward(*arguments, *constants)
