"""No trained weights are lost to a save that did not ask for it."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from specloop.errors import SpecloopError

WEIGHTS = "model.safetensors"


def require_no_other_weights(stored: Path, new: Path) -> None:
    """Two safetensors files. Saving the same weights again loses nothing."""
    if stored.exists() and not _holds_all(new, stored):
        raise SpecloopError(
            f"{stored.parent} holds another drafter's weights, or these at a higher precision; "
            "save to another folder, or pass overwrite=True"
        )


@contextmanager
def earlier_export_kept(folder: Path) -> Iterator[Path | None]:
    """Wrap a save to `folder`, and yield the folder that an earlier export is moved to.

    The earlier export is deleted if the save wrote the same weights.
    """
    if not (folder.is_file() or any(folder.glob("*"))):
        yield None
        return
    names = (folder.with_name(f"{folder.name}.{number}") for number in count(1))
    kept = folder.rename(next(name for name in names if not name.exists()))
    try:
        yield kept
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        kept.rename(folder)
        raise
    files = [path.relative_to(kept) for path in kept.rglob("*") if not path.is_dir()]
    if kept.is_dir() and all(_repeats(folder / name, kept / name) for name in files):
        shutil.rmtree(kept)


def _repeats(new: Path, stored: Path) -> bool:
    if not (new.is_file() and stored.is_file()):
        return False
    if stored.name in ("config.json", "tokenizer_config.json") and stored.with_name(WEIGHTS).exists():
        return True  # the weights decide, since each release writes other keys
    return _holds_all(new, stored) if stored.suffix == ".safetensors" else filecmp.cmp(new, stored, shallow=False)


def _holds_all(new: Path, stored: Path) -> bool:
    """Whether the tensors of `new`, in the dtypes of `stored`, are exactly those of `stored`."""
    try:
        with safe_open(new, framework="pt") as one, safe_open(stored, framework="pt") as other:
            names = sorted(one.keys())
            if names != sorted(other.keys()):
                return False
            pairs = ((one.get_tensor(name), other.get_tensor(name)) for name in names)
            return all(torch.equal(a.to(b.dtype), b) for a, b in pairs)
    except (OSError, SafetensorError):
        return False
