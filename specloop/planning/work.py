"""What each step of each request asks of the target and of the drafter, from a replay."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Expand, StaticTree, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.drafters import Drafter
from specloop.drafters.base import WrappedDrafter
from specloop.engine import Engine, Output
from specloop.errors import SpecloopError
from specloop.evaluation.rollout import Rollout
from specloop.evaluation.rounds import in_input_order


class Step(NamedTuple):
    context: int  # the tokens before it
    nodes: int = 1  # the live ones, with the root
    width: int = 1  # of the drafter's tensors, empty slots included
    levels: int = 0  # that the drafter scored
    expanded: int = 0  # the nodes that it gave children


class Work(NamedTuple):
    """One request."""

    output: Output
    steps: list[Step]

    def plain(self) -> "Work":
        first = len(self.output.prompt_ids) + 1
        return Work(self.output, [Step(first + index) for index in range(len(self.output.token_ids) - 1)])


def full_growth(shape: TreeShape) -> tuple[int, int]:
    """The levels and expanded nodes of a tree that never stops early."""
    if isinstance(shape, StaticTree):
        return shape.depth, sum(len(path) < shape.depth for path in shape.paths)
    return shape.depth, shape.scratch_nodes


def drafter_of(engine: Engine) -> Drafter:
    if engine.drafter is None:
        raise SpecloopError("with drafter=none there is nothing to plan; choose a drafter")
    return engine.drafter


class _Counted(WrappedDrafter):
    """`drafts` has the width, levels and expanded nodes of each draft, by the request's stream and length."""

    def __init__(self, inner: Drafter) -> None:
        super().__init__(inner)
        self._shapes: dict[int, tuple[TreeShape, list[Tensor]]] = {}
        self.drafts, self.on_host = dict[tuple[int, int], tuple[int, ...]](), True

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        if id(budget.shape) not in self._shapes:
            self._shapes[id(budget.shape)] = _counting(budget.shape)
        shape, grown = self._shapes[id(budget.shape)]
        grown.clear()
        tree = super().propose(sequences, replace(budget, shape=shape))
        growth = [full_growth(shape)] * len(sequences)  # for a drafter that does not go level by level
        if grown:
            growth = [(sum(map(bool, counts)), sum(counts)) for counts in torch.stack(grown, dim=1).tolist()]
        places = list(zip(sequences.params.stream.tolist(), sequences.lengths.tolist(), strict=True))
        for row in sequences.active.nonzero()[:, 0].tolist():
            self.drafts[places[row]] = tree.tokens.shape[1], *growth[row]
        return tree


def replay_work(engine: Engine, rollout: Rollout) -> list[Work]:
    """In the order in which a live evaluation asks, and without the repeats that it leaves out."""
    counted = _Counted(drafter_of(engine))
    turns, drafts = in_input_order(rollout.rounds(engine.variant(drafter=counted))), counted.drafts
    answers = {(turn.prompt_index, turn.number): turn.output for turn in turns if not turn.repeat}
    works = []
    for place, request in rollout.questions:
        if place not in answers:
            continue
        output, steps, length = answers[place], [], len(request.prompt_ids) + 1
        for emitted, proposed in zip(output.emitted_per_step, output.proposed_per_step, strict=True):
            steps.append(Step(length, 1 + proposed, *drafts.get((request.stream, length), ())))
            length += emitted
        works.append(Work(output, steps))
    return works


def _counting(shape: TreeShape) -> tuple[TreeShape, list[Tensor]]:
    """The same shape, and a list that gains, for each level it grows, the nodes of each row that got children."""
    grown: list[Tensor] = []

    class Counting(type(shape)):  # type: ignore[misc]  # drafters go by a shape's type
        def grow(self, sequences: Sequences, expand: Expand) -> DraftTree:
            def counted(tree: DraftTree, nodes: slice, depth: int) -> tuple[Tensor, Tensor]:
                children, scores = expand(tree, nodes, depth)
                grown.append((children[..., 0] != EMPTY).sum(1))
                return children, scores

            return shape.grow(sequences, counted)

    twin = copy.copy(shape)
    twin.__class__ = Counting
    return twin, grown
