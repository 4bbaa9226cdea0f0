"""Where a block's tokens lie in the flat forward pass and in the cache, and what each may see."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.tree import EMPTY, MAX_NODES
from specloop.target.block import Block
from specloop_kernels.flatten import flatten_block, flatten_tokens


class Reach(NamedTuple):
    """How far back one layer attends: a sliding window, a chunk, or (both None) all the way.

    For draft heads: no row before position `first` exists, and `causal` hides the later tokens of a block.
    """

    window: int | None = None
    chunk: int | None = None
    first: int = 0
    causal: bool = False

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether a token at each position of `queries` reaches one at `keys`. It always reaches itself."""
        allowed = (keys >= self.first) | (keys == queries)
        if self.window is not None:
            allowed &= queries - keys < self.window
        if self.chunk is not None:
            allowed &= queries // self.chunk == keys // self.chunk
        if self.causal:
            allowed &= keys <= queries
        return allowed


class Layout:
    """Maps a block's [b, n] grid to t flat tokens and back.

    With static shapes every slot is computed. Otherwise (on a CPU, where reads are free and padding is not) only the
    live tokens are, and attention covers the smallest rectangle around them.

    tokens, positions  [t] int64; both are 0 for a skipped token.
    cells              [t] int64, rising: row * n + column of each flat token.
    context            an upper bound on the cache entries that any token sees.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        self._biases: dict[tuple[Reach, int], Tensor] = {}
        self._start: int | None = None  # of the only row, where the host may know it
        self._kept: list[int] | None = None  # `cells`, if a token is left out
        self._masks: list[Tensor] = []
        if block.context is None:
            self._trim()
            return
        height, self._width = block.tokens.shape
        self.count, self.context, self._span = height * self._width, block.context, slice(0, height)
        if block.backend == "triton" and block.depths.shape[1] <= MAX_NODES:
            parts = flatten_block(block.tokens, block.starts, block.depths, block.visible, backend="triton")
            flat, self._masks = parts[:3], list(parts[3:])
        else:
            flat = flatten_tokens(block.tokens, block.starts, block.depths)
        self.tokens, self.positions, self.cells = (part.flatten() for part in flat)

    def _trim(self) -> None:
        """On the host, since a step's few tokens take less time in a loop than in a dozen torch ops."""
        block = self.block
        (height, width), first = block.tokens.shape, block.first_node
        starts, depths = block.starts.tolist(), block.depths.tolist()
        live = [
            (token, starts[row] + depths[row][first + column], row * width + column, row, column)
            for row, line in enumerate(block.tokens.tolist())
            for column, token in enumerate(line)
            if token != EMPTY
        ]
        tokens, positions, cells, rows, columns = zip(*live, strict=True) if live else [()] * 5
        self.tokens, self.positions, self.cells, self.rows = map(self._tensor, (tokens, positions, cells, rows))
        self.count, self._width = len(live), max(columns, default=-1) + 1
        self._span = slice(rows[0], rows[-1] + 1) if live else slice(0, 1)
        self.context = max(starts[self._span]) + first + self._width
        self._start = starts[0] if height == 1 and self.is_line else None
        self._kept = list(cells) if self.count < height * width else None

    def _tensor(self, values: Sequence[int]) -> Tensor:
        if values and self.block.tokens.is_cpu:  # several times quicker than `new_tensor`
            return torch.frombuffer(array("q", values), dtype=torch.int64)
        return self.block.tokens.new_tensor(values)

    @cached_property
    def rows(self) -> Tensor:
        """[t]: each token's row of the block."""
        return self.cells // self.block.tokens.shape[1]

    @property
    def node_depths(self) -> Tensor:
        """The attended rectangle's `depths`, as `tree_attention` takes them."""
        return self._tree_masks()[0]

    @property
    def ancestors(self) -> Tensor:
        """Its `ancestors`."""
        return self._tree_masks()[1]

    def _tree_masks(self) -> list[Tensor]:
        if not self._masks:
            block, rows, new, nodes = self.block, self._span, self._width, self.block.first_node + self._width
            tree = block.depths[rows, :nodes], block.visible[rows, :new, :nodes]
            masks = flatten_block(block.tokens[rows, :new], block.starts[rows], *tree, backend="torch")[3:]
            self._masks = [mask.contiguous() for mask in masks]
        return self._masks

    def from_grid(self, grid: Tensor) -> Tensor:
        """[b, n, ...] -> [t, ...]"""
        flat = grid.flatten(0, 1)
        return flat if self._kept is None else flat.index_select(0, self.cells)

    def to_grid(self, flat: Tensor) -> Tensor:
        """[t, C] -> [b, n, C]. What skipped tokens hold means nothing."""
        height, width = self.block.tokens.shape
        if not self.count:
            return flat.new_zeros(height, width, flat.shape[1])
        return (flat if self._kept is None else flat.index_select(0, self._sources)).view(height, width, flat.shape[1])

    def scored_tokens(self) -> Tensor:
        """Flat indices of the tokens that need logits."""
        scored, (height, width) = self.block.scored, self.block.tokens.shape
        if scored is None:
            return self.cells if self._kept is None else self._tensor(range(self.count))
        if self._kept is not None:
            return self._nearest([row * width + column for row, each in enumerate(scored.tolist()) for column in each])
        return (scored if height == 1 else scored + self.cells[::width, None]).flatten()

    def to_scored(self, logits: Tensor) -> Tensor:
        """The logits of `scored_tokens` -> [b, s, V]."""
        scored = self.block.scored
        return self.to_grid(logits) if scored is None else logits.view(*scored.shape, logits.shape[1])

    @cached_property
    def _sources(self) -> Tensor:
        return self._nearest(range(self.block.tokens.numel()))

    def _nearest(self, cells: Iterable[int]) -> Tensor:
        """The flat token in each cell. A skipped one borrows a neighbour's, so that one gather fills a grid."""
        assert self._kept is not None
        return self._tensor([max(bisect_right(self._kept, cell) - 1, 0) for cell in cells])

    # The rest serves SDPA and `tree_attention`, which attend over a rectangle.

    @property
    def is_line(self) -> bool:
        """Whether the flat tokens are the attended rectangle's only row."""
        return self._span.stop - self._span.start == 1 and self.count == self._width

    @property
    def slots(self) -> slice:
        return slice(self.block.first_row + self._span.start, self.block.first_row + self._span.stop)

    @cached_property
    def cache_slots(self) -> Tensor:
        return self.block.first_row + self.rows

    @cached_property
    def cache_entries(self) -> Tensor:
        if self._start is not None:
            return self.cells + (self._start + self.block.first_node)
        return self.block.starts[self.rows] + self.block.first_node + self._columns

    @cached_property
    def _columns(self) -> Tensor:
        return self.cells % self.block.tokens.shape[1]

    @cached_property
    def _in_rectangle(self) -> Tensor | None:
        """Each token's cell of the rectangle, if they do not fill it."""
        if self.count == (self._span.stop - self._span.start) * self._width:
            return None
        return (self.rows - self._span.start) * self._width + self._columns

    def to_rectangle(self, flat: Tensor) -> Tensor:
        """[t, ...] -> [rows, columns, ...] of the attended rectangle."""
        height = self._span.stop - self._span.start
        if self._in_rectangle is not None:
            flat = flat.new_zeros(height * self._width, *flat.shape[1:]).index_copy_(0, self._in_rectangle, flat)
        return flat.unflatten(0, (height, self._width))

    def from_rectangle(self, rectangle: Tensor) -> Tensor:
        flat = rectangle.flatten(0, 1)
        return flat if self._in_rectangle is None else flat.index_select(0, self._in_rectangle)

    def bias(self, reach: Reach, group: int, dtype: torch.dtype) -> Tensor:
        """The additive mask [rows, 1, group * columns, context]: the tokens' rows, once for each head of a group."""
        bias = self._biases.get((reach, group))
        if bias is None:
            start = self._start
            if start is not None and start >= reach.first and reach == Reach(first=reach.first):
                bias = self.block.visible.new_zeros(1, group, self.count, self.context, dtype=dtype)
                bias[..., start:].masked_fill_(~self.block.visible[:, : self.count, : self.context - start], -torch.inf)
                if reach.first:
                    bias[..., : reach.first] = -torch.inf
            else:
                visible = self._visible(reach)[:, None].expand(-1, group, -1, -1)
                bias = visible.new_zeros(visible.shape, dtype=dtype).masked_fill_(~visible, -torch.inf)
            bias = self._biases[reach, group] = bias.flatten(1, 2)[:, None]
        return bias

    def _visible(self, reach: Reach) -> Tensor:
        block, width = self.block, self._width
        starts, depths = block.starts[self._span, None], block.depths[self._span]
        entries = torch.arange(self.context, device=starts.device)
        node = entries - starts  # [rows, context]; negative within the text
        in_text, in_tree = node < 0, (node >= 0) & (node < depths.shape[1])
        node = node.clamp(0, depths.shape[1] - 1)
        related = block.visible[self._span, :width].gather(2, node[:, None].expand(-1, width, -1))
        visible = in_text[:, None] | (in_tree[:, None] & related)
        if reach == Reach():
            return visible
        # Distance goes by position, and a node's position is not its cache entry.
        keys = torch.where(in_text, entries, starts + depths.gather(1, node))[:, None, :]
        queries = (starts + depths[:, block.first_node : block.first_node + width])[:, :, None]
        return visible & reach.allows(queries, keys)
