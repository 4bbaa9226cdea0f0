"""The rollout cache. A file's name is a hash of all that shaped it, so it is never stale and jobs can share it."""

import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from uuid import uuid4

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor

from specloop.core.ranks import ALONE, Ranks
from specloop.errors import SpecloopError
from specloop.findings import Finding
from specloop.storage import cache_root, check_format, remove_leftovers, replacing, save_sealed
from specloop.target import Target
from specloop.target.fingerprint import require_unedited, target_digest

_FORMAT = "1"


_PROBE_TOKENS, _PROBE_LOGITS = 24, 512


class Store:
    """One target's folder. `findings` says if that folder is temporary, as the target's identity cannot be known."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None, target: Target, ranks: Ranks = ALONE) -> None:
        root = cache_root(cache_dir) / "rollouts"
        self.findings: list[Finding] = []
        ranks.own(require_unedited, target)
        if target.unknown_code is None:
            ranks.own(self._open_own, root, target)
            return
        self.target_key = ranks.first(lambda: f"uncached-{uuid4().hex}")
        ranks.own(self._open, root / self.target_key)
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        message = (
            f"No rollout is cached and no training is resumed: the target has {target.unknown_code}, "
            "whose effect cannot be known from its weights and config."
        )
        self.findings.append(Finding("uncached_target", message))

    def _open_own(self, root: Path, target: Target) -> None:
        """Equal weights can still compute otherwise, after an edit to a buffer, an attribute or a library's function.

        So a folder keeps the logits of a probe text, and a target that does not give them takes the next folder.
        """
        key, tokens = target_digest(target), (torch.arange(_PROBE_TOKENS) * 37 + 101) % target.vocab_size
        length = min(target.context_limit, *(target.exact_length or (_PROBE_TOKENS,))[:1])
        logits = target.read(tokens[:length]).logits[0, 0, :_PROBE_LOGITS].float().nan_to_num(0, 0, 0).cpu()
        for number in count():
            self.target_key = f"{key}-{number}" if number else key
            self._open(root / self.target_key)
            with self.making(".probe"):
                if not self.has(probe := self.folder / ".probe.safetensors"):
                    self.write(probe, logits=logits)
                if (self.read(probe)["logits"] - logits).norm() <= target.same_pass_bound * logits.norm():
                    return

    def _open(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SpecloopError(f"cache_dir: cannot make {folder}: {error.strerror}") from error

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
