"""Finding rotary embeddings by what they compute, since every family writes them differently.

A rotation is a stretch of the graph that is linear in one tensor, with factors that depend on the position alone. Run
on basis vectors, it shows which two inputs each output mixes, and by what factors. Those are kept in a table.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from specloop.target.lowering import views
from specloop.target.lowering.ops import rotate
from specloop.target.lowering.tracing import TOKENS, Trace, name_of

# Polynomials all, so that agreement on random inputs proves a match.
_LINEAR = (views.VIEWS - {"expand", "from_rows"}) | {
    *("add", "sub", "mul", "neg", "cat", "stack", "view_as_complex", "view_as_real")
}
_BLOCK = 1024  # positions computed at once, always the same ones, so that no value depends on the table's length

Rotation = Callable[[Tensor, Tensor], Tensor]  # x [T, D] and positions [T] -> [T, D]


class Turns:
    """A rotation's `pairs`, and its factors by position, as `rotate` takes them."""

    def __init__(self, rotation: Rotation, size: int, device: torch.device) -> None:
        self._rotation = rotation
        far = torch.full((size,), _BLOCK - 1, device=device)  # where no angle rounds to 0
        mixed = (rotation(torch.eye(size, dtype=torch.float32, device=device), far) != 0).int()  # [input, output]
        self.pairs = torch.stack([mixed.argmax(0), size - 1 - mixed.flip(0).argmax(0)]).int()
        self._firsts = torch.zeros(size, dtype=torch.float32, device=device).index_fill_(0, self.pairs[0].long(), 1)
        self._tables = [self._block(0)]

    def __call__(self, positions: Tensor) -> Tensor:
        """[1, T] -> [T, 2, D]"""
        return self._tables[-1].index_select(0, positions[0])

    def reserve(self, positions: int) -> None:
        """The shorter tables stay: a CUDA graph may hold their addresses."""
        if positions > (held := self._tables[-1].shape[0]):
            blocks = map(self._block, range(held, max(positions, 2 * held), _BLOCK))
            self._tables.append(torch.cat([self._tables[-1], *blocks]))

    @torch.inference_mode()
    def _block(self, first: int) -> Tensor:
        positions = torch.arange(first, first + _BLOCK, device=self.pairs.device)
        return torch.stack(
            [self._rotation(x.expand(_BLOCK, -1), positions) for x in (self._firsts, 1 - self._firsts)], 1
        )


def fuse_rotations(trace: Trace, positions: Node, device: torch.device) -> list[Turns]:
    """Rotations that agree share a table, which each pass reads once."""
    tables: dict[Turns, tuple[set[Node], Node, Node]] = {}
    for end, x, factors in _find(trace, positions):
        part, part_end = _extract(trace, end, x, positions)
        rotation = partial(_apply, part, part_end)
        size, agrees = views.size_of(x), partial(_agrees, rotation, x.meta, device)
        turns = next(
            (t for t, (own, *_) in tables.items() if own == factors and t.pairs.shape[1] == size and agrees(t)), None
        )
        if turns is None:
            if not agrees(turns := Turns(partial(_one_head, rotation, views.heads_of(x)), size, device)):
                continue
            like = 2, size, torch.float32
            gathered = views.call(trace.count.next, Turns.__call__, like, trace.constant(turns), positions)
            tables[turns] = factors, trace.constant(turns.pairs), gathered
        for constant in part.constants.values():
            if isinstance(constant, Tensor):
                trace.derived.assume_constant(constant)
        source = views.rows(end, views.uncast(x))
        views.replace(end, views.call(end, rotate, views.form(source), source, *tables[turns][1:]))
    return list(tables)


def _find(trace: Trace, positions: Node) -> list[tuple[Node, Node, set[Node]]]:
    """Each longest linear stretch that meets the positions: its end, its input, and the nodes of its factors."""
    timed, fixed = {positions}, {trace.count, *trace.constants}
    origins: dict[Node, Node] = {}  # for a node that is linear in one other, that one
    turned: set[Node] = set()
    order = {node: index for index, node in enumerate(trace.graph.nodes)}
    for node in order:
        if node.op in ("placeholder", "output") or node is trace.count or name_of(node) == "call":
            continue
        data = [each for each in node.all_input_nodes if each not in timed and each not in fixed]
        meets = any(each in timed or each in turned for each in node.all_input_nodes)
        if name_of(node) == "embedding" or (name_of(node) == "getitem" and timed & set(node.all_input_nodes[1:])):
            continue  # a lookup by position: the model's own table may be shorter than ours
        if not data:
            (timed if meets else fixed).add(node)
        elif name_of(node) in _LINEAR and len(sources := {origins.get(each, each) for each in data}) == 1:
            origins[node] = sources.pop()
            if meets and (name_of(node) == "mul" or any(each in turned for each in data)):
                turned.add(node)

    found = []
    for end in sorted(turned, key=order.__getitem__):
        if not views.has_tokens(end) or end.users.keys() <= turned:
            continue
        for before in views.view_chain(trace, end)[1:]:
            if not (
                len(before.users) == 1 and views.has_tokens(before) and views.size_of(before) == views.size_of(end)
            ):
                break
            end = before
        frontier, factors = {end}, set()
        while (latest := max(frontier, key=order.__getitem__)) in origins and (
            len(frontier) > 1 or latest in turned or not _same_shape(latest, end)
        ):
            factors |= timed.intersection(latest.all_input_nodes)
            frontier = frontier - {latest} | set(latest.all_input_nodes) - timed - fixed
        if len(frontier) == 1 and _same_shape(latest, end):
            found.append((end, latest, factors))
    return found


def _same_shape(node: Node, other: Node) -> bool:
    return views.has_tokens(node) and node.meta["shape"] == other.meta["shape"]


def _extract(trace: Trace, end: Node, x: Node, positions: Node) -> tuple[Trace, Node]:
    """A copy of the stretch, which outlives the rewriting."""
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in (x, positions, trace.count)}
    part = Trace(graph, [copies[x], copies[positions]], copies[trace.count])
    copies[x].meta = dict(x.meta)

    def copy(node: Node) -> Node:
        if node not in copies:
            copies[node] = (
                part.constant(trace.constants[node]) if node in trace.constants else graph.node_copy(node, copy)
            )
        return copies[node]

    return part, copy(end)


def _apply(part: Trace, end: Node, x: Tensor, positions: Tensor) -> Tensor:
    """[T, heads, D] and [T] -> [T, heads, D], fp32"""
    source, at = part.arguments
    shape = list(source.meta["shape"])
    del shape[axis := shape.index(TOKENS)]
    given = x.to(source.meta["dtype"]).reshape(len(x), *shape).movedim(0, axis).contiguous()
    result = part.evaluate(end, {source: given, at: positions[None], part.count: len(x)})
    return result.movedim(axis, 0).reshape(x.shape).float()


def _one_head(rotation: Rotation, heads: int, x: Tensor, positions: Tensor) -> Tensor:
    return rotation(x[:, None].expand(-1, heads, -1), positions)[:, 0]


def _agrees(rotation: Rotation, meta: dict, device: torch.device, turns: Turns) -> bool:
    generator = torch.Generator().manual_seed(0)
    x = (
        torch.randn(meta["shape"], generator=generator, dtype=torch.float32)
        .view(TOKENS, -1, meta["shape"][-1])
        .to(device)
    )
    positions = torch.linspace(0, _BLOCK - 1, TOKENS, device=device).long()
    found = rotate(x, turns.pairs, turns(positions[None]), backend="torch")
    # A factor may have been rounded to 16 bits, and the stretch may round each of its terms.
    tolerance = 1e-5 if meta["dtype"] == torch.float32 else 2e-2
    return bool((found - rotation(x, positions)).norm() <= tolerance * found.norm())
