"""p and q written out in full, for the rules that users write. The built-in rules never form them."""

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.tree import DraftTree


def target_probabilities(logits: Tensor, sequences: Sequences, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """p [B, N, V] after each node, and [B, N] bool: the nodes whose logits allow no token. Those get a uniform p."""
    scores = logits.to(dtype)
    broken = ~scores.amax(2).isfinite()
    if (thresholds := sequences.thresholds(logits)) is not None:
        scores = scores.masked_fill(scores < thresholds[..., None], -torch.inf)
    scores = scores.masked_fill(broken[..., None], 0)
    temperature = sequences.params.temperature.to(dtype)[:, None, None]
    sampled = (scores / torch.where(temperature > 0, temperature, 1)).softmax(2)
    return torch.where(temperature > 0, sampled, _one_hot(scores.argmax(2), logits.shape[2], dtype)), broken


def draft_probabilities(tree: DraftTree, sequences: Sequences, vocab_size: int, dtype: torch.dtype) -> Tensor:
    """q [B, N, V]: what each node's own token was drawn from, given its earlier siblings. One-hot if it was chosen."""
    tokens, nodes = tree.tokens.clamp(min=0), tree.tokens.shape[1]
    certain = _one_hot(tokens, vocab_size, dtype)
    if tree.proposal is None or not tree.proposal.sampled:
        return certain
    logits = tree.proposal.over_target(nodes, vocab_size)
    scores = logits.gather(1, tree.parents.clamp(min=0)[..., None].expand_as(logits)).to(dtype)
    if not tree.proposal.replacement:
        earlier_siblings = (tree.parents[:, :, None] == tree.parents[:, None, :]).tril(-1).to(dtype)
        taken = torch.zeros_like(scores).scatter_add_(2, tokens[:, None].expand(-1, nodes, -1), earlier_siblings)
        scores = scores.masked_fill(taken > 0, -torch.inf)
    drawn = (tree.parents >= 0) & (sequences.params.temperature > 0)[:, None]
    return torch.where(drawn[..., None], scores.softmax(2), certain)


def _one_hot(tokens: Tensor, vocab_size: int, dtype: torch.dtype) -> Tensor:
    return (tokens[..., None] == torch.arange(vocab_size, device=tokens.device)).to(dtype)
