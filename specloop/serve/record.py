"""`serve.record`: a prompt file that holds only whole rows, even after a failed write."""

import fcntl
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specloop.errors import SpecloopError

log = logging.getLogger(__name__)
_READ_BYTES = 2**16


class Record:
    """Threads and processes may share the file. Only its owner can read a new one, since it holds clients' text."""

    def __init__(self, path: str) -> None:
        if not path.endswith(".jsonl"):
            raise SpecloopError(f"serve.record must be a .jsonl file, got {path}")
        self._path, self._failing = Path(path).expanduser().absolute(), False
        try:
            with self._locked() as file:
                _end_last_row(file)
        except OSError as error:
            raise SpecloopError(f"serve.record: cannot write {path}: {error.strerror}") from error

    def add(self, rows: Iterable[dict[str, Any]]) -> None:
        """Append all of the rows or none. A failure is logged, and the next call tries again."""
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        try:
            with self._locked() as file:
                _end_last_row(file)
                _append(file, data)
        except OSError as error:
            if not self._failing:
                log.error("serve.record lacks the prompts from now until it can be written again: %s", error)
            self._failing = True
        else:
            self._failing = False

    @contextmanager
    def _locked(self) -> Iterator[int]:
        file = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
        finally:
            os.close(file)


def _append(file: int, data: bytes) -> None:
    size = os.fstat(file).st_size
    try:
        while data:
            data = data[os.write(file, data) :]
    except OSError:
        os.ftruncate(file, size)
        raise


def _end_last_row(file: int) -> None:
    """Drop the piece of a row that a killed process left. Any other last line gets its line break."""
    size = start = os.fstat(file).st_size
    if not size or os.pread(file, 1, size - 1) == b"\n":
        return
    while start:
        count = min(start, _READ_BYTES)
        start -= count
        if (found := os.pread(file, count, start).rfind(b"\n")) >= 0:
            start += found + 1
            break
    if _is_torn(os.pread(file, size - start, start)):
        os.ftruncate(file, start)
    else:
        _append(file, b"\n")


def _is_torn(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return line.startswith((b"{", b"\0"))  # after a power cut, a file may end in zeros
    return False
