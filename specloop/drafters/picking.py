"""From a drafter's logits to a tree."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import specloop_kernels
from specloop.core.proposal import Proposal
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Draw
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.vocabulary import DraftVocabulary


class Level(NamedTuple):
    """The nodes whose next-token logits a drafter is asked for.

    tree    the tree so far, which ends with them.
    nodes   their indices.
    depth   their depth; 0 is the root alone.
    wanted  [B] bool: the rows that need them.
    """

    tree: DraftTree
    nodes: slice
    depth: int
    wanted: Tensor


_DRAFT_NOISE = 1000  # plus the node's index; the verifiers' noise has purposes below it


def shape_like_target(logits: Tensor, sequences: Sequences) -> Tensor:
    """[B, n, V] -> unnormalised log q, under each request's own temperature and truncation."""
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if (thresholds := sequences.thresholds(logits)) is not None:
        scores = scores.masked_fill(scores < thresholds[..., None], -torch.inf)
    temperature = sequences.params.temperature.to(scores.dtype)
    return scores / torch.where(temperature > 0, temperature, 1)[:, None, None]


def draft_noise(sequences: Sequences, draw: Draw, nodes: slice, depth: int, vocab_size: int) -> Tensor:
    """Gumbel noise for the scores after `nodes`, which lie at `depth`. The top k of the sum are k samples, in order.

    Coupled noise is the very noise that the target will add, which lets `match` accept a sampled draft often. Sampled
    noise is new for each step and node: a rejected position is drafted again, and its old noise is no longer
    independent of the text.
    """
    rows, count = len(sequences), nodes.stop - nodes.start
    streams, positions = sequences.params.stream, sequences.lengths + depth
    if draw == "coupled":
        noise = specloop_kernels.gumbel_noise(streams, positions, vocab_size, backend=sequences.backend)
    else:
        streams, positions, steps = (
            x[:, None].expand(rows, count).flatten() for x in (streams, positions, sequences.steps)
        )
        purpose = _DRAFT_NOISE + torch.arange(nodes.start, nodes.stop, device=streams.device).repeat(rows)
        noise = specloop_kernels.gumbel_noise(
            streams, positions, vocab_size, steps=steps, purpose=purpose, backend=sequences.backend
        )
    return noise.view(rows, -1, vocab_size) * (sequences.params.temperature > 0)[:, None, None]


def draft_tree(
    sequences: Sequences,
    budget: Budget,
    score: Callable[[Level], Tensor],
    *,
    greedy: bool = False,
    vocabulary: DraftVocabulary | None = None,
) -> DraftTree:
    """Grow the budget's shape from any model of the next token, drawing in the way that suits the verifier.

    `score` gives logits [B, nodes, V], or [B, 1, V] for all nodes alike; over `vocabulary` if there is one.
    """
    shape, d2t = budget.shape, vocabulary.d2t if vocabulary else None
    draw = "greedy" if greedy or not sequences.any_sampled else budget.draw
    levels: list[Tensor] = []

    def expand(tree: DraftTree, nodes: slice, depth: int) -> tuple[Tensor, Tensor]:
        wanted = budget.depth > depth
        parents = wanted[:, None] & tree.live[:, nodes]
        if not sequences.static and not parents.any():
            nothing = tree.tokens.new_full((*parents.shape, shape.width), EMPTY)
            return nothing, nothing.float()
        scores = score(Level(tree, nodes, depth, wanted)).expand(*parents.shape, -1)
        if budget.constrain is not None:
            scores = budget.constrain(scores, tree, nodes, d2t)
        if draw != "greedy":
            levels.append(shape_like_target(scores, sequences))
            size = vocabulary.target_size if vocabulary else scores.shape[2]
            noise = draft_noise(sequences, draw, nodes, depth, size)
            scores = levels[-1] + (noise.index_select(2, vocabulary.ids) if vocabulary else noise)
        best, tokens = scores.topk(min(shape.width, scores.shape[2]), dim=2)
        if shape.pruned:
            best = scores.log_softmax(2, dtype=torch.promote_types(scores.dtype, torch.float32)).gather(2, tokens)
        tokens = vocabulary.ids[tokens] if vocabulary else tokens
        tokens = torch.where(parents[..., None] & best.isfinite(), tokens, EMPTY)
        missing = (0, shape.width - best.shape[2])
        return pad(tokens, missing, value=EMPTY), pad(best, missing)

    tree = shape.grow(sequences, expand)
    if draw != "sampled" or not levels:
        return tree
    return replace(tree, proposal=Proposal(torch.cat(levels, dim=1), drawn="without_replacement", d2t=d2t))
