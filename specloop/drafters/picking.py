"""From a drafter's logits to a tree."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import specloop_kernels
from specloop.core.proposal import Proposal
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Draw
from specloop.core.tree import EMPTY, DraftTree

# (the tree so far, the nodes of one level, [B] bool: the rows that need it) -> logits [B, nodes, V]
ScoreLevel = Callable[[DraftTree, slice, Tensor], Tensor]

_DRAFT_NOISE = 1000  # plus the node's index; the verifiers' noise has purposes below it


def shape_like_target(logits: Tensor, sequences: Sequences) -> Tensor:
    """[B, n, V] -> unnormalised log q, under each request's own temperature and truncation."""
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if (thresholds := sequences.thresholds(logits)) is not None:
        scores = scores.masked_fill(scores < thresholds[..., None], -torch.inf)
    temperature = sequences.params.temperature.to(scores.dtype)
    return scores / torch.where(temperature > 0, temperature, 1)[:, None, None]


def draft_noise(scores: Tensor, sequences: Sequences, draw: Draw, nodes: slice, depth: int) -> Tensor:
    """Gumbel noise for the scores after `nodes`, which lie at `depth`. The top k of the sum are k samples, in order.

    Coupled noise is the very noise that the target will add, which lets `match` accept a sampled draft often. Sampled
    noise is new for each step and node: a rejected position is drafted again, and its old noise is no longer
    independent of the text.
    """
    rows, count, vocab_size = scores.shape
    streams, positions = sequences.params.stream, sequences.lengths + depth
    if draw == "coupled":
        noise = specloop_kernels.gumbel_noise(streams, positions, vocab_size, backend=sequences.backend)
    else:
        streams, positions, steps = (
            x[:, None].expand(rows, count).flatten() for x in (streams, positions, sequences.steps)
        )
        purpose = _DRAFT_NOISE + torch.arange(nodes.start, nodes.stop, device=scores.device).repeat(rows)
        noise = specloop_kernels.gumbel_noise(
            streams, positions, vocab_size, steps=steps, purpose=purpose, backend=sequences.backend
        )
    return noise.view(rows, -1, vocab_size) * (sequences.params.temperature > 0)[:, None, None]


def best_tokens(scores: Tensor, count: int) -> Tensor:
    """[B, n, V] -> [B, n, count], best first, padded with -1 where too few tokens are possible."""
    best, tokens = scores.topk(min(count, scores.shape[2]), dim=2)
    return torch.nn.functional.pad(torch.where(best.isfinite(), tokens, EMPTY), (0, count - best.shape[2]), value=EMPTY)


def draft_tree(sequences: Sequences, budget: Budget, draw: Draw, score: ScoreLevel) -> DraftTree:
    """Grow the budget's shape from any model of the next token."""
    draw = draw if sequences.any_sampled else "greedy"
    levels: list[Tensor] = []

    def next_tokens(tree: DraftTree, nodes: slice, count: int) -> Tensor:
        depth = len(budget.shape.paths[nodes.start])
        wanted = budget.depth > depth
        if not sequences.static and not (wanted[:, None] & tree.live[:, nodes]).any():
            return tree.tokens.new_full((len(sequences), nodes.stop - nodes.start, count), EMPTY)
        scores = score(tree, nodes, wanted)
        if budget.constrain is not None:
            scores = budget.constrain(scores, tree, nodes)
        if draw != "greedy":
            levels.append(shape_like_target(scores, sequences))
            scores = levels[-1] + draft_noise(scores, sequences, draw, nodes, depth)
        return torch.where(wanted[:, None, None], best_tokens(scores, count), EMPTY)

    tree = budget.shape.grow(sequences.roots, next_tokens)
    if draw != "sampled" or not levels:
        return tree
    return replace(tree, proposal=Proposal(torch.cat(levels, dim=1), drawn="without_replacement"))
