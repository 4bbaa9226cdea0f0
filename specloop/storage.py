"""Files that appear whole or not at all, and that say which format they have."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from specloop.errors import SpecloopError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to write a file or a folder at, which takes the place of `path` once it is on disk."""
    # In a folder of its own, which also catches the temporary files of whatever writes it.
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    new, old = scratch / "new", scratch / "old"
    try:
        scratch.mkdir(parents=True)
        yield new
        for file in filter(Path.is_file, scratch.rglob("*")):
            file.chmod(scratch.stat().st_mode & 0o666)  # safetensors ignores the umask
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if path.is_dir():
            path.rename(old)
        new.replace(path)
    except (OSError, SafetensorError) as error:
        raise SpecloopError(f"cannot write {path}: {error}") from error
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)


def remove_leftovers(folder: Path, name: str) -> None:
    """What a killed job left while replacing files whose names begin so. No other job may be writing them."""
    for scratch in folder.glob(f".{name}*.tmp"):
        shutil.rmtree(scratch, ignore_errors=True)


def check_format(path: Path, version: str) -> None:
    """Refuse a safetensors file that is damaged, or that this release did not define."""
    try:
        with safe_open(path, framework="pt") as file:
            found = (file.metadata() or {}).get("specloop_format")
    except (OSError, SafetensorError) as error:
        raise SpecloopError(f"cannot read {path}: {error}") from error
    if found != version:
        raise SpecloopError(f"{path} has format {found}, and this release of specloop reads format {version}")
