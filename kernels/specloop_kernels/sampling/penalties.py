"""Repetition, presence and frequency penalties along each node's own path."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ancestry import tree_mask_torch
from ..backend import resolve_backend
from ..checks import check, check_logits, check_tree, check_unit_stride
from ..logits import compute_dtype, divide, load_logits, locate_row
from ..runtime import block_size, cdiv, jit, launch, tl


def apply_penalties(
    logits: Tensor,
    history: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    tokens: Tensor,
    parents: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
    *,
    backend: str = "auto",
) -> Tensor:
    """Apply repetition, presence and frequency penalties to each node's logits, counting the draft tokens on its path.

    `logits` [B, N, V] gives new logits in float32 (float64 for float64), which are 0 at empty nodes and for idle
    requests.

    history     [B, C]; its first `lengths[b]` tokens end with the root, and the first `prompt_lengths[b]` are prompt
    repetition  [B] float64, 1 is off: divides the positive and multiplies the negative logits of tokens in the text
    presence    [B] float64, 0 is off: then subtracted once from each token in the output
    frequency   [B] float64, 0 is off: and subtracted once for each time that it occurs there

    A node's text is the history and the draft tokens on its path, its own included. Ids outside [0, V) are ignored.
    """
    check_logits(logits)
    check_tree(tokens, parents, logits)
    batch, device = logits.shape[0], logits.device
    check("history", history, (batch, "C"), device=device)
    check_unit_stride("history", history)
    for name, field in (("lengths", lengths), ("prompt_lengths", prompt_lengths)):
        check(name, field, (batch,), device=device)
    for name, field in (("repetition", repetition), ("presence", presence), ("frequency", frequency)):
        check(name, field, (batch,), torch.float64, device)
    penalties = repetition, presence, frequency
    if resolve_backend(backend, device) != "triton":
        return _penalties_torch(logits, history, lengths, prompt_lengths, tokens, parents, *penalties)

    _, nodes, vocab = logits.shape
    capacity = history.shape[1]
    counts = logits.new_zeros((batch, 2, vocab), dtype=torch.int32)  # in the prompt, and in the output
    block = block_size(logits.device, capacity, gpu=512)
    text = (history, history.stride(0), capacity, lengths.contiguous(), prompt_lengths.contiguous())
    launch(_count_kernel, (batch, cdiv(capacity, block)), *text, counts, vocab, BLOCK=block)

    penalised = logits.new_empty(logits.shape, dtype=compute_dtype(logits))
    block = block_size(logits.device, vocab, gpu=1024)
    small = (tensor.contiguous() for tensor in (tokens, parents, *penalties))
    args = (logits, *logits.stride()[:2], nodes, vocab, penalised, counts, *small)
    launch(_penalise_kernel, (batch * nodes, cdiv(vocab, block)), *args, BLOCK=block)
    return penalised


def _penalties_torch(
    logits: Tensor,
    history: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    tokens: Tensor,
    parents: Tensor,
    *penalties: Tensor,
) -> Tensor:
    vocab = logits.shape[2]
    dtype = compute_dtype(logits)
    repetition, presence, frequency = (penalty.to(dtype)[:, None, None] for penalty in penalties)

    def count(ids: Tensor, counted: Tensor) -> Tensor:
        known = ids.clamp(0, vocab - 1)
        counts = logits.new_zeros((*counted.shape[:2], vocab), dtype=dtype)
        return counts.scatter_add_(2, known[:, None].expand_as(counted), (counted & (ids == known)[:, None]).to(dtype))

    position = torch.arange(history.shape[1], device=logits.device)
    written = position < lengths[:, None, None]
    in_prompt = position < prompt_lengths[:, None, None]
    output = count(tokens[:, 1:], tree_mask_torch(parents)[:, :, 1:]).add_(count(history, written & ~in_prompt))
    present = output.clamp(max=1)
    seen = (present + count(history, written & in_prompt)).bool()

    scores = logits.to(dtype)
    scores = torch.where(scores < 0, scores * repetition, scores / repetition).where(seen, scores)
    scores.sub_(output.mul_(frequency)).sub_(present.mul_(presence))
    return scores.masked_fill_(((tokens < 0) | (tokens[:, :1] < 0))[:, :, None], 0)


@jit
def _count_kernel(
    history: tl.tensor,
    history_stride: tl.tensor,
    capacity: tl.tensor,
    lengths: tl.tensor,
    prompt_lengths: tl.tensor,
    counts: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    written = (position < tl.load(lengths + request)) & (position < capacity)
    token = tl.load(history + request * history_stride + position, mask=written, other=-1)
    part = 2 * request + (position >= tl.load(prompt_lengths + request)).to(tl.int64)
    tl.atomic_add(counts + part * vocab + token, 1, mask=(token >= 0) & (token < vocab), sem="relaxed")


@jit
def _penalise_kernel(
    logits: tl.tensor,
    stride_b: tl.tensor,
    stride_n: tl.tensor,
    nodes: tl.tensor,
    vocab: tl.tensor,
    penalised: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    repetitions: tl.tensor,
    presences: tl.tensor,
    frequencies: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, request, logits = locate_row(logits, stride_b, stride_n, nodes)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = token < vocab
    root = request * nodes
    if (tl.load(tokens + row) < 0) | (tl.load(tokens + root) < 0):
        tl.store(penalised + row * vocab + token, 0.0, mask=inside)
        return

    in_prompt = tl.load(counts + 2 * request * vocab + token, mask=inside)
    in_output = tl.load(counts + (2 * request + 1) * vocab + token, mask=inside)
    node = row - root
    while node > 0:  # the root is in the history already
        in_output += (token == tl.load(tokens + root + node)).to(tl.int32)
        node = tl.minimum(tl.load(parents + root + node), node - 1)  # a malformed tree must not hang the device

    x = load_logits(logits, token, vocab)
    repetition = tl.load(repetitions + request).to(x.dtype)
    x = tl.where(in_prompt + in_output > 0, tl.where(x < 0, x * repetition, divide(x, repetition)), x)
    x -= in_output.to(x.dtype) * tl.load(frequencies + request).to(x.dtype)
    x -= (in_output > 0).to(x.dtype) * tl.load(presences + request).to(x.dtype)
    tl.store(penalised + row * vocab + token, x, mask=inside)
