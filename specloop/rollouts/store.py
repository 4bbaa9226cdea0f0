"""The rollout cache. A file's name is a hash of all that shaped it, so it is never stale and jobs can share it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor

from specloop.errors import SpecloopError
from specloop.storage import check_format, remove_leftovers, replacing, save_sealed
from specloop.target import Target
from specloop.target.fingerprint import require_unedited, target_digest

_FORMAT = "1"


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
