"""The keys of a user's code in a training recipe. A global that training itself changes is state, and not a setting."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from specloop.core.code_identity import SOURCE_FILES, Place, code_digest, digests_by_place
from specloop.core.ranks import Ranks
from specloop.drafters import TrainableDrafter
from specloop.errors import SpecloopError
from specloop.storage import digest, replacing
from specloop.training.settings import Training
from specloop.training.state import STATE_FILE

_DRAFTER, _LOSS = "the code that the drafter calls", "train.loss"
_RECORD = ".training_code.json"


class CodeKeys:
    """`keys` are those of the folder's run, if the code differs from that run's only in what its training changed.

    So a loss may count its calls in a global, and an edit to a constant beside the counter is still another run.
    Code that cannot be hashed gets a key that never recurs, and `known` is false.
    """

    def __init__(self, drafter: TrainableDrafter, training: Training, folder: Path, ranks: Ranks) -> None:
        self._path = folder / _RECORD
        self._writes = ranks.rank == 0
        self._trained = False
        layers = list(dict.fromkeys([drafter, *map(type, drafter.modules())]))
        self._code: list[object] = [*layers, training.loss_function]
        self._start = digests_by_place(self._code)
        self._changing: set[Place] = set()
        self.known = ranks.first(lambda: self._start is not None)
        self.keys = ranks.first(lambda: self._earlier_keys(folder) or _keys(layers, training))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap training, and record afterwards which globals it changed."""
        try:
            yield
        finally:
            if self._trained:
                with suppress(SpecloopError):  # the first record stands, and training's own error matters more
                    self._record()

    def on_entry(self, entry: dict[str, float]) -> None:
        """The first record precedes the first saved state, since a killed process records nothing at its end."""
        if entry["step"] and not self._trained:
            self._trained = True
            self._record()

    def _record(self) -> None:
        if not self._writes or self._start is None or (now := digests_by_place(self._code)) is None:
            return
        changing = self._changing | (_differences(self._start, now) - {SOURCE_FILES})
        if not changing:
            return
        record = {"keys": self.keys, "digests": list(self._start.items()), "changing": sorted(changing)}
        with replacing(self._path) as scratch:
            scratch.write_text(json.dumps(record))

    def _earlier_keys(self, folder: Path) -> dict[str, str] | None:
        if self._start is None or not (folder / STATE_FILE).exists():
            return None
        try:
            record: dict[str, Any] = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return None
        earlier = {tuple(place): value for place, value in record["digests"]}
        changing = set(map(tuple, record["changing"]))
        for place in _differences(earlier, self._start) - changing:
            came_or_went = (place in earlier) != (place in self._start)  # as the entries of a growing cache do
            if not (came_or_went and any(place[:end] in changing for end in range(len(place)))):
                return None
        self._changing = changing
        return record["keys"]


def _differences(before: dict[Place, str], after: dict[Place, str]) -> set[Place]:
    return {place for place in before.keys() | after.keys() if before.get(place) != after.get(place)}


def _keys(layers: list[Any], training: Training) -> dict[str, str]:
    digests = list(map(code_digest, layers))
    keys = {_DRAFTER: uuid4().hex if None in digests else digest(digests)}
    if training.loss_function:
        keys[_LOSS] = code_digest(training.loss_function) or uuid4().hex
    return keys
