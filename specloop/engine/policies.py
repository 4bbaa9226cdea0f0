"""Deciding, step by step, how much to draft."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from specloop.core.shapes import TreeShape
from specloop.core.user_code import blamed_on
from specloop.errors import SpecloopError, require_int, require_number


class StepReport(NamedTuple):
    """One step of the whole batch, summed over its requests. `seconds` is None if it also read prompts."""

    shape: TreeShape | None
    batch_size: int
    emitted: int
    accepted: int
    proposed: int
    seconds: float | None


class Policy(ABC):
    """Under a lossless verifier a policy changes the speed alone.

    timed  whether its choices depend on a clock, so that they differ from run to run.
    """

    timed: bool = False

    def attach(self, shape: TreeShape) -> None:
        """An engine is being built, and `shape` is the most that it can draft. `shape.within` gives less."""
        self.shape = shape

    @abstractmethod
    def choose(self, batch_size: int) -> TreeShape | None:
        """The shape for a step in which this many requests decode, or None to draft nothing."""

    def observe(self, report: StepReport) -> None:
        """A step has been read. With overlap, the next one has been chosen already."""


class DepthSchedule(Policy):
    """A draft depth for each batch size. A key is an inclusive upper bound, and past the last nothing is drafted.

    `{4: 4, 8: 2}` drafts 4 tokens deep for 1 to 4 requests and 2 for 5 to 8.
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


class AcceptanceGate(Policy):
    """Stops drafting when the mean of accepted ÷ proposed over the last `window` steps is below `threshold`.

    It tries again after `retry_after` steps, with an empty window; 0 stops for good. A step that proposed nothing
    gives no sample.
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


def concurrency_allows(
    max_concurrency: int | None, *, requests: int, batch_size: int, max_num_tokens: int, nodes: int
) -> bool:
    """TensorRT-LLM's gate. It counts the requests that one step could hold, so a long queue alone does not close it."""
    return max_concurrency is None or 0 < min(requests, batch_size, max_num_tokens // nodes) <= max_concurrency


class Governor:
    """An engine's gate and then its policy, whose answers it checks."""

    def __init__(
        self, shape: TreeShape, policy: Policy | None, max_concurrency: int | None, batch_size: int, max_num_tokens: int
    ) -> None:
        self._shape, self._policy, self._max_concurrency = shape, policy, max_concurrency
        self._limits = dict(batch_size=batch_size, max_num_tokens=max_num_tokens, nodes=shape.nodes)
        self._name = f"policy {type(policy).__name__}"

    def choose(self, requests: int, decoding: int) -> TreeShape | None:
        if not concurrency_allows(self._max_concurrency, requests=requests, **self._limits):
            return None
        if self._policy is None:
            return self._shape
        with blamed_on(self._name):
            shape = self._policy.choose(decoding)
        if shape is not None and not (isinstance(shape, TreeShape) and shape.fits_in(self._shape)):
            raise SpecloopError(f"{self._name} chose {shape!r}; it must choose None or a shape within {self._shape!r}")
        return shape

    def observe(self, report: StepReport) -> None:
        if self._policy is not None:
            with blamed_on(self._name):
                self._policy.observe(report)
