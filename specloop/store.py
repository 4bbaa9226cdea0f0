"""The rollout cache. A file's name is a hash of all that shaped it, so it is never stale and jobs can share it."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor

from specloop.errors import SpecloopError
from specloop.storage import check_format, remove_leftovers, replacing, save_sealed
from specloop.target import Target
from specloop.target.packed import unpacked

_FORMAT = "1"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:24]


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """Sums of the bits, by row and by column: any ordinary edit shows, at the cost of reading the weights twice."""
    total = hashlib.sha256()
    for name, tensor in tensors.items():
        bits = (
            torch.atleast_2d(unpacked(tensor).detach())
            .flatten(0, -2)
            .contiguous()
            .view(_INTEGERS[tensor.element_size()])
        )
        total.update(f"{name} {tensor.shape} {tensor.dtype}".encode())
        for rows in bits.split(4096):
            total.update(torch.cat([rows.sum(0), rows.sum(1)]).cpu().numpy().tobytes())
    return total.hexdigest()[:24]


def require_unedited(target: Target) -> None:
    """Its answers would be filed under weights that did not give them, for every later job to find."""
    if target._edited:
        raise SpecloopError(
            f"the weights of {target.name} changed after its Target was made; make a new Target, and a new rollout"
        )


def target_digest(target: Target) -> str:
    """By content, so that a moved folder hits and an edited one misses."""
    config = target.held_model.config.to_dict()
    config = {key: value for key, value in config.items() if key[0] != "_" and key != "transformers_version"}
    return digest(
        config, target.eos_ids, target.device.type, weights_digest(target.held_model.state_dict(keep_vars=True))
    )


class Store:
    def __init__(self, cache_dir: str | os.PathLike[str] | None, target: Target) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "specloop"
        require_unedited(target)
        self.target_key = target_digest(target)
        self.folder = Path(default if cache_dir is None else cache_dir).expanduser() / "rollouts" / self.target_key
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SpecloopError(f"cache_dir: cannot make {self.folder}: {error.strerror}") from error

    def answers(self, shard: str) -> Path:
        return self.folder / f"{shard}.answers.safetensors"

    def features(self, shard: str, tap: int) -> Path:
        return self.folder / f"{shard}.tap{tap}.safetensors"

    @contextmanager
    def making(self, shard: str) -> Iterator[None]:
        """One job at a time works on a shard; the others wait, and then find it made."""
        try:
            held = FileLock(self.folder / f".{shard}.lock").acquire()
        except OSError as error:
            raise SpecloopError(f"cannot write in {self.folder}: {error.strerror}") from error
        with held:
            remove_leftovers(self.folder, shard)
            yield

    @staticmethod
    def has(path: Path) -> bool:
        """It reads the whole file, to refuse a damaged one."""
        if not path.exists():
            return False
        try:
            check_format(path, _FORMAT)
        except SpecloopError as error:
            raise SpecloopError(f"{error}; delete this cache file, and it is made again") from error
        return True

    @staticmethod
    def read(path: Path) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in load_file(path).items()}

    @staticmethod
    def write(path: Path, **tensors: Tensor) -> None:
        with replacing(path) as scratch:
            save_sealed(save_file, tensors, scratch, {"specloop_format": _FORMAT})
