"""An engine's buffers and graphs: when they are made, and whether they still serve."""

import weakref
from typing import TYPE_CHECKING, Any

from torch.utils.weak import WeakIdKeyDictionary

from specloop.core.sequences import Sequences
from specloop.drafters.base import Drafter, WrappedDrafter
from specloop.engine.budget import KVBudget
from specloop.engine.launcher import Launcher
from specloop.engine.step import Stepper
from specloop.engine.stopwatch import Stopwatch

if TYPE_CHECKING:
    from specloop.engine.engine import Engine

_LENGTH_STEP = 512  # buffers that graphs hold grow by this many positions, so that few calls have to capture again
_POOL_STEP = 4096  # and their pools by this many tokens

# A drafter may serve several engines in turn. This holds the `Sequences` that its buffers were last made for.
_allocated: Any = WeakIdKeyDictionary()


class Buffers:
    """Graphs hold the buffers' addresses, so with graphs both outlive a call.

    busy   whether requests are using them.
    sizes  their slots and length, when they were last made.
    like   the buffers of the engine that this one is a variant of. With graphs these start as large, so that both
           engines pad a step alike.
    """

    def __init__(self, budget: KVBudget, like: "Buffers | None" = None) -> None:
        self.sizes: tuple[int, int] = (0, 0)
        self._first_sizes = self.sizes if like is None else like.sizes
        self.budget, self.busy = budget, False
        budget.join(self)
        self.launcher: Launcher | None = None
        self._parts: tuple[object, ...] = ()
        self._revision: object = None

    def serve(self, engine: "Engine", slots: int, length: int) -> bool:
        """The drafter may have been trained since, or have served another engine."""
        if self.launcher is None or self._parts != _parts_of(engine) or not self.have_drafter:
            return False
        sequences = self.launcher.stepper.sequences
        return slots <= len(sequences) and length <= sequences.max_length and self._revision == _revision_of(engine)

    @property
    def have_drafter(self) -> bool:
        """Whether the drafter's buffers are still the ones that it made for these."""
        assert self.launcher is not None
        drafter, sequences = self.launcher.stepper.drafter, self.launcher.stepper.sequences
        return drafter is None or _allocated.get(_innermost(drafter), type(None))() is sequences

    def make(
        self, engine: "Engine", slots: int, length: int, stopwatch: Stopwatch, *, in_advance: bool = False
    ) -> Launcher:
        target, drafter = engine.target, engine.drafter
        if engine.graphs:
            if self.sizes == (0, 0):
                slots = max(slots, min(self._first_sizes[0], engine.batch_size))
                length = max(length, self._first_sizes[1])
            if self.launcher is not None and self._parts == _parts_of(engine):
                slots = max(slots, len(self.launcher.stepper.sequences))
                length = max(length, self.launcher.stepper.sequences.max_length)
            length = -(-length // _LENGTH_STEP) * _LENGTH_STEP
        self.free()
        self.sizes = slots, length
        scorer = engine.scorer or target
        sequences = Sequences(
            slots=slots,
            max_length=min(length, target.context_limit),
            eos_ids=scorer.eos_ids,
            device=target.device,
            backend=engine.backend,
            static=engine.static,
        )
        if drafter is not None:
            _allocated[_innermost(drafter)] = weakref.ref(sequences)
        stepper = Stepper(
            scorer,
            sequences,
            stopwatch,
            drafter=drafter,
            shape=engine.tree,
            verifier=engine.verifier,
            policy=engine.policy,
            max_num_tokens=engine.max_num_tokens,
            pads_trees=in_advance,
        )
        self.launcher = Launcher(stepper, graphs=engine.graphs, in_advance=in_advance)
        self._parts, self._revision = _parts_of(engine), _revision_of(engine)
        return self.launcher

    @property
    def pool_bytes(self) -> int:
        return 0 if self.launcher is None else self.launcher.pool_tokens * self.launcher.token_bytes

    def take_up(self) -> int:
        """Requests are about to use them. Returns the bytes that the pools may take."""
        assert self.launcher is not None
        self.busy = True
        return self.budget.measure(self, self.launcher.stepper.logit_bytes)

    def resize_pools(self, tokens: int, most: int) -> None:
        """Make room for requests whose lengths sum to `tokens`, and for no more than `most`."""
        launcher = self.launcher
        assert launcher is not None
        if launcher.has_graphs:
            tokens = -(-tokens // _POOL_STEP) * _POOL_STEP
        tokens = min(tokens, most)
        self.budget.make_room(self, tokens * launcher.token_bytes)
        launcher.resize_pools(tokens)

    def rest(self) -> None:
        """The last request has ended."""
        self.busy = False
        if self.launcher is not None and not self.launcher.in_advance:
            self.budget.rest(self)

    def evict(self) -> None:
        """Another engine needs the memory. A drafter keeps hold of its pools, so they are emptied first."""
        if self.launcher is not None:
            self.launcher.resize_pools(0)
        self.free()

    def free(self) -> None:
        self.launcher = None


def forget_allocation(drafter: Drafter) -> None:
    """The drafter has given up its buffers."""
    _allocated.pop(_innermost(drafter), None)


def _parts_of(engine: "Engine") -> tuple[object, ...]:
    """By identity. The launcher keeps them alive."""
    parts = (engine.drafter, engine.tree, engine.verifier, engine.policy, engine.scorer)
    return *map(id, parts), engine.max_num_tokens, engine.graphs


def _revision_of(engine: "Engine") -> object:
    return None if engine.drafter is None else engine.drafter.weights_revision()


def _innermost(drafter: Drafter) -> Drafter:
    return _innermost(drafter.inner) if isinstance(drafter, WrappedDrafter) else drafter
