"""What each step of each request asks of the target and of the drafter, from a replay."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, Expand, StaticTree, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.drafters import Drafter
from specloop.engine import Engine, Output
from specloop.errors import SpecloopError
from specloop.evaluation.rollout import Rollout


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


@contextmanager
def patched(part: object, **members: object) -> Iterator[None]:
    """A proxy would hide the part's type, by which a replay decides what it may assume."""
    own = {name: vars(part)[name] for name in members if name in vars(part)}
    vars(part).update(members)
    try:
        yield
    finally:
        for name in members:
            del vars(part)[name]
        vars(part).update(own)


def replay_work(engine: Engine, rollout: Rollout) -> list[Work]:
    """In the order in which a live evaluation asks."""
    drafter, drafts = drafter_of(engine), dict[tuple[int, int], tuple[int, ...]]()
    propose = drafter.propose

    def counted(sequences: Sequences, budget: Budget) -> DraftTree:
        shape, grown = _counting(budget.shape)
        tree = propose(sequences, replace(budget, shape=shape))
        growth = [full_growth(shape)] * len(sequences)  # for a drafter that does not go level by level
        if grown:
            growth = [(sum(map(bool, counts)), sum(counts)) for counts in torch.stack(grown, dim=1).tolist()]
        places = list(zip(sequences.params.stream.tolist(), sequences.lengths.tolist(), strict=True))
        for row in sequences.active.nonzero()[:, 0].tolist():
            drafts[places[row]] = tree.tokens.shape[1], *growth[row]
        return tree

    with patched(drafter, propose=counted, on_host=True):
        outputs = rollout.replay(engine)

    answers = dict(zip(sorted(question.place for question in rollout._questions), outputs, strict=True))
    works = []
    for place, request in rollout._questions:
        output, steps, length = answers[place], [], len(request.prompt_ids) + 1
        for emitted, proposed in zip(output.emitted_per_step, output.proposed_per_step, strict=True):
            steps.append(Step(length, 1 + proposed, *drafts.get((request.stream, length), ())))
            length += emitted
        works.append(Work(output, steps))
    return works


def _counting(shape: TreeShape) -> tuple[TreeShape, list[Tensor]]:
    """The same shape, and a list that gains, for each level it grows, the nodes of each row that got children."""
    grown: list[Tensor] = []

    def grow(sequences: Sequences, expand: Expand) -> DraftTree:
        def counted(tree: DraftTree, nodes: slice, depth: int) -> tuple[Tensor, Tensor]:
            children, scores = expand(tree, nodes, depth)
            grown.append((children[..., 0] != EMPTY).sum(1))
            return children, scores

        return shape.grow(sequences, counted)

    twin = copy.copy(shape)
    vars(twin)["grow"] = grow
    return twin, grown
