"""The `eval` group of a job."""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

from hydra.core.hydra_config import HydraConfig
from transformers import set_seed

from specloop.cli.identity import job_identity
from specloop.cli.settings import Settings
from specloop.cli.team import Team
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
from specloop.store import digest


class EvaluationJob:
    """The prompts and the engine are checked on construction, before any training."""

    def __init__(self, engine: Engine, settings: Settings, team: Team) -> None:
        self._engine, self._settings, self._team = engine, settings, team
        self._evaluation: LiveEvaluation | ReplayEvaluation
        asked: dict[str, Any] = dict(max_new_tokens=settings.max_new_tokens, sampling=settings.sampling)
        engine.verifier.check_sampling(settings.sampling)
        if settings.replay:
            require_replayable(engine)
            self._evaluation = ReplayEvaluation(engine, self._rollout(asked), trace=settings.trace)
        else:
            rollout = self._rollout(asked) if settings.cached_baseline else None
            asked |= dict(rollout=rollout, trace=settings.trace, arrival_rate=settings.arrival_rate)
            self._evaluation = LiveEvaluation(engine, settings.prompts, copies=team.copies, **asked)

    def run(self, folder: RunFolder | None, training: dict[str, Any] | None) -> tuple[dict[str, Any], list[Turn]]:
        """The contents of results.json, and the turns in input order. Only the rank that writes has a folder."""
        settings, copies = self._settings, self._team.copies
        # A user's part may draw from generators that earlier jobs have used.
        set_seed((settings.sampling.seed + copies.rank) % 2**32)
        coming = self._rounds(folder)
        rounds = list(coming) if folder is None else self._recorded(coming, folder)
        turns = in_input_order(rounds)
        notes, *others = copies.each(conditions.notes, self._evaluation, turns)
        notes += [note for note in dict.fromkeys(chain(*others)) if note not in notes]
        results = {
            "config": settings.config,
            "environment": {**conditions.environment(self._engine), "parallel": settings.sizes},
            "prompts_fingerprint": conditions.fingerprint(settings.prompts),
            **summarise(rounds),
            "startup_seconds": dict(self._engine.startup_seconds),
            "training": training,
            "notes": notes + (training["notes"] if training else _unused()),
        }
        return results, turns

    def profile(self, folder: RunFolder | None) -> None:
        if self._team.copies.rank:
            return
        settings, engine = self._settings, self._engine
        prompts = settings.prompts[: engine.batch_size]
        schedule = Schedule(engine.target, prompts, max_new_tokens=settings.max_new_tokens, sampling=settings.sampling)
        path = folder.path / "trace.json" if folder else None
        write_trace(engine, traced(next(schedule.rounds(engine.batch_size)), 0), path)

    def _recorded(self, coming: Iterable[Round], folder: RunFolder) -> list[Round]:
        rounds = []
        try:
            for round in with_progress(coming, sum(len(prompt.turns) for prompt in self._settings.prompts)):
                folder.save_progress(round.turns)
                rounds.append(round)
        except KeyboardInterrupt:
            _say(f"Interrupted. To carry on, repeat the command with the same run folder, {folder.path}")
            raise
        return rounds

    def _rollout(self, asked: dict[str, Any]) -> Rollout:
        settings = self._settings
        options = dict(cache_dir=settings.cache_dir, batch_size=settings.batch_size, group=self._team.data_group)
        return Rollout(self._engine.target, settings.prompts, **(asked | options))

    def _rounds(self, folder: RunFolder | None) -> Iterable[Round]:
        if isinstance(self._evaluation, ReplayEvaluation):
            return self._evaluation  # what takes time is the rollout, which the cache keeps as it goes
        job = digest(self._team.everyone.each(job_identity, self._engine, self._settings))
        journal = self._team.by_writer(lambda: _opened(folder, job))
        journal.writes = self._team.writes
        return self._evaluation.rounds(journal)


def _opened(folder: RunFolder | None, job: str) -> Journal:
    assert folder is not None
    journal = Journal(folder.journal, job)
    if journal.replaced:
        _say("The unfinished evaluation in this folder had other settings, code or weights; starting afresh.")
    elif journal.finished:
        _say(f"Carrying on after {len(journal.finished)} finished rounds.")
    return journal


def _unused() -> list[str]:
    if any(override.lstrip("+").startswith(("train.", "train/")) for override in HydraConfig.get().overrides.task):
        return ["Nothing was trained, so the train settings have no effect; train.enabled=true trains a loaded head."]
    return []


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
