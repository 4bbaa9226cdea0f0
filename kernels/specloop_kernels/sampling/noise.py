"""Counter-based sampling noise: a pure function of (stream, token, position, step, purpose).

The generator is Philox4x32-10 (Salmon et al., 2011). Its key is the stream, low half first; its counter is
(token // 4, position, step, purpose), each modulo 2^32; a token takes output word token % 4.

purpose      the draw                                                                     step
0            plain sampling and matching                                                  0
1            a rejection rule's uniform: word 0 of the counter (node, position, step, 1)  the request's
2            a rejection rule's bonus token, from the residual                            the request's
1000 + node  a drafter's samples                                                          the request's

The noise is float32, also for float64 logits, and lies in [-2.82, 22.88]. The words and uniforms are the same on every
back end, but the logarithms differ by about 1e-6.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check
from ..runtime import block_size, cdiv, constant, jit, launch, tl

# Purposes keep the uses of one stream independent. Plain sampling and matching have 0, and drafters 1000 to 1999.
ACCEPT_NOISE, RESIDUAL_NOISE = 1, 2

# An upper bound on the noise. The largest, 33 log(2), comes from the word 0.
MAX_GUMBEL = constant(22.88)

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW_32 = 0xFFFFFFFF


def gumbel_noise(
    streams: Tensor,
    positions: Tensor,
    vocab_size: int,
    *,
    steps: Tensor | None = None,
    purpose: int | Tensor = 0,
    backend: str = "auto",
) -> Tensor:
    """The standard Gumbel noise that sampling adds to the logits.

    `streams`, `positions` and `steps` are [R]. The noise is float32 [R, V], and always finite.

    `purpose` is one number for all rows (an int or a 0-d tensor) or [R]. `choose_tokens` and `verify_match` use step 0
    and purpose 0. A token's noise does not depend on `vocab_size`.
    """
    check("streams", streams, "R")
    if steps is None:
        steps = torch.zeros_like(streams)
    if isinstance(purpose, int):
        purpose = torch.full_like(streams, purpose)
    elif isinstance(purpose, Tensor) and purpose.ndim == 0:
        purpose = purpose.expand_as(streams)
    for name, field in (("positions", positions), ("steps", steps), ("purpose", purpose)):
        check(name, field, streams.shape, device=streams.device)
    if vocab_size < 1:
        raise ValueError(f"vocab_size must be at least 1, got {vocab_size}")
    if resolve_backend(backend, streams.device) != "triton":
        return noise_torch(streams, positions, steps, purpose, vocab_size)
    noise = streams.new_empty((len(streams), vocab_size), dtype=torch.float32)
    block = block_size(streams.device, vocab_size, gpu=1024)
    keys = (field.contiguous() for field in (streams, positions, steps, purpose))
    launch(_noise_kernel, (len(streams), cdiv(vocab_size, block)), noise, *keys, vocab_size, BLOCK=block)
    return noise


def philox_torch(stream: Tensor, c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> list[Tensor]:
    """The four output words of a counter, as int64 in [0, 2^32). The arguments broadcast."""
    rounds = torch.arange(_ROUNDS, device=stream.device)
    keys0 = (stream[..., None] + rounds * _KEY_STEPS[0]).unbind(-1)
    keys1 = ((stream[..., None] >> 32) + rounds * _KEY_STEPS[1]).unbind(-1)
    # Only c0 is as long as the vocabulary at first: the other words stay small until a round mixes it into them.
    c1, c2, c3, _ = torch.broadcast_tensors(c1, c2 & _LOW_32, c3, stream)
    c0 = c0 & _LOW_32
    # An op with a 0-d tensor is quicker than with an int, which it would wrap each time.
    multiplier0, multiplier1, half, low = (stream.new_full((), value) for value in (*_MULTIPLIERS, 32, _LOW_32))
    # A 32 x 32-bit product wraps in int64 but keeps its bits. Only the multiplied words need clean upper halves.
    for key0, key1 in zip(keys0, keys1, strict=True):
        product0, product1 = c0 * multiplier0, c2 * multiplier1
        c0 = ((product1 >> half) ^ c1).bitwise_xor_(key0).bitwise_and_(low)
        c2 = ((product0 >> half) ^ c3).bitwise_xor_(key1).bitwise_and_(low)
        c1, c3 = product1, product0
    return [c0, c1.bitwise_and_(_LOW_32), c2, c3.bitwise_and_(_LOW_32)]


def uniform_torch(word: Tensor) -> Tensor:
    """32 random bits -> float32 strictly inside (0, 1), spaced 2^-32 near 0."""
    return word.float().add_(0.5).mul_(2**-32).clamp_(max=1 - 2**-24)


def gumbel_torch(word: Tensor) -> Tensor:
    """32 random bits -> -log(-log(1 - u)). Large noise, which wins an argmax, comes from small u, where u is finest."""
    return uniform_torch(word).neg_().log1p_().neg_().log_().neg_()


def noise_torch(streams: Tensor, positions: Tensor, steps: Tensor, purposes: Tensor, vocab: int) -> Tensor:
    """Four tensors that broadcast to [...] -> Gumbel noise, float32 [..., V]."""
    groups = torch.arange(cdiv(vocab, 4), device=streams.device)
    words = philox_torch(streams[..., None], groups, positions[..., None], steps[..., None], purposes[..., None])
    return gumbel_torch(torch.stack(words, dim=-1).flatten(-2)[..., :vocab])


@jit
def philox(
    stream: tl.tensor, group: tl.tensor, position: tl.tensor, step: tl.tensor, purpose: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The four uint32 output words of each counter, in the shape of `group`."""
    c0 = group.to(tl.uint32)
    c1 = tl.broadcast_to(tl.cast(position, tl.uint32), c0.shape)
    c2 = tl.broadcast_to(tl.cast(step, tl.uint32), c0.shape)
    c3 = tl.broadcast_to(tl.cast(purpose, tl.uint32), c0.shape)
    return tl.philox(stream, c0, c1, c2, c3, 10)


@jit
def token_words(
    stream: tl.tensor, position: tl.tensor, step: tl.tensor, purpose: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """32 random bits for each of the BLOCK tokens from `first`, which is a multiple of 4."""
    w0, w1, w2, w3 = philox(stream, first // 4 + tl.arange(0, BLOCK // 4), position, step, purpose)
    return tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))


@jit
def uniform(word: tl.tensor) -> tl.tensor:
    """32 random bits -> float32 strictly inside (0, 1), spaced 2^-32 near 0."""
    return tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@jit
def gumbel(word: tl.tensor) -> tl.tensor:
    """32 random bits -> -log(-log(1 - u)), float32."""
    u = uniform(word)
    # The interpreter has no log1p. Kahan's form cancels the rounding of 1 - u.
    rest = 1 - u
    return -tl.log(tl.where(rest == 1, u, tl.log(rest) * (u / (rest - 1))))


@jit
def gumbel_ceiling(word: tl.tensor) -> tl.tensor:
    """At least `gumbel(word)`, with no logarithm, and within 0.07 of it where the noise is large.

    The noise is below -log(u), and a float's bits, read as a fixed-point number, are at most its log2 plus 127.
    """
    log2 = uniform(word).to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127
    return 1e-3 - 0.6931471805599453 * log2  # the margin covers the rounding of both


@jit
def _noise_kernel(
    noise: tl.tensor,
    streams: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    purposes: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    stream, position = tl.load(streams + row), tl.load(positions + row)
    words = token_words(stream, position, tl.load(steps + row), tl.load(purposes + row), first, BLOCK)
    token = first + tl.arange(0, BLOCK)
    tl.store(noise + row * vocab + token, gumbel(words), mask=token < vocab)
