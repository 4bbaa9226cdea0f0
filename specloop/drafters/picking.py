"""From a drafter's logits to a tree."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.proposal import DrawnProposal
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Draw
from specloop.core.tree import EMPTY, DraftTree, child_keys
from specloop.core.vocabulary import DraftVocabulary
from specloop.errors import SpecloopError
from specloop_kernels.drafting.levels import draft_gumbel, top_tokens


class Level(NamedTuple):
    """One level of a growing draft tree: the nodes whose next-token logits the drafter must compute.

    tree    the tree so far. The level's nodes come last.
    nodes   the slice of the level's nodes.
    depth   the level's depth; 0 is the root.
    wanted  [B] bool: the rows that need logits.
    """

    tree: DraftTree
    nodes: slice
    depth: int
    wanted: Tensor


class Scores(NamedTuple):
    """A drafter's next-token scores for the n nodes of a `Level`.

    A tensor may have 1 in place of n, if all nodes share its values.

    logits      [B, n, V], or with `ids` [B, n, K].
    ids         [B, n, K] int64: the target's ids of K distinct candidates, padded with -1. No other token is drafted.
    confidence  [B, n]: the chance that a node's first child is accepted. By default, its draft probability.
    states      [B, n, H], for a stop rule.
    """

    logits: Tensor
    ids: Tensor | None = None
    confidence: Tensor | None = None
    states: Tensor | None = None


# (logits [B, n, V or K], states [B, n, H] or None) -> [B, n] or [B] bool: the nodes or rows that get no children
StopRule = Callable[[Tensor, Tensor | None], Tensor]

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
        noise = draft_gumbel(streams, positions, vocab_size, ids=ids, backend=sequences.backend)
    else:
        streams, positions, steps = (
            x[:, None].expand(rows, count).flatten() for x in (streams, positions, sequences.steps)
        )
        purposes = _DRAFT_NOISE + torch.arange(nodes.start, nodes.stop, device=streams.device).repeat(rows)
        noise = draft_gumbel(
            streams, positions, vocab_size, steps=steps, purposes=purposes, ids=ids, backend=sequences.backend
        )
    return noise.view(rows, -1, noise.shape[1]) * (sequences.params.temperature > 0)[:, None, None]


def draft_tree(
    sequences: Sequences,
    budget: Budget,
    score: Callable[[Level], Tensor | Scores],
    *,
    greedy: bool = False,
    vocabulary: DraftVocabulary | None = None,
    stop: StopRule | None = None,
) -> DraftTree:
    """Grow a draft tree of the budget's shape from `score`, a function that gives next-token logits.

    Tokens are drawn in the way that suits the verifier.

    `score` gives logits [B, nodes, V], or [B, 1, V] for all nodes alike; over `vocabulary` if there is one. Or it gives
    `Scores`, which may be of a few candidates. `stop(logits, states)` is true for the nodes [B, nodes] or rows [B]
    that get no children. It runs before they are drawn, so it biases no verifier.
    """
    shape = budget.shape
    draw = "greedy" if greedy or not sequences.any_sampled else budget.draw
    levels: list[Tensor] = []
    rated, reduced = _Confidences(), vocabulary
    rooms = None if sequences.static else budget.depth.tolist()
    wanted_rows: dict[object, Tensor] = {}  # most levels want the same rows, so they share a tensor

    def wanted_at(depth: int) -> Tensor:
        key = depth if rooms is None else tuple(room > depth for room in rooms)
        if key not in wanted_rows:
            wanted_rows[key] = budget.depth > depth
        return wanted_rows[key]

    def expand(tree: DraftTree, nodes: slice, depth: int) -> tuple[Tensor, Tensor]:
        nonlocal reduced
        wanted, parents = wanted_at(depth), tree.tokens[:, nodes]
        if budget.floor is not None:
            keys = tree.path_keys(depth)[:, nodes]
            survival = rated.look_up(keys)[..., 1] if depth else torch.ones_like(keys, dtype=torch.float32)
            parents = parents.where(survival >= budget.floor, EMPTY)
        if rooms is not None and not _any_parent(parents, rooms, depth):
            nothing = parents.new_full((*parents.shape, shape.width), EMPTY)
            return nothing, torch.full_like(nothing, -torch.inf, dtype=torch.float32)
        found = score(Level(tree, nodes, depth, wanted))
        scores, candidates, confidence, states = found if isinstance(found, Scores) else Scores(found)
        if not scores.is_floating_point():  # such as counts
            scores = scores.float()
        if candidates is not None:
            reduced, scores = None, scores.masked_fill(candidates == EMPTY, -torch.inf)
            candidates = candidates.expand_as(scores)
        if budget.listen is not None:
            ids = candidates if reduced is None else reduced.ids.expand_as(scores)
            budget.listen(tree, nodes, scores.clone() if ids is None else _dense(scores, ids, sequences.vocab_size))
        if stop is not None:
            parents = parents.masked_fill(_stopped(stop, scores, states, parents), EMPTY)
        if candidates is not None and (draw != "greedy" or budget.constrain is not None):
            scores, candidates = _dense(scores, candidates, sequences.vocab_size), None
        if scores.shape[:-1] != parents.shape:
            alike = scores.shape[:-1] == (len(parents), 1) and draw == "greedy" and budget.constrain is None
            scores = scores if alike else scores.expand(*parents.shape, -1)
        if budget.constrain is not None:
            scores = budget.constrain(scores, tree, nodes, reduced.d2t if reduced else None)
        if draw != "greedy":
            levels.append(shape_like_target(scores, sequences))
            size, ids = (reduced.target_size, reduced.ids) if reduced else (scores.shape[2], None)
            scores = levels[-1] + draft_noise(sequences, draw, nodes, depth, size, ids)
        children, values = best(scores, parents, wanted, candidates)
        if budget.floor is not None:
            # Under a rejection rule, a sample's own probability must not decide whether it is verified.
            ranked = best(levels[-1], parents, wanted, None)[1] if draw == "sampled" else values
            rated.add(child_keys(keys[..., None], children), ranked.exp(), confidence, survival)
        return children, values

    def best(scores: Tensor, parents: Tensor, wanted: Tensor, candidates: Tensor | None) -> tuple[Tensor, Tensor]:
        shared = scores.shape[1] < parents.shape[1]  # then ranked once for all
        children, values = top_tokens(
            scores if scores.stride(2) == 1 else scores.contiguous(),
            parents.amax(1, keepdim=True) if shared else parents,
            wanted,
            width=shape.width,
            ids=reduced.ids if reduced else None,
            normalise=shape.pruned or budget.floor is not None,
            backend=sequences.backend,
        )
        if candidates is not None:
            children = candidates.gather(2, children.clamp(min=0)).where(children != EMPTY, EMPTY)
        if shared:
            live = (parents != EMPTY)[..., None]
            children, values = children.where(live, EMPTY), values.where(live, -torch.inf)
        return children, values

    tree = shape.grow(sequences, expand)
    if rated.keys:
        tree = replace(tree, confidence=rated.look_up(tree.path_keys(shape.depth))[..., 0])
    if draw != "sampled" or not levels:
        return tree
    d2t = reduced.d2t if reduced else None
    proposal = DrawnProposal.of(levels, tree.tokens, tree.parents, d2t=d2t, static=sequences.static)
    return replace(tree, proposal=proposal)


class _Confidences:
    """The confidence of every offered child, by its path, since a shape may keep any of them in any order."""

    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def add(self, keys: Tensor, probabilities: Tensor, first: Tensor | None, survival: Tensor) -> None:
        """[B, n, width] twice; then the confidence in the first child, and the parents' survival, [B, n]."""
        own = probabilities.float()
        if first is not None:  # the others share what it leaves, and none comes before an elder sibling
            first, likeliest = first[..., None].float(), own[..., :1]
            others = own[..., 1:] * (1 - first) / (1 - likeliest).clamp(min=1e-6)
            own = torch.cat([first.expand_as(likeliest), others.minimum(first)], dim=2)
        self.keys.append(keys.flatten(1))
        self._values.append(torch.stack([own, own * survival[..., None]], dim=-1).flatten(1, 2).nan_to_num(0))

    def look_up(self, keys: Tensor) -> Tensor:
        """[B, N] -> each node's confidence and survival, [B, N, 2]. An unknown node gets 0."""
        if not self.keys:
            return keys.new_zeros(*keys.shape, 2, dtype=torch.float32)
        known, places = (keys[:, :, None] == torch.cat(self.keys, dim=1)[:, None]).max(2)
        return torch.cat(self._values, dim=1).take_along_dim(places[..., None], dim=1) * known[..., None]


def _stopped(stop: StopRule, logits: Tensor, states: Tensor | None, parents: Tensor) -> Tensor:
    found = stop(logits, states)
    shapes = (parents.shape[:1], (len(parents), 1), parents.shape)
    if not isinstance(found, Tensor) or found.dtype != torch.bool or found.shape not in shapes:
        got = f"{found.dtype} of {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise SpecloopError(
            f"a stop rule returns a bool tensor of {list(parents.shape)} or [{len(parents)}], got {got}"
        )
    return found.view(len(parents), -1)


def _dense(logits: Tensor, ids: Tensor, size: int) -> Tensor:
    padded = logits.new_full((*logits.shape[:2], size + 1), -torch.inf)
    return padded.scatter_(2, ids.where(ids != EMPTY, size), logits)[..., :size].contiguous()


def _any_parent(parents: Tensor, rooms: list[int], depth: int) -> bool:
    return any(room > depth and max(row) != EMPTY for row, room in zip(parents.tolist(), rooms, strict=True))
