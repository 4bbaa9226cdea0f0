"""Where a block's tokens lie in the flat forward pass and in the cache, and what each may see."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specloop.core.tree import EMPTY
from specloop.target.block import Block


@dataclass(frozen=True)
class Reach:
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
        self.block = self._block = block
        self._biases: dict[tuple[Reach, int], Tensor] = {}
        self._start: int | None = None  # of the only row, where the host may know it
        height, width = block.tokens.shape
        if block.context is None and height == 1 and (live := _unbroken_length(block.tokens[0].tolist())):
            self._lay_out_line(live)
            return
        if block.context is None:
            rows, columns = (block.tokens != EMPTY).nonzero(as_tuple=True)
            top, bottom, width = (int(rows[0]), int(rows[-1]) + 1, int(columns.max()) + 1) if len(rows) else (0, 1, 0)
            self.context = int(block.starts[top:bottom].max()) + block.first_node + width
        else:
            cells = torch.arange(height * width, device=block.tokens.device)
            rows, columns, top, bottom = cells // width, cells % width, 0, height
            self.context = block.context
        self._rows, self._columns, self._span, self._width = rows, columns, slice(top, bottom), width
        self.count, self.cells = len(rows), rows * block.tokens.shape[1] + columns
        self._in_rectangle = None if self.count == (bottom - top) * width else (rows - top) * width + columns

        self.tokens = block.tokens[rows, columns].clamp(min=0)
        self.positions = block.positions[rows, columns]
        self.slots = slice(block.first_row + top, block.first_row + bottom)
        self.cache_slots = block.first_row + rows
        self.cache_entries = block.starts[rows] + block.first_node + columns

    def _lay_out_line(self, count: int) -> None:
        """The same for one row whose first `count` tokens are live, in a third of the ops: every step at batch 1."""
        block = self._block
        self._start, first = int(block.starts), block.first_node
        self.cells = self._columns = torch.arange(count, device=block.tokens.device)
        self._rows, self._span, self._width = torch.zeros_like(self._columns), slice(0, 1), count
        self._in_rectangle = None
        self.count, self.context = count, self._start + first + count
        self.tokens = block.tokens[0, :count]
        self.positions = block.depths[0, first : first + count] + self._start
        self.slots = slice(block.first_row, block.first_row + 1)
        self.cache_slots = self._rows + block.first_row
        self.cache_entries = self._columns + (self._start + first)

    @property
    def is_line(self) -> bool:
        """Whether the flat tokens are the attended rectangle's only row."""
        return self._in_rectangle is None and self.count == self._width

    def from_grid(self, grid: Tensor) -> Tensor:
        """[b, n, C] -> [t, C]"""
        return grid[0, : self.count] if self._start is not None else grid[self._rows, self._columns]

    def to_rectangle(self, flat: Tensor) -> Tensor:
        """[t, ...] -> [rows, columns, ...] of the attended rectangle."""
        height = self._span.stop - self._span.start
        if self._in_rectangle is not None:
            flat = flat.new_zeros(height * self._width, *flat.shape[1:]).index_copy_(0, self._in_rectangle, flat)
        return flat.unflatten(0, (height, self._width))

    def from_rectangle(self, rectangle: Tensor) -> Tensor:
        flat = rectangle.flatten(0, 1)
        return flat if self._in_rectangle is None else flat.index_select(0, self._in_rectangle)

    def to_grid(self, flat: Tensor) -> Tensor:
        """[t, C] -> [b, n, C]. What skipped tokens hold means nothing."""
        shape = self._block.tokens.shape
        if self.count == shape.numel():
            return flat.unflatten(0, shape)
        return flat.new_zeros(*shape, flat.shape[1]).index_put_((self._rows, self._columns), flat)

    def scored_tokens(self) -> Tensor:
        """Flat indices of the tokens that need logits."""
        flat = torch.arange(self.count, device=self.tokens.device)
        if self._block.scored is None:
            return flat
        return self.to_grid(flat[:, None])[..., 0].gather(1, self._block.scored).flatten()

    def to_scored(self, logits: Tensor) -> Tensor:
        """The logits of `scored_tokens` -> [b, s, V]."""
        scored = self._block.scored
        return self.to_grid(logits) if scored is None else logits.unflatten(0, scored.shape)

    def bias(self, reach: Reach, group: int, dtype: torch.dtype) -> Tensor:
        """The additive mask [rows, 1, group * columns, context]: the tokens' rows, once for each head of a group."""
        bias = self._biases.get((reach, group))
        if bias is None:
            start = self._start
            if start is not None and start >= reach.first and reach == Reach(first=reach.first):
                bias = self._block.visible.new_zeros(1, group, self.count, self.context, dtype=dtype)
                bias[..., start:].masked_fill_(
                    ~self._block.visible[:, : self.count, : self.context - start], -torch.inf
                )
                if reach.first:
                    bias[..., : reach.first] = -torch.inf
            else:
                visible = self._visible(reach)[:, None].expand(-1, group, -1, -1)
                bias = visible.new_zeros(visible.shape, dtype=dtype).masked_fill_(~visible, -torch.inf)
            bias = self._biases[reach, group] = bias.flatten(1, 2)[:, None]
        return bias

    def _visible(self, reach: Reach) -> Tensor:
        block, width = self._block, self._width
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


def _unbroken_length(tokens: list[int]) -> int:
    """How many tokens are live, or 0 if an empty slot lies among them."""
    count = len(tokens) - tokens.count(EMPTY)
    return 0 if EMPTY in tokens[:count] else count
