"""Repetition, presence and frequency penalties along each node's own path."""

import torch
from torch import Tensor

from .ancestry import lineage_torch
from .backend import resolve_backend
from .checks import check, check_logits, check_tree, check_unit_stride
from .sampling import compute_dtype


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
    """logits [B, N, V] -> new penalised logits, float32 (float64 for float64), 0 at empty slots and idle requests.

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
    resolve_backend(backend, device)
    return _penalties_torch(logits, history, lengths, prompt_lengths, tokens, parents, repetition, presence, frequency)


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

    def tally(ids: Tensor, counted: Tensor) -> Tensor:
        known = ids.clamp(0, vocab - 1)
        counts = logits.new_zeros((*counted.shape[:2], vocab), dtype=dtype)
        return counts.scatter_add_(2, known[:, None].expand_as(counted), (counted & (ids == known)[:, None]).to(dtype))

    position = torch.arange(history.shape[1], device=logits.device)
    written = position < lengths[:, None, None]
    in_prompt = position < prompt_lengths[:, None, None]
    output = tally(tokens[:, 1:], lineage_torch(parents)[:, :, 1:]).add_(tally(history, written & ~in_prompt))
    present = output.clamp(max=1)
    seen = (present + tally(history, written & in_prompt)).bool()

    scores = logits.to(dtype)
    scores = torch.where(scores < 0, scores * repetition, scores / repetition).where(seen, scores)
    scores.sub_(output.mul_(frequency)).sub_(present.mul_(presence))
    return scores.masked_fill_(((tokens < 0) | (tokens[:, :1] < 0))[:, :, None], 0)
