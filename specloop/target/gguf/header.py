"""The header of one GGUF file: its metadata, and where its tensors lie.

`gguf.GGUFReader` takes seconds over a vocabulary, and it trusts the header's counts, so a damaged file can hang it.
"""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from specloop.errors import SpecloopError
from specloop.target.gguf.location import MAGIC

_VERSIONS = (2, 3)
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_HEADER = 2**28  # bytes; the largest vocabularies take a twentieth of it
_MOST_ENTRIES = 2**16  # keys, or tensors
_MOST_STRINGS = 2**22
_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class StoredTensor:
    """`shape` is in torch's order, and `start` counts from the beginning of the file at `path`."""

    path: Path
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    start: int

    @property
    def nbytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.type]
        return prod(self.shape) // values * size


class Header(NamedTuple):
    """In `metadata`, an array of strings is a list, and an array of numbers is numpy's."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(name: str, path: Path) -> Header:
    """`name` is the file as the user knows it."""
    try:
        with path.open("rb") as stream:
            return _Parser(name, path, stream).header()
    except OSError as error:
        raise SpecloopError(f"cannot read {name!r}: {error}") from error


class _Parser:
    def __init__(self, name: str, path: Path, stream: BinaryIO) -> None:
        self._name, self._path, self._stream = name, path, stream
        self._size = path.stat().st_size
        self._limit = min(self._size, _LARGEST_HEADER)
        self._position = 0

    def header(self) -> Header:
        self._check_format()
        tensor_count = self._count("tensors", _MOST_ENTRIES)
        metadata = {}
        for _ in range(self._count("keys", _MOST_ENTRIES)):
            key = self._string()
            if key in metadata:
                raise self._damaged(f"it has the key {key!r} twice")
            metadata[key] = self._value(self._integer(4))
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment is {alignment!r}")
        return Header(metadata, self._place(entries, alignment))

    def _check_format(self) -> None:
        start = self._stream.read(len(_LFS_POINTER))
        self._stream.seek(0)
        if start == _LFS_POINTER:
            raise SpecloopError(f"{self._name!r} is a Git LFS pointer, not the GGUF file; run `git lfs pull`")
        if self._bytes(len(MAGIC)) != MAGIC:
            raise SpecloopError(f"{self._name!r} is damaged, or is not a GGUF file: it begins with {start[:8]!r}")
        version = self._bytes(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise SpecloopError(f"{self._name!r} is a big-endian GGUF file; only little-endian ones can be read")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise SpecloopError(f"{self._name!r} is damaged, or has GGUF version {number}; 2 and 3 can be read")

    def _place(
        self, entries: list[tuple[int, str, GGMLQuantizationType, tuple[int, ...]]], alignment: int
    ) -> dict[str, StoredTensor]:
        """The tensors follow the header and one another, with nothing between them but padding."""
        tensors = {}
        first = end = self._position + -self._position % alignment
        for offset, name, type_, shape in sorted(entries):
            if name in tensors:
                raise self._damaged(f"it has the tensor {name!r} twice")
            if first + offset != end + -end % alignment:
                raise self._damaged(f"the tensor {name!r} does not begin where the one before it ends")
            tensors[name] = StoredTensor(self._path, type_, shape, first + offset)
            end = first + offset + tensors[name].nbytes
        if tensors and end > self._size:
            raise self._truncated(f"its tensors need {end:,}")
        if tensors and self._size - end >= alignment:
            raise self._damaged(f"{self._size - end:,} bytes follow its last tensor")
        return tensors

    def _tensor_entry(self) -> tuple[int, str, GGMLQuantizationType, tuple[int, ...]]:
        name = self._string()
        if not 1 <= (dimensions := self._integer(4)) <= _MOST_DIMENSIONS:
            raise self._damaged(f"the tensor {name!r} has {dimensions} dimensions")
        shape = struct.unpack(f"<{dimensions}Q", self._bytes(8 * dimensions))[::-1]
        if 0 in shape:
            raise self._damaged(f"the tensor {name!r} is empty")
        if (code := self._integer(4)) not in GGML_QUANT_SIZES:
            raise self._damaged(f"the tensor {name!r} has type {code}, which the installed gguf package does not know")
        type_ = GGMLQuantizationType(code)
        if shape[-1] % GGML_QUANT_SIZES[type_][0]:
            raise self._damaged(f"the rows of {name!r} are not whole blocks of {type_.name}")
        return self._integer(8), name, type_, shape

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            (number,) = self._numbers(kind, 1)
            # The shortest decimal that rounds to an fp32 value is the config's own: 1e-05, not 9.99999974e-06.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind = self._integer(4)
        if kind == GGUFValueType.STRING:
            return self._strings(self._count("strings in one array", _MOST_STRINGS))
        return self._numbers(kind, self._integer(8))

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        types: dict[Any, Any] = GGUFReader.gguf_scalar_to_np
        if kind not in types:
            raise self._damaged(f"its metadata has a value of type {kind}")
        dtype = np.dtype(types[kind])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """One loop without calls of its own, since a vocabulary has some 100,000 of them."""
        strings = []
        for _ in range(count):
            size = int.from_bytes(self._stream.read(8), "little")
            self._position += 8 + size
            if self._position > self._limit:
                raise self._overrun(size)
            strings.append(self._stream.read(size))
        try:
            return list(map(bytes.decode, strings))
        except UnicodeDecodeError:
            raise self._damaged(f"the text before byte {self._position:,} is not UTF-8") from None

    def _count(self, things: str, most: int) -> int:
        if (count := self._integer(8)) > most:
            raise self._damaged(f"its header announces {count:,} {things}")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > self._limit:
            raise self._overrun(count)
        return self._stream.read(count)

    def _overrun(self, count: int) -> SpecloopError:
        if self._position > _LARGEST_HEADER:
            return self._damaged(f"its header announces a value of {count:,} bytes")
        return self._truncated("ends within its header")

    def _damaged(self, fault: str) -> SpecloopError:
        return SpecloopError(f"the GGUF file {self._name!r} is damaged: {fault}")

    def _truncated(self, fault: str) -> SpecloopError:
        return SpecloopError(
            f"the GGUF file {self._name!r} is truncated or damaged: it has {self._size:,} bytes, and {fault}; "
            "download or convert it again"
        )
