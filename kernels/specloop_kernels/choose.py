"""The target's choice after each node: an argmax, with or without Gumbel noise."""

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import check, check_logits
from .noise import gumbel_torch
from .sampling import MIN_TEMPERATURE, SamplingParams, check_params, compute_dtype


def choose_tokens(
    logits: Tensor,
    params: SamplingParams | None = None,
    positions: Tensor | None = None,
    *,
    thresholds: Tensor | None = None,
    live: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """logits [B, N, V] -> choices [B, N]: the argmax of logit / temperature + gumbel(stream, position, token).

    params      None, like a temperature of 0, takes the plain argmax
    positions   [B, N], the absolute position of the token being chosen; needed with `params`
    thresholds  [B, N] from `truncation_threshold`. None truncates nothing, whatever the filters in `params`
    live        [B, N] bool; None is all true

    Ties go to the lowest id. A row that is not live, holds a NaN or +inf, or is all -inf gives -1.
    """
    check_choice(logits, params, positions, thresholds)
    if live is not None:
        check("live", live, logits.shape[:2], torch.bool, logits.device)
    resolve_backend(backend, logits.device)
    choices = choose_torch(logits, params, positions, thresholds)
    return choices if live is None else choices.where(live, -1)


def check_choice(
    logits: Tensor, params: SamplingParams | None, positions: Tensor | None, thresholds: Tensor | None
) -> None:
    check_logits(logits)
    if params is None:
        return
    check_params(params, logits)
    if positions is None:
        raise ValueError("sampling needs positions: they key the noise")
    check("positions", positions, logits.shape[:2], device=logits.device)
    if thresholds is not None:
        check("thresholds", thresholds, logits.shape[:2], compute_dtype(logits), logits.device)


def choose_torch(
    logits: Tensor, params: SamplingParams | None, positions: Tensor | None, thresholds: Tensor | None
) -> Tensor:
    scores = logits
    if params is not None and positions is not None:
        dtype = compute_dtype(logits)
        temperature = params.temperature[:, None, None]
        sampled = temperature > 0
        zero = positions.new_zeros(())
        noise = gumbel_torch(params.stream[:, None], positions, zero, zero, logits.shape[2])
        scale = temperature.clamp(min=MIN_TEMPERATURE).where(sampled, 1).to(dtype)
        scores = (logits.to(dtype) / scale).add_(noise.mul_(sampled))
        if thresholds is not None:
            scores.masked_fill_(logits < thresholds[:, :, None].where(sampled, -torch.inf), -torch.inf)
    best, choices = scores.max(2)  # a NaN wins, so one test finds all three kinds of invalid row
    return choices.where(best.isfinite(), -1)
