"""Real engines that can be stepped one at a time, at any context, and timed in turns."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from specloop.core.sampling import Sampling
from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, StaticTree, TreeShape
from specloop.core.tree import EMPTY, MAX_NODES, DraftTree
from specloop.drafters import Drafter
from specloop.engine import Engine
from specloop.engine.policies import Policy
from specloop.errors import SpecloopError
from specloop.planning.work import patched
from specloop.target import Block, KVCache, Target, TargetOutput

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


@contextmanager
def skipping_prompts(target: Target) -> Iterator[None]:
    """The target computes only the last token of each piece of a prompt. A step takes as long over the zeros left."""
    forward = target.forward

    def shortened(cache: KVCache, blocks: Sequence[Block], taps: Sequence[int] = ()) -> list[TargetOutput]:
        outputs = forward(cache, list(map(_last_token, blocks)), taps)
        return [
            TargetOutput(logits, None if features is None else features.expand(*block.tokens.shape, -1))
            for block, (logits, features) in zip(blocks, outputs, strict=True)
        ]

    with patched(target, forward=shortened):
        yield


def _last_token(block: Block) -> Block:
    if block.scored is None or block.context is None:
        return block
    scored = bool(block.scored.shape[1])
    return Block.prompt(block.tokens[:, -1:], row=block.first_row, start=block.context - 1, score_last=scored)


@contextmanager
def stepping(engine: Engine, length: int, max_new_tokens: int, sampling: Sampling) -> Iterator[Callable[[], None]]:
    """Gives a function that takes one step with every slot decoding, after random prompts of this length."""
    prompts = random_prompts(engine.target, engine.batch_size, length)
    with engine.stream(prompts, max_new_tokens=max_new_tokens, sampling=sampling) as stream:

        def step() -> None:
            if any(transcript.finished for transcript in next(stream._steps)):
                error = next(filter(None, (output.error for output in stream.outputs)), "it ran out of context")
                raise SpecloopError(f"a request ended while steps were being timed: {error}")

        while not all(output.token_ids for output in stream.outputs):
            step()
        yield step
