"""A forward pass's attention through the Triton kernels, which also write the cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from specloop.core.tree import MAX_NODES
from specloop.target.cache import KVCache
from specloop.target.layout import Layout, Reach
from specloop_kernels.attention import pooled_tree_attention
from specloop_kernels.attention_plan import suits_kernels
from specloop_kernels.attention_prefill import prefill_attention


class KernelAttention:
    """Made once for a pass, and called by every layer. A layer launches once for the trees and once for all prefill
    chunks. The launches read views of their inputs and fill one output, so the layer needs no other device op.
    """

    def __init__(self, cache: KVCache, layouts: Sequence[Layout]) -> None:
        runs = list(_runs(layouts))
        self._counts = [sum(layout.count for layout in run) for run in runs]
        self._launches = [_Prefill(cache, run) if run[0].block.is_prompt else _Trees(cache, run[0]) for run in runs]

    @staticmethod
    def serves(layouts: Sequence[Layout], device: torch.device, key_size: int, value_size: int) -> bool:
        fit = all(layout.block.is_prompt or layout.block.depths.shape[1] <= MAX_NODES for layout in layouts)
        return fit and suits_kernels(device, key_size, value_size)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, pool: Tensor, reach: Reach, **scoring: Any
    ) -> Tensor:
        """[1, heads, T, D] each, and a layer's pool -> [1, T, heads, value size]. `scoring` goes to the kernels."""
        output = queries.new_empty(1, queries.shape[2], queries.shape[1], values.shape[3])
        tensors = [*(x[0].transpose(0, 1) for x in (queries, keys, values)), output[0]]
        options = dict(scoring, window=reach.window, chunk=reach.chunk, first=reach.first, backend="triton")
        for launch, *parts in zip(self._launches, *(x.split_with_sizes(self._counts) for x in tensors), strict=True):
            launch(parts[:3], pool, parts[3], reach, options)
        return output


def _runs(layouts: Sequence[Layout]) -> Iterator[list[Layout]]:
    """The layouts of each launch. Adjacent prefill chunks share one, unless a chunk continues another's slot."""
    run: list[Layout] = []
    taken: set[int] = set()
    for layout in (each for each in layouts if each.count):
        slots = range(layout.slots.start, layout.slots.stop)
        if run and not (run[0].block.is_prompt and layout.block.is_prompt and taken.isdisjoint(slots)):
            yield run
            run, taken = [], set()
        run.append(layout)
        taken.update(slots)
    if run:
        yield run


class _Trees:
    def __init__(self, cache: KVCache, layout: Layout) -> None:
        block, rows, new = layout.block, layout._span, layout._width
        self._layout, self._shape = layout, (rows.stop - rows.start, new)
        self._indices = (
            cache.offsets[layout.slots],
            block.starts[rows].contiguous(),
            layout.node_depths,
            layout.ancestors,
        )

    def __call__(self, inputs: list[Tensor], pool: Tensor, out: Tensor, reach: Reach, options: dict[str, Any]) -> None:
        layout, (rows, columns) = self._layout, self._shape
        queries, keys, values = map(layout.to_rectangle, inputs)
        whole = out.unflatten(0, self._shape) if layout.count == rows * columns else None  # always so on a GPU
        found = pooled_tree_attention(
            queries, keys, values, pool, *self._indices, causal=reach.causal, out=whole, **options
        )
        if whole is None:
            out.copy_(layout.from_rectangle(found))


class _Prefill:
    def __init__(self, cache: KVCache, layouts: Sequence[Layout]) -> None:
        lengths = [layout.block.tokens.shape[1] for layout in layouts for _ in range(len(layout.block.tokens))]
        offsets = torch.cat([cache.offsets[layout.slots] for layout in layouts])
        starts = torch.cat([layout.block.starts for layout in layouts])
        # From pinned memory, so that the host does not wait for the step that is running.
        bounds = torch.tensor([0, *accumulate(lengths)], pin_memory=starts.is_cuda)
        self._indices = offsets, starts, bounds.to(starts.device, non_blocking=True)

    def __call__(self, inputs: list[Tensor], pool: Tensor, out: Tensor, _: Reach, options: dict[str, Any]) -> None:
        queries, keys, values = inputs
        prefill_attention(queries, keys, values, pool, *self._indices, out=out, **options)
