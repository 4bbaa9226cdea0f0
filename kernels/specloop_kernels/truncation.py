"""Top-k, top-p and min-p as one threshold on each row's raw logits."""

import torch
from torch import Tensor

from .backend import resolve_backend
from .checks import check_logits
from .sampling import MIN_TEMPERATURE, SamplingParams, check_params, compute_dtype


def truncation_threshold(logits: Tensor, params: SamplingParams, *, backend: str = "auto") -> Tensor:
    """logits [B, N, V] -> thresholds [B, N], float32 (float64 for float64 logits). Keep a token iff logit >= threshold.

    The filters apply in transformers' order: temperature, top-k, top-p over the renormalised survivors, min-p. All ties
    at the threshold are kept, and so is the best token. The threshold is -inf if the request is greedy, if its filters
    are off, or if the row is invalid (any NaN or +inf, or all -inf).
    """
    check_logits(logits)
    check_params(params, logits)
    resolve_backend(backend, logits.device)
    return _threshold_torch(logits, params)


def _threshold_torch(logits: Tensor, params: SamplingParams) -> Tensor:
    vocab, dtype = logits.shape[2], compute_dtype(logits)
    temperature, top_k, top_p, min_p = (field[:, None, None] for field in params[:4])
    scale = temperature.clamp(min=MIN_TEMPERATURE)
    ranked = logits.sort(dim=2, descending=True).values.to(dtype)  # NaN sorts first
    best = ranked[:, :, :1]

    kth = ranked.gather(2, (top_k - 1).clamp(0, vocab - 1).expand_as(best))
    by_count = kth.where((top_k > 0) & (top_k < vocab), -torch.inf)

    weights = (ranked - best).div_(scale.to(dtype)).exp_().masked_fill_(ranked < by_count, 0)
    mass = weights.cumsum(2, dtype=torch.float64)
    last = torch.searchsorted(mass, top_p * mass[:, :, -1:]).clamp_(max=vocab - 1)
    by_mass = ranked.gather(2, last).where(top_p < 1, -torch.inf)

    by_ratio = (best + scale * min_p.clamp(0, 1).log()).to(dtype)
    threshold = by_count.maximum(by_mass).maximum(by_ratio)
    return threshold.where((temperature > 0) & best.isfinite(), -torch.inf).squeeze(2)
