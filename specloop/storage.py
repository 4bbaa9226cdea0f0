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
    scratch, old = (path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp") for _ in range(2))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for file in filter(Path.is_file, [scratch, *scratch.rglob("*")]):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if path.is_dir():
            path.rename(old)
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        raise SpecloopError(f"cannot write {path}: {error}") from error
    finally:
        for leftover in (scratch, old):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            elif leftover.exists():
                leftover.unlink()


def check_format(path: Path, version: str) -> None:
    """Refuse a safetensors file that is damaged, or that this release did not define."""
    try:
        with safe_open(path, framework="pt") as file:
            found = (file.metadata() or {}).get("specloop_format")
    except (OSError, SafetensorError) as error:
        raise SpecloopError(f"cannot read {path}: {error}") from error
    if found != version:
        raise SpecloopError(f"{path} has format {found}, and this release of specloop reads format {version}")
