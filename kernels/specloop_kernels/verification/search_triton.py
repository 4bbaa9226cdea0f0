"""The search of rejection.py, with one program for each request. It reads a row again only when a child is rejected.

No residual is stored. Taking one multiple of q after another from p leaves max(P - c Q, 0), where P and Q are the
unnormalised p and q: a few numbers for each node. That holds without replacement too, where each q is Q less the
earlier siblings, because a rejected token has no residual left. A one-hot q just removes its token.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..ancestry import node_block
from ..logits import compute_dtype, divide, is_finite, keep_best, load_logits, locate_row, nan_to_inf, row_max
from ..runtime import block_size, constant, contiguous, jit, launch, tl
from ..sampling.noise import ACCEPT_NOISE, RESIDUAL_NOISE, gumbel, philox, token_words, uniform
from ..sampling.params import SamplingParams
from ..sampling.softmax import load_shaping, log_weights
from .walk import empty_verdict, load_tree, matches, walk

_ACCEPT_NOISE, _RESIDUAL_NOISE = constant(ACCEPT_NOISE), constant(RESIDUAL_NOISE)


def search_triton(
    rule: str,
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    steps: Tensor,
    thresholds: Tensor | None,
    draft_logits: Tensor | None,
    replacement: bool,
    uniforms: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, nodes, vocab = logits.shape
    dtype = compute_dtype(logits)
    # For each row: the largest logit and the sum of P, then the same of the draft.
    summaries = logits.new_empty((batch, nodes, 4), dtype=dtype)
    argmax = logits.new_empty((batch, nodes), dtype=torch.int32)
    draft_strides = (0, 0) if draft_logits is None else draft_logits.stride()[:2]
    rows = (logits, *logits.stride()[:2], draft_logits, *draft_strides, nodes, vocab, summaries, argmax)
    shared = (*rows, *map(contiguous, (tokens, parents, params.temperature, thresholds)))
    block = block_size(logits.device, vocab, gpu=8192 // dtype.itemsize)
    # Without maxnreg, ptxas spills to raise occupancy, which so few programs cannot use.
    sizes = {"NODES": node_block(nodes), "BLOCK": block, "num_warps": 8, "maxnreg": 255}
    launch(_summarise_kernel, (batch * nodes,), *shared, **sizes)
    verdict = empty_verdict(tokens)
    keys = map(contiguous, (params.stream, positions, steps, uniforms))
    launch(_search_kernel, (batch,), *shared, *keys, *verdict, RULE=rule, REPLACEMENT=replacement, **sizes)
    return verdict


@jit
def _summarise_kernel(
    logits: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    draft: tl.tensor,
    draft_stride_b: tl.tensor,
    draft_stride_n: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    summaries: tl.tensor,
    argmax: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    temperatures: tl.tensor,
    thresholds: tl.tensor,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row. It skips what the search will not read."""
    row, request, logits = locate_row(logits, stride_b, stride_n, nodes)
    if (tl.load(tokens + row) < 0) | (tl.load(tokens + request * nodes) < 0):
        return
    best, winner = row_max(logits, vocab, BLOCK)
    tl.store(argmax + row, tl.where(is_finite(best), winner, -1))
    temperature = tl.load(temperatures + request)
    if temperature > 0:
        scale, floor = load_shaping(temperature, thresholds, row, best.dtype)
        total = tl.zeros_like(best)
        first = 0
        while first < vocab:
            x = load_logits(logits, first + tl.arange(0, BLOCK), vocab)
            total += tl.sum(tl.exp(log_weights(x, best, scale, floor)), 0)
            first += BLOCK
        tl.store(summaries + 4 * row, best)
        tl.store(summaries + 4 * row + 1, tl.where(is_finite(best), total, 0.0))
        if draft is not None:
            node = tl.arange(0, NODES)
            parent = tl.load(parents + request * nodes + node, mask=node < nodes, other=-1)
            if _any(parent == row % nodes):
                draft += request * draft_stride_b + (row % nodes) * draft_stride_n
                q_best, q_total = _summarise_draft(draft, None, vocab, best.dtype, BLOCK)
                tl.store(summaries + 4 * row + 2, q_best)
                tl.store(summaries + 4 * row + 3, q_total)


@jit
def _search_kernel(
    logits: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    draft: tl.tensor,
    draft_stride_b: tl.tensor,
    draft_stride_n: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    summaries: tl.tensor,
    argmax: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    temperatures: tl.tensor,
    thresholds: tl.tensor,
    streams: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    uniforms: tl.tensor,
    path: tl.tensor,
    emitted: tl.tensor,
    count: tl.tensor,
    RULE: tl.constexpr,
    REPLACEMENT: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The search's stack is a few vectors with an entry for each node, in registers."""
    dtype: tl.constexpr = summaries.dtype.element_ty
    request = tl.program_id(0).to(tl.int64)
    root, slot = request * nodes, tl.arange(0, NODES)
    token, parent = load_tree(tokens, parents, nodes, NODES)
    temperature, active = tl.load(temperatures + request), tl.load(tokens + root) >= 0
    choice = tl.load(argmax + root + slot, mask=tl.where(active, token, -1) >= 0, other=-1)
    right = matches(choice, token, parent)

    if active & (temperature > 0):
        stream, step = tl.load(streams + request), tl.load(steps + request)
        if uniforms is None:
            position = tl.load(positions + root + slot, mask=slot < nodes, other=0)
            word, _, _, _ = philox(stream, slot, position, step, _ACCEPT_NOISE)
            u = uniform(word)
        else:
            u = tl.load(uniforms + root + slot, mask=slot < nodes, other=0)
        logits += request * stride_b
        if draft is not None:
            draft += request * draft_stride_b
        x = tl.where((parent >= 0) & (token < vocab), token, -1).to(tl.int32)
        pending = x >= 0
        right = slot == 0  # the nodes on the stack
        weight = right.to(dtype)
        # r = max(P - multiple * exp(draft - anchor), 0) / mass
        mass = tl.load(summaries + 4 * (root + slot) + 1, mask=token >= 0, other=0)
        multiple, anchor = tl.zeros_like(mass), tl.zeros_like(mass)
        # Of the q that each child was drawn from. The entries of first children are right from the start.
        q_best = tl.load(summaries + 4 * (root + parent) + 2, mask=pending, other=0)
        q_total = tl.load(summaries + 4 * (root + parent) + 3, mask=pending, other=0)

        node, searching = tl.full((), 0, tl.int32), tl.full((), True, tl.int1)
        while searching:
            w = _at(weight, node)
            child = tl.min(tl.where(pending & (parent == node), slot, NODES), 0)
            if (child < NODES) & (w > 0) & (_at(mass, node) > 0):
                spent = tl.where((parent == node) & ~pending, x, -1)
                pending &= slot != child
                if RULE == "block":
                    pending &= parent != node
                    x = tl.where((parent == node) & (slot != child), -1, x)
                drafted = _at(x, child)
                target = _target(logits + node.to(tl.int64) * stride_n, summaries, temperature, thresholds, root + node)
                r_x = _weights(target, drafted, vocab)
                if draft is None:
                    r_x, q_x = tl.where(_any(spent == drafted), 0.0, r_x), tl.full((), 1, dtype)
                else:
                    q_row = draft + node.to(tl.int64) * draft_stride_n
                    z = load_logits(q_row, drafted, vocab).to(dtype)
                    if not REPLACEMENT:
                        z = tl.where(_any(spent == drafted), float("-inf"), z)
                        if _any(spent >= 0):
                            top, total = _summarise_draft(q_row, spent, vocab, dtype, BLOCK)
                            q_best = tl.where(slot == child, top, q_best)
                            q_total = tl.where(slot == child, total, q_total)
                    r_x = _subtract(r_x, z, _at(multiple, node), _at(anchor, node))
                    q_x = divide(tl.exp(z - _at(q_best, child)), _at(q_total, child))
                if q_x > 0:
                    w_child = tl.minimum(divide(w * divide(r_x, _at(mass, node)), q_x), 1.0)
                    if RULE == "rejection":
                        w_child = (_at(u, child) < w_child).to(dtype)
                    weight = tl.where(slot == child, w_child, weight)
                    right |= slot == child
                    node = child
            elif (node == 0) | (_at(u, node) < w):
                searching = tl.full((), False, tl.int1)
            else:
                right &= slot != node
                child, node = node, _at(parent, node)
                w, before = _at(weight, node), _at(mass, node)
                target = _target(logits + node.to(tl.int64) * stride_n, summaries, temperature, thresholds, root + node)
                if draft is None:
                    struck = tl.where((parent == node) & (slot <= child), x, -1)
                    after = _residual_mass(target, None, struck, 0, 0, vocab, BLOCK)
                else:
                    top = _at(q_best, child)
                    c = _at(multiple, node)
                    c = tl.where(c > 0, c * tl.exp(top - _at(anchor, node)), 0.0) + before / (w * _at(q_total, child))
                    q_row = draft + node.to(tl.int64) * draft_stride_n
                    after = _residual_mass(target, q_row, None, c, top, vocab, BLOCK)
                    # Rounding can empty the residual of a node that may not fail. It then keeps the one that it had.
                    if after > 0:
                        multiple, anchor = tl.where(slot == node, c, multiple), tl.where(slot == node, top, anchor)
                mass = tl.where(slot == node, tl.where(after > 0, after, before), mass)
                excess = w * (after / before)
                weight = tl.where(slot == node, tl.where(w < 1, excess / (excess + (1 - w)), w), weight)

        target = _target(logits + node.to(tl.int64) * stride_n, summaries, temperature, thresholds, root + node)
        key = stream, tl.load(positions + root + node), step
        if draft is None:
            bonus = _draw(target, None, tl.where(parent == node, x, -1), 0, 0, key, vocab, BLOCK)
        else:
            q_row = draft + node.to(tl.int64) * draft_stride_n
            bonus = _draw(target, q_row, None, _at(multiple, node), _at(anchor, node), key, vocab, BLOCK)
        choice = tl.zeros_like(choice) + tl.where(_at(mass, node) > 0, bonus, -1)
    walk(right, choice, token, parent, path, emitted, count, nodes, NODES)


@jit
def _at(values: tl.tensor, node: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == node, values, 0), 0)


@jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) > 0


@jit
def _target(
    logits: tl.tensor, summaries: tl.tensor, temperature: tl.tensor, thresholds: tl.tensor, row: tl.tensor
) -> tl.tuple:
    """What `_weights` needs of a row."""
    best = tl.load(summaries + 4 * row)
    scale, floor = load_shaping(temperature, thresholds, row, best.dtype)
    return logits, best, scale, floor


@jit
def _weights(target: tl.tuple, token: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """P at `token`."""
    logits, best, scale, floor = target
    return tl.exp(log_weights(load_logits(logits, token, vocab), best, scale, floor))


@jit
def _subtract(weights: tl.tensor, z: tl.tensor, multiple: tl.tensor, anchor: tl.tensor) -> tl.tensor:
    taken = multiple * tl.exp(z - anchor)
    return tl.where(taken > 0, tl.maximum(weights - taken, 0.0), weights)  # 0 * inf takes nothing


@jit
def _strike(values: tl.tensor, struck: tl.tensor, filler: tl.constexpr, first: tl.tensor) -> tl.tensor:
    """The block of `values` that starts at token `first`, with `filler` at the tokens listed in `struck`."""
    token = tl.max(tl.where(struck < first + values.shape[0], struck, -1), 0)
    while token >= first:
        values = tl.where(first + tl.arange(0, values.shape[0]) == token, filler, values)
        token = tl.max(tl.where(struck < token, struck, -1), 0)
    return values


@jit
def _summarise_draft(
    draft: tl.tensor, struck: tl.tensor, vocab: tl.tensor, dtype: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A draft row's largest logit and the sum of exp(logit - largest), without the `struck` tokens, if any."""
    best, total = tl.full((), float("-inf"), dtype), tl.full((), 0, dtype)
    first = 0
    while first < vocab:
        z = nan_to_inf(load_logits(draft, first + tl.arange(0, BLOCK), vocab).to(dtype))
        if struck is not None:
            z = _strike(z, struck, float("-inf"), first)
        top = tl.maximum(best, tl.max(z, 0))
        shift = tl.where(top > float("-inf"), top, 0.0)
        best, total = top, total * tl.exp(best - shift) + tl.sum(tl.exp(z - shift), 0)
        first += BLOCK
    return best, total


@jit
def _residual(
    target: tl.tuple,
    draft: tl.tensor,
    struck: tl.tensor,
    multiple: tl.tensor,
    anchor: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A block of the unnormalised residual. A one-hot q has `struck` tokens in place of a `draft`."""
    token = first + tl.arange(0, BLOCK)
    weights = _weights(target, token, vocab)
    if draft is None:
        weights = _strike(weights, struck, 0.0, first)
    else:
        weights = _subtract(weights, load_logits(draft, token, vocab).to(weights.dtype), multiple, anchor)
    return weights


@jit
def _residual_mass(
    target: tl.tuple,
    draft: tl.tensor,
    struck: tl.tensor,
    multiple: tl.tensor,
    anchor: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros_like(target[1])
    first = 0
    while first < vocab:
        total += tl.sum(_residual(target, draft, struck, multiple, anchor, first, vocab, BLOCK), 0)
        first += BLOCK
    return total


@jit
def _draw(
    target: tl.tuple,
    draft: tl.tensor,
    struck: tl.tensor,
    multiple: tl.tensor,
    anchor: tl.tensor,
    key: tl.tuple,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A sample of the residual, by the Gumbel noise of `key`: a stream, a position and a step."""
    best, winner = tl.full((), float("-inf"), target[1].dtype), -1
    first = 0
    while first < vocab:
        noise = gumbel(token_words(key[0], key[1], key[2], _RESIDUAL_NOISE, first, BLOCK))
        score = tl.log(_residual(target, draft, struck, multiple, anchor, first, vocab, BLOCK)) + noise
        best, winner = keep_best(best, winner, score, first)
        first += BLOCK
    return winner
