"""No trained weights are lost to a save that did not ask for it."""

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
    if stored.exists() and not _same_tensors(stored, new):
        raise SpecloopError(
            f"{stored.parent} holds another drafter's weights; save to another folder, or pass overwrite=True"
        )


@contextmanager
def earlier_export_kept(folder: Path) -> Iterator[Path | None]:
    """Around a save to `folder`. Gives the folder that an earlier export moves to, unless the save repeats it."""
    if not (folder / WEIGHTS).exists():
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
    has_no_more = {path.name for path in kept.iterdir()} <= {path.name for path in folder.glob("*")}
    if has_no_more and _same_tensors(kept / WEIGHTS, folder / WEIGHTS):
        shutil.rmtree(kept)


def _same_tensors(first: Path, second: Path) -> bool:
    """But for the rounding to either file's dtype."""
    try:
        with safe_open(first, framework="pt") as one, safe_open(second, framework="pt") as other:
            names = sorted(one.keys())
            if names != sorted(other.keys()):
                return False
            pairs = ((one.get_tensor(name), other.get_tensor(name)) for name in names)
            return all(torch.equal(a.to(b.dtype), b) or torch.equal(a, b.to(a.dtype)) for a, b in pairs)
    except (OSError, SafetensorError):
        return False
