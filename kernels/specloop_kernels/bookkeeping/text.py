"""Ops on the committed tokens, [B, C] with `lengths` [B]: a step's bounds, a drafter's uncached tokens, the commit."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import native
from ..ancestry import node_block
from ..backend import resolve_backend
from ..checks import check, check_nodes
from ..runtime import jit, launch, next_power_of_2, tl

_NO_LIMIT = 2**31 - 1


def step_bounds(
    text: Tensor,
    lengths: Tensor,
    limits: Tensor,
    active: Tensor,
    *,
    depth: int = 0,
    context_limit: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Each request's root (its last token, or -1 if it is not `active`), the root's position, and its room, all [B].

    The room is how many draft tokens, at most `depth`, fit within `context_limit` and, with the bonus token, `limits`.
    """
    batch, capacity, device = _check_text(text, lengths)
    check("limits", limits, (batch,), device=device)
    check("active", active, (batch,), torch.bool, device)
    context_limit = _NO_LIMIT if context_limit is None else min(context_limit, _NO_LIMIT)
    backend = resolve_backend(backend, text.device)
    if backend == "torch":
        starts = lengths - 1
        room = ((limits - 1).clamp_(max=context_limit) - lengths).clamp_(0, depth) * active
        return text.gather(1, starts[:, None])[:, 0].where(active, -1), starts, room
    inputs = text.contiguous(), lengths.contiguous(), limits.contiguous(), active.contiguous()
    outputs = text.new_empty(batch), text.new_empty(batch), text.new_empty(batch)
    if backend == "native":
        native.call("step_bounds", *inputs, *outputs, batch, capacity, depth, context_limit)
    else:
        launch(_bounds_kernel, (batch,), *inputs, *outputs, capacity, depth, context_limit)
    return outputs


def uncached_text(
    text: Tensor, lengths: Tensor, cached: Tensor, wanted: Tensor, *, width: int, root: bool, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """At most `width` tokens of each `wanted` request after its first `cached` [B], which advances past them in place.

    Returns tokens [B, width] padded with -1, their starts [B], a chain's `tree_mask`, and the column [B, 1] of the
    newest token, or 0. Without `root` the text's last token is held back.
    """
    batch, capacity, device = _check_text(text, lengths)
    check("cached", cached, (batch,), device=device)
    check("wanted", wanted, (batch,), torch.bool, device)
    _check_written(cached)
    if width < 1:
        raise ValueError(f"width must be at least 1, got {width}")
    backend = resolve_backend(backend, text.device)
    if backend == "torch":
        return _uncached_torch(text, lengths, cached, wanted, width, root)
    inputs = text.contiguous(), lengths.contiguous(), cached, wanted.contiguous()
    visible, newest = wanted.new_empty(batch, width, width), text.new_empty(batch, 1)
    outputs = text.new_empty(batch, width), text.new_empty(batch), text.new_empty(batch, width), visible, newest
    if backend == "native":
        native.call("uncached_text", *inputs, *outputs, batch, capacity, width, int(not root))
    else:
        block = next_power_of_2(max(width, 32))
        launch(_uncached_kernel, (batch,), *inputs, *outputs, capacity, width, HELD_BACK=int(not root), WIDTH=block)
    return outputs


def commit_tokens(
    text: Tensor,
    lengths: Tensor,
    limits: Tensor,
    steps: Tensor,
    active: Tensor,
    eos_ids: Tensor,
    path: Tensor,
    emitted: Tensor,
    count: Tensor,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Append a verdict's tokens up to an EOS, the limit or a failure, and return the part of it that was kept.

    `text`, `lengths`, `steps` and `active` change in place. The text needs room for N more entries in every row.
    """
    batch, capacity, device = _check_text(text, lengths)
    for name, column in (("limits", limits), ("steps", steps), ("count", count)):
        check(name, column, (batch,), device=device)
    check("active", active, (batch,), torch.bool, device)
    check("eos_ids", eos_ids, "E", device=device)
    check("path", path, (batch, "N"), device=device)
    check("emitted", emitted, shape := path.shape, device=device)
    check_nodes(nodes := shape[1])
    _check_written(text, lengths, steps, active)
    backend = resolve_backend(backend, text.device)
    if backend == "torch":
        return _commit_torch(text, lengths, limits, steps, active, eos_ids, path, emitted, count)
    state = text, lengths, limits.contiguous(), steps, active, eos_ids.contiguous()
    verdict = path.contiguous(), emitted.contiguous(), count.contiguous()
    kept = path.new_empty(shape), path.new_empty(shape), path.new_empty(batch)
    sizes = capacity, nodes, eos_ids.shape[0]
    if backend == "native":
        native.call("commit_tokens", *state, *verdict, *kept, batch, *sizes)
    else:
        launch(_commit_kernel, (batch,), *state, *verdict, *kept, *sizes, NODES=node_block(nodes))
    return kept


def _check_text(text: Tensor, lengths: Tensor) -> tuple[int, int, torch.device]:
    check("text", text, "BC")
    (batch, capacity), device = text.shape, text.device
    check("lengths", lengths, (batch,), device=device)
    return batch, capacity, device


def _check_written(*tensors: Tensor) -> None:
    if not all(map(Tensor.is_contiguous, tensors)):
        raise ValueError("a tensor that changes in place must be contiguous")


def _uncached_torch(
    text: Tensor, lengths: Tensor, cached: Tensor, wanted: Tensor, width: int, root: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    batch, order = len(text), torch.arange(width, device=text.device)
    starts = cached.minimum(lengths - 1)  # an idle row's count is stale
    columns = starts[:, None] + order
    pending = wanted[:, None] & (columns < lengths[:, None] - int(not root))
    tokens = text.gather(1, columns.clamp(max=text.shape[1] - 1)).where(pending, -1)
    cached += (count := pending.sum(1))
    visible = (order[:, None] >= order).expand(batch, width, width)
    return tokens, starts, order.expand(batch, width), visible, (count[:, None] - 1).clamp(min=0)


def _commit_torch(
    text: Tensor,
    lengths: Tensor,
    limits: Tensor,
    steps: Tensor,
    active: Tensor,
    eos_ids: Tensor,
    path: Tensor,
    emitted: Tensor,
    count: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    offsets = torch.arange(emitted.shape[1], device=emitted.device)
    columns, offered, failed = lengths[:, None] + offsets, offsets < count[:, None], emitted == -1
    ends = offered & (failed | (emitted[..., None] == eos_ids).any(-1) | (columns + 1 >= limits[:, None]))
    kept = offered & ~failed & (ends.cumsum(1) == ends)

    text.scatter_(1, columns, emitted)
    lengths += (kept_count := kept.sum(1))
    steps += count > 0
    active &= ~ends.any(1)
    return path.where(kept, -1), emitted.where(kept, -1), kept_count


@jit
def _bounds_kernel(
    text: tl.tensor,
    lengths: tl.tensor,
    limits: tl.tensor,
    active: tl.tensor,
    roots: tl.tensor,
    starts: tl.tensor,
    room: tl.tensor,
    capacity: tl.tensor,
    depth: tl.tensor,
    context_limit: tl.tensor,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    length, decoding = tl.load(lengths + request), tl.load(active + request) != 0
    fits = tl.minimum(tl.load(limits + request) - 1, context_limit) - length
    tl.store(roots + request, tl.load(text + request * capacity + length - 1, mask=decoding, other=-1))
    tl.store(starts + request, length - 1)
    tl.store(room + request, tl.where(decoding, tl.maximum(tl.minimum(fits, depth), 0), 0))


@jit
def _uncached_kernel(
    text: tl.tensor,
    lengths: tl.tensor,
    cached: tl.tensor,
    wanted: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tensor,
    depths: tl.tensor,
    visible: tl.tensor,
    newest: tl.tensor,
    capacity: tl.tensor,
    new_nodes: tl.tensor,
    HELD_BACK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    row, inside = request * new_nodes + column, column < new_nodes
    length, read = tl.load(lengths + request), tl.load(cached + request)
    start = tl.minimum(read, length - 1)
    count = tl.where(tl.load(wanted + request) != 0, tl.minimum(length - HELD_BACK - start, new_nodes), 0)
    token = tl.load(text + request * capacity + start + column, mask=column < count, other=-1)
    tl.store(tokens + row, token, mask=inside)
    tl.store(depths + row, column, mask=inside)
    node = 0
    while node < new_nodes:
        tl.store(visible + (request * new_nodes + node) * new_nodes + column, column <= node, mask=inside)
        node += 1
    tl.store(starts + request, start)
    tl.store(newest + request, tl.maximum(count - 1, 0))
    tl.debug_barrier()  # every warp has read the old count
    tl.store(cached + request, read + count)


@jit
def _commit_kernel(
    text: tl.tensor,
    lengths: tl.tensor,
    limits: tl.tensor,
    steps: tl.tensor,
    active: tl.tensor,
    eos_ids: tl.tensor,
    path: tl.tensor,
    emitted: tl.tensor,
    counts: tl.tensor,
    kept_path: tl.tensor,
    kept_emitted: tl.tensor,
    kept_counts: tl.tensor,
    capacity: tl.tensor,
    nodes: tl.tensor,
    eos_count: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, NODES)
    row, inside = request * nodes + k, k < nodes
    length, count, step = tl.load(lengths + request), tl.load(counts + request), tl.load(steps + request)
    token = tl.load(emitted + row, mask=inside, other=-1)
    last = length + k + 1 >= tl.load(limits + request)
    index = 0
    while index < eos_count:
        last |= token == tl.load(eos_ids + index)
        index += 1
    # An EOS or the limit keeps the token that reaches it; a failure keeps only those before it.
    allowed = tl.min(tl.where((k < count) & (last | (token == -1)), k + (token != -1).to(tl.int32), NODES + 1), 0)
    kept = tl.minimum(allowed, count)

    tl.store(text + request * capacity + length + k, token, mask=inside & (length + k < capacity))
    tl.store(kept_path + row, tl.load(path + row, mask=inside & (k < kept), other=-1), mask=inside)
    tl.store(kept_emitted + row, tl.where(k < kept, token, -1), mask=inside)
    tl.store(kept_counts + request, kept)
    tl.debug_barrier()  # every warp has read the old length
    tl.store(lengths + request, length + kept)
    tl.store(steps + request, step + (count > 0).to(tl.int64))
    tl.store(active + request, allowed > NODES, mask=allowed <= NODES)
