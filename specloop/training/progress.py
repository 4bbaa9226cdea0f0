"""All that a killed run needs in order to go on, in one file that is replaced whole."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specloop.errors import SpecloopError
from specloop.storage import checksum, replacing

_FORMAT = 1
_DIGITS = 8


@dataclass
class Progress:
    """`recipe` is all that decides the result. `best` is the entry of `history` with the longest acceptance."""

    recipe: dict[str, str]
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, float] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """`torch.load` checks no checksum, so one of the whole file ends it, as the comment of torch's zip archive."""
        with replacing(path) as scratch, scratch.open("wb+") as file:
            try:
                torch.save({"format": _FORMAT, **vars(self)}, file)
            except RuntimeError as error:  # torch fails again as it closes the archive, which hides the cause
                raise error.__context__ or error from None
            file.seek(-2, os.SEEK_END)
            file.write(_DIGITS.to_bytes(2, "little"))
            size = file.tell()
            file.seek(0)
            file.write(checksum(file, size).encode())

    @classmethod
    def resume(cls, path: Path, recipe: dict[str, str]) -> "Progress":
        if not path.exists():
            return cls(recipe)
        try:
            with path.open("rb") as file:
                whole = checksum(file, max(0, path.stat().st_size - _DIGITS)).encode() == file.read()
        except OSError as error:
            raise SpecloopError(f"cannot read {path}: {error.strerror}") from error
        if not whole:
            raise SpecloopError(f"{path} is damaged; delete it to train from the start")
        stored = torch.load(path, map_location="cpu", weights_only=True)
        if (found := stored.pop("format", None)) != _FORMAT:
            raise SpecloopError(f"{path} has format {found}, and this release of specloop reads format {_FORMAT}")
        if changed := [key for key, value in stored["recipe"].items() if recipe.get(key) != value]:
            raise SpecloopError(
                f"{path} belongs to a run with other settings ({', '.join(changed)}); "
                "use another run folder, or delete it to train from the start"
            )
        return cls(**stored)
