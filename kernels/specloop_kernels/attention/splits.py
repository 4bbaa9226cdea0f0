"""Divides a batch's attention among a fixed number of programs, on the device, in proportion to each request's work.

Each (KV head, tile of rows) has `requests + wave - 1` programs, of which `wave` run at once. Every program works out
the same division from the lengths, with integers, so the division needs no launch of its own and no atomics.

This is flash-decoding: up to 32 programs split a request's context, and a second launch merges their results by
log-sum-exp. The grid follows from the shapes and the GPU, so a CUDA graph stays valid as the texts grow. Idle requests,
and text outside a window or a chunk, count as no work. If one request alone has enough heads and rows to fill half the
GPU, the wave is 1 and there is no merge. The scratch memory is two fp32 partial results for each program of a wave,
whatever the batch size.

The same inputs give the same bits. But a request's splits depend on the other requests' lengths, so its rounding
depends on them too.
"""

from __future__ import annotations

from ..runtime import constant, jit, tl
from .plan import MAX_SPLITS

_MAX_SPLITS = constant(MAX_SPLITS)
_TRIALS = constant(8)  # the sizes of split that are tried, evenly spaced up to twice the fair share


@jit
def count_splits(tiles: tl.tensor, wave: tl.tensor) -> tl.tensor:
    """How many programs each request gets, given its tiles: at least one, and at most `wave - 1` more in all.

    A split has about `total / wave` tiles, the fair share. Each request rounds its count up, so an even batch would
    leave a few programs for a second wave, with the GPU nearly idle. So splits grow, to at most twice the fair share,
    if they then fit one wave. Requests under half the fair share do not count towards the wave, since they end early.
    """
    total = tl.maximum(tl.sum(tiles, 0), 1)
    fair = tl.cdiv(total, wave)
    sizes = tl.cdiv(total * (_TRIALS + 1 + tl.arange(0, _TRIALS)), wave * _TRIALS)
    lasting = tl.where(2 * tiles >= fair, tiles, 0)
    programs = tl.sum(tl.cdiv(lasting[None, :], sizes[:, None]), 1)
    none_fits = 2 * fair + 1
    size = tl.min(tl.where(programs <= wave, sizes, none_fits), 0)
    size = tl.where(size == none_fits, fair, size)
    return tl.minimum(tl.maximum(tl.cdiv(tiles, size), 1), _MAX_SPLITS)


@jit
def locate_split(
    program: tl.tensor, counts: tl.tensor, REQUESTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's request, its split, and the request's count of splits. Requests take their programs in order."""
    earlier = tl.cumsum(counts, 0) <= program
    request = tl.sum(earlier.to(tl.int32), 0)
    split = program - tl.sum(tl.where(earlier, counts, 0), 0)
    splits = tl.sum(tl.where(tl.arange(0, REQUESTS) == request, counts, 0), 0)
    return request, split, splits
