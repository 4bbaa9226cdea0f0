"""A model in GGUF, in one file or split over several: its metadata by type, and its tensors' bytes and values."""

import mmap
import re
from collections import Counter
from typing import Any, TypeVar

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from specloop.errors import SpecloopError
from specloop.target.gguf.header import StoredTensor, read_header
from specloop.target.gguf.location import locate

Value = TypeVar("Value")

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_FIRST_PART = re.compile(r"(?P<stem>.*)-00001-of-(?P<count>\d{5})\.gguf")


class GgufFile:
    """Only the headers are read at first. `name` is a path, or `owner/repo/file.gguf` on the hub."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.metadata, self.tensors = read_header(name, locate(name, revision))
        if (count := self.value("split.count", int, 1)) > 1:
            self._add_parts(count, revision)

    def _add_parts(self, count: int, revision: str | None) -> None:
        if number := self.value("split.no", int):
            raise self.refusal(f"it is part {number + 1} of {count}; name the first, and the others are found by it")
        if not (first := _FIRST_PART.fullmatch(self.name)):
            raise self.refusal(f"it is the first of {count} parts, so its name must end in -00001-of-{count:05}.gguf")
        for number in range(1, count):
            name = f"{first['stem']}-{number + 1:05}-of-{first['count']}.gguf"
            metadata, tensors = read_header(name, locate(name, revision))
            is_that_part = (metadata.get("split.no"), metadata.get("split.count")) == (number, count)
            if not is_that_part or tensors.keys() & self.tensors.keys():
                raise self.refusal(f"{name!r} is not its part {number + 1} of {count}")
            self.tensors.update(tensors)

    @property
    def quantized_types(self) -> set[str]:
        return {type_name(stored) for stored in self.tensors.values() if stored.type not in FLOAT_TYPES}

    @property
    def main_type(self) -> str:
        """The type of most of its matrices: q4_0 in a Q4_0 file, whose embedding and output may be wider."""
        counts = Counter(type_name(stored) for stored in self.tensors.values() if len(stored.shape) > 1)
        return max(counts, key=counts.__getitem__)

    @property
    def dtype(self) -> torch.dtype:
        """The type to run it in on a GPU. Quantised weights get bf16, in which no activation overflows."""
        if self.quantized_types:
            return torch.bfloat16
        narrow = {FLOAT_TYPES[stored.type] for stored in self.tensors.values()} - {torch.float32}
        return narrow.pop() if len(narrow) == 1 else torch.float32

    def value(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the key must be there."""
        found: Any = self.metadata.get(key, default)
        if found is None:
            raise self.refusal(f"its metadata lacks {key}")
        if kind is float and type(found) is int:
            found = float(found)
        if type(found) is not kind:
            raise self.refusal(f"its {key} is of type {type(found).__name__}, not {kind.__name__}")
        return found

    def rows(self, name: str) -> Tensor:
        """A tensor as it is stored: uint8 [..., the bytes of a row]. Its pages are unmapped when it is dropped."""
        stored = self.tensors[name]
        lead = stored.start % mmap.ALLOCATIONGRANULARITY
        with stored.path.open("rb") as stream:
            pages = mmap.mmap(
                stream.fileno(), lead + stored.nbytes, offset=stored.start - lead, access=mmap.ACCESS_COPY
            )
        data = torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
        return data.view(*stored.shape[:-1], -1)

    def floats(self, name: str) -> Tensor:
        """A tensor's values: in its own type if that is a float, else dequantised to fp32."""
        stored = self.tensors[name]
        if stored.type in FLOAT_TYPES:
            return self.rows(name).view(FLOAT_TYPES[stored.type]).clone()  # the file may be written again
        try:
            with np.errstate(invalid="ignore"):
                return torch.from_numpy(dequantize(self.rows(name).numpy(), stored.type))
        except NotImplementedError:
            raise self.refusal(f"{name} is in {type_name(stored)}, which the gguf package cannot dequantise") from None

    def refusal(self, cause: str) -> SpecloopError:
        return SpecloopError(f"cannot load the GGUF file {self.name!r}: {cause}")


def type_name(stored: StoredTensor) -> str:
    """As `Blocks` spells it: q4_0."""
    return stored.type.name.lower()
