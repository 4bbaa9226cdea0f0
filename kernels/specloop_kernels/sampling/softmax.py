"""The target's distribution p after a node: the softmax of its logits after temperature and truncation."""

from __future__ import annotations

import torch
from torch import Tensor

from ..logits import compute_dtype, divide
from ..runtime import jit, tl
from .params import MIN_TEMPERATURE, floor_temperature


def log_weights_torch(logits: Tensor, temperature: Tensor, thresholds: Tensor | None) -> Tensor:
    """[B, N, V] -> log p plus a constant, 0 at the best token. An invalid row holds a NaN.

    A greedy request gets temperature 1 and no truncation.
    """
    dtype = compute_dtype(logits)
    logits, temperature = logits.to(dtype), temperature[:, None, None]
    sampled = temperature > 0
    scale = temperature.clamp(min=MIN_TEMPERATURE).where(sampled, 1).to(dtype)
    scores = (logits - logits.amax(2, keepdim=True)).div_(scale)
    if thresholds is not None:
        scores.masked_fill_(logits < thresholds[:, :, None].where(sampled, -torch.inf), -torch.inf)
    return scores


@jit
def load_shaping(
    temperature: tl.tensor, thresholds: tl.tensor, row: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row's `scale` and `floor` for `log_weights`. `thresholds` may be None."""
    floor = tl.full((), float("-inf"), dtype)
    if thresholds is not None:
        floor = tl.where(temperature > 0, tl.load(thresholds + row), floor)
    return tl.where(temperature > 0, floor_temperature(temperature), 1.0).to(dtype), floor


@jit
def log_weights(x: tl.tensor, best: tl.tensor, scale: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Logits of a valid row -> log p plus a constant, 0 at the `best` logit."""
    return tl.where(x < floor, float("-inf"), divide(x - best, scale))
