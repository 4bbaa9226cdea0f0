"""Texts to learn from, and the target's hidden states at them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specloop.errors import SpecloopError
from specloop.target import Target


@dataclass(frozen=True)
class Text:
    """`tokens` [n] int64, and `supervised` [n] bool. Each tap of `stored` has n - 1 rows in its file from `offset`."""

    tokens: Tensor
    supervised: Tensor
    stored: Mapping[int, Path] = field(default_factory=dict)
    offset: int = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def features(self, target: Target, taps: Sequence[int]) -> list[Tensor]:
        """Each tap, [n - 1, H], on the host. The last token has none: the target never reads it."""
        if not self.stored:
            return compute_features(target, self.tokens, taps)
        return [self.mapped(tap).clone() for tap in taps]

    def mapped(self, tap: int) -> Tensor:
        """A stored tap, [n - 1, H], as a view of its file. Its pages stay mapped for as long as it lives."""
        try:
            with safe_open(self.stored[tap], framework="pt") as file:
                return file.get_slice("features")[self.offset : self.offset + len(self) - 1]
        except (OSError, SafetensorError) as error:
            raise SpecloopError(f"cannot read {self.stored[tap]}: {error}") from error


def storage_dtype(target: Target) -> torch.dtype:
    """bf16 halves the disk that fp32 needs, and unlike fp16 holds the outliers of a residual stream."""
    return torch.bfloat16 if target.dtype == torch.float32 else target.dtype


def compute_features(target: Target, tokens: Tensor, taps: Sequence[int]) -> list[Tensor]:
    if not taps:
        return []
    features = target.read(tokens[:-1], taps).features
    assert features is not None
    return list(features[0].to("cpu", storage_dtype(target)).clone().split(list(map(target.feature_size, taps)), dim=1))
