"""Where a block's tokens lie in the flat forward pass and in the cache, and what each may see."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from specloop.core.masks import integers
from specloop.core.tree import EMPTY, MAX_NODES
from specloop.target.block import Block
from specloop.target.kv_cache import SPARE_ENTRY, ZERO_ENTRY, AttentionSpan, KVCache, KVLayer
from specloop_kernels.bookkeeping.flatten import flatten_block, flatten_tokens

# Rows share one of SDPA's rectangles while it holds at most this many times their own entries, and these more.
_MOST_PADDING, _FREE_PADDING = 1.25, 1024


class FlatBlock:
    """Maps a block's [b, n] grid to t flat tokens and back.

    With static shapes every slot is computed. Otherwise (on a CPU, where reads are free and padding is not) only the
    live tokens are, and attention covers the smallest rectangle around them.

    tokens, positions  [t] int64; both are 0 for a skipped token.
    cells              [t] int64, rising: row * n + column of each flat token.
    context            an upper bound on the cache entries that any token sees.
    live_rows, width   the rows and the columns of the attended rectangle.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        self._biases: dict[tuple[AttentionSpan, int], Tensor] = {}
        self._start: int | None = None  # of the only row, where the host may know it
        self._kept: list[int] | None = None  # `cells`, if a token is left out
        self._host_rows: list[int] | None = None  # `rows`, where the host knows them
        self._masks: list[Tensor] = []
        self._ends: dict[int, int] = {}  # the entries that each live row uses, where the host knows
        self._entries: tuple[Tensor, Tensor] | None = None
        if block.context is None:
            self._trim()
            return
        height, self.width = block.tokens.shape
        self.count, self.context, self.live_rows = height * self.width, block.context, slice(0, height)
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
        tokens, positions, cells, rows, last_column = [], [], [], [], -1
        for row, line in enumerate(block.tokens.tolist()):
            for column, token in enumerate(line):
                if token != EMPTY:
                    tokens.append(token)
                    positions.append(starts[row] + depths[row][first + column])
                    cells.append(row * width + column)
                    rows.append(row)
                    last_column = max(last_column, column)
        self.tokens, self.positions, self.cells = self._tensor(tokens), self._tensor(positions), self._tensor(cells)
        self.count, self.width = len(tokens), last_column + 1
        self.live_rows = slice(rows[0], rows[-1] + 1) if rows else slice(0, 1)
        self._ends = {row: starts[row] + first + self.width for row in rows}
        self.context = max(self._ends.values()) if rows else starts[0] + first
        self._start = starts[0] if height == 1 and self.is_line else None
        self._kept = cells if self.count < height * width else None
        self._host_rows = rows

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return integers(values, self.block.tokens)

    @cached_property
    def rows(self) -> Tensor:
        """[t]: each token's row of the block."""
        if self._host_rows is not None:
            return self._tensor(self._host_rows)
        return self.cells // self.block.tokens.shape[1]

    @property
    def scores_all(self) -> bool:
        """Whether `scored_tokens` are all of the flat tokens, in order."""
        return self.block.scored is None or self.count == self.block.scored.numel() == 1

    def pick(self, table: Tensor, columns: Tensor) -> Tensor:
        """table [at least b, m, C] and columns [b, n] -> [t, C]: each token's column in its own row of the table."""
        if self._host_rows is None or not self.count:
            return table[self.rows, self.from_grid(columns)]
        wanted = [column for line in columns.tolist() for column in line]
        cells, length = self._kept or range(self.count), table.shape[1]
        entries = [row * length + wanted[cell] % length for row, cell in zip(self._host_rows, cells, strict=True)]
        return table.flatten(0, 1).index_select(0, self._tensor(entries))

    def tree_masks(self) -> list[Tensor]:
        """The attended rectangle's `depths` and `ancestors`, as `pooled_tree_attention` takes them."""
        if not self._masks:
            block, rows, new, nodes = self.block, self.live_rows, self.width, self.block.first_node + self.width
            tree = block.depths[rows, :nodes], block.visible[rows, :new, :nodes]
            masks = flatten_block(block.tokens[rows, :new], block.starts[rows], *tree, backend="torch")[3:]
            self._masks = [mask.contiguous() for mask in masks]
        return self._masks

    def fit(self, cache: KVCache) -> None:
        """Widen the cache if the block would pass the end of a row's entries."""
        block = self.block
        if block.packed:  # a prompt lies within its request's own entries
            return None
        if block.context is not None and not block.is_prompt:
            return cache.widen(block.depths.shape[1])
        ends = dict.fromkeys(range(len(block.tokens)), self.context) if block.is_prompt else self._ends
        excess = 0
        for row, end in ends.items():
            excess = max(excess, end - len(cache.runs[block.first_row + row]))
        return cache.widen(cache.margin + excess)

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
        """The logits [1, S, V] of `scored_tokens` -> [b, s, V]."""
        scored = self.block.scored
        grid = (self.block.tokens if scored is None else scored).shape
        if logits.shape[:2] == grid:
            return logits
        return self.to_grid(logits[0]) if scored is None else logits.view(*grid, logits.shape[2])

    @cached_property
    def _sources(self) -> Tensor:
        return self._nearest(range(self.block.tokens.numel()))

    def _nearest(self, cells: Iterable[int]) -> Tensor:
        """The flat token in each cell. A skipped one borrows a neighbour's, so that one gather fills a grid."""
        assert self._kept is not None
        return self._tensor([max(bisect_right(self._kept, cell) - 1, 0) for cell in cells])

    # The rest serves SDPA and `pooled_tree_attention`, which attend over a rectangle.

    @property
    def is_line(self) -> bool:
        """Whether the flat tokens are the attended rectangle's only row."""
        return self.live_rows.stop - self.live_rows.start == 1 and self.count == self.width

    @property
    def slots(self) -> slice:
        return slice(self.block.first_row + self.live_rows.start, self.block.first_row + self.live_rows.stop)

    def by_context(self) -> list["FlatBlock"]:
        """The same flat tokens, in runs of rows with like contexts, so that short rows are not padded to a long one."""
        cuts, longest, total = [self.live_rows.start], 0, 0
        for row, end in self._ends.items():
            if total and (row + 1 - cuts[-1]) * max(longest, end) > _MOST_PADDING * (total + end) + _FREE_PADDING:
                cuts.append(row)
                longest = total = 0
            longest, total = max(longest, end), total + end
        if len(cuts) == 1:
            return [self]
        return [FlatBlock(self.block.of_rows(*ends)) for ends in pairwise([*cuts, self.live_rows.stop])]

    def exchange(self, cache: KVCache, layer: KVLayer, new: Tensor) -> Sequence[Tensor]:
        """Write the tokens' keys and values, [KV heads, t, C], and give the rectangle's, [rows, heads, context, D]."""
        block, sizes = self.block, [layer.spec.key_size, layer.spec.value_size]
        if self.count and self.is_line and (block.context is None or block.is_prompt):  # no graph: a view will do
            run = layer.pool.narrow(1, cache.runs[self.slots.start].start, self.context)
            run.narrow(1, self.context - self.count, self.count).copy_(new)
            return run[None].split_with_sizes(sizes, -1)
        if self._entries is None:
            order = torch.arange(max(self.context, block.depths.shape[1]), device=new.device)[None]
            nodes = block.starts[:, None] + order[:, block.first_node : block.depths.shape[1]]
            written = layer.entries(block.rows, nodes, SPARE_ENTRY).where(block.tokens != EMPTY, SPARE_ENTRY)
            self._entries = self.from_grid(written), layer.entries(self.slots, order[:, : self.context], ZERO_ENTRY)
        layer.pool.index_copy_(1, self._entries[0], new)
        return layer.gather(self._entries[1])

    @cached_property
    def _columns(self) -> Tensor:
        return self.cells % self.block.tokens.shape[1]

    @cached_property
    def _in_rectangle(self) -> Tensor | None:
        """Each token's cell of the rectangle, if they do not fill it."""
        if self.count == (self.live_rows.stop - self.live_rows.start) * self.width:
            return None
        return (self.rows - self.live_rows.start) * self.width + self._columns

    def to_rectangle(self, flat: Tensor) -> Tensor:
        """[t, ...] -> [rows, columns, ...] of the attended rectangle."""
        height = self.live_rows.stop - self.live_rows.start
        if self._in_rectangle is not None:
            flat = flat.new_zeros(height * self.width, *flat.shape[1:]).index_copy_(0, self._in_rectangle, flat)
        return flat.unflatten(0, (height, self.width))

    def from_rectangle(self, rectangle: Tensor) -> Tensor:
        flat = rectangle.flatten(0, 1)
        return flat if self._in_rectangle is None else flat.index_select(0, self._in_rectangle)

    def bias(self, span: AttentionSpan, group: int, dtype: torch.dtype) -> Tensor:
        """The additive mask [rows, 1, group * columns, context]: the tokens' rows, once for each head of a group."""
        bias = self._biases.get((span, group))
        if bias is None:
            start = self._start
            if start is not None and start >= span.first and span == AttentionSpan(first=span.first):
                bias = self.block.visible.new_zeros(1, group, self.count, self.context, dtype=dtype)
                bias[..., start:].masked_fill_(~self.block.visible[:, : self.count, : self.context - start], -torch.inf)
                if span.first:
                    bias[..., : span.first] = -torch.inf
            else:
                visible = self._visible(span)[:, None].expand(-1, group, -1, -1)
                bias = visible.new_zeros(visible.shape, dtype=dtype).masked_fill_(~visible, -torch.inf)
            bias = self._biases[span, group] = bias.flatten(1, 2)[:, None]
        return bias

    def _visible(self, span: AttentionSpan) -> Tensor:
        block, width = self.block, self.width
        starts, depths = block.starts[self.live_rows, None], block.depths[self.live_rows]
        entries = torch.arange(self.context, device=starts.device)
        node = entries - starts  # [rows, context]; negative within the text
        in_text, in_tree = node < 0, (node >= 0) & (node < depths.shape[1])
        node = node.clamp(0, depths.shape[1] - 1)
        related = block.visible[self.live_rows, :width].gather(2, node[:, None].expand(-1, width, -1))
        visible = in_text[:, None] | (in_tree[:, None] & related)
        if span == AttentionSpan():
            return visible
        # Distance goes by position, and a node's position is not its cache entry.
        keys = torch.where(in_text, entries, starts + depths.gather(1, node))[:, None, :]
        queries = (starts + depths[:, block.first_node : block.first_node + width])[:, :, None]
        return visible & span.allows(queries, keys)
