"""Weights in GGUF's integer blocks, and the torch twin of the native matmul over them.

The native matmul reads the stored codes unchanged. It rounds each token's activations to int8 by that token's own
scales, and multiplies with VNNI, AVX2, NEON's dot product or generic vectors.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ..checks import check
from ..runtime import cdiv
from .library import call

BLOCK = 32  # the inputs that share a scale, in the weights and in the activations


class BlockSize(NamedTuple):
    inputs: int
    bytes: int


# Both are in the order of vectors.h.
TYPES = (torch.float32, torch.bfloat16, torch.float16)
BLOCK_TYPES = {
    "q8_0": BlockSize(32, 34),
    "q4_0": BlockSize(32, 18),
    "q4_1": BlockSize(32, 20),
    "q5_0": BlockSize(32, 22),
    "q5_1": BlockSize(32, 24),
    "q4_k": BlockSize(256, 144),
    "q5_k": BlockSize(256, 176),
    "q6_k": BlockSize(256, 210),
}
ROUNDED_TYPES = ("q8_0", "q4_0")  # those that `Blocks.round` makes


@dataclass(frozen=True)
class Blocks:
    """A matrix as a GGUF file stores it. `data` is uint8 [outputs, bytes]: each row's blocks of `type`, in turn."""

    data: Tensor
    type: str
    inputs: int

    def __post_init__(self) -> None:
        if self.type not in BLOCK_TYPES:
            raise ValueError(f"unknown block type {self.type!r}: choose one of {', '.join(BLOCK_TYPES)}")
        check("data", self.data, "NK", torch.uint8, torch.device("cpu"))
        if self.data.shape[1] != (size := _row_bytes(self.type, self.inputs)):
            raise ValueError(f"{self.inputs} inputs in {self.type} take {size} bytes, got {self.data.shape[1]}")

    @classmethod
    def round(cls, weight: Tensor, type: str) -> Self:
        """Round `weight` [outputs, inputs] as llama.cpp does. Zeros fill the last block of a row."""
        if type not in ROUNDED_TYPES:
            raise ValueError(f"weights cannot be rounded to {type!r}: choose one of {', '.join(ROUNDED_TYPES)}")
        check("weight", weight, "NK", TYPES, torch.device("cpu"))
        outputs, inputs = weight.shape
        blocks = cls(weight.new_empty((outputs, _row_bytes(type, inputs)), dtype=torch.uint8), type, inputs)
        source = weight.contiguous(), TYPES.index(weight.dtype), outputs, inputs
        call("round_to_blocks", *source, blocks.data, blocks.type_code, torch.get_num_threads())
        return blocks

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.inputs

    @property
    def type_code(self) -> int:
        return len(TYPES) + list(BLOCK_TYPES).index(self.type)


def _row_bytes(type: str, inputs: int) -> int:
    size = BLOCK_TYPES[type]
    return cdiv(inputs, size.inputs) * size.bytes


def round_activations(x: Tensor) -> Tensor:
    """fp32 [..., inputs] as the integer matmul sees it: int8 in blocks of 32. NaN or an infinity spoils its block."""
    inputs = x.shape[-1]
    blocks = nn.functional.pad(x.float(), (0, -inputs % BLOCK)).unflatten(-1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    inverse = torch.where(largest > 2**-100, torch.full_like(largest, 127) / largest, 0)
    scale = torch.where(largest.isfinite(), largest / 127, torch.nan)
    return ((blocks * inverse).round() * scale).flatten(-2)[..., :inputs]


def integer_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The twin of a native matmul over integer blocks. `weight` [outputs, inputs] holds the blocks' values."""
    return nn.functional.linear(round_activations(x).to(weight.dtype), weight, bias)
