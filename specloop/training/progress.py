"""All that a killed run needs in order to go on, in one file that is replaced whole."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specloop.errors import SpecloopError
from specloop.storage import replacing

_FORMAT = 1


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
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.save({"format": _FORMAT, **vars(self)}, file)

    @classmethod
    def resume(cls, path: Path, recipe: dict[str, str]) -> "Progress":
        if not path.exists():
            return cls(recipe)
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise SpecloopError(f"{path} is damaged; delete it to train from the start") from error
        if (found := stored.pop("format", None)) != _FORMAT:
            raise SpecloopError(f"{path} has format {found}, and this release of specloop reads format {_FORMAT}")
        if changed := [key for key, value in stored["recipe"].items() if recipe.get(key) != value]:
            raise SpecloopError(
                f"{path} belongs to a run with other settings ({', '.join(changed)}); "
                "use another run folder, or delete it to train from the start"
            )
        return cls(**stored)
