"""The drafter's acceptance length on held-out answers, which decides which weights training keeps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch

from specloop.core.ranks import Ranks
from specloop.core.seeding import seeded
from specloop.core.user_code import blamed_on
from specloop.engine import Engine, Output
from specloop.engine.guards import require_same_weights
from specloop.engine.request import Request
from specloop.errors import SpecloopError
from specloop.rollouts.replay import Recording, replay
from specloop.rollouts.replay_guards import ReplayError
from specloop.rollouts.text import Text
from specloop.verifiers import Match

_BATCH_SIZE = 64
_TRIAL_TOKENS = 8


class Validator:
    """Scores the engine's drafter and tree on the target's answers. The ranks share out the answers.

    It replays them, unless the drafter reads what a rollout lacks, such as the target's KV. Then it decodes live.
    """

    def __init__(self, engine: Engine, answers: Sequence[tuple[Request, Text]], ranks: Ranks) -> None:
        assert engine.drafter is not None
        if all(text.supervised.sum() < 2 for _, text in answers):
            raise SpecloopError(
                "the target ends every held-out answer at its first token, so there is nothing to draft"
            )
        self._engine, self._ranks = engine, ranks
        self._is_live = bool(engine.drafter.target_kv_layers)
        self._recordings = []
        for request, text in answers[ranks.share(answers)]:
            features = text.features(engine.target, engine.drafter.taps) or [torch.zeros(len(text) - 1, 0)]
            self._recordings.append(Recording(request, text.tokens, torch.cat(features, dim=1)))

    def try_out(self) -> None:
        """Score the start of one answer, so that a drafter which cannot decode fails before it trains."""
        with seeded(0, self._engine.target.device):
            self._outputs([each._replace(request=_shortened(each.request)) for each in self._recordings[:1]])

    def acceptance_length(self) -> float:
        self._ranks.own(require_same_target, self._engine)
        emitted = list(chain.from_iterable(self._ranks.each(self._emitted_per_step)))
        return sum(emitted) / len(emitted)

    def _emitted_per_step(self) -> list[int]:
        return [count for output in self._outputs(self._recordings) for count in output.emitted_per_step]

    def _outputs(self, recordings: Sequence[Recording]) -> list[Output]:
        if not recordings:
            return []
        _forget_requests(self._engine)
        if not self._is_live:
            try:
                return replay(self._engine, recordings, batch_size=_BATCH_SIZE)
            except ReplayError:
                self._is_live = True
        return _decode_live(self._engine, [recording.request for recording in recordings])


def require_same_target(engine: Engine) -> None:
    assert engine.drafter is not None
    require_same_weights(engine.target, f"the loss or the optimiser of drafter {engine.drafter.name}")


def try_decoding(engine: Engine, request: Request) -> None:
    """Check that the engine can decode, as `Validator.try_out` does, before there are any answers."""
    with seeded(0, engine.target.device):
        _decode_live(engine, [_shortened(request)])


def _shortened(request: Request) -> Request:
    return replace(request, limit=min(request.limit, len(request.prompt_ids) + _TRIAL_TOKENS))


def _forget_requests(engine: Engine) -> None:
    """Every validation has the same answers, and a drafter with a memory would recall them."""
    assert engine.drafter is not None
    with blamed_on(f"drafter {engine.drafter.name}"), torch.inference_mode():
        engine.drafter.forget_requests()


def _decode_live(engine: Engine, requests: Sequence[Request]) -> list[Output]:
    """Decode live with a replay's settings. A cached prefix or a graph would hold what earlier weights computed."""
    live = engine.variant(
        verifier=Match(),
        policy=None,
        max_concurrency=None,
        batch_size=min(len(requests), _BATCH_SIZE),
        prefix_cache=False,
        graphs=False,
        overlap=False,
    )
    return live.run(requests).outputs
