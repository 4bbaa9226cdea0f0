"""Predicting speed: simulate continuous batching over a replay's steps, and apply a cost model."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from specloop.core.shapes import TreeShape
from specloop.evaluation.schedule import REQUESTS_PER_SLOT
from specloop.planning.costs import CostModel
from specloop.planning.work import Step, Work, full_growth


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The predicted speed of one tree at one batch size.

    The acceptance length is replayed. The speeds count prefill, as those of results.json do.
    """

    tree: TreeShape
    batch_size: int
    acceptance_length: float
    predicted_speedup: float
    predicted_tokens_per_second: float
    predicted_baseline_tokens_per_second: float

    @property
    def pays(self) -> bool:
        """Whether the tree is predicted to beat plain decoding."""
        return self.predicted_speedup > 1


def price(costs: CostModel, works: Sequence[Work], shape: TreeShape, batch_size: int) -> Prediction:
    """As a live evaluation would decode them: in rounds of a few requests a slot. Too few are repeated to fill one."""
    size = 1 if batch_size == 1 else REQUESTS_PER_SLOT * batch_size
    asked = list(islice(cycle(works), max(len(works), size)))
    rounds = [asked[start : start + size] for start in range(0, len(asked), size)]
    ours = sum(seconds(costs, round, shape, batch_size) for round in rounds)
    plain = sum(seconds(costs, [work.plain() for work in round], None, batch_size) for round in rounds)
    tokens = sum(len(work.output.token_ids) for work in asked)
    emitted = [count for work in works for count in work.output.emitted_per_step]
    return Prediction(
        tree=shape,
        batch_size=batch_size,
        acceptance_length=sum(emitted) / len(emitted),
        predicted_speedup=plain / ours,
        predicted_tokens_per_second=tokens / ours,
        predicted_baseline_tokens_per_second=tokens / plain,
    )


def passes(works: Sequence[Work], slots: int) -> Iterator[tuple[dict[int, Step], list[int]]]:
    """Each forward pass: the step of each row that decodes, and the lengths of the prompts that join them."""
    waiting, running = deque(works), dict[int, deque[Step]]()
    while waiting or running:
        free = [row for row in range(slots) if row not in running]
        admitted = {row: waiting.popleft() for row in free[: len(waiting)]}
        lengths = [len(work.output.prompt_ids) for work in admitted.values()]
        yield {row: steps.popleft() for row, steps in running.items()}, lengths
        running |= {row: deque(work.steps) for row, work in admitted.items()}
        running = {row: steps for row, steps in running.items() if steps}


def seconds(costs: CostModel, works: Sequence[Work], shape: TreeShape | None, batch_size: int) -> float:
    """One call of an engine. Without a shape it has no drafter."""
    slots = min(batch_size, len(works))
    schedule = list(passes(works, slots))
    prompts = costs.prompt_seconds([n for _, lengths in schedule for n in lengths], drafting=shape is not None)
    # A prompt's price includes reading the weights, as a pass of one token does. A shared pass reads them once.
    shared = sum(len(lengths) - (not steps) for steps, lengths in schedule)
    total = prompts.sum() - shared * min(costs.prompt[0][0], costs.plain[0][0], prompts.min())
    if not (tables := [np.array(list(steps.values())) for steps, _ in schedule if steps]):
        return float(total)

    rows = np.array([len(table) for table in tables])
    context, _, width, levels, _ = np.array([table.max(0) for table in tables]).T
    _, nodes, _, _, expanded = np.array([table.mean(0) for table in tables]).T
    if costs.padded:
        highest = [max(steps) if shape is None or costs.capturable else slots for steps, _ in schedule if steps]
        rows, nodes = np.array([min(1 << row.bit_length(), slots) for row in highest]), width
        if shape is not None:
            levels, expanded = (np.full_like(rows, count) for count in full_growth(shape))
    spanned = np.array([max(steps) + 1 - min(steps) for steps, _ in schedule if steps])
    empty = (spanned * width - rows * nodes) * (not costs.padded)
    if shape is None:
        return float(total + costs.plain_seconds(rows, context, empty=empty).sum())
    total += costs.draft_seconds(rows, context, levels, expanded, dynamic=shape.pruned).sum()
    return float(total + costs.target_seconds(rows, context, nodes, empty=empty).sum())
