"""How `tree_attention` divides its work. On a GPU this follows from shapes and types alone, and never from a length."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from . import runtime
from .runtime import block_size, cdiv, next_power_of_2

MAX_SPLITS = 32
_WARPS_PER_PROCESSOR = 8  # about as many as the registers and shared memory of these kernels let run at once
_TILE_BYTES = 32 * 1024  # of keys and values; a program has up to three tiles in flight
_HOPPER = 9


class Plan(NamedTuple):
    """rows, text, nodes  a tile's query rows, cached positions and tree nodes. The nodes' bits fit one int32.
    key, value         the head sizes, padded to what a product needs.
    splits             how many programs share one request's context.
    merged_rows        the rows that a program of the merge takes.
    upcast             multiply in float32: the interpreter's bf16 products are wrong.
    """

    rows: int
    text: int
    nodes: int
    key: int
    value: int
    splits: int
    merged_rows: int
    warps: int = 4
    stages: int = 1
    upcast: bool = False

    @property
    def merged_splits(self) -> int:
        return next_power_of_2(self.splits)


def plan_attention(queries: Tensor, cache: Tensor) -> Plan:
    (batch, new, heads, key_size), (_, groups, capacity, channels) = queries.shape, cache.shape
    key, value = (max(next_power_of_2(size), 16) for size in (key_size, channels - key_size))
    rows, device = max(next_power_of_2(new * heads // groups), 16), cache.device
    if runtime.is_interpreted(device):
        rows, text = (min(block_size(device, extent, gpu=0), 512) for extent in (rows, capacity))
        splits = min(cdiv(capacity, text), 3)
        return Plan(rows, text, min(text, 32), key, value, splits, merged_rows=rows, upcast=cache.itemsize == 2)

    processors, generation = hardware(device)
    if cache.itemsize == 2:
        # The most rows that the registers hold. Before Hopper, a product's operands need registers too.
        most = 128 // (2 if key + value > 256 else 1) // (2 if generation < _HOPPER else 1)
        rows, text = min(rows, most), min(max(_TILE_BYTES // (4 * max(key, value)), 16), 64)
        warps, stages = 8 if rows == most else 4, 3
    else:  # exact products, whose operands are held in registers
        rows, text, warps, stages = 16, 16, 8, 1
    programs = max(batch * groups * cdiv(new * heads // groups, rows), 1)
    splits = min(max(processors * _WARPS_PER_PROCESSOR // (programs * warps), 1), MAX_SPLITS)
    merged_rows = max(4096 // (next_power_of_2(splits) * value), 1)
    return Plan(rows, text, 16, key, value, splits, merged_rows, warps, stages)


@cache
def hardware(device: torch.device) -> tuple[int, int]:
    """A GPU's count of multiprocessors, and its major compute capability."""
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.major
