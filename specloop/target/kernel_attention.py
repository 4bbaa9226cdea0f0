"""A forward pass's attention through the Triton kernels, which also write the cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from specloop.core.tree import MAX_NODES
from specloop.target.flat_block import FlatBlock
from specloop.target.kv_cache import AttentionSpan, KVCache
from specloop_kernels.attention.plan import suits_kernels
from specloop_kernels.attention.prefill import prefill_attention
from specloop_kernels.attention.tree import pooled_tree_attention


class KernelAttention:
    """Made once for a pass, and called by every layer. A layer launches once for the trees and once for all prefill
    chunks. The launches read views of their inputs and fill one output, so the layer needs no other device op.
    """

    def __init__(self, cache: KVCache, flats: Sequence[FlatBlock]) -> None:
        runs = list(_runs(flats))
        self._counts = [sum(flat.count for flat in run) for run in runs]
        self._launches = [_Prefill(cache, run) if run[0].block.is_prompt else _Trees(cache, run[0]) for run in runs]

    @staticmethod
    def serves(flats: Sequence[FlatBlock], device: torch.device, key_size: int, value_size: int) -> bool:
        fit = all(flat.block.is_prompt or flat.block.depths.shape[1] <= MAX_NODES for flat in flats)
        return fit and suits_kernels(device, key_size, value_size)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, pool: Tensor, span: AttentionSpan, **scoring: Any
    ) -> Tensor:
        """[1, heads, T, D] each, and a layer's pool -> [1, T, heads, value size]. `scoring` goes to the kernels."""
        output = queries.new_empty(1, queries.shape[2], queries.shape[1], values.shape[3])
        tensors = [*(x[0].transpose(0, 1) for x in (queries, keys, values)), output[0]]
        options = dict(scoring, window=span.window, chunk=span.chunk, first=span.first, backend="triton")
        for launch, *parts in zip(self._launches, *(x.split_with_sizes(self._counts) for x in tensors), strict=True):
            launch(parts[:3], pool, parts[3], span, options)
        return output


def _runs(flats: Sequence[FlatBlock]) -> Iterator[list[FlatBlock]]:
    """The flats of each launch. Adjacent prefill chunks share one, unless a chunk continues another's slot."""
    run: list[FlatBlock] = []
    taken: set[int] = set()
    for flat in (each for each in flats if each.count):
        slots = range(flat.slots.start, flat.slots.stop)
        if run and not (run[0].block.is_prompt and flat.block.is_prompt and taken.isdisjoint(slots)):
            yield run
            run, taken = [], set()
        run.append(flat)
        taken.update(slots)
    if run:
        yield run


class _Trees:
    def __init__(self, cache: KVCache, flat: FlatBlock) -> None:
        block, rows, new = flat.block, flat.live_rows, flat.width
        self._flat, self._shape = flat, (rows.stop - rows.start, new)
        depths, ancestors = flat.tree_masks()
        self._indices = cache.offsets[flat.slots], block.starts[rows].contiguous(), depths, ancestors

    def __call__(
        self, inputs: list[Tensor], pool: Tensor, out: Tensor, span: AttentionSpan, options: dict[str, Any]
    ) -> None:
        flat, (rows, columns) = self._flat, self._shape
        queries, keys, values = map(flat.to_rectangle, inputs)
        whole = out.unflatten(0, self._shape) if flat.count == rows * columns else None  # always so on a GPU
        found = pooled_tree_attention(
            queries, keys, values, pool, *self._indices, causal=span.causal, out=whole, **options
        )
        if whole is None:
            out.copy_(flat.from_rectangle(found))


class _Prefill:
    def __init__(self, cache: KVCache, flats: Sequence[FlatBlock]) -> None:
        self._padded = flats[0].block.packed is not None
        if packed := flats[0].block.packed:
            self._indices = cache.offsets, packed.starts, packed.bounds
            return
        lengths = [flat.block.tokens.shape[1] for flat in flats for _ in range(len(flat.block.tokens))]
        offsets = torch.cat([cache.offsets[flat.slots] for flat in flats])
        starts = torch.cat([flat.block.starts for flat in flats])
        # From pinned memory, so that the host does not wait for the step that is running.
        bounds = torch.tensor([0, *accumulate(lengths)], pin_memory=starts.is_cuda)
        self._indices = offsets, starts, bounds.to(starts.device, non_blocking=True)

    def __call__(
        self, inputs: list[Tensor], pool: Tensor, out: Tensor, _: AttentionSpan, options: dict[str, Any]
    ) -> None:
        queries, keys, values = inputs
        if self._padded:  # the kernel leaves the padding's output unwritten
            out.zero_()
        prefill_attention(queries, keys, values, pool, *self._indices, out=out, **options)
