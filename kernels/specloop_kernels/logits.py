"""How logits are read: bf16, fp16 and fp32 are computed in float32, and float64 in float64."""

from __future__ import annotations

import torch
from torch import Tensor

from .runtime import jit, tl


def compute_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


@jit
def locate_row(
    logits: tl.tensor, stride_b: tl.tensor, stride_n: tl.tensor, nodes: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a grid whose first axis is B * N: this program's flat row, its request and the address of its logits."""
    row = tl.program_id(0).to(tl.int64)  # offsets pass 2^31
    request = row // nodes
    return row, request, logits + request * stride_b + (row % nodes) * stride_n


@jit
def load_logits(logits: tl.tensor, token: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """A block of one row in the compute dtype, -inf past the vocabulary."""
    x = tl.load(logits + token, mask=token < vocab)
    if x.dtype == tl.bfloat16:  # by hand, because the interpreter's conversion is slow and inexact for subnormals
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return tl.where(token < vocab, x, float("-inf"))


@jit
def nan_to_inf(x: tl.tensor) -> tl.tensor:
    """Maxima over NaN depend on the order of reduction. After this, a row is valid iff its maximum is finite."""
    return tl.where(x == x, x, float("inf"))


@jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded, as in torch. On a GPU, `/` is approximate in float32."""
    return x / y if x.dtype == tl.float64 else tl.div_rn(x, y)


@jit
def row_max(logits: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's largest logit and its lowest token. The row is valid iff that logit is finite."""
    best, winner = nan_to_inf(load_logits(logits, tl.full((), 0, tl.int32), vocab)), 0
    first = 0
    while first < vocab:
        x = nan_to_inf(load_logits(logits, first + tl.arange(0, BLOCK), vocab))
        best, winner = keep_best(best, winner, x, first)
        first += BLOCK
    return best, winner


@jit
def first_max(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest score and its lowest index."""
    return tl.max(scores, 0, return_indices=True, return_indices_tie_break_left=True)


@jit
def keep_best(best: tl.tensor, winner: tl.tensor, scores: tl.tensor, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A running argmax after one more block, which starts at token `first`. A tie stays with the lower token."""
    top, offset = first_max(scores)
    return tl.maximum(best, top), tl.where(top > best, first + offset, winner)
