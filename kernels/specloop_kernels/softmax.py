"""The target's distribution p after a node: the softmax of its logits after temperature and truncation."""

from __future__ import annotations

import torch
from torch import Tensor

from .logits import compute_dtype
from .sampling import MIN_TEMPERATURE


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
