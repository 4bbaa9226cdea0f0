"""The `eval` group of a job."""

import sys
from collections.abc import Iterable
from typing import Any

from hydra.core.hydra_config import HydraConfig
from transformers import set_seed

from specloop.cli.identity import job_identity
from specloop.cli.settings import Settings
from specloop.engine import Engine
from specloop.evaluation import conditions
from specloop.evaluation.journal import Journal
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.profiling import write_trace
from specloop.evaluation.rollout import ReplayEvaluation, Rollout
from specloop.evaluation.rounds import Round, Turn, in_input_order
from specloop.evaluation.schedule import Schedule, traced
from specloop.evaluation.summary import summarise
from specloop.evaluation.trust import require_replayable
from specloop.reporting.files import RunFolder
from specloop.reporting.terminal import with_progress


class EvaluationJob:
    """The prompts and the engine are checked on construction, before any training."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._evaluation: LiveEvaluation | ReplayEvaluation
        asked: dict[str, Any] = dict(max_new_tokens=settings.max_new_tokens, sampling=settings.sampling)
        engine.verifier.check_sampling(settings.sampling)
        if settings.replay:
            require_replayable(engine)
            self._evaluation = ReplayEvaluation(engine, self._rollout(asked), trace=settings.trace)
        else:
            rollout = self._rollout(asked) if settings.cached_baseline else None
            asked |= dict(rollout=rollout, trace=settings.trace, arrival_rate=settings.arrival_rate)
            self._evaluation = LiveEvaluation(engine, settings.prompts, **asked)

    def run(self, folder: RunFolder, training: dict[str, Any] | None) -> tuple[dict[str, Any], list[Turn]]:
        """The contents of results.json, and the turns in input order."""
        settings, rounds = self._settings, []
        set_seed(settings.sampling.seed % 2**32)  # a user's part may draw from generators that earlier jobs have used
        try:
            for round in with_progress(self._rounds(folder), sum(len(prompt.turns) for prompt in settings.prompts)):
                folder.save_progress(round.turns)
                rounds.append(round)
        except KeyboardInterrupt:
            _say(f"Interrupted. To carry on, repeat the command with the same run folder, {folder.path}")
            raise
        turns = in_input_order(rounds)
        results = {
            "config": settings.config,
            "environment": conditions.environment(self._engine),
            "prompts_fingerprint": conditions.fingerprint(settings.prompts),
            **summarise(rounds),
            "startup_seconds": dict(self._engine.startup_seconds),
            "training": training,
            "notes": conditions.notes(self._evaluation, turns) + (training["notes"] if training else _unused()),
        }
        return results, turns

    def profile(self, folder: RunFolder) -> None:
        settings, engine = self._settings, self._engine
        prompts = settings.prompts[: engine.batch_size]
        schedule = Schedule(engine.target, prompts, max_new_tokens=settings.max_new_tokens, sampling=settings.sampling)
        write_trace(engine, traced(next(schedule.rounds(engine.batch_size)), 0), folder.path / "trace.json")

    def _rollout(self, asked: dict[str, Any]) -> Rollout:
        settings = self._settings
        return Rollout(
            self._engine.target, settings.prompts, cache_dir=settings.cache_dir, batch_size=settings.batch_size, **asked
        )

    def _rounds(self, folder: RunFolder) -> Iterable[Round]:
        if isinstance(self._evaluation, ReplayEvaluation):
            return self._evaluation  # what takes time is the rollout, which the cache keeps as it goes
        journal = Journal(folder.journal, job_identity(self._engine, self._settings))
        if journal.replaced:
            _say("The unfinished evaluation in this folder had other settings, code or weights; starting afresh.")
        elif journal.finished:
            _say(f"Carrying on after {len(journal.finished)} finished rounds.")
        return self._evaluation.rounds(journal)


def _unused() -> list[str]:
    if any(override.lstrip("+").startswith(("train.", "train/")) for override in HydraConfig.get().overrides.task):
        return ["Nothing was trained, so the train settings have no effect; train.enabled=true trains a loaded head."]
    return []


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
