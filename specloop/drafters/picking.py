"""From a drafter's logits to a tree."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.proposal import Proposal
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Draw
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.vocabulary import DraftVocabulary
from specloop_kernels.drafting import draft_gumbel, top_tokens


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


def draft_noise(
    sequences: Sequences, draw: Draw, nodes: slice, depth: int, vocab_size: int, ids: Tensor | None
) -> Tensor:
    """Gumbel noise for the scores after `nodes`, which lie at `depth`. The top k of the sum are k samples, in order.

    Coupled noise is the very noise that the target will add, which lets `match` accept a sampled draft often. Sampled
    noise is new for each step and node: a rejected position is drafted again, and its old noise is no longer
    independent of the text. `ids` are those of a reduced vocabulary.
    """
    rows, count = len(sequences), nodes.stop - nodes.start
    streams, positions = sequences.params.stream, sequences.lengths + depth
    if draw == "coupled":
        noise = draft_gumbel(streams, positions, vocab_size, ids=ids, backend=sequences.kernels)
    else:
        streams, positions, steps = (
            x[:, None].expand(rows, count).flatten() for x in (streams, positions, sequences.steps)
        )
        purposes = _DRAFT_NOISE + torch.arange(nodes.start, nodes.stop, device=streams.device).repeat(rows)
        noise = draft_gumbel(
            streams, positions, vocab_size, steps=steps, purposes=purposes, ids=ids, backend=sequences.kernels
        )
    return noise.view(rows, -1, noise.shape[1]) * (sequences.params.temperature > 0)[:, None, None]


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
    shape = budget.shape
    d2t, ids = (vocabulary.d2t, vocabulary.ids) if vocabulary else (None, None)
    draw = "greedy" if greedy or not sequences.any_sampled else budget.draw
    levels: list[Tensor] = []

    def expand(tree: DraftTree, nodes: slice, depth: int) -> tuple[Tensor, Tensor]:
        wanted, parents = budget.depth > depth, tree.tokens[:, nodes]
        if not sequences.static and not _any_parent(parents, wanted):
            nothing = parents.new_full((*parents.shape, shape.width), EMPTY)
            return nothing, nothing.float()
        scores = score(Level(tree, nodes, depth, wanted))
        if not scores.is_floating_point():  # such as counts
            scores = scores.float()
        if scores.shape[:-1] != parents.shape:
            scores = scores.expand(*parents.shape, -1)
        if budget.constrain is not None:
            scores = budget.constrain(scores, tree, nodes, d2t)
        if draw != "greedy":
            levels.append(shape_like_target(scores, sequences))
            size = vocabulary.target_size if vocabulary else scores.shape[2]
            scores = levels[-1] + draft_noise(sequences, draw, nodes, depth, size, ids)
        if scores.stride(2) != 1:
            scores = scores.contiguous()
        return top_tokens(
            scores, parents, wanted, width=shape.width, ids=ids, normalise=shape.pruned, backend=sequences.kernels
        )

    tree = shape.grow(sequences, expand)
    if draw != "sampled" or not levels:
        return tree
    return replace(tree, proposal=Proposal(torch.cat(levels, dim=1), drawn="without_replacement", d2t=d2t))


def _any_parent(parents: Tensor, wanted: Tensor) -> bool:
    return any(
        is_wanted and max(row) != EMPTY for row, is_wanted in zip(parents.tolist(), wanted.tolist(), strict=True)
    )
