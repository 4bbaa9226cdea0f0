"""The `eval` group of a job: running it, resuming it, and reporting its results."""

import logging
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from transformers import set_seed

from specloop.cli.command import wants_traceback
from specloop.cli.settings import Settings
from specloop.engine import Engine
from specloop.errors import SpecloopError
from specloop.evaluation import conditions
from specloop.evaluation.conditions import write_trace
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.metrics import summarise
from specloop.evaluation.replay_guards import require_replayable
from specloop.evaluation.rollout import ReplayEvaluation, Rollout
from specloop.evaluation.rounds import Journal, Round, Turn, in_input_order
from specloop.evaluation.schedule import Schedule, traced
from specloop.parallel import Parallel
from specloop.parallel.parts import Relay
from specloop.reporting.files import RunFolder
from specloop.reporting.terminal import print_results, with_progress
from specloop.storage import digest
from specloop.target.fingerprint import weights_digest

_NO_EFFECT = ("logger", "cache_dir", "eval", "parallel", "profile")
_MOST_BYTES_READ = 2**20


class EvaluationJob:
    """The prompts and the engine are checked on construction, before any training."""

    def __init__(self, engine: Engine, settings: Settings, parallel: Parallel) -> None:
        self._engine, self._settings, self._parallel = engine, settings, parallel
        self._evaluation: LiveEvaluation | ReplayEvaluation
        asked: dict[str, Any] = dict(max_new_tokens=settings.max_new_tokens, sampling=settings.sampling)
        engine.verifier.check_sampling(settings.sampling)
        # Bad rows go once, here, so that the rollout, the evaluation and the results all have the same prompts.
        settings.prompts = Schedule(
            engine.target, settings.prompts, bad_rows=settings.bad_rows, limits=engine.length_limits, **asked
        ).prompts
        if settings.replay:
            require_replayable(engine)
            self._evaluation = ReplayEvaluation(engine, self._rollout(asked), trace=settings.trace)
        else:
            rollout = self._rollout(asked) if settings.cached_baseline else None
            asked |= dict(rollout=rollout, trace=settings.trace, arrival_rate=settings.arrival_rate)
            self._evaluation = LiveEvaluation(engine, settings.prompts, copies=parallel.copies, **asked)

    def run(self, folder: RunFolder | None, training: dict[str, Any] | None) -> tuple[dict[str, Any], list[Turn]]:
        """The contents of results.json, and the turns in input order. Only the rank that writes has a folder."""
        settings, copies = self._settings, self._parallel.copies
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
            "skipped_rows": settings.prompts.skipped_rows,
            **summarise(rounds),
            "startup_seconds": dict(self._engine.startup_seconds),
            "training": training,
            "notes": notes + (training["notes"] if training else _unused()),
        }
        return results, turns

    def profile(self, folder: RunFolder | None) -> None:
        if self._parallel.copies.rank:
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
        options = dict(cache_dir=settings.cache_dir, batch_size=settings.batch_size, group=self._parallel.data_group)
        return Rollout(self._engine.target, settings.prompts, **(asked | options))

    def _rounds(self, folder: RunFolder | None) -> Iterable[Round]:
        if isinstance(self._evaluation, ReplayEvaluation):
            return self._evaluation  # what takes time is the rollout, which the cache keeps as it goes
        job = digest(self._parallel.world.each(job_identity, self._engine, self._settings))
        journal = self._parallel.on_writer(lambda: _opened(folder, job))
        journal.writes = self._parallel.writes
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


def job_identity(engine: Engine, settings: Settings) -> str:
    """This rank's view. The machine and the ranks count too: rounds timed on two set-ups make no one speed."""
    config = {group: options for group, options in settings.config.items() if group not in _NO_EFFECT}
    drafter = engine.drafter.part if isinstance(engine.drafter, Relay) else engine.drafter
    return digest(
        config,
        (settings.cached_baseline, settings.batch_size, settings.trace, settings.arrival_rate, settings.sampling),
        conditions.fingerprint(settings.prompts),
        conditions.environment(engine),
        settings.sizes,
        [_stamp(file) for group in config if group not in ("data", "train") for file in _named_files(config[group])],
        weights_digest(drafter.state_dict()) if isinstance(drafter, torch.nn.Module) else None,
    )


def _named_files(options: Any) -> Iterator[Path]:
    """The code, models and checkpoints that a group's values name."""
    if isinstance(options, dict | list):
        for value in options.values() if isinstance(options, dict) else options:
            yield from _named_files(value)
    elif isinstance(options, str) and options:
        source = options.rpartition(":")[0]
        module = source or options.rpartition(".")[0]
        for name in filter(None, (options, source, getattr(sys.modules.get(module), "__file__", None))):
            # Unlike pathlib, os.path takes any text, however long or odd, for a file that is not there.
            path = os.path.expanduser(name)  # noqa: PTH111
            members = sorted(Path(path).iterdir()) if os.path.isdir(path) else [Path(path)]  # noqa: PTH112
            yield from filter(os.path.isfile, members)


def _stamp(file: Path) -> object:
    status = file.stat()
    return zlib.crc32(file.read_bytes()) if status.st_size <= _MOST_BYTES_READ else (status.st_size, status.st_mtime_ns)


def report_results(
    results: dict[str, Any], outputs: list[dict[str, Any]], folder: Path, logger: Any, *, report: bool
) -> None:
    print_results(results)
    print(f"Results: {folder}")
    if report:
        with _as_warning("report.html was not written", folder):
            from specloop.reporting.report import Report

            Report(folder).save()
    if logger is not None:
        job, training = HydraConfig.get(), results["training"]
        with _as_warning("The logger failed", folder):
            logger.log(
                results,
                outputs,
                folder=folder,
                name=" ".join(job.overrides.task)[:120] or "defaults",
                group=Path(job.sweep.dir).name if job.mode is RunMode.MULTIRUN else None,
                history=training["history"] if training else (),
            )


def require_success(results: dict[str, Any]) -> None:
    if any(divergence["kind"] == "fault" for divergence in results["divergences"]):
        raise SpecloopError("the output differs from plain decoding by more than rounding explains")
    if failed := results["counts"]["failed_turns"]:
        raise SpecloopError(f"{failed} of {results['counts']['turns']} turns failed; the notes give each one's error")


@contextmanager
def _as_warning(what: str, folder: Path) -> Iterator[None]:
    """The figures stand without a page or an upload, and a sweep still needs its objective."""
    try:
        yield
    except Exception as error:
        if wants_traceback():
            raise
        logging.getLogger(__name__).warning("%s: %r. The results are whole, in %s", what, error, folder)
