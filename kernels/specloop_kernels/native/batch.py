"""Where the rows of a pass lie in the KV pool, and what each may see: what a program's attention needs."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import check
from .panels import TYPES

_CPU = torch.device("cpu")


class Nodes(NamedTuple):
    """New tokens for b consecutive slots. They are the last n of m nodes that follow each slot's cached text.

    cells    [t], rising: row * n + column of each token that is a row of the pass.
    tokens   [b, n]. One at -1 is absent: it is neither written nor seen, and its output is 0.
    starts   [b]: the length of the text, and so the entry of node 0.
    depths   [b, m]: a node's position is its start plus its depth.
    visible  [b, n, m] bool: the nodes that each new token sees, besides the text.
    """

    cells: Tensor
    tokens: Tensor
    starts: Tensor
    depths: Tensor
    visible: Tensor
    first_slot: int


# A layer's window, chunk, first position and causal flag, as for `pooled_tree_attention`
Span = tuple[int | None, int | None, int, bool]


class Batch:
    """pool     [layers, KV heads, entries, channels], contiguous: keys, then values.
    offsets  [slots]: each slot's first entry, from which it owns `room`.

    Shapes and types are checked here, and every entry is checked before a program runs.
    """

    def __init__(
        self, pool: Tensor, offsets: Tensor, room: int, spans: Sequence[Span], blocks: Sequence[Nodes]
    ) -> None:
        check("pool", pool, "LGEC", TYPES, _CPU)
        check("offsets", offsets, "S", device=_CPU)
        layers = pool.shape[0]
        if len(spans) != layers or not pool.is_contiguous() or not offsets.is_contiguous():
            raise ValueError(f"pool and offsets must be contiguous, with a span for each of the {layers} layers")
        # Every field of program.h's `Batch` and `Block` has 64 bits, and an array is quicker to fill than a Structure.
        limits, described = _span_table(tuple(spans)), array("q")
        for block in blocks:
            described.extend(_describe(block))
        addresses = pool.data_ptr(), offsets.data_ptr(), address_of(limits), address_of(described)
        sizes = TYPES.index(pool.dtype), *pool.shape, offsets.shape[0], room, len(blocks)
        fields = array("q", addresses + sizes)
        self._alive = pool, offsets, blocks, limits, described, fields
        self.address = address_of(fields)


def address_of(values: "array[int]") -> int:
    return values.buffer_info()[0]


@lru_cache(maxsize=64)
def _span_table(spans: tuple[Span, ...]) -> "array[int]":
    for window, chunk, first, _ in spans:
        if first < 0 or any(limit is not None and limit < 1 for limit in (window, chunk)):
            raise ValueError(f"window and chunk must be positive, and first at least 0; got {window}, {chunk}, {first}")
    return array("q", [limit or 0 for span in spans for limit in span])


def _describe(block: Nodes) -> tuple[int, ...]:
    cells, tokens, starts, depths, visible, first_slot = block
    (rows, new), nodes = tokens.shape, depths.shape[1]
    if not (
        (starts.shape, depths.shape, visible.shape) == ((rows,), (rows, nodes), (rows, new, nodes))
        and new <= nodes
        and cells.dtype == tokens.dtype == starts.dtype == depths.dtype == torch.int64
        and visible.dtype == torch.bool
        and cells.is_contiguous()
        and cells.is_cpu
        and tokens.is_cpu
        and starts.is_cpu
        and depths.is_cpu
        and visible.is_cpu
    ):
        found = ", ".join(f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" for tensor in block[:5])
        raise ValueError(f"a block is int64 [t], [b, n], [b], [b, m] and bool [b, n, m] on a CPU, got {found}")
    addresses = cells.data_ptr(), tokens.data_ptr(), starts.data_ptr(), depths.data_ptr(), visible.data_ptr()
    sizes = cells.numel(), rows, new, nodes, first_slot
    return addresses + sizes + tokens.stride() + starts.stride() + depths.stride() + visible.stride()
