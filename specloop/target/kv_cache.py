"""The keys and values of every layer and every request, in one pool."""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.memory import require_memory, zero_lazily
from specloop.core.verdict import Verdict
from specloop.target.kv_dtype import rounded
from specloop.target.state import StatePool
from specloop_kernels.attention.compact import compact_pool
from specloop_kernels.attention.plan import suits_kernels

# With static shapes padding reads and writes too. It reads an entry that stays zero, and writes one that nobody reads.
ZERO_ENTRY, SPARE_ENTRY, _FIRST_ENTRY = 0, 1, 2
_MOVED_AT_ONCE = 256  # entries
_LONG_RUN = 2048  # entries; most of such a run is never used, and a CPU would stall other requests to zero it


class AttentionSpan(NamedTuple):
    """How far back a layer attends: a sliding window, a chunk, or the whole text if both are None.

    For draft heads: no row before position `first` exists, and `causal` hides the later tokens of a block.
    """

    window: int | None = None
    chunk: int | None = None
    first: int = 0
    causal: bool = False

    def within(self, window: int | None) -> "AttentionSpan":
        """This span, with its window limited to `window` tokens."""
        return self if window is None else self._replace(window=min(window, self.window or window))

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether a token at each position of `queries` attends to one at `keys`. It always attends to itself."""
        allowed = (keys >= self.first) | (keys == queries)
        if self.window is not None:
            allowed &= queries - keys < self.window
        if self.chunk is not None:
            allowed &= queries // self.chunk == keys // self.chunk
        if self.causal:
            allowed &= keys <= queries
        return allowed


@dataclass(frozen=True)
class KVSpec:
    """The shape of one attention layer's KV cache: its KV heads, and the sizes of a key and a value.

    layer   the index of the layer, if its module knows one.
    shares  the earlier attention call whose keys and values this layer reuses. Such a layer takes no room in the cache.
    """

    kv_heads: int
    key_size: int
    value_size: int
    span: AttentionSpan = AttentionSpan()  # noqa: RUF009
    layer: int | None = None
    shares: int | None = None


def planes_of(specs: Sequence[KVSpec]) -> list[int]:
    """Each call's index in the pool's first dimension."""
    owners = [call for call, spec in enumerate(specs) if spec.shares is None]
    return [owners.index(call if spec.shares is None else spec.shares) for call, spec in enumerate(specs)]


def token_bytes(specs: Sequence[KVSpec], dtype: torch.dtype) -> int:
    planes, heads, channels = _sizes(specs)
    return planes * heads * channels * dtype.itemsize


def _sizes(specs: Sequence[KVSpec]) -> tuple[int, int, int]:
    heads = max((spec.kv_heads for spec in specs), default=0)
    channels = max((spec.key_size + spec.value_size for spec in specs), default=0)
    return sum(spec.shares is None for spec in specs), heads, channels


class KVLayer:
    """One layer's part of a `KVCache`."""

    def __init__(self, cache: "KVCache", spec: KVSpec, plane: int) -> None:
        self.spec, self._plane = spec, plane
        self.dtype = cache.dtype
        self._offsets, self._rooms = cache.offsets, cache.rooms

    def bind(self, store: Tensor) -> None:
        spec = self.spec
        self.pool = store[self._plane, : spec.kv_heads, :, : spec.key_size + spec.value_size]

    def read(self, rows: slice, length: int) -> tuple[Tensor, Tensor]:
        """Copies of the keys and of the values at these rows' first positions, each [b, KV heads, length, size].

        They have the model's dtype. Those past a row's committed text, which ends before its root, mean nothing.
        """
        positions = torch.arange(length, device=self.pool.device)[None]
        keys, values = self.gather(self.entries(rows, positions, ZERO_ENTRY))
        return keys.to(self.dtype), values.to(self.dtype)

    def write(self, rows: slice | Tensor, positions: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store [b, KV heads, n, size] each at `positions` [b, n]. What lies past a row's room is dropped."""
        new = rounded(torch.cat([keys, values], dim=-1), self.pool.dtype).transpose(0, 1).flatten(1, 2)
        self.pool.index_copy_(1, self.entries(rows, positions, SPARE_ENTRY).flatten(), new)

    def entries(self, rows: slice | Tensor, positions: Tensor, otherwise: int) -> Tensor:
        """[b or 1, n] -> [b, n]: where these rows' positions lie in the pool, or `otherwise` if they have no room."""
        return (self._offsets[rows, None] + positions).where(positions < self._rooms[rows, None], otherwise)

    def gather(self, entries: Tensor) -> Sequence[Tensor]:
        """[b, n] -> the keys and the values, each [b, KV heads, n, size]."""
        found = self.pool.index_select(1, entries.flatten()).unflatten(1, entries.shape).transpose(0, 1)
        return found.split_with_sizes([self.spec.key_size, self.spec.value_size], -1)


class KVCache(StatePool):
    """The KV pool of one model.

    `store` is [layers, KV heads, entries, key size + value size], so that one launch compacts all layers.

    An open row owns one run of entries: its request's length, and `margin` more for a tree. Entry i of the run holds
    position i, and a tree's nodes lie after the text in node order. Rejected nodes are masked, then overwritten.

    calls           the state of each call of attention, in the order of a forward pass.
    runs            each open row's entries.
    offsets, rooms  [slots] int64: their starts and sizes, on the device, where a graph finds them after a move.
    backend         of the attention over it.
    dtype           of the attention over it. `store` may have a narrower one, `stored_as`.
    """

    def __init__(
        self,
        specs: Sequence[KVSpec],
        *,
        slots: int,
        max_length: int,
        margin: int,
        dtype: torch.dtype,
        device: torch.device,
        backend: str,
        stored_as: torch.dtype | None = None,
    ) -> None:
        self.dtype, stored_as = dtype, stored_as or dtype
        if backend == "triton" and stored_as != dtype:
            backend = "torch"  # Triton's attention multiplies in the type of the pool
        self.backend, self.max_length, self.margin = backend, max_length, margin
        self.offsets, self.rooms = torch.zeros((2, slots), dtype=torch.int64, device=device)
        self.calls = [KVLayer(self, spec, plane) for spec, plane in zip(specs, planes_of(specs), strict=True)]
        self.spans = [spec.span for spec in specs if spec.shares is None]
        self.calls_of_layer: dict[int, list[KVLayer]] = {}
        for call in self.calls:
            if call.spec.layer is not None:
                self.calls_of_layer.setdefault(call.spec.layer, []).append(call)
        self.layers = {index: calls[0] for index, calls in self.calls_of_layer.items()} or dict(enumerate(self.calls))
        self.token_bytes, (planes, heads, channels) = token_bytes(specs, stored_as), _sizes(specs)
        self.store = torch.empty((planes, heads, 0, channels), dtype=stored_as, device=device)
        self.runs: dict[int, range] = {}
        self._holes: list[tuple[int, int]] = []
        self._tokens = 0
        if backend == "triton" and all(suits_kernels(device, spec.key_size, spec.value_size) for spec in specs):
            self.most_packed = slots

    @property
    def positions(self) -> int:
        """The most entries that a row can own."""
        return self.max_length + self.margin

    def resize(self, tokens: int) -> None:
        self._tokens = tokens
        self._pack(self.margin, reallocate=True)

    def widen(self, margin: int) -> None:
        """For a tree with more nodes than its shape promised."""
        if margin > self.margin:
            self._pack(margin, reallocate=True)

    def open(self, row: int, length: int) -> None:
        size = length + self.margin
        if all(stop - start < size for start, stop in self._holes):
            self._pack(self.margin, reallocate=False)
        index, (start, stop) = next(each for each in enumerate(self._holes) if each[1][1] - each[1][0] >= size)
        self._holes[index : index + 1] = [(start + size, stop)] * (start + size < stop)
        self._place(row, range(start, start + size))
        # A masked entry is still multiplied by its weight of 0, and stale memory may hold NaN.
        if size < _LONG_RUN or not self.store.is_cpu:
            self.store.narrow(2, start, size).zero_()
            return
        for head in self.store.flatten(0, 1):
            zero_lazily(head.narrow(0, start, size))

    def close(self, row: int) -> None:
        run, holes = self.runs.pop(row), self._holes
        self.rooms[row : row + 1].zero_()
        insort(holes, (run.start, run.stop))
        self._holes = holes[:1]
        for start, stop in holes[1:]:
            self._holes.append((self._holes.pop()[0] if self._holes[-1][1] == start else start, stop))

    def row_entries(self, row: int) -> Tensor:
        """A view of an open row's run, [layers, KV heads, positions, key size + value size]."""
        run = self.runs[row]
        return self.store.narrow(2, run.start, len(run))

    def keep_path(self, starts: Tensor, verdict: Verdict, backend: str, first_row: int = 0) -> None:
        rows, nodes = verdict.path.shape
        if nodes > 1:
            offsets = self.offsets if rows == self.offsets.shape[0] else self.offsets[first_row : first_row + rows]
            compact_pool(self.store, offsets, starts, verdict.path, verdict.count, backend=backend)

    def _place(self, row: int, run: range) -> None:
        self.runs[row] = run
        self.offsets[row : row + 1].fill_(run.start)
        self.rooms[row : row + 1].fill_(len(run))

    def _pack(self, margin: int, *, reallocate: bool) -> None:
        """Move the open rows to the front, of this store or of a new one, which leaves one hole."""
        old = self.store if self.runs else self.store.new_empty(0)
        if reallocate:
            (planes, heads, _, channels), entries = self.store.shape, self._tokens + len(self.offsets) * margin
            self._bind(old.new_empty((planes, heads, 0, channels)))  # an idle store is freed first
            what = f"a KV cache of {entries} tokens"
            require_memory(entries * self.token_bytes, old.device, what, "lower engine.batch_size or max_new_tokens")
            self._bind(old.new_empty((planes, heads, _FIRST_ENTRY + entries, channels)))
            self.store[:, :, :_FIRST_ENTRY] = 0
            self.generation += 1
        start, extra, self.margin = _FIRST_ENTRY, margin - self.margin, margin
        for row, run in sorted(self.runs.items(), key=lambda item: item[1].start):
            if reallocate or run.start != start:
                self._move(old, run, start)
                self.store.narrow(2, start + len(run), extra).zero_()
                self._place(row, range(start, start + len(run) + extra))
            start += len(run) + extra
        self._holes = [(start, self.store.shape[2])]

    def _move(self, old: Tensor, run: range, start: int) -> None:
        """Within one store a run may overlap its new place. Then it goes in pieces, since little memory may be free."""
        overlaps = old is self.store and run.start - start < len(run)
        size = _MOVED_AT_ONCE if overlaps else max(len(run), 1)
        for first in range(0, len(run), size):
            held = old.narrow(2, run.start + first, min(size, len(run) - first))
            self.store.narrow(2, start + first, held.shape[2]).copy_(held.clone() if overlaps else held)

    def _bind(self, store: Tensor) -> None:
        self.store = store
        for call in self.calls:
            call.bind(store)
