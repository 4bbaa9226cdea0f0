"""Rules that accept what matching accepts and more, and so give up the target's distribution."""

from __future__ import annotations

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import check, check_tree
from .choose import check_choice, choose_torch
from .sampling import SamplingParams, check_params
from .softmax import log_weights_torch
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
    """`verify_match` that also accepts a token with p > min(epsilon, delta * exp(-entropy)), as Medusa does. Lossy.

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
    """`verify_match` that also accepts one of the `top_k` tokens with p >= max p - delta, as TensorRT-LLM does. Lossy.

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
    resolve_backend(backend, logits.device)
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
    if epsilon is not None:
        inverse_perplexity = p_max * p.mul_(scores.nan_to_num_()).sum(2).exp()
        rule = (p_x > (delta * inverse_perplexity).clamp(max=epsilon).gather(1, parent)) & (temperature[:, None] > 0)
    else:
        better = (logits[request, parent] > logits[request, parent, token][:, :, None]).count_nonzero(2)
        rule = (better < min(top_k or 0, vocab)) & (p_x >= p_max.gather(1, parent) - delta)
    return rule & (p_x > 0) & (tokens < vocab)
