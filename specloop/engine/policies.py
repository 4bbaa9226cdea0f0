"""Deciding, step by step, how much to draft."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import EMPTY, DraftTree
from specloop.core.user_code import blamed_on
from specloop.core.verdict import Verdict
from specloop.errors import SpecloopError, require_int, require_number


class StepReport(NamedTuple):
    """The token counts and time of one step, summed over the batch, for `Policy.observe`.

    `seconds` is None if the step included a prefill.
    """

    shape: TreeShape | None
    batch_size: int
    emitted: int
    accepted: int
    proposed: int
    seconds: float | None


class Policy(ABC):
    """Chooses how much to draft at each step. Under a lossless verifier it changes only the speed.

    timed       whether its choices depend on a clock, so that they differ from run to run.
    capturable  whether a CUDA graph may hold `allot`, `prune_tree` and `observe_tree`. They must then run the same ops
                at every step, and read no tensor value on the host.
    """

    timed: bool = False
    capturable: bool = False

    def attach(self, shape: TreeShape) -> None:
        """Called when an engine is built, with the largest tree shape that it may draft."""
        self.shape = shape

    @abstractmethod
    def choose(self, batch_size: int) -> TreeShape | None:
        """The tree shape for a step with `batch_size` decoding requests, or None to draft nothing."""

    def choices(self, most: TreeShape) -> list[TreeShape | None]:
        """The shapes that `choose` may return, so that a server can capture their CUDA graphs in advance.

        `most` is the engine's tree shape.
        """
        return [most, None]

    def allot(self, sequences: Sequences, budget: Budget) -> Budget:
        """Lower each row's draft budget before drafting, by returning `replace(budget, depth=..., nodes=...)`.

        Both are int64 [B], on the device. The engine drops a row's nodes that are deeper than its `depth`, or come
        after its first `nodes`. A row never gets more than the chosen shape.
        """
        return budget

    def prune_tree(self, sequences: Sequences, tree: DraftTree) -> Tensor:
        """Choose the drafted nodes to verify, as bool [B, N]. A dropped node's descendants are dropped too.

        Under a rejection rule, whether a node stays must not depend on its own token, or on anything drawn after it.
        """
        return tree.live

    def observe_tree(self, sequences: Sequences, verdict: Verdict) -> None:
        """Called with the verdict on `sequences.tree`, if the policy overrides `prune_tree`."""

    def observe(self, report: StepReport) -> None:
        """Called on the host with each step's token counts and time.

        With overlap, `choose` has already been called for the next step.
        """


class DepthSchedule(Policy):
    """A policy that sets the draft depth by the batch size.

    `{4: 4, 8: 2}` drafts 4 tokens deep for 1 to 4 requests, 2 deep for 5 to 8, and nothing for more.
    """

    def __init__(self, depths: Mapping[int, int] | list[list[int]]) -> None:
        try:
            pairs = dict(depths).items()  # type: ignore[arg-type]
        except (TypeError, ValueError):
            pairs = {}.items()
        if not pairs:
            raise SpecloopError(f"policy.depths must pair batch sizes with depths, as [[4, 4], [8, 2]]; got {depths!r}")
        for size, depth in pairs:
            require_int("each batch size of policy.depths", size, 1)
            require_int("each depth of policy.depths", depth, 0)
        self.depths = dict(sorted(pairs))

    def attach(self, shape: TreeShape) -> None:
        if (deepest := max(self.depths.values())) > shape.depth:
            raise SpecloopError(f"policy.depths goes to {deepest}, but tree.depth is {shape.depth}; raise that")
        self._shapes = {size: shape.within(depth=depth) if depth else None for size, depth in self.depths.items()}

    def choose(self, batch_size: int) -> TreeShape | None:
        return next((shape for size, shape in self._shapes.items() if batch_size <= size), None)

    def choices(self, most: TreeShape) -> list[TreeShape | None]:
        return [*self._shapes.values(), None]


class AcceptanceGate(Policy):
    """A policy that stops drafting while the acceptance rate is low.

    It stops when the mean of accepted ÷ proposed over the last `window` steps is below `threshold`. Steps that proposed
    nothing are not counted. It tries again after `retry_after` steps, with an empty window; 0 stops for good.
    """

    def __init__(self, *, threshold: float = 0.1, window: int = 16, retry_after: int = 64) -> None:
        require_number("policy.threshold", threshold, 0, 1, "between 0 and 1")
        require_int("policy.window", window, 1)
        require_int("policy.retry_after", retry_after, 0)
        self.threshold, self.window, self.retry_after = threshold, window, retry_after

    def attach(self, shape: TreeShape) -> None:
        super().attach(shape)
        self._rates: deque[float] = deque(maxlen=self.window)
        self._rest = 0.0  # the steps still to sit out

    def choose(self, batch_size: int) -> TreeShape | None:
        return None if self._rest else self.shape

    def observe(self, report: StepReport) -> None:
        if self._rest:
            self._rest -= report.shape is None
        elif report.proposed:
            self._rates.append(report.accepted / report.proposed)
            if len(self._rates) == self.window and fmean(self._rates) < self.threshold:
                self._rates.clear()
                self._rest = self.retry_after or float("inf")


_SIZES = (2, 3, 4, 6, 8, 16, 32, 64, 128)
# A rate is trusted to within this share of itself after one step, and to 1/√n of that after n.
_DOUBT = 1.0
_PLAIN_DOUBT = 0.25  # a plain step always yields one token, so only its time is in doubt
# After a pause a drafter catches up, which is on no step's clock. So a pause lasts long enough to make that negligible.
_PAUSE = 16
# A step counts as at most this many times the size's mean, or one stall would bar a size for thousands of steps.
_STALL = 2.0


@dataclass
class _Record:
    """Sums over the steps with one shape, in which older steps count for less."""

    steps: float = 0.0
    tokens: float = 0.0  # for each request
    seconds: float = 0.0
    tries: int = 0


class Adaptive(Policy):
    """A policy that chooses the tree size with the best measured tokens/s, which may be no draft.

    It is a bandit over no draft, trees of 2, 3, 4, 6, 8, 16... nodes, and the engine's whole tree. It takes the size
    with the highest discounted upper confidence bound (Garivier and Moulines). So it often retries a size that is a
    little slower, and seldom one that is much slower. Measurements fade over about `memory` steps, and are kept apart
    for each power of two of the batch size.
    """

    timed = True

    def __init__(self, *, memory: int = 2000) -> None:
        require_int("policy.memory", memory, 10)
        self.memory = memory

    def attach(self, shape: TreeShape) -> None:
        self.shape = shape
        self.choose_among([*(shape.within(nodes=nodes) for nodes in _SIZES if nodes < shape.nodes), shape])

    def choose_among(self, shapes: Sequence[TreeShape]) -> None:
        """Start afresh with no draft and these shapes, each of which holds the one before."""
        self._shapes: list[TreeShape | None] = [None, *shapes]
        self._records: dict[int, list[_Record]] = {}
        self._paused_for = 0

    def choices(self, most: TreeShape) -> list[TreeShape | None]:
        return self._shapes[::-1]

    def choose(self, batch_size: int) -> TreeShape | None:
        if self._paused_for:
            self._paused_for -= 1
            return None
        bounds, least_yield = [], 1.0
        for shape, record in zip(self._shapes, self._records_at(batch_size), strict=True):
            if record.tries < 2 or not record.seconds:
                return shape
            # A larger tree holds the smaller ones, so a few unlucky steps cannot put its yield below theirs.
            tokens = max(record.tokens, least_yield * record.steps)
            least_yield += (tokens / record.steps - least_yield) * record.steps / (record.steps + 10)
            doubt = _PLAIN_DOUBT if shape is None else _DOUBT
            bounds.append(tokens / record.seconds * (1 + doubt / math.sqrt(record.steps)))
        best = self._shapes[bounds.index(max(bounds))]
        self._paused_for = _PAUSE - 1 if best is None else 0
        return best

    def observe(self, report: StepReport) -> None:
        if report.seconds is None:
            return
        kept = 1 - 1 / self.memory
        for shape, record in zip(self._shapes, self._records_at(report.batch_size), strict=True):
            record.steps *= kept
            record.tokens *= kept
            record.seconds *= kept
            if shape is report.shape:
                mean = record.seconds / record.steps if record.seconds else report.seconds
                if record.tries == 1:  # the first may have been the stall
                    record.seconds = record.steps * min(mean, _STALL * report.seconds)
                record.tries += 1
                record.steps += 1
                record.tokens += report.emitted / report.batch_size
                record.seconds += min(report.seconds, _STALL * mean)

    def _records_at(self, batch_size: int) -> list[_Record]:
        bucket = (batch_size - 1).bit_length()
        if bucket not in self._records:
            self._records[bucket] = [_Record() for _ in self._shapes]
        return self._records[bucket]


def concurrency_allows(
    max_concurrency: int | None, *, requests: int, batch_size: int, max_num_tokens: int, nodes: int
) -> bool:
    """TensorRT-LLM's gate. It counts the requests that one step could hold, so a long queue alone does not close it."""
    return max_concurrency is None or 0 < min(requests, batch_size, max_num_tokens // nodes) <= max_concurrency


def choose_shape(policy: Policy, batch_size: int, most: TreeShape) -> TreeShape | None:
    with _blamed(policy):
        shape = policy.choose(batch_size)
    if shape is not None and not (isinstance(shape, TreeShape) and shape.fits_in(most)):
        name = type(policy).__name__
        raise SpecloopError(f"policy {name} chose {shape!r}; it must choose None or a shape within {most!r}")
    return shape


def allots(policy: Policy) -> bool:
    return type(policy).allot is not Policy.allot


def allot(policy: Policy, sequences: Sequences, budget: Budget) -> Budget:
    """The policy's budget, within the engine's."""
    with _blamed(policy):
        found: Any = policy.allot(sequences, budget)
    like = budget.depth
    if not isinstance(found, Budget) or not all(
        isinstance(each, Tensor) and (each.shape, each.dtype, each.device) == (like.shape, like.dtype, like.device)
        for each in (found.depth, like if found.nodes is None else found.nodes)
    ):
        raise SpecloopError(
            f"policy {type(policy).__name__} must allot a Budget, as `replace(budget, depth=..., nodes=...)` "
            f"gives, with int64 tensors of shape [{len(like)}] on {like.device}"
        )
    nodes = None if found.nodes is None else found.nodes.clamp(min=1)
    return replace(budget, depth=found.depth.clamp(min=0).minimum(like), nodes=nodes, floor=found.floor)


def prunes(policy: Policy) -> bool:
    return type(policy).prune_tree is not Policy.prune_tree


def prune(policy: Policy, sequences: Sequences, tree: DraftTree) -> Tensor:
    """The root always stays."""
    with _blamed(policy):
        kept: Any = policy.prune_tree(sequences, tree)
    if not isinstance(kept, Tensor) or (kept.shape, kept.dtype) != (tree.tokens.shape, torch.bool):
        name = type(policy).__name__
        raise SpecloopError(f"policy {name} must prune by a bool tensor of shape {list(tree.tokens.shape)}")
    return kept | (tree.parents == EMPTY)


def report_tree(policy: Policy, sequences: Sequences, verdict: Verdict) -> None:
    with _blamed(policy):
        policy.observe_tree(sequences, verdict)


def report_step(policy: Policy, report: StepReport) -> None:
    with _blamed(policy):
        policy.observe(report)


def _blamed(policy: Policy) -> blamed_on:
    return blamed_on(f"policy {type(policy).__name__}")
