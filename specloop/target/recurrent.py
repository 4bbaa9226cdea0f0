"""The state of convolutions and scans: what each row's text has left, and what a commit needs of a tree's nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specloop.core.memory import require_memory
from specloop.core.packed_prompts import PackedPrompts
from specloop.core.tree import EMPTY
from specloop.core.verdict import Verdict
from specloop.target.flat_block import FlatBlock
from specloop.target.state import StatePool
from specloop_kernels.layers.convolution import commit_convolution, prefill_convolution, tree_convolution
from specloop_kernels.layers.scan import Factors, Rule, commit_scan, prefill_scan, tree_scan

Shape = tuple[int, ...]

_MOST_PACKED = 4  # the kernels take a rectangle, with a row of all the packed tokens' size for each chunk


@dataclass(frozen=True)
class RecurrentSpec:
    """One call of a convolution or a scan in a forward pass. Equal ones share a pool.

    state, node  the shape of a row's state, and of each tensor that a node keeps.
    layer        the index of the layer that makes the call, if it is known.
    weight       a convolution's, by which a pass that skips layers finds its place.
    """

    kind: type["RecurrentPool"]
    state: Shape
    node: tuple[Shape, ...]
    layer: int | None = field(default=None, compare=False)
    weight: Tensor | None = field(default=None, compare=False)


class RecurrentLayer(NamedTuple):
    """One call's part of a pool."""

    spec: RecurrentSpec
    pool: "RecurrentPool"
    plane: int


class RecurrentPool(StatePool):
    """`states` is [layers, slots, ...], and each of `nodes` [layers, slots, nodes, ...]. Both are fp32 at least.

    A state cannot go back: text is folded in as it is read, and a tree's nodes only by `keep_path`.
    """

    def __init__(
        self, specs: Sequence[RecurrentSpec], *, slots: int, dtype: torch.dtype, device: torch.device, backend: str
    ) -> None:
        self.backend, self._spec, self._specs = backend, specs[0], specs
        self.most_packed = min(_MOST_PACKED, slots)
        like = torch.empty(len(specs), slots, 0, dtype=torch.promote_types(dtype, torch.float32), device=device)
        (self.states,) = _zeros(like, [self._spec.state], f"the recurrent state of {slots} requests")
        self.nodes = [like.new_zeros(len(specs), slots, 1, *shape) for shape in self._spec.node]

    @property
    def calls(self) -> list[RecurrentLayer]:
        """Not kept: they refer to the pool, and a cycle would hold its memory until a collection."""
        return [RecurrentLayer(spec, self, plane) for plane, spec in enumerate(self._specs)]

    @property
    def layers(self) -> dict[int, RecurrentLayer]:  # type: ignore[override]
        return {call.spec.layer: call for call in reversed(self.calls) if call.spec.layer is not None}

    def open(self, row: int, length: int) -> None:
        self.states[:, row].zero_()

    def widen(self, nodes: int) -> None:
        """Make room for trees of this many nodes. Those of a growing tree stay."""
        if nodes > (held := self.nodes[0].shape[2]):
            shapes = [(nodes, *shape) for shape in self._spec.node]
            wider = _zeros(self.states, shapes, f"the recurrent layers' share of trees of {nodes} nodes")
            for new, old in zip(wider, self.nodes, strict=True):
                new[:, :, :held] = old
            self.nodes = wider
            self.generation += 1

    def keep_path(self, starts: Tensor, verdict: Verdict, backend: str, first_row: int = 0) -> None:
        """By the back end that scored the nodes, whose rounding a commit then repeats."""
        rows = slice(first_row, first_row + starts.shape[0])
        self._commit(self.states[:, rows], [x[:, rows] for x in self.nodes], verdict)

    def _commit(self, states: Tensor, nodes: list[Tensor], verdict: Verdict) -> None:
        raise NotImplementedError


class ConvolutionPool(RecurrentPool):
    """A state is the text's last inputs, and a node keeps its own."""

    def _commit(self, states: Tensor, nodes: list[Tensor], verdict: Verdict) -> None:
        commit_convolution(states, nodes[0], verdict.path, verdict.count, backend=self.backend)


class ScanPool(RecurrentPool):
    """A state is a matrix for each head, and a node keeps the factors of its rank-one update."""

    def _commit(self, states: Tensor, nodes: list[Tensor], verdict: Verdict) -> None:
        commit_scan(states, Factors(*nodes), verdict.path, verdict.count, backend=self.backend)


def _zeros(like: Tensor, shapes: Sequence[Shape], what: str) -> list[Tensor]:
    """A tensor of each shape for every layer and slot of `like`."""
    size = prod(like.shape[:2]) * sum(map(prod, shapes)) * like.itemsize
    require_memory(size, like.device, what, "lower engine.batch_size")
    return [like.new_zeros(*like.shape[:2], *shape) for shape in shapes]


def new_layers(specs: Sequence[RecurrentSpec], **options: Any) -> list[RecurrentLayer]:
    """Each call's state, in new pools."""
    pools = {kind: kind.kind([spec for spec in specs if spec == kind], **options) for kind in dict.fromkeys(specs)}
    calls = {kind: iter(pool.calls) for kind, pool in pools.items()}
    return [next(calls[spec]) for spec in specs]


class CachedRecurrence:
    """Serves the convolutions and scans of one forward pass, over flat tokens [T, ...]."""

    def __init__(self, layers: Sequence[RecurrentLayer], flats: Sequence[FlatBlock]) -> None:
        self._layers, self._next = layers, 0
        self._flats = [flat for flat in flats if flat.count]
        self._extents = [_Rectangle(flat.block.packed) if flat.block.packed else _extent(flat) for flat in self._flats]
        if trees := [flat.block.depths.shape[1] for flat in flats if not flat.block.is_text]:
            for pool in {layer.pool for layer in layers}:
                pool.widen(max(trees))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        def run(layer: RecurrentLayer, x: Tensor, state: Tensor, nodes: list[Tensor], extent: Tensor) -> Tensor:
            op = partial(tree_convolution if nodes else prefill_convolution, silu=silu, backend=layer.pool.backend)
            return op(x, weight, bias, state, *nodes, extent)

        later = enumerate(self._layers[self._next :], self._next)
        own = (
            at for at, (spec, *_) in later if spec.weight is not None and spec.weight.data_ptr() == weight.data_ptr()
        )
        self._next = next(own, self._next)
        return self._by_block(run, [x], x)

    def scan(self, *inputs: Tensor, rule: Rule, skip: Tensor | None) -> Tensor:
        """Queries, keys, values, decays and rates, as for `tree_scan`."""

        def run(layer: RecurrentLayer, *arguments: Any) -> Tensor:
            *tensors, nodes, extent = arguments
            op: Callable[..., Tensor] = tree_scan if nodes else prefill_scan
            held = [Factors(*nodes)] if nodes else []
            return op(*tensors, *held, extent, rule=rule, skip=skip, backend=layer.pool.backend)

        return self._by_block(run, inputs, inputs[2])

    def _by_block(self, run: Callable[..., Tensor], inputs: Sequence[Tensor], like: Tensor) -> Tensor:
        """Each row of each block is on its own, so that no request reaches the next one in the flat pass."""
        layer, outputs, first = self._layers[self._next], [], 0
        self._next += 1
        for flat, extent in zip(self._flats, self._extents, strict=True):
            own = inputs if flat.count == like.shape[0] else [x.narrow(0, first, flat.count) for x in inputs]
            first += flat.count
            if isinstance(extent, _Rectangle):
                outputs.append(extent.run(run, layer, own))
                continue
            place = layer.plane, flat.slots
            nodes = [] if flat.block.is_text else [x[place] for x in layer.pool.nodes]
            output = run(layer, *map(flat.to_rectangle, own), layer.pool.states[place], nodes, extent)
            outputs.append(flat.from_rectangle(output))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs) if outputs else like


class _Rectangle:
    """Packed prompts as the kernels take text: a row for each chunk. Spare rows have no token, and keep their state."""

    def __init__(self, prompts: PackedPrompts) -> None:
        size = len(prompts.tokens)
        order = torch.arange(size, device=prompts.tokens.device)
        self._counts, self._slots = prompts.counts.topk(min(_MOST_PACKED, len(prompts.counts)))
        self._sources = (prompts.bounds[self._slots, None] + order).clamp(max=size - 1)
        lines = (prompts.rows[:, None] == self._slots).int().argmax(1)
        self._live = prompts.tokens != EMPTY
        self._cells = (lines * size + order - prompts.bounds[prompts.rows]) * self._live

    def run(self, op: Callable[..., Tensor], layer: RecurrentLayer, inputs: Sequence[Tensor]) -> Tensor:
        """`op` over flat tokens, [T, ...] each."""
        states = layer.pool.states[layer.plane]
        own = states.index_select(0, self._slots)
        output = op(layer, *(x[self._sources] for x in inputs), own, [], self._counts)
        states.index_copy_(0, self._slots, own)
        flat = output.flatten(0, 1).index_select(0, self._cells)
        return flat.where(self._live.view(-1, *[1] * (flat.ndim - 1)), 0)


def _extent(flat: FlatBlock) -> Tensor:
    """Of the block's rectangle: text's count of tokens [b], or what each of a tree's new nodes sees [b, n, m]."""
    block = flat.block
    live = block.tokens[flat.live_rows, : flat.width] != EMPTY
    if block.is_text:
        return live.sum(1)
    visible = block.visible[flat.live_rows, : flat.width, : block.first_node + flat.width] & live[:, :, None]
    if block.root_is_text:
        visible[:, :, 0].zero_()
    return visible
