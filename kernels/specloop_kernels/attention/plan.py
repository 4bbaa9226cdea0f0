"""The tiles and grids of attention. On a GPU they follow from shapes, types and the card, and never from a length.

A tile has as many query rows as the registers hold. Without wgmma or tcgen05 (sm_80 to sm_89, and sm_120), a matmul's
operands take registers too, so those cards get smaller tiles. Up to three tiles of keys and values are in flight, as
the card's shared memory allows.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import runtime
from ..runtime import block_size, cdiv, next_power_of_2

MAX_SPLITS = 32  # of one request
MAX_HEAD_SIZE = 256  # the kernels hold whole heads in registers
_WARPS_PER_PROCESSOR = 8  # about as many as the registers and shared memory of these kernels let run at once
_TILE_BYTES = 32 * 1024  # of keys and values
_MAX_STAGES = 3  # tiles in flight
_MERGED_VALUES = 4096  # that a program of the merge holds at once
_MERGES_PER_PROCESSOR = 8  # programs of the merge that run at once


class Hardware(NamedTuple):
    processors: int
    generation: int  # the major compute capability
    shared_memory: int  # the most bytes that one program may have

    @property
    def has_async_matmul(self) -> bool:
        """Whether matmuls read their operands from shared memory (wgmma, tcgen05). Consumer Blackwell's do not."""
        return self.generation in (9, 10, 11)


@cache
def hardware(device: torch.device) -> Hardware:
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the opt-in limit
    return Hardware(properties.multi_processor_count, properties.major, properties.shared_memory_per_block_optin)


def suits_kernels(device: torch.device, key_size: int, value_size: int) -> bool:
    """Before sm_80 Triton uses no tensor cores, and these kernels spill."""
    return max(key_size, value_size) <= MAX_HEAD_SIZE and (
        runtime.is_interpreted(device) or hardware(device).generation >= 8
    )


class Tiles(NamedTuple):
    """rows, text  a tile's query rows and cached positions.
    key, value  the head sizes, padded to what a matmul needs.
    upcast      multiply in float32: the interpreter's bf16 matmuls are wrong.
    """

    rows: int
    text: int
    key: int
    value: int
    warps: int = 4
    stages: int = 1
    upcast: bool = False

    @property
    def constants(self) -> dict[str, Any]:
        sizes = dict(ROWS=self.rows, TEXT=self.text, KEY=self.key, VALUE=self.value, UPCAST=self.upcast)
        # Without `maxnreg` the assembler spills a few registers to fit one more program.
        return sizes | dict(num_warps=self.warps, num_stages=self.stages, maxnreg=255)


class TreePlan(NamedTuple):
    """nodes          a tile's tree nodes, whose bits fit one int32.
    wave           how many programs of one KV head and tile of rows run at once. The requests share them by length.
    merged_rows    the rows that a program of the merge takes.
    merged_splits  the splits that it reads at once.
    """

    tiles: Tiles
    nodes: int
    wave: int
    merged_rows: int
    merged_splits: int


def plan_tree(queries: Tensor, pool: Tensor, *, masked: bool = False) -> TreePlan:
    """`masked`: a chunk or causality also bounds the nodes from above."""
    batch, new, heads, key_size = queries.shape
    groups, capacity, channels = pool.shape
    key, value, rows = map(_padded, (key_size, channels - key_size, new * heads // groups))
    if runtime.is_interpreted(pool.device):
        tiles = _interpreted_tiles(pool, rows, capacity, key, value)
        wave = min(cdiv(capacity, tiles.text), 3 * batch, 4)
        return TreePlan(tiles, min(tiles.text, 32), max(wave, 1), merged_rows=tiles.rows, merged_splits=2)

    gpu = hardware(pool.device)
    # The most rows that registers hold. Without async matmuls, the operands need registers too, beside that mask.
    most = 64 if key + value > 256 else 128
    if not gpu.has_async_matmul:
        most //= 4 if masked else 2
    tiles = _gpu_tiles(pool, min(rows, most), key, value, warps=8 if rows >= most else 4)
    warps_per_split = groups * cdiv(new * heads // groups, tiles.rows) * tiles.warps
    wave = min(gpu.processors * _WARPS_PER_PROCESSOR // warps_per_split, batch * MAX_SPLITS)

    # Few of a large batch's requests are split, so its merge has few, wide programs, most of which return at once.
    merged_rows = next_power_of_2(cdiv(batch * new * heads, gpu.processors * _MERGES_PER_PROCESSOR))
    vectors = _MERGED_VALUES // value
    merged_rows = min(max(merged_rows, vectors // MAX_SPLITS), vectors)
    return TreePlan(tiles, 16, max(wave, 1), merged_rows, merged_splits=vectors // merged_rows)


def plan_prefill(queries: Tensor, pool: Tensor) -> Tiles:
    (tokens, heads, key_size), (groups, _, channels) = queries.shape, pool.shape
    key, value = _padded(key_size), _padded(channels - key_size)
    if runtime.is_interpreted(pool.device):
        return _interpreted_tiles(pool, tokens * heads // groups, max(tokens, 64), key, value)
    if key + value > 256:
        return _gpu_tiles(pool, 64, key, value, warps=8)
    if key + value <= 128 or hardware(pool.device).has_async_matmul:
        return _gpu_tiles(pool, 128, key, value, warps=8)
    return _gpu_tiles(pool, 64, key, value, warps=4, most_text=32)  # the operands take registers too


def _padded(size: int) -> int:
    return max(next_power_of_2(size), 16)


def _interpreted_tiles(pool: Tensor, rows: int, text: int, key: int, value: int) -> Tiles:
    rows, text = (min(block_size(pool.device, extent, gpu=0), 512) for extent in (rows, text))
    return Tiles(rows, text, key, value, upcast=pool.itemsize == 2)


def _gpu_tiles(pool: Tensor, rows: int, key: int, value: int, *, warps: int, most_text: int = 64) -> Tiles:
    if pool.itemsize > 2:  # exact matmuls, whose operands are held in registers
        return Tiles(16, 16, key, value, warps=8)
    text = min(max(_TILE_BYTES // (4 * max(key, value)), 16), most_text)
    beside_queries = hardware(pool.device).shared_memory - 2 * rows * key
    stages = min(max(beside_queries // (2 * text * (key + value)), 1), _MAX_STAGES)
    return Tiles(rows, text, key, value, warps, stages)
