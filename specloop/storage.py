"""Files that appear whole or not at all, that say which format they have, and that show damage."""

import glob
import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open

from specloop.errors import SpecloopError

_CHECKSUM, _METADATA = "specloop_crc32", "__metadata__"


def digest(*parts: object) -> str:
    """A short hash of JSON-like values, to name a file or a run by. Stored names depend on its every detail."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:24]


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    """The folder that the setting `cache_dir` names."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "specloop"
    return Path(default if cache_dir is None else cache_dir).expanduser()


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


def append_lines(path: Path, lines: bytes) -> None:
    """Add whole lines to a file that has one writer, and wait until they are on disk.

    A write that fails or is interrupted is taken back. A torn line that a killed process left is dropped first.
    """
    with path.open("ab+", buffering=0) as file:
        end = file.truncate(_end_of_whole_lines(file))
        try:
            rest = memoryview(lines)
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except BaseException:
            with suppress(OSError):  # then the next call drops it
                file.truncate(end)
            raise


def _end_of_whole_lines(file: BinaryIO) -> int:
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 4096))
        if (last := file.read(end - start).rfind(b"\n")) >= 0:
            return start + last + 1
        end = start
    return 0


def remove_leftovers(folder: Path, name: str) -> None:
    """What a killed job left while replacing files whose names begin so. No other job may be writing them."""
    for scratch in folder.glob(f".{name}*.tmp"):
        path = scratch.with_name(scratch.name[1:].rsplit(".", 2)[0])
        if (scratch / "old").exists() and not path.exists():  # killed between the two moves of a folder
            (scratch / "old").rename(path)
        shutil.rmtree(scratch, ignore_errors=True)


def save_sealed(save: Callable[..., None], content: Any, path: Path, metadata: Mapping[str, str]) -> None:
    """Call safetensors' `save_file` or `save_model`, and put a checksum of the file among its metadata."""
    save(content, path, metadata={**metadata, _CHECKSUM: "0" * 8})
    with path.open("rb+") as file:
        size, header = _read_header(file)
        header[_METADATA][_CHECKSUM] = _tensors_checksum(header, file)
        file.seek(8)
        file.write(_compact(header).ljust(size))


def check_seal(path: Path) -> None:
    """Refuse a safetensors file that has changed since `save_sealed`. Other programs' files have no seal, and pass."""
    with path.open("rb") as file:
        _, header = _read_header(file)
        sealed = (header.get(_METADATA) or {}).get(_CHECKSUM)
        if sealed is not None and sealed != _tensors_checksum(header, file):
            raise SpecloopError(f"{path} is damaged: its checksum does not match")


def check_format(path: Path, version: str) -> None:
    """Refuse a safetensors file that is damaged, or that this release did not define."""
    try:
        with safe_open(path, framework="pt") as file:
            found = (file.metadata() or {}).get("specloop_format")
    except (OSError, SafetensorError) as error:
        raise SpecloopError(f"cannot read {path}: {error}") from error
    if found != version:
        raise SpecloopError(f"{path} has format {found}, and this release of specloop reads format {version}")
    check_seal(path)


def checksum(file: BinaryIO, size: int, start: int = 0) -> str:
    """The CRC-32 of the next `size` bytes, as 8 hex digits."""
    while piece := file.read(min(size, 2**20)):
        start, size = zlib.crc32(piece, start), size - len(piece)
    return f"{start:08x}"


def _read_header(file: BinaryIO) -> tuple[int, dict[str, Any]]:
    size = int.from_bytes(file.read(8), "little")
    return size, json.loads(file.read(size))


def _compact(header: dict[str, Any]) -> bytes:
    """Sorted, because safetensors orders metadata at random, and equal weights should make equal files."""
    return json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def _tensors_checksum(header: dict[str, Any], file: BinaryIO) -> str:
    blank = {**header, _METADATA: {**header[_METADATA], _CHECKSUM: ""}}
    return checksum(file, os.fstat(file.fileno()).st_size, zlib.crc32(_compact(blank)))


def parts_on_disk(path: Path) -> list[Path]:
    """The path itself or, if it names the first part of a split GGUF file, all the parts that are there."""
    stem, is_first, rest = path.name.rpartition("-00001-of-")
    if not (is_first and rest.endswith(".gguf")):
        return [path]
    return sorted(path.parent.glob(f"{glob.escape(stem)}-?????-of-{glob.escape(rest)}"))
