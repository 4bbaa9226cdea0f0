"""Real engines that can be stepped one at a time, at any context, and timed in turns."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from specloop.core.sampling import Sampling
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, StaticTree, TreeShape
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.drafters import Drafter
from specloop.drafters.base import WrappedDrafter
from specloop.engine import Engine
from specloop.engine.policies import Policy
from specloop.errors import SpecloopError
from specloop.target import Block, ModelState, Target, TargetOutput

Key = TypeVar("Key")


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def medians_in_turns(
    jobs: Mapping[Key, Callable[[], object]], repeats: int, clock: Callable[[], float]
) -> tuple[dict[Key, float], float]:
    """Each job's median, and how far the timings were from it on average, as a fraction.

    Each turn runs every job once, in a new order. What slowed a whole turn is divided out. The first warms up.
    """
    keys, order = list(jobs), random.Random(0)
    times = np.empty((1 + repeats, len(keys)))
    for turn in times:
        for index in order.sample(range(len(keys)), len(keys)):
            started = clock()
            jobs[keys[index]]()
            turn[index] = clock() - started
    times = times[1:]
    relative = times / np.median(times, axis=0)
    medians = np.median(times / np.median(relative, axis=1, keepdims=True), axis=0)
    return dict(zip(keys, medians.tolist(), strict=True)), float(abs(relative - 1).mean())


class Told(Policy):
    """Chooses whatever `shape` was last set to."""

    def choose(self, batch_size: int) -> TreeShape | None:
        return self.shape


class Filler(Drafter):
    """Trees that take no time to draft: `nodes` slots, of which the first `live` hold random children of the root."""

    capturable = True
    nodes = live = 1

    @staticmethod
    def shape_for(nodes: int) -> StaticTree:
        """A different one for each size, since graphs are kept by shape."""
        return StaticTree([[rank] for rank in range(min(nodes, MAX_NODES - 1))])

    def attach(self, target: Target, shape: TreeShape) -> None:
        self._vocab_size = target.vocab_size

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        seeded = torch.Generator().manual_seed(0)
        self._tokens = torch.randint(self._vocab_size, (len(sequences), MAX_NODES), generator=seeded)
        self._tokens = self._tokens.to(sequences.tokens.device)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        tokens = self._tokens[: len(sequences), : self.nodes].clone()
        parents = torch.zeros_like(tokens)
        tokens[:, 0], parents[:, 0] = sequences.roots, EMPTY
        tokens[:, self.live :], parents[:, self.live :] = EMPTY, EMPTY
        return DraftTree(tokens, parents)


def random_prompts(target: Target, rows: int, length: int) -> list[list[int]]:
    rng = random.Random(length)
    return [rng.choices(range(target.vocab_size), k=length) for _ in range(rows)]


class Endless:
    """The target without an EOS. With `skips_prefill` it computes only the last token of each prefill chunk: a step
    takes as long over the zeros that are left.
    """

    eos_ids: tuple[int, ...] = ()

    def __init__(self, target: Target, *, skips_prefill: bool) -> None:
        self._target, self._skips, self.vocab_size = target, skips_prefill, target.vocab_size
        self.reads_packed_prompts = not skips_prefill

    def new_state(self, sequences: Sequences, *, margin: int) -> ModelState:
        return self._target.new_state(sequences, margin=margin)

    def forward(self, cache: ModelState, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]:
        if not self._skips or not blocks[-1].is_prompt:
            return self._target.forward(cache, blocks, taps)
        outputs = self._target.forward(cache, list(map(_last_token, blocks)), taps)
        return [
            TargetOutput(logits, None if features is None else features.expand(*block.tokens.shape, -1))
            for block, (logits, features) in zip(blocks, outputs, strict=True)
        ]


class Timed(WrappedDrafter):
    """`prefill_seconds` sums its time over prompts. Its drafts are made and thrown away, so the target's share of a
    step is that of one node.
    """

    def __init__(self, inner: Drafter, device: torch.device) -> None:
        super().__init__(inner)
        self._device, self.prefill_seconds = device, 0.0

    def attach(self, target: Target, shape: TreeShape) -> None:
        self.inner.attach(target, shape)

    def observe_prompt(self, sequences: Sequences, rows: slice, span: slice, features: Tensor | None) -> None:
        started = now(self._device)
        super().observe_prompt(sequences, rows, span, features)
        self.prefill_seconds += now(self._device) - started

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        super().propose(sequences, budget)
        return DraftTree.from_roots(sequences.roots)


def _last_token(block: Block) -> Block:
    if not block.is_prompt:
        return block
    last = block.span.stop - 1
    return Block.prompt(block.tokens[:, -1:], row=block.first_row, start=last, score_last=block.ends_prompt)


@contextmanager
def stepping(engine: Engine, length: int, max_new_tokens: int, sampling: Sampling) -> Iterator[Callable[[], None]]:
    """Gives a function that takes one step with every slot decoding, after random prompts of this length."""
    prompts = random_prompts(engine.target, engine.config.batch_size, length)
    with engine.stream(prompts, max_new_tokens=max_new_tokens, sampling=sampling) as stream:

        def step() -> None:
            if any(delta.output is not None for delta in engine.step()):
                all_started = all(output.token_ids for output in stream.outputs)
                cause = "it ran out of context" if all_started else "memory does not hold the whole batch's KV cache"
                error = next(filter(None, (output.error for output in stream.outputs)), cause)
                raise SpecloopError(f"a request ended while steps were being timed: {error}")

        while not all(output.token_ids for output in stream.outputs):
            step()
        yield step
