"""Repeatable weights and dropout that leave the caller's random state alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the host's generator and this device's, and no other GPU's."""
    gpus = []
    if device.type == "cuda":
        gpus.append(torch.cuda.current_device() if device.index is None else device.index)
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield
