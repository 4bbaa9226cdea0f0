"""The matmul of routed experts, with the routes on the device, so that a CUDA graph holds it at any count of tokens.

A route is one of a token's R choices of an expert. The first launch lists the routes by expert. In the second, a
program takes one tile of one expert's routes, so the weights of an expert that nobody chose are never read.

The kernels have been compiled and interpreted, but have not run on a GPU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import runtime
from ..backend import resolve_backend
from ..checks import FLOATS, check
from ..runtime import block_size, cdiv, jit, launch, loop_bound, next_power_of_2, tl

_NEIGHBOURS = 8  # tiles of routes that run together, and so share the weights that they read in L2
_REGISTERS = 255  # unless it is told so, the assembler spills a few to fit one more program
_FEW_ROUTES = 16  # for each expert, on average: up to here the weights' bytes cost more than the arithmetic


def routed_matmul(
    x: Tensor, weights: Tensor, experts: Tensor, *, bias: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """[T, R, N]: each route's input, times its expert's matrix, plus its expert's bias.

    x        [T, R, K], or [T, 1, K] if a token's routes share their input
    weights  [E, N, K], with any strides
    experts  [T, R]. A route to an expert outside [0, E) gives zeros.
    bias     [E, N]

    Sums are float32, or float64 for float64, and are rounded once. A route's result depends on no other route.
    """
    check("x", x, "TRK", FLOATS)
    check("weights", weights, ("E", "N", x.shape[2]), x.dtype, x.device)
    check("experts", experts, (len(x), "R"), device=x.device)
    if x.shape[1] not in (1, experts.shape[1]):
        raise ValueError(f"x must have one row for each token or for each route, got shape {list(x.shape)}")
    if 0 in weights.shape:
        raise ValueError(f"weights must not be empty, got shape {list(weights.shape)}")
    if bias is not None:
        check("bias", bias, weights.shape[:2], x.dtype, x.device)
    if resolve_backend(backend, x.device) != "triton":
        return _routed_torch(x, weights, experts, bias)
    return _routed_triton(x.contiguous(), weights, experts.contiguous(), runtime.contiguous(bias))


def _routed_torch(x: Tensor, weights: Tensor, experts: Tensor, bias: Tensor | None) -> Tensor:
    """Every expert multiplies every row: E / R times the arithmetic, but no shape follows from a value."""
    out = x.new_zeros(*experts.shape, weights.shape[1])
    for expert, matrix in enumerate(weights):
        product = torch.nn.functional.linear(x, matrix, None if bias is None else bias[expert])
        out = torch.where(experts[:, :, None] == expert, product, out)
    return out


def _routed_triton(x: Tensor, weights: Tensor, experts: Tensor, bias: Tensor | None) -> Tensor:
    (count, outputs, inputs), routes = weights.shape, experts.numel()
    out = x.new_empty(*experts.shape, outputs)
    if not routes:
        return out
    groups = count + 1  # the last holds the routes to no expert
    order, bounds = experts.new_empty(routes, dtype=torch.int32), experts.new_empty(2, groups, dtype=torch.int32)
    block = block_size(x.device, routes, gpu=1024)
    launch(
        _list_routes_kernel, (groups,), experts, order, bounds, routes, EXPERTS=count, BLOCK=block, maxnreg=_REGISTERS
    )

    tiles = _tiles(x, weights, routes)
    most_tiles = min(routes, routes // tiles["ROWS"] + groups)  # each group may end in a partial tile
    grid = (min(most_tiles, _NEIGHBOURS), cdiv(outputs, tiles["COLUMNS"]), cdiv(most_tiles, _NEIGHBOURS))
    launch(
        _routed_matmul_kernel,
        grid,
        x,
        weights,
        bias,
        order,
        bounds,
        out,
        EXPERTS=count,
        GROUPS=next_power_of_2(groups),
        OUTPUTS=outputs,
        INPUTS=inputs,
        SHARING=experts.shape[1] // x.shape[1],
        EXPERT_STRIDE=weights.stride(0),
        OUTPUT_STRIDE=weights.stride(1),
        INPUT_STRIDE=weights.stride(2),
        UPCAST=runtime.is_interpreted(x.device) and x.itemsize == 2,  # the interpreter's bf16 matmuls are wrong
        maxnreg=_REGISTERS,
        **tiles,
    )
    return out


def _tiles(x: Tensor, weights: Tensor, routes: int) -> dict[str, Any]:
    """A model has at most two tilings. Each fits the 99 KB of shared memory that the smallest GPUs give a program."""
    count, outputs, inputs = weights.shape
    if runtime.is_interpreted(x.device):
        rows, columns, depth = (min(block_size(x.device, size, gpu=0), 256) for size in (routes, outputs, inputs))
        return dict(ROWS=rows, COLUMNS=columns, DEPTH=depth)
    if x.itemsize > 2:  # exact matmuls, whose operands are held in registers
        return dict(ROWS=16, COLUMNS=64, DEPTH=16, num_warps=4, num_stages=3)
    if routes <= _FEW_ROUTES * count:
        return dict(ROWS=16, COLUMNS=64, DEPTH=128, num_warps=4, num_stages=4)
    return dict(ROWS=64, COLUMNS=128, DEPTH=64, num_warps=4, num_stages=3)


@jit
def _groups_of(experts: tl.tensor, route: tl.tensor, row_count: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Each route's expert, or EXPERTS if it has none. A place past the last route is in no group."""
    expert = tl.load(experts + route, mask=route < row_count, other=0)
    group = tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS)
    return tl.where(route < row_count, group, EXPERTS + 1).to(tl.int32)


@jit
def _list_routes_kernel(
    experts: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    row_count: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort, with one program for each group. `bounds` gets the groups' starts, and then their ends."""
    group = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, loop_bound(row_count), BLOCK):
        earlier += (_groups_of(experts, first + tl.arange(0, BLOCK), row_count, EXPERTS) < group).to(tl.int32)
    place = tl.sum(earlier, 0)
    tl.store(bounds + group, place)
    for first in range(0, loop_bound(row_count), BLOCK):
        route = first + tl.arange(0, BLOCK)
        own = (_groups_of(experts, route, row_count, EXPERTS) == group).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, route, mask=own > 0)
        place += tl.sum(own, 0)
    tl.store(bounds + EXPERTS + 1 + group, place)


@jit
def _routed_matmul_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    UPCAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """SHARING routes read each row of `x`. The grid has room for the most tiles that any routing needs."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    groups = tl.arange(0, GROUPS)
    starts = tl.load(bounds + groups, mask=groups <= EXPERTS, other=0)
    ends = tl.load(bounds + EXPERTS + 1 + groups, mask=groups <= EXPERTS, other=0)
    tiles = (ends - starts + ROWS - 1) // ROWS
    passed = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(passed.to(tl.int32), 0)
    if group > EXPERTS:
        return

    place = tl.load(bounds + group) + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    live = place < tl.load(bounds + EXPERTS + 1 + group)
    route = tl.load(order + place, mask=live, other=0).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    expert = tl.minimum(group, EXPERTS - 1).to(tl.int64)
    depth = tl.arange(0, DEPTH)
    x += route // SHARING * INPUTS + depth[None, :]
    weights += expert * EXPERT_STRIDE + column * OUTPUT_STRIDE + depth[:, None] * INPUT_STRIDE

    total = tl.zeros((ROWS, COLUMNS), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    for first in range(0, INPUTS, DEPTH):
        within = first + depth < INPUTS
        rows = tl.load(x, mask=live[:, None] & within[None, :], other=0.0)
        matrix = tl.load(weights, mask=within[:, None] & (column < OUTPUTS), other=0.0)
        if UPCAST:
            rows, matrix = rows.to(tl.float32), matrix.to(tl.float32)
        total = tl.dot(rows, matrix, total, input_precision="ieee", out_dtype=total.dtype)
        x += DEPTH
        weights += DEPTH * INPUT_STRIDE
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + column, mask=column < OUTPUTS, other=0.0).to(total.dtype)
    total = tl.where(group < EXPERTS, total, 0.0)
    tl.store(out + route * OUTPUTS + column, total, mask=live[:, None] & (column < OUTPUTS))
