"""Repeatable weights and dropout that leave the caller's random state alone."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's generators on the host, and this device's, but no other GPU's."""
    gpus = []
    if device.type == "cuda":
        gpus.append(torch.cuda.current_device() if device.index is None else device.index)
    with torch.random.fork_rng(gpus), ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield
