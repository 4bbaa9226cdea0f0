"""Linear recurrences over a tree: the gated delta rule and Mamba2's scan.

Each head has a state S [Dk, Dv], and a token does S = exp(decay) * S + key * update^T, and then outputs S^T query. In
Mamba2 the update is rate * value. In the delta rule it is rate * (value - exp(decay) * S^T key), with the old S.

So a node's state is the committed state plus one rank-one term for each ancestor. A tree is scored from those terms
(the chunked scan, with the ancestor mask in place of the causal one), and the commit adds the accepted path's to S.

Let E[i, j] be the decay from ancestor j to node i (0 for other pairs), and e[i] the decay from the committed state.
With `*` elementwise and `@` a matmul, the updates U, the outputs O and the commit of node a are:

    Mamba2      U = rate * V
    delta rule  (I + rate * strictly_lower(E * (K @ K^T))) @ U = rate * (V - e * (K @ S))
    output      O = e * (Q @ S) + (E * (Q @ K^T)) @ U
    commit      S = e[a] * S + K^T @ (E[a, :] * U)

States and terms are fp32, whatever the tokens' type. A float64 state runs in torch. An idle request's state is not
changed.

The Triton kernel takes 16 nodes at a time, with three TF32 matmuls for each fp32 matmul. Prefill takes its tiles in
turn, so it is parallel only over heads and columns. The C kernel runs the plain recurrence over a few columns of a head
at a time, which stay in the CPU's cache.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import native
from ..backend import state_backend
from ..checks import FLOATS, STATE_FLOATS, check, check_path, check_rows, check_visible
from ..logits import is_finite
from ..runtime import block_size, cdiv, constant, jit, launch, next_power_of_2, tl, token_rows

_L2_EPS = 1e-6
_TWIN_CHUNK = 64  # tokens of text at a time: a chunk's cost grows as its square
_TILE, _EPS = constant(16), constant(_L2_EPS)


class Rule(NamedTuple):
    """delta      whether an update subtracts what the state already predicts.
    normalise  whether queries and keys are first divided by sqrt(sum of squares + 1e-6).
    scale      multiplies the queries.
    """

    delta: bool
    normalise: bool = False
    scale: float = 1.0


class Factors(NamedTuple):
    """Each node's term: keys [B, M, G, Dk], updates [B, M, H, Dv] and decays [B, M, H], in the state's type."""

    keys: Tensor
    updates: Tensor
    decays: Tensor


def tree_scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decays: Tensor,
    rates: Tensor,
    state: Tensor,
    factors: Factors,
    visible: Tensor,
    *,
    rule: Rule,
    skip: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """The outputs [B, n, H, Dv] of the last n of a tree's m nodes, each along its own path from `state`.

    queries, keys  [B, n, G, Dk]. Each of the G serves H / G consecutive heads.
    values         [B, n, H, Dv]
    decays, rates  [B, n, H]. A decay is a logarithm.
    state          [B, H, Dk, Dv], fp32 or fp64. It is only read.
    factors        hold the earlier nodes' terms, and gain the new ones. M is at least m.
    visible        [B, n, m] bool: each new node's ancestors and itself. One that sees nothing is absent, and outputs 0.
    skip           [H]: this multiple of the values is added to the outputs.

    A NaN or an infinity reaches only its own node and that node's descendants.
    """
    inputs = _checked(queries, keys, values, decays, rates, state, skip)
    _check_factors(factors, state, keys.shape[2])
    check_visible(visible, keys, factors.keys.shape[1])
    return _SCANS[state_backend(backend, state)](inputs, state, factors, visible, rule, skip)


def prefill_scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decays: Tensor,
    rates: Tensor,
    state: Tensor,
    counts: Tensor,
    *,
    rule: Rule,
    skip: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`tree_scan` of the first `counts` [B] of n tokens of text, for any n. `state` advances past them, in place."""
    inputs = _checked(queries, keys, values, decays, rates, state, skip)
    check("counts", counts, state.shape[:1], device=state.device)
    return _SCANS[state_backend(backend, state)](inputs, state, None, counts, rule, skip)


def commit_scan(states: Tensor, factors: Factors, path: Tensor, count: Tensor, *, backend: str = "auto") -> None:
    """Advance every layer's state [L, B, H, Dk, Dv] along the first `count` [B] nodes of `path` [B, N], in place.

    `factors` are those that `tree_scan` left, with the layers as a first dimension.
    """
    check("states", states, "LBHKV", STATE_FLOATS)
    check_rows("states", states, 2)
    _check_factors(factors, states, "G")
    check_path(path, count, states)
    (layers, batch, heads, key_size, value_size), (*_, room, groups, _) = states.shape, factors.keys.shape
    way = state_backend(backend, states)
    if way == "torch":
        taken = torch.arange(path.shape[1], device=path.device) < count[:, None]
        kept = (path.where(taken, -1)[:, :, None] == torch.arange(room, device=path.device)).any(1)
        for state, *terms in zip(states, *factors, strict=True):
            _advance(state, _by_head(Factors(*terms), heads), kept)
        return
    tensors = [part for tensor in (states, *factors) for part in (tensor, tensor.stride(0), tensor.stride(1))]
    arguments = *tensors, path.contiguous(), count.contiguous(), path.shape[1], room, batch
    if way == "native":
        sizes = layers, heads, groups, key_size, value_size
        if failed := native.call("commit_scan", *arguments, *sizes, torch.get_num_threads()):
            raise IndexError(f"the path of request {failed - 1} leaves the {room} nodes that were scored")
    else:
        shape = dict(H=heads, G=groups, DK=key_size, DV=value_size, BK=next_power_of_2(key_size))
        shape["BV"] = _columns(states, gpu=32)
        launch(_commit_scan_kernel, (layers * batch, heads, cdiv(value_size, shape["BV"])), *arguments, **shape)


class _Inputs(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    decays: Tensor
    rates: Tensor


def _checked(
    queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, rates: Tensor, state: Tensor, skip: Tensor | None
) -> _Inputs:
    check("state", state, "BHKV", STATE_FLOATS)
    check_rows("state", state, 1)
    (batch, heads, key_size, value_size), device = state.shape, state.device
    check("keys", keys, (batch, "n", "G", key_size), FLOATS, device)
    check("queries", queries, keys.shape, FLOATS, device)
    _, new, groups, _ = keys.shape
    if not groups or heads % groups:
        raise ValueError(f"keys must have a count of heads that divides the state's {heads}, got {groups}")
    check("values", values, (batch, new, heads, value_size), FLOATS, device)
    check("decays", decays, (batch, new, heads), FLOATS, device)
    check("rates", rates, (batch, new, heads), FLOATS, device)
    if skip is not None:
        check("skip", skip, (heads,), FLOATS, device)
    return _Inputs(queries, keys, values, decays, rates)


def _check_factors(factors: Factors, state: Tensor, groups: int | str) -> None:
    *leading, heads, key_size, value_size = state.shape
    check("factors.keys", factors.keys, (*leading, "M", groups, key_size), state.dtype, state.device)
    *_, room, held, _ = factors.keys.shape
    if not held or heads % held:
        raise ValueError(f"factors.keys must have a count of heads that divides the state's {heads}, got {held}")
    check("factors.updates", factors.updates, (*leading, room, heads, value_size), state.dtype, state.device)
    check("factors.decays", factors.decays, (*leading, room, heads), state.dtype, state.device)
    for name, tensor in factors._asdict().items():
        check_rows(f"factors.{name}", tensor, len(leading))


# Each implementation scores a tree if it has `factors`, and `extent` is then `visible`. Otherwise `extent` is `counts`.


def _scan_torch(
    inputs: _Inputs, state: Tensor, factors: Factors | None, extent: Tensor, rule: Rule, skip: Tensor | None
) -> Tensor:
    queries, keys, values, decays, rates = (x.to(state.dtype) for x in inputs)
    if rule.normalise:
        queries, keys = (x * (x.square().sum(-1, keepdim=True) + _L2_EPS).rsqrt() for x in (queries, keys))
    heads, new = state.shape[1], keys.shape[1]
    queries = _repeated(queries * rule.scale, heads)
    if factors is not None:
        first, nodes = extent.shape[2] - new, extent.shape[2]
        factors.keys[:, first:nodes], factors.decays[:, first:nodes] = keys, decays
        terms = _by_head(Factors(*(x[:, :nodes] for x in factors)), heads)
        output = _score(queries, values.transpose(1, 2), rates.mT, state, terms, extent, rule.delta)
        live = extent.any(2)
    else:
        order = torch.arange(new, device=state.device)
        live, output = order < extent[:, None], values.new_empty(values.shape).transpose(1, 2)
        for begin in range(0, new, _TWIN_CHUNK):
            part = slice(begin, begin + _TWIN_CHUNK)
            terms = _by_head(Factors(keys[:, part], torch.empty_like(values[:, part]), decays[:, part]), heads)
            visible = (order[part, None] >= order[part]) & live[:, part, None]
            given = queries[:, :, part], values[:, part].transpose(1, 2), rates[:, part].mT
            output[:, :, part] = _score(*given, state, terms, visible, rule.delta)
            _advance(state, terms, live[:, part])
    output = output.transpose(1, 2)
    if skip is not None:
        output = output + skip[:, None] * values
    return output.where(live[:, :, None, None], 0).to(inputs.values.dtype).contiguous()


def _repeated(x: Tensor, heads: int) -> Tensor:
    """[B, n, G, D] -> [B, H, n, D]"""
    return x.transpose(1, 2).repeat_interleave(heads // x.shape[2], dim=1)


def _by_head(factors: Factors, heads: int) -> Factors:
    """With heads before nodes. The updates are a view."""
    return Factors(_repeated(factors.keys, heads), factors.updates.transpose(1, 2), factors.decays.mT)


def _decay_since(decays: Tensor) -> tuple[Tensor, Tensor]:
    """What is left, after all of [..., m] decays, of the state before them and of each one's term.

    Sums from the end, since a difference of two cumulative sums would cancel.
    """
    left = pad(decays, (0, 1)).flip(-1).cumsum(-1).flip(-1).exp()
    return left[..., :1], left[..., 1:]


def _score(
    queries: Tensor, values: Tensor, rates: Tensor, state: Tensor, terms: Factors, visible: Tensor, delta: bool
) -> Tensor:
    """Heads come before nodes. It fills in the new nodes' `terms.updates`."""
    seen, first = visible[:, None], visible.shape[2] - visible.shape[1]
    of_state, of_terms = _decay_since(terms.decays[:, :, None].where(seen, 0))

    def weights(x: Tensor) -> Tensor:
        return (of_terms * (x @ terms.keys.mT)).where(seen, 0)

    def poisoned(result: Tensor, sources: Tensor, among: slice) -> Tensor:
        """A matmul over nodes would spread a NaN through its weights of 0. So it gets none, and they are put back."""
        bad = ~sources.isfinite().all(-1)
        return result.masked_fill((seen[..., among] & bad[:, :, None]).any(-1, keepdim=True), torch.nan)

    updates, rates = rates[..., None] * values, rates[..., None]
    if delta:
        keys, earlier = terms.keys[:, :, first:], terms.updates[:, :, :first]
        overlaps = rates * weights(keys)
        updates = updates - rates * of_state * (keys @ state)
        if first:
            updates = poisoned(updates - overlaps[..., :first] @ _finite(earlier), earlier, slice(first))
        system = _finite(overlaps[..., first:])
        solved = torch.linalg.solve_triangular(system, _finite(updates), upper=False, unitriangular=True)
        updates = poisoned(solved, updates, slice(first, None))
    terms.updates[:, :, first:] = updates
    output = of_state * (queries @ state) + weights(queries) @ _finite(terms.updates)
    return poisoned(output, terms.updates, slice(None))


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _advance(state: Tensor, terms: Factors, kept: Tensor) -> None:
    """Add the terms that are `kept` [B, m] to the state."""
    kept = kept[:, None]
    of_state, of_terms = _decay_since(terms.decays.where(kept, 0))
    keys, updates = (x.where(kept[..., None], 0) for x in (terms.keys * of_terms[..., None], terms.updates))
    state.mul_(of_state[..., None]).add_(keys.mT @ updates)


def _arguments(inputs: _Inputs, state: Tensor, factors: Factors | None, extent: Tensor) -> list[Tensor | int | None]:
    """What the C and Triton kernels share: each tensor with its stride, and then n and m."""
    rows = [part for x in map(token_rows, inputs) for part in (x, x.stride(0))]
    held = [part for x in (state, *(factors or [None] * 3)) for part in (x, 0 if x is None else x.stride(0))]
    return [*rows, *held, extent.contiguous(), inputs.keys.shape[1], 0 if factors is None else extent.shape[2]]


def _scan_native(
    inputs: _Inputs, state: Tensor, factors: Factors | None, extent: Tensor, rule: Rule, skip: Tensor | None
) -> Tensor:
    output = state.new_empty(inputs.values.shape)
    arguments = _arguments(_Inputs(*(x.float() for x in inputs)), state, factors, extent)
    skip = None if skip is None else skip.float().contiguous()
    options = int(rule.delta), int(rule.normalise), float(rule.scale), _L2_EPS, torch.get_num_threads()
    if output.numel() and native.call("scan", *arguments, skip, output, inputs.keys.shape[2], *state.shape, *options):
        raise MemoryError(f"no memory to scan {inputs.keys.shape[1]} tokens")
    return output.to(inputs.values.dtype)


def _scan_triton(
    inputs: _Inputs, state: Tensor, factors: Factors | None, extent: Tensor, rule: Rule, skip: Tensor | None
) -> Tensor:
    output, (batch, heads, key_size, value_size) = inputs.values.new_empty(inputs.values.shape), state.shape
    shape = dict(H=heads, G=inputs.keys.shape[2], DK=key_size, DV=value_size, BV=_columns(state, gpu=16))
    arguments = *_arguments(inputs, state, factors, extent), None if skip is None else skip.contiguous(), output
    options = dict(DELTA=rule.delta, NORMALISE=rule.normalise, SCALE=float(rule.scale))
    # Two warps cover a 16 x 16 matmul. Without maxnreg the assembler spills to raise occupancy.
    tuning = dict(num_warps=2, num_stages=1, maxnreg=255)
    launch(_scan_kernel, (batch, heads, cdiv(value_size, shape["BV"])), *arguments, **shape, **options, **tuning)
    return output


_SCANS = {"torch": _scan_torch, "native": _scan_native, "triton": _scan_triton}


def _columns(state: Tensor, *, gpu: int) -> int:
    """How many of a head's columns one program takes. They do not mix."""
    return min(block_size(state.device, state.shape[-1], gpu=gpu), 64)


@jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Tensor cores at about fp32's precision: the state's errors would add up over a whole text."""
    return tl.dot(a, b, input_precision="tf32x3")


@jit
def _mix(weights: tl.tensor, seen: tl.tensor, x: tl.tensor) -> tl.tensor:
    """weights @ x, in which a row of x that is not finite reaches only those that see it."""
    bad = tl.max(tl.where(is_finite(x), 0, 1), axis=1)
    poisoned = tl.max(tl.where(seen, bad[None, :], 0), axis=1)
    mixed = _dot(tl.where(seen, weights, 0.0), tl.where(is_finite(x), x, 0.0))
    return tl.where(poisoned[:, None] > 0, float("nan"), mixed)


@jit
def _decays_after(seen: tl.tensor, decays: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each row, the sum of the decays that it sees after each column, and of them all."""
    order, along = tl.arange(0, _TILE), tl.where(seen, decays[None, :], 0.0)
    return _dot(along, tl.where(order[:, None] > order[None, :], 1.0, 0.0)), tl.sum(along, axis=1)


@jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Of I + the strictly lower part of `lower`, from its diagonal blocks up. A power series would cancel."""
    row, column = tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)[None, :]
    lower = tl.where((row > column) & is_finite(lower), lower, 0.0)
    inverse = tl.where(row == column, 1.0, 0.0) - tl.where((row ^ column) == 1, lower, 0.0)
    for level in tl.static_range(1, 4):
        inverse -= _dot(inverse, _dot(tl.where((row ^ column) >> level == 1, lower, 0.0), inverse))
    return inverse


@jit
def _load_tile(
    start: tl.tensor, stride: tl.tensor, live: tl.tensor, column: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    offsets = tl.arange(0, _TILE)[:, None] * stride + column[None, :]
    return tl.load(start + offsets, mask=live[:, None] & (column < SIZE)[None, :], other=0.0).to(tl.float32)


@jit
def _scan_kernel(
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    decays: tl.tensor,
    decay_stride: tl.tensor,
    rates: tl.tensor,
    rate_stride: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    node_keys: tl.tensor,
    node_key_stride: tl.tensor,
    node_updates: tl.tensor,
    node_update_stride: tl.tensor,
    node_decays: tl.tensor,
    node_decay_stride: tl.tensor,
    extent: tl.tensor,
    new_nodes: tl.tensor,
    node_count: tl.tensor,
    skip: tl.tensor,
    output: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BV: tl.constexpr,
    DELTA: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """Takes the new tokens a tile at a time. Text advances the state after each; a tree reads back earlier terms.

    Keys and the state are read a tile of dimensions at a time: each warp holds a copy of a small matmul's operands, and
    whole heads would spill. Programs that share keys or decays all store them, so none waits for another.
    """
    request, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group, order, column = head // (H // G), tl.arange(0, _TILE), tl.program_id(2) * BV + tl.arange(0, BV)
    in_value = (column < DV)[None, :]
    states += request * state_stride + head * DK * DV
    if node_keys is None:
        length = tl.minimum(tl.load(extent + request), new_nodes)
    else:
        node_keys += request * node_key_stride + group * DK
        node_updates += request * node_update_stride + head * DV
        node_decays += request * node_decay_stride + head
    begin = 0
    while begin < new_nodes:
        new = begin + order
        inside, token = new < new_nodes, request * new_nodes + begin
        if node_keys is None:
            live = new < length
            seen = (order[:, None] >= order[None, :]) & live[:, None]
        else:
            first = node_count - new_nodes + begin
            node, sights = first + order, extent + token * node_count
            live = tl.load(sights + (order * node_count + node), mask=inside, other=0) != 0
            pairs = order[:, None] * node_count + node[None, :]
            seen = tl.load(sights + pairs, mask=live[:, None] & inside[None, :], other=0) != 0
        own_queries, own_keys = queries + token * query_stride + group * DK, keys + token * key_stride + group * DK

        result, predicted = tl.zeros((_TILE, BV), tl.float32), tl.zeros((_TILE, BV), tl.float32)
        weights, overlaps = tl.zeros((_TILE, _TILE), tl.float32), tl.zeros((_TILE, _TILE), tl.float32)
        query_scale, key_scale = tl.zeros((_TILE,), tl.float32), tl.zeros((_TILE,), tl.float32)
        for part in range(0, DK, _TILE):
            row = part + order
            query = _load_tile(own_queries, query_stride, live, row, DK)
            key = _load_tile(own_keys, key_stride, live, row, DK)
            state = _load_tile(states + part * DV, DV, row < DK, column, DV)
            result += _dot(query, state)
            weights += _dot(query, tl.trans(key))
            if DELTA:
                predicted += _dot(key, state)
                overlaps += _dot(key, tl.trans(key))
            if NORMALISE:
                query_scale += tl.sum(query * query, axis=1)
                key_scale += tl.sum(key * key, axis=1)
        query_scale = SCALE * (tl.rsqrt(query_scale + _EPS) if NORMALISE else query_scale + 1)
        key_scale = tl.rsqrt(key_scale + _EPS) if NORMALISE else key_scale + 1

        decay = tl.load(decays + token * decay_stride + head + order * decay_stride, mask=live, other=0.0)
        decay = decay.to(tl.float32)
        after, since = _decays_after(seen, decay)
        of_terms = tl.exp(after) * key_scale[None, :]
        weights, overlaps = weights * of_terms, overlaps * of_terms
        of_state = tl.exp(since)[:, None]
        result, predicted = result * of_state, predicted * of_state
        if node_keys is not None:
            stop = 0
            while stop < first:  # the earlier tiles, oldest first: each decays all that came before it
                old = stop + order
                exists = old < first
                old_pairs = order[:, None] * node_count + old[None, :]
                sees = tl.load(sights + old_pairs, mask=live[:, None] & exists[None, :], other=0) != 0
                by_query, by_key = tl.zeros((_TILE, _TILE), tl.float32), tl.zeros((_TILE, _TILE), tl.float32)
                for part in range(0, DK, _TILE):
                    row = part + order
                    old_key = tl.trans(_load_tile(node_keys + stop * (G * DK), G * DK, exists, row, DK))
                    by_query += _dot(_load_tile(own_queries, query_stride, live, row, DK), old_key)
                    if DELTA:
                        by_key += _dot(_load_tile(own_keys, key_stride, live, row, DK), old_key)
                old_update = _load_tile(node_updates + stop * (H * DV), H * DV, exists, column, DV)
                later, total = _decays_after(sees, tl.load(node_decays + old * H, mask=exists, other=0.0))
                left, passed = tl.exp(later) * of_state, tl.exp(total)[:, None]
                result = result * passed + _mix(left * by_query, sees, old_update)
                if DELTA:
                    predicted = predicted * passed + _mix(left * by_key, sees, old_update)
                stop += _TILE

        value = _load_tile(values + token * value_stride + head * DV, value_stride, live, column, DV)
        rate = tl.load(rates + token * rate_stride + head + order * rate_stride, mask=live, other=0.0)
        rate = rate.to(tl.float32)[:, None]
        update = rate * value
        if DELTA:
            rate *= key_scale[:, None]
            update = _mix(_inverse(tl.where(seen, rate * overlaps, 0.0)), seen, update - rate * predicted)
        result = query_scale[:, None] * (result + _mix(weights, seen, update))
        if skip is not None:
            result += tl.load(skip + head).to(tl.float32) * value
        result = tl.where(live[:, None], result, 0.0).to(output.dtype.element_ty)
        tl.store(
            output + (token * H + head) * DV + (order[:, None] * (H * DV) + column[None, :]),
            result,
            mask=inside[:, None] & in_value,
        )

        tl.debug_barrier()
        if node_keys is None:
            if begin < length:
                to_end = tl.sum(tl.where(order[:, None] < order[None, :], decay[None, :], 0.0), axis=1)
                kept, decayed = tl.exp(tl.sum(decay, axis=0)), update * (tl.exp(to_end) * key_scale)[:, None]
                for part in range(0, DK, _TILE):
                    row = part + order
                    state = kept * _load_tile(states + part * DV, DV, row < DK, column, DV)
                    state += _dot(tl.trans(_load_tile(own_keys, key_stride, live, row, DK)), decayed)
                    tl.debug_barrier()  # warps that hold copies of a value have all read it
                    tl.store(states + (row[:, None] * DV + column[None, :]), state, mask=(row < DK)[:, None] & in_value)
        else:
            for part in range(0, DK, _TILE):
                row = part + order
                key = _load_tile(own_keys, key_stride, live, row, DK) * key_scale[:, None]
                tl.store(
                    node_keys + (node[:, None] * (G * DK) + row[None, :]), key, live[:, None] & (row < DK)[None, :]
                )
            tl.store(node_updates + (node[:, None] * (H * DV) + column[None, :]), update, mask=live[:, None] & in_value)
            tl.store(node_decays + node * H, decay, mask=live)
        tl.debug_barrier()  # the next tile reads these with other threads
        begin += _TILE


@jit
def _commit_scan_kernel(
    states: tl.tensor,
    state_layer: tl.tensor,
    state_stride: tl.tensor,
    keys: tl.tensor,
    key_layer: tl.tensor,
    key_stride: tl.tensor,
    updates: tl.tensor,
    update_layer: tl.tensor,
    update_stride: tl.tensor,
    decays: tl.tensor,
    decay_layer: tl.tensor,
    decay_stride: tl.tensor,
    path: tl.tensor,
    count: tl.tensor,
    node_count: tl.tensor,
    capacity: tl.tensor,
    request_count: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    layer, request = (tl.program_id(0) // request_count).to(tl.int64), (tl.program_id(0) % request_count).to(tl.int64)
    head, row, column = tl.program_id(1), tl.arange(0, BK), tl.program_id(2) * BV + tl.arange(0, BV)
    steps = tl.minimum(tl.load(count + request), node_count)
    if steps > 0:
        keys += layer * key_layer + request * key_stride + head // (H // G) * DK
        updates += layer * update_layer + request * update_stride + head * DV
        decays += layer * decay_layer + request * decay_stride + head
        home = states + layer * state_layer + request * state_stride + (head * DK + row[:, None]) * DV + column[None, :]
        inside = (row < DK)[:, None] & (column < DV)[None, :]
        state = tl.load(home, mask=inside, other=0.0)
        step = 0
        while step < steps:
            node = tl.minimum(tl.maximum(tl.load(path + request * node_count + step), 0), capacity - 1)
            key = tl.load(keys + node * (G * DK) + row, mask=row < DK, other=0.0)
            update = tl.load(updates + node * (H * DV) + column, mask=column < DV, other=0.0)
            state = state * tl.exp(tl.load(decays + node * H)) + key[:, None] * update[None, :]
            step += 1
        tl.debug_barrier()  # warps that hold copies of a value have all read it
        tl.store(home, state, mask=inside)
