"""Per-request sampling settings."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import check
from ..runtime import constant, jit, tl

# Positive temperatures below this are raised to it, so that logit / temperature stays finite in float32.
MIN_TEMPERATURE = 2.0**-64
_MIN_TEMPERATURE = constant(MIN_TEMPERATURE)


class SamplingParams(NamedTuple):
    """The sampling settings of a batch, as tensors [B]. Greedy and sampled requests may share a batch.

    A temperature between 0 and 2^-64 is treated as 2^-64.
    """

    temperature: Tensor  # float64, 0 is greedy
    top_k: Tensor  # int64, 0 is off
    top_p: Tensor  # float64, 1 is off
    min_p: Tensor  # float64, 0 is off
    stream: Tensor  # int64, any 64-bit pattern: the key of the request's noise


def check_params(params: SamplingParams, logits: Tensor) -> None:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be SamplingParams, got {type(params).__name__}")
    for name, field in zip(params._fields, params, strict=True):
        dtype = torch.int64 if name in ("top_k", "stream") else torch.float64
        check(f"params.{name}", field, logits.shape[:1], dtype, logits.device)


@jit
def floor_temperature(temperature: tl.tensor) -> tl.tensor:
    return tl.maximum(temperature, _MIN_TEMPERATURE)
