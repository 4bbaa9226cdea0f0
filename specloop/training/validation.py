"""The drafter's acceptance length on held-out answers, which decides which weights training keeps."""

from collections.abc import Sequence
from itertools import chain

import torch

from specloop.core.ranks import Ranks
from specloop.engine import Engine
from specloop.engine.guards import require_same_weights
from specloop.engine.request import Request
from specloop.errors import SpecloopError
from specloop.rollouts.replay import Recording, replay
from specloop.rollouts.text import Text

_REPLAY_BATCH_SIZE = 64


class Validator:
    """Replays the target's answers with the engine's drafter and tree. The ranks share out the answers."""

    def __init__(self, engine: Engine, answers: Sequence[tuple[Request, Text]], ranks: Ranks) -> None:
        assert engine.drafter is not None
        if all(text.supervised.sum() < 2 for _, text in answers):
            raise SpecloopError(
                "the target ends every held-out answer at its first token, so there is nothing to draft"
            )
        self._engine, self._ranks = engine, ranks
        self._culprit = f"the loss or the optimiser of drafter {engine.drafter.name}"
        self._recordings = []
        for request, text in answers[ranks.share(answers)]:
            features = text.features(engine.target, engine.drafter.taps) or [torch.zeros(len(text) - 1, 0)]
            self._recordings.append(Recording(request, text.tokens, torch.cat(features, dim=1)))

    def require_same_target(self) -> None:
        self._ranks.own(require_same_weights, self._engine.target, self._culprit)

    def acceptance_length(self) -> float:
        self.require_same_target()
        emitted = list(chain.from_iterable(self._ranks.each(self._emitted_per_step)))
        return sum(emitted) / len(emitted)

    def _emitted_per_step(self) -> list[int]:
        outputs = replay(self._engine, self._recordings, batch_size=_REPLAY_BATCH_SIZE) if self._recordings else []
        return [count for output in outputs for count in output.emitted_per_step]
