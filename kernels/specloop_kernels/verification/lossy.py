"""Lossy verification: rules that accept more than `verify_match` does, and so change the output's distribution.

Both rules keep the longest accepted path, and end it with `verify_match`'s choice. Neither accepts a token with p = 0.
Between equally long paths the lowest last node wins, where Medusa takes the likeliest. Each new `epsilon` or `delta`
compiles a new kernel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check, check_tree
from ..logits import is_finite, load_logits, row_max
from ..runtime import block_size, contiguous, jit, launch, tl
from ..sampling.choose import check_choice, choose_torch
from ..sampling.params import SamplingParams, check_params
from ..sampling.softmax import load_shaping, log_weights, log_weights_torch
from .match import match_triton
from .walk import emit_torch, last_node_torch, longest_path_torch, matches_torch


def verify_typical(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    *,
    thresholds: Tensor | None = None,
    epsilon: float,
    delta: float,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Medusa's typical acceptance, a lossy rule: `verify_match` that also accepts likely enough tokens.

    A token is likely enough if p > min(epsilon, delta * exp(-entropy)).

    p is taken after temperature and truncation, and its entropy in nats. A request with temperature 0 is greedy.
    """
    _check_fraction("epsilon", epsilon)
    return _verify(logits, tokens, parents, params, positions, thresholds, None, epsilon, None, delta, backend)


def verify_relaxed(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    *,
    thresholds: Tensor | None = None,
    top_k: int,
    delta: float,
    enabled: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """TensorRT-LLM's relaxed acceptance, a lossy rule: `verify_match` that also accepts tokens near the best.

    A token is near the best if it is among the `top_k`, and p >= max p - delta.

    p is taken after temperature and truncation; at temperature 0 it is the plain softmax. Ties with the k-th token are
    in the top k. A request for which `enabled` [B] is false gets the verdict of `verify_match`.
    """
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, got {top_k}")
    return _verify(logits, tokens, parents, params, positions, thresholds, enabled, None, top_k, delta, backend)


def _check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def _verify(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    thresholds: Tensor | None,
    enabled: Tensor | None,
    epsilon: float | None,
    top_k: int | None,
    delta: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The typical rule takes `epsilon`, and the relaxed rule `top_k`."""
    check_choice(logits, params, positions, thresholds)
    check_params(params, logits)
    check_tree(tokens, parents, logits)
    _check_fraction("delta", delta)
    if enabled is not None:
        check("enabled", enabled, logits.shape[:1], torch.bool, logits.device)
    batch, nodes, vocab = logits.shape
    if resolve_backend(backend, logits.device) == "triton":
        tolerated = tokens.new_empty((batch, nodes), dtype=torch.bool)
        inputs = (tokens, parents, params.temperature, thresholds, enabled)
        args = (logits, *logits.stride()[:2], nodes, vocab, tolerated, *map(contiguous, inputs), top_k)
        block = block_size(logits.device, vocab, gpu=2048)
        # As constants the two fractions keep all their digits; a float argument would be float32.
        launch(_tolerate_kernel, (batch * nodes,), *args, EPSILON=epsilon, DELTA=delta, BLOCK=block, num_warps=8)
        return match_triton(logits, tokens, parents, params, positions, thresholds, tolerated)
    choices = choose_torch(logits, params, positions, thresholds)
    tolerated = _tolerated_torch(logits, tokens, parents, params.temperature, thresholds, epsilon, top_k, delta)
    if enabled is not None:
        tolerated &= enabled[:, None]
    path, count = longest_path_torch(tolerated | matches_torch(choices, tokens, parents), tokens, parents)
    return path, emit_torch(path, choices.gather(1, last_node_torch(path)), tokens), count


def _tolerated_torch(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    temperature: Tensor,
    thresholds: Tensor | None,
    epsilon: float | None,
    top_k: int | None,
    delta: float,
) -> Tensor:
    batch, _, vocab = logits.shape
    request = torch.arange(batch, device=logits.device)[:, None]
    parent, token = parents.clamp(min=0), tokens.clamp(0, vocab - 1)
    scores = log_weights_torch(logits, temperature, thresholds)
    p = scores.softmax(2)
    p_x, p_max = p[request, parent, token], p.amax(2)
    if top_k is None:
        # exp(-entropy), as log p = scores + log max p
        inverse_perplexity = p_max * p.mul_(scores.nan_to_num_()).sum(2).exp()
        rule = (p_x > (delta * inverse_perplexity).clamp(max=epsilon).gather(1, parent)) & (temperature[:, None] > 0)
    else:
        better = (logits[request, parent] > logits[request, parent, token][:, :, None]).count_nonzero(2)
        rule = (better < top_k) & (p_x >= p_max.gather(1, parent) - delta)
    return rule & (p_x > 0) & (tokens < vocab)


@jit
def _tolerate_kernel(
    logits: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    tolerated: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    temperatures: tl.tensor,
    thresholds: tl.tensor,
    enabled: tl.tensor,
    top_k: tl.tensor,
    EPSILON: tl.constexpr,
    DELTA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each node: whether the rule accepts its token, given its parent's logits."""
    row = tl.program_id(0).to(tl.int64)
    request = row // nodes
    token, parent, temperature = tl.load(tokens + row), tl.load(parents + row), tl.load(temperatures + request)
    wanted = (token >= 0) & (parent >= 0)
    if enabled is not None:
        wanted &= tl.load(enabled + request) != 0
    if top_k is None:
        wanted &= temperature > 0
    if not wanted:
        tl.store(tolerated + row, False)
        return

    logits += request * stride_b + parent * stride_n
    best, _ = row_max(logits, vocab, BLOCK)
    scale, floor = load_shaping(temperature, thresholds, request * nodes + parent, best.dtype)
    own = load_logits(logits, token, vocab)
    total, moment, better = tl.zeros_like(best), tl.zeros_like(best), 0
    first = 0
    while first < vocab:
        x = load_logits(logits, first + tl.arange(0, BLOCK), vocab)
        score = log_weights(x, best, scale, floor)
        weight = tl.exp(score)
        total += tl.sum(weight, 0)
        if top_k is None:
            moment += tl.sum(tl.where(weight > 0, weight * score, 0.0), 0)
        else:
            better += tl.sum((x > own).to(tl.int32), 0)
        first += BLOCK

    p_x, p_max = tl.exp(log_weights(own, best, scale, floor)) / total, 1 / total
    if top_k is None:
        rule = (p_x > tl.full((), EPSILON, best.dtype)) | (p_x > DELTA * p_max * tl.exp(moment / total))
    else:
        rule = (better < top_k) & (p_x >= p_max - DELTA)
    tl.store(tolerated + row, rule & (p_x > 0) & is_finite(best))
