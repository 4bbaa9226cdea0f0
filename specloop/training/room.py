"""Whether rollouts fit the disk and the memory, asked before anything is allocated."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from specloop.core.memory import free_memory
from specloop.errors import SpecloopError
from specloop.target import Target
from specloop.training.corpus import storage_dtype

_USABLE_DISK = 0.8
_HOST = torch.device("cpu")


def feature_bytes(target: Target, taps: Sequence[int]) -> int:
    """Of one token."""
    return storage_dtype(target).itemsize * sum(map(target.feature_size, taps))


def keeps_features(need: int, folder: Path, choice: str, say: Callable[[str], None]) -> bool:
    free = shutil.disk_usage(folder).free
    sizes = f"hidden states need up to {need / 1e9:.2f} GB more in {folder}, which has {free / 1e9:.1f} GB free"
    fits = need <= _USABLE_DISK * free
    if choice == "disk" and not fits:
        raise SpecloopError(f"{sizes}; move cache_dir, lower train.data.limit, or set train.data.features=recompute")
    keeps = fits and choice != "recompute"
    say(f"Rollouts: {sizes}." + ("" if keeps else " They are not kept: each epoch computes them again."))
    return keeps


def require_memory(target: Target, taps: Sequence[int], *, slots: int, positions: int, tokens: int) -> None:
    """For a shard of `tokens`, with `slots` texts of `positions` in flight. Activations are not counted."""
    features = feature_bytes(target, taps)
    needs = {target.device: slots * positions * (_kv_bytes(target) + features)}
    needs[_HOST] = needs.get(_HOST, 0) + 2 * tokens * features  # by text, and joined to be written
    for device, need in needs.items():
        if need > (free := free_memory(device)):
            raise SpecloopError(
                f"rollouts of {slots} texts of up to {positions} tokens at a time need {need / 1e9:.2f} GB, and "
                f"{device} has {free / 1e9:.2f} GB free; lower train.data.batch_size, train.data.max_new_tokens or "
                "train.data.max_length"
            )


def _kv_bytes(target: Target) -> int:
    return target.kv_bytes_per_token
