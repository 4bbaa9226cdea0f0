"""Confidence scheduling (DSpark, section 3.2): verify only the draft tokens that pay for their place in the step."""

from collections import defaultdict, deque
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.engine.policies import Adaptive, StepReport

_BINS, _BINS_PER_HALVING = 24, 3  # of stated survival, from 1 down to 1/256
_PRIOR_NODES = 4.0  # how many nodes' evidence a drafter's own word is worth
_FIRST_PRICE, _LOWEST_PRICE, _HIGHEST_PRICE = 0.1, 0.005, 0.6
_TIMED_STEPS, _FIT_EVERY = 256, 8


class Confidence(Adaptive):
    """A policy that verifies a draft token only if its chance of acceptance is worth the time.

    A node's survival is its chance of being accepted: the product of the confidences on its path. Confidences come from
    a confidence head, or else from draft probabilities. Isotonic regression calibrates them against what was accepted.

    One more node adds its survival to the step's tokens, and a measured time to the step's cost. So the node raises
    tokens/s only if its survival exceeds that time multiplied by the current tokens/s. All requests share this
    threshold. It comes from earlier steps alone, so it biases no verifier.

    Like `Adaptive`, the policy stops drafting while that is faster. With static shapes, as on a GPU, a dropped node
    saves no time, so there it also chooses the tree's size as `Adaptive` does.
    """

    capturable = True
    _counts: Tensor  # [2, bins]: the nodes verified and accepted. The first step makes it, on its device.

    def attach(self, shape: TreeShape) -> None:
        super().attach(shape)
        self._timings: dict[int, deque[StepReport]] = defaultdict(lambda: deque(maxlen=_TIMED_STEPS))
        self._prices: dict[int, float] = defaultdict(lambda: _FIRST_PRICE)
        self._steps = 0
        if hasattr(self, "_counts"):  # in place, since graphs may hold them
            self._counts.zero_()
            self._size_trees()

    def _size_trees(self) -> None:
        if not self._static:
            self.choose_among([self.shape])

    def choose(self, batch_size: int) -> TreeShape | None:
        shape = super().choose(batch_size)
        if shape is not None and hasattr(self, "_counts"):
            self._steps += 1
            # Some steps verify more, to learn what those nodes cost and how often they are accepted.
            price = self._prices[_bucket(batch_size)] * (0.3 if self._steps % _FIT_EVERY == 0 else 1)
            drafted, accepted = self._counts
            calibrated = _falling_rates(accepted + _PRIOR_NODES * self._middles, drafted + _PRIOR_NODES)
            paying = (calibrated >= price).sum()
            self._floor.copy_(2.0 ** (-paying / _BINS_PER_HALVING))
        return shape

    def allot(self, sequences: Sequences, budget: Budget) -> Budget:
        if not hasattr(self, "_counts") or self._counts.device != budget.depth.device:
            with torch.inference_mode(False):
                order = torch.arange(_BINS, device=budget.depth.device)
                self._middles = 2.0 ** (-(order + 0.5) / _BINS_PER_HALVING)
                self._counts, self._floor = self._middles.new_zeros(2, _BINS), self._middles.new_zeros(())
            self._static = sequences.static
            self._size_trees()
        return replace(budget, floor=self._floor)

    def prune_tree(self, sequences: Sequences, tree: DraftTree) -> Tensor:
        self._survival = tree.survival(self.shape.depth)
        return self._survival >= self._floor

    def observe_tree(self, sequences: Sequences, verdict: Verdict) -> None:
        drafted = (sequences.tree.parents >= 0) & (verdict.count > 0)[:, None]
        accepted = torch.zeros_like(drafted).scatter_(1, verdict.path.clamp(min=0), True) & drafted
        bins = (self._survival.log2() * -_BINS_PER_HALVING).nan_to_num(_BINS, _BINS).clamp(0, _BINS - 1).long()
        self._counts.index_add_(1, bins.flatten(), torch.stack([drafted, accepted]).flatten(1).float())

    def observe(self, report: StepReport) -> None:
        super().observe(report)
        if report.seconds is None or report.shape is None:
            return
        (timings := self._timings[_bucket(report.batch_size)]).append(report)
        if len(timings) >= 2 * _FIT_EVERY and self._steps % _FIT_EVERY == 1:
            self._prices[_bucket(report.batch_size)] = _LOWEST_PRICE if self._static else _price(timings)


def _bucket(batch_size: int) -> int:
    return (batch_size - 1).bit_length()


def _falling_rates(hits: Tensor, trials: Tensor) -> Tensor:
    """Isotonic regression of hits / trials, by its minimax formula, which reads nothing on the host."""
    in_run = torch.ones(len(hits), len(hits), device=hits.device).triu()
    pooled = (in_run * hits).cumsum(1) / (in_run * trials).cumsum(1).clamp(min=1)  # [first bin, last bin]
    highest = pooled.flip(1).cummax(1).values.flip(1)
    return highest.where(in_run > 0, 1).amin(0)


def _price(timings: deque[StepReport]) -> float:
    """A node's seconds, by least squares over the recent steps, multiplied by their tokens/s."""
    nodes, rows, emitted, seconds = np.array([(t.proposed, t.batch_size, t.emitted, t.seconds) for t in timings]).T
    seconds = np.minimum(seconds, 2 * np.median(seconds))  # a stall says nothing of the nodes
    causes = np.column_stack([nodes - nodes.mean(), rows - rows.mean()])
    slope = np.linalg.lstsq(causes, seconds - seconds.mean(), rcond=None)[0][0]
    return float(np.clip(slope * emitted.sum() / seconds.sum(), _LOWEST_PRICE, _HIGHEST_PRICE))
