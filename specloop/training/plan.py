"""What each optimiser step learns from, and the random numbers that it draws."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from specloop.core.seeding import seeded
from specloop.training.corpus import Text
from specloop.training.settings import Training

_STEPS_SORTED_TOGETHER = 8


def plan_epoch(texts: Sequence[Text], training: Training, epoch: int) -> list[list[Text]]:
    """The texts of each optimiser step: shuffled, but with similar lengths together, so that little is padding."""
    rng, size = random.Random(f"{training.seed} epoch {epoch}"), training.batch_size * training.accumulation
    order, steps = rng.sample(list(texts), len(texts)), []
    for first in range(0, len(order), size * _STEPS_SORTED_TOGETHER):
        pool = sorted(order[first : first + size * _STEPS_SORTED_TOGETHER], key=len)
        steps += [pool[start : start + size] for start in range(0, len(pool), size)]
    return rng.sample(steps, len(steps))


@contextmanager
def step_seeded(seed: int, step: int, skipped: Sequence[Text], device: torch.device) -> Iterator[None]:
    """For a rank whose texts follow the `skipped` ones in the step.

    The host's generator passes over a number for each of their `rows(1)`. So a loss that draws one for each such row,
    as DFlash does for its anchors, gets the same on any number of ranks. A GPU's generator is the rank's own.
    """
    stream = random.Random(f"{seed} step {step}").getrandbits(63)
    with seeded(stream + len(skipped), device):
        torch.default_generator.manual_seed(stream)
        torch.rand(sum(int(text.supervised[2:].sum()) for text in skipped))
        yield
