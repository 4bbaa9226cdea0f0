"""The policy that finds the fastest tree size by measuring."""

import math
from dataclasses import dataclass

from specloop.core.shapes import TreeShape
from specloop.engine.policies import Policy, StepReport
from specloop.errors import require_int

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
    """Chooses among no draft, the engine's tree and smaller ones, by measured tokens a second.

    It takes the size whose rate could be highest, given how little it has been tried (a discounted upper confidence
    bound, Garivier and Moulines). So a size that is a little slower is tried often, and one that is much slower seldom.
    Measurements fade over about `memory` steps, and each power of two of the batch size has its own.
    """

    timed = True

    def __init__(self, *, memory: int = 2000) -> None:
        require_int("policy.memory", memory, 10)
        self.memory = memory

    def attach(self, shape: TreeShape) -> None:
        smaller = [shape.within(nodes=nodes) for nodes in _SIZES if nodes < shape.nodes]
        self._shapes: list[TreeShape | None] = [None, *smaller, shape]
        self._records: dict[int, list[_Record]] = {}
        self._paused_for = 0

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
            record.steps, record.tokens, record.seconds = (
                record.steps * kept,
                record.tokens * kept,
                record.seconds * kept,
            )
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
