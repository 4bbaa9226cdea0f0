"""How a step reaches the device: as one graph, with only the target in a graph, or op by op."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from specloop.core.shapes import TreeShape
from specloop.engine.graphs import Graphs, Recorder
from specloop.engine.prefill import Piece
from specloop.engine.step import Stepper
from specloop.engine.tally import Tallies
from specloop.target import Block, TargetOutput


class Launcher:
    def __init__(self, stepper: Stepper, recorder: Recorder | None = None) -> None:
        self.stepper = stepper
        self._steps = Graphs(recorder, self._rehearsal) if recorder else None
        self._forwards = Graphs(recorder, self._rehearsal) if recorder else None
        parts = {"drafter": stepper.drafter, "verifier": stepper.verifier}
        self._eager = [f"{role} {part.name}" for role, part in parts.items() if part and not part.capturable]
        self._missed = 0  # steps since the drafter last proposed or caught up

    def launch(self, shape: TreeShape | None, rows: int, pieces: Sequence[Piece]) -> Tallies:
        """One step for the trees of the first `rows` rows, if any, and these pieces of prompts."""
        stepper, sequences = self.stepper, self.stepper.sequences
        whole = not self._eager and not stepper.grammars
        if whole and sequences.static:
            sequences = sequences.first(1 << (rows - 1).bit_length())
        if pieces:
            with stepper.stopwatch.phase("prompt"):
                return stepper.step(sequences, shape, pieces) if rows else stepper.read_prompts(pieces)
        if whole and self._steps is not None:
            key = (
                repr(shape),
                len(sequences),
                Block.context_for(sequences, 0),
                sequences.traits,
                stepper.cache.positions,
            )
            if self._steps.prepare(key, partial(stepper.step, sequences, shape)):
                with stepper.stopwatch.phase("graph"):
                    return self._steps.replay(key)
        return stepper.step(sequences, shape, forward=self._forward)

    def ready_drafter(self, shape: TreeShape | None) -> None:
        """Before each step with trees: a drafter that sat out catches up, if it is to draft or can hold no more."""
        stepper = self.stepper
        if stepper.drafter is None:
            return
        if self._missed and (shape is not None or self._missed == stepper.drafter.backlog):
            with stepper.stopwatch.phase("draft"):
                stepper.tell_drafter("catch_up", stepper.sequences, self._missed)
            self._missed = 0
        self._missed += shape is None

    def notes(self) -> Iterator[str]:
        """What ran outside a graph, and why."""
        if self._steps is None or self._forwards is None:
            return
        if self._forwards.failure:
            yield f"The target cannot be captured in a CUDA graph, so every step ran eagerly: {self._forwards.failure}"
            return
        if self._steps.failure:
            yield f"The step cannot be captured, so only the target ran in a CUDA graph: {self._steps.failure}"
        for part in self._eager:
            yield f"The {part} is not `capturable`, so only the target ran in a CUDA graph."

    def _forward(self, blocks: list[Block]) -> list[TargetOutput]:
        stepper, (block,) = self.stepper, blocks
        if self._forwards is None or block.context is None:
            return stepper.forward(blocks)
        stepper.cache.reserve(block.context)
        inputs = (block.tokens, block.starts, block.depths, block.visible)
        context, backend = block.context, block.backend
        key = (block.tokens.shape, context, stepper.cache.positions)

        def work(tokens: Tensor, starts: Tensor, depths: Tensor, visible: Tensor) -> TargetOutput:
            return stepper.forward([Block(tokens, starts, depths, visible, context, backend=backend)])[0]

        if not self._forwards.prepare(key, work, inputs):
            return stepper.forward(blocks)
        logits, features = self._forwards.replay(key, inputs)
        # A part may keep what it is given, and the next replay overwrites these.
        return [TargetOutput(logits.clone(), None if features is None else features.clone())]

    @contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Untimed, and with every row idle: a step then changes nothing."""
        active = self.stepper.sequences.active
        with self.stepper.stopwatch.paused():
            saved = active.clone()
            active.zero_()
            try:
                yield
            finally:
                active.copy_(saved)
