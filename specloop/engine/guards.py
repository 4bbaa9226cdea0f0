"""Refusing to decode after a user's code has changed a request's settings or the target's weights.

Plain decoding would change with them, so no comparison of outputs could show it.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from specloop.compat.torch import version_of
from specloop.core.sampling import Sampling
from specloop.core.sequences import Sequences
from specloop.engine.parts import Parts
from specloop.errors import SpecloopError
from specloop.target import Target
from specloop.target.fingerprint import stale_weights
from specloop.target.packed import PackedWeight

# Hashing the weights costs about as much as a dozen steps, so a large target's are not hashed after every call.
_SMALL_TARGET_BYTES = 2**26
_STEPS_PER_HASH = 1024


class SettingsGuard:
    """Holds a copy of the settings as they were admitted. It does nothing without `culprits`, the user's parts.

    Where reads are free, each step compares the values. With static shapes a step compares version counters, on the
    host. A write through `.data` moves no counter, so the device also compares the values whenever requests are
    admitted, and that result is read when the engine falls idle.
    """

    def __init__(self, sequences: Sequences, culprits: Sequence[str]) -> None:
        self._sequences, self._culprits = sequences, culprits
        self._marks: dict[str, object] = {}
        self._rows: dict[int, Sampling] = {}
        self._samplings: list[tuple[Sampling, Sampling]] = []  # each with a copy
        self._bits: Tensor | None = None
        self._differs: Tensor | None = None

    def record(self) -> None:
        """Requests have been admitted."""
        if not self._culprits:
            return
        sequences = self._sequences
        self._marks = {name: self._mark(column) for name, column in sequences.settings.items()}
        self._rows = dict(sequences.sampling)
        distinct = {id(sampling): sampling for sampling in self._rows.values()}
        self._samplings = [(sampling, copy.copy(sampling)) for sampling in distinct.values()]
        if sequences.static:
            self._bits = self._current_bits()

    def check(self, view: Sequences) -> None:
        """A part has been given these rows. Nothing is read from a GPU."""
        if not self._marks:
            return
        for name, column in view.settings.items():
            admitted = self._marks[name]
            if isinstance(admitted, list):
                admitted = admitted[view.first_row : view.first_row + len(view)]
            if self._mark(column) != admitted:
                raise self._refusal(name)
        if not self._sequences.sampling.items() <= self._rows.items():
            raise self._refusal("sampling")

    def check_before_admission(self) -> None:
        """An admission overwrites the evidence. Nothing is read from a GPU."""
        self.check(self._sequences)
        if any(sampling != kept for sampling, kept in self._samplings):
            raise self._refusal("sampling")
        if self._bits is not None:
            differs = (self._current_bits() != self._bits).any(1)
            self._differs = differs if self._differs is None else self._differs | differs

    def check_when_idle(self) -> None:
        """No step is in flight, so the read waits for nothing."""
        self.check_before_admission()
        differs, self._differs = self._differs, None
        if differs is not None:
            for name, changed in zip(self._marks, differs.tolist(), strict=True):
                if changed:
                    raise self._refusal(name)

    def _mark(self, column: Tensor) -> object:
        if not self._sequences.static:
            return column.tolist()
        return None if column.is_inference() else version_of(column)  # one made in a step has replaced the engine's

    def _current_bits(self) -> Tensor:
        return torch.stack([column.view(torch.int64) for column in self._sequences.settings.values()])

    def _refusal(self, setting: str) -> SpecloopError:
        return SpecloopError(
            f"{' or '.join(self._culprits)} changed a request's `{setting}`, so the output is not what was asked for. "
            "A part may only read `sequences`: clone a tensor before you change it"
        )


class WeightsGuard:
    """Keeps an engine from decoding with stale weights.

    The target's quick checks run around every call, and between the steps that the caller drives. A hash of all its
    weights runs at times, off the clock. A model that only specloop's own code holds is not checked.

    On a GPU the checks between steps read no values. So a write through `.data` under running requests is reported only
    when the last of them ends.
    """

    def __init__(self, target: Target, parts: Parts) -> None:
        self._target = target
        self._parts = parts
        self._weights_version = target.weights_version
        self._unhashed_steps = 0
        self._has_hashed = False
        self._is_uninterrupted = False

    def begin_call(self) -> None:
        """Refuse a stale target. No request is in flight, so a refresh since the last call does no harm."""
        if self._target.is_stale():
            raise stale_weights(self._target.name)
        self._weights_version = self._target.weights_version

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """The caller's code does not run between these steps, so only the last one is followed by a check."""
        self._is_uninterrupted = True
        try:
            yield
        finally:
            self._is_uninterrupted = False

    def before_step(self) -> None:
        """Nothing is read from a GPU."""
        self._unhashed_steps += 1
        if not self._is_uninterrupted:
            self._require_current(glance=True)

    def end_call(self) -> None:
        self._require_current(glance=self._is_uninterrupted)
        is_due = self._unhashed_steps >= _STEPS_PER_HASH
        if is_due or (self._culprits and (not self._has_hashed or self._is_small())):
            self.hash_weights()

    def hash_weights(self) -> None:
        if self._target.is_shared or (self._culprits and self._unhashed_steps):
            require_same_weights(self._target, self._culprits)
            self._unhashed_steps = 0
            self._has_hashed = True

    @property
    def _culprits(self) -> str:
        """The user's parts, which a refusal names. Empty if there are none."""
        return " or ".join(self._parts.of_user)

    def _require_current(self, *, glance: bool) -> None:
        target = self._target
        if target.weights_version != self._weights_version:
            raise SpecloopError(
                f"the weights of {target.name} were refreshed while this engine had requests in flight; "
                "finish or abort every engine's requests before engine.refresh_weights()"
            )
        if target.is_stale(glance=glance):
            raise stale_weights(target.name, self._culprits)

    def _is_small(self) -> bool:
        writable = (weight for weight in self._target.held_model.parameters() if not isinstance(weight, PackedWeight))
        return sum(weight.numel() * weight.element_size() for weight in writable) <= _SMALL_TARGET_BYTES


def require_same_weights(target: Target, culprit: str) -> None:
    """Layers that training keeps in host memory are not fetched for this: it checks them once they are back."""
    if not target.offload.is_away and target.edited:
        raise stale_weights(target.name, culprit)
