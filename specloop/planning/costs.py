"""What a step costs on one device: a table of measured times, read by interpolation."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specloop.errors import SpecloopError
from specloop.storage import replacing

FORMAT = 1
_MOST_NOISE = 0.2
Array = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The measured times of engine steps on one device, from which speed-ups are predicted.

    Times are in seconds, in tables over b `batch_sizes`, c `contexts`, n `nodes` and l `prompt_lengths`.

    conditions  the device, threads, versions, target, drafter, verifier and sampling that it holds for.
    padded      whether a step's cost follows its padded shape, as on a GPU, and not its non-empty nodes.
    capturable  whether the drafter lets such a step leave out the idle rows at the batch's end.
    plain       [b, c]: a step of an engine without a drafter.
    target      [b, c, n]: a whole step over trees of that many nodes, which took no time to draft.
    empty       [b, c]: what each empty node of a tree adds.
    draft       [b, c, 4]: what the drafter adds for its first level, for each later level, for each node that it
                expands beyond one a level, and for each level of a dynamic tree.
    dynamic     whether that last cost was measured.
    noise       [b, c]: how far the timings of steps were from their medians, on average, as a fraction.
    prompt      [l, 2]: one request's prefill, and what the drafter adds to it.
    """

    conditions: dict[str, Any]
    padded: bool
    capturable: bool
    dynamic: bool
    batch_sizes: list[int]
    contexts: list[int]
    nodes: list[int]
    prompt_lengths: list[int]
    plain: list[list[float]]
    target: list[list[list[float]]]
    empty: list[list[float]]
    draft: list[list[list[float]]]
    noise: list[list[float]]
    prompt: list[list[float]]

    @property
    def noisy(self) -> bool:
        """Whether the timings scattered so much that the machine was probably busy."""
        return max(map(max, self.noise)) > _MOST_NOISE

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cost model to a JSON file."""
        with replacing(Path(path)) as scratch:
            scratch.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, such as a plan's costs.json."""
        try:
            fields = dict(json.loads(Path(path).read_text()))
            if (found := fields.pop("format", None)) != FORMAT:
                raise ValueError(f"it has format {found}, and this release of specloop reads format {FORMAT}")
            return cls(**fields)
        except (OSError, TypeError, ValueError) as error:
            raise SpecloopError(f"cannot read the cost model {path}: {error}") from error

    def covers(self, *, batch_size: int, nodes: int, context: int) -> bool:
        """Whether the measurements reach these sizes."""
        return batch_size <= self.batch_sizes[-1] and nodes <= self.nodes[-1] and context <= self.contexts[-1]

    def plain_seconds(self, rows: ArrayLike, context: ArrayLike, *, empty: ArrayLike) -> Array:
        """The time of plain steps. Each argument has an entry for each step; `empty` counts the batch's empty nodes."""
        return self._at(self.plain, rows, context) + self._at(self.empty, rows, context) * np.asarray(empty)

    def target_seconds(self, rows: ArrayLike, context: ArrayLike, nodes: ArrayLike, *, empty: ArrayLike) -> Array:
        """The time of steps that verify trees, without the drafting. `nodes` is the mean over a step's rows."""
        live = (self._at(self.target, rows, context) * _weights("nodes", self.nodes, nodes)).sum(1)
        return live + self._at(self.empty, rows, context) * np.asarray(empty)

    def draft_seconds(
        self, rows: ArrayLike, context: ArrayLike, levels: ArrayLike, expanded: ArrayLike, *, dynamic: bool
    ) -> Array:
        """The time of drafting. `levels` is the most of any row, and `expanded` the mean nodes given children."""
        if dynamic and not self.dynamic:
            raise SpecloopError("these costs lack a dynamic tree's; measure them with an engine that has tree=dynamic")
        levels, expanded = np.asarray(levels), np.asarray(expanded)
        counts = np.stack([levels > 0, np.maximum(levels - 1, 0), expanded - levels, levels * dynamic], axis=1)
        return np.maximum((self._at(self.draft, rows, context) * counts).sum(1), 0)

    def prompt_seconds(self, lengths: ArrayLike, *, drafting: bool) -> Array:
        """The prefill time of prompts of these lengths; with `drafting`, the drafter's prefill too."""
        seconds = _weights("prompt length", self.prompt_lengths, lengths) @ np.asarray(self.prompt)
        return seconds.sum(1) if drafting else seconds[:, 0]

    def _at(self, table: Sequence[Any], rows: ArrayLike, context: ArrayLike) -> Array:
        weights = _weights("batch size", self.batch_sizes, rows), _weights("context", self.contexts, context)
        return np.einsum("sb,sc,bc...->s...", *weights, np.asarray(table))


def _weights(name: str, axis: Sequence[int], values: ArrayLike) -> Array:
    """[values, axis], for linear interpolation. Below the axis its first point serves; nothing is extrapolated."""
    values = np.asarray(values, dtype=np.float64)
    if (most := values.max(initial=0)) > axis[-1]:
        raise SpecloopError(f"the costs were measured up to {name} {axis[-1]}, and this prediction needs {most:g}")
    return np.stack([np.interp(values, axis, point) for point in np.eye(len(axis))], axis=1)
