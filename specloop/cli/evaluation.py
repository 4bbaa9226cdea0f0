"""The `eval` group of a job: running it, resuming it, and reporting its results."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from transformers import set_seed

from specloop import released
from specloop.cli.command import is_swept, shareable_overrides, wants_traceback
from specloop.cli.identity import drafter_weights, file_digests, journal_keys
from specloop.cli.narration import job_name, narrated
from specloop.cli.settings import Settings
from specloop.engine import Engine
from specloop.engine.learner import Learner
from specloop.errors import SpecloopError
from specloop.evaluation.adaptation import findings_of_online
from specloop.evaluation.assembly import build_results, examine
from specloop.evaluation.conditions import write_trace
from specloop.evaluation.findings import findings_of
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.results import count_faults
from specloop.evaluation.rollout import ReplayEvaluation, Rollout
from specloop.evaluation.rounds import Journal, Round, Turn, in_input_order
from specloop.evaluation.schedule import Schedule, traced
from specloop.findings import Finding
from specloop.parallel import Parallel
from specloop.progress import doing, say, shortest, wrapped
from specloop.reporting.files import RunFolder
from specloop.reporting.stored import printable
from specloop.reporting.terminal import print_answers, print_figures, with_progress
from specloop.rollouts.replay_guards import require_replayable
from specloop.storage import digest

_LONGEST_NAME = 120
_SECONDS_BEFORE_ANSWERS = 20.0  # if the report or the logger takes longer, the answers are printed meanwhile too
_Progress = Callable[[dict[str, float]], None]


class EvaluationJob:
    """The prompts and the engine are checked on construction, before any training."""

    def __init__(self, engine: Engine, settings: Settings, parallel: Parallel) -> None:
        self._engine, self._settings, self._parallel = engine, settings, parallel
        self._evaluation: LiveEvaluation | ReplayEvaluation
        self._findings: list[Finding] = []
        self._loading_seconds = 0.0  # of the drafter, in an engine before this one
        self._digests = file_digests(settings.config)  # now, since a file may be edited while the job runs
        asked: dict[str, Any] = dict(max_new_tokens=settings.max_new_tokens, sampling=settings.sampling)
        doing("Tokenising the prompts")
        engine.verifier.check_sampling(settings.sampling)
        # Bad rows go once, here, so that the rollout, the evaluation and the results all have the same prompts.
        settings.prompts = Schedule(
            engine.target, settings.prompts, bad_rows=settings.bad_rows, limits=engine.config.length_limits, **asked
        ).prompts
        if settings.replay:
            require_replayable(engine)
            self._evaluation = ReplayEvaluation(
                engine, self._rollout(asked), trace=settings.trace, count_repeats=settings.count_repeats
            )
        else:
            rollout = self._rollout(asked) if settings.cached_baseline else None
            asked |= dict(
                rollout=rollout, trace=settings.trace, arrival_rate=settings.arrival_rate, unmixed=settings.unmixed
            )
            asked |= dict(prompts=settings.prompts, copies=parallel.copies, count_repeats=settings.count_repeats)
            self._live_options = asked
            self._evaluation = LiveEvaluation(engine, **asked)

    def train_online(self, learner: Learner) -> None:
        """Let the drafter learn as it is evaluated. Call it after any offline training."""
        frozen, self._engine = self._engine, self._engine.variant(learner=learner)
        self._loading_seconds = frozen.startup_seconds["drafter"]
        self._evaluation = LiveEvaluation(self._engine, **self._live_options)

    def run(
        self, folder: RunFolder | None, training: dict[str, Any] | None, on_progress: _Progress | None
    ) -> tuple[dict[str, Any], list[Turn]]:
        """The contents of results.json, and the turns in input order. Only the rank that writes has a folder."""
        settings, copies = self._settings, self._parallel.copies
        # A user's part may draw from generators that earlier jobs have used.
        set_seed(((settings.sampling.seed or 0) + copies.rank) % 2**32)
        doing("Replaying the rollout" if settings.replay else "Preparing the evaluation")
        digests = dict(self._digests)
        # Weights that this job trained follow from its settings and its files.
        if training is None and (weights := drafter_weights(self._engine)):
            digests["drafter weights"] = weights
        coming = self._rounds(folder)
        rounds = list(coming) if folder is None else self._recorded(coming, folder, on_progress)
        findings, online = examine(self._evaluation, rounds, settings.metrics)
        findings += [
            *self._findings,
            *(findings_of(training) if training else ()),
            *(findings_of_online(online) if online else _unused_training(trained=bool(training))),
        ]
        contents = build_results(
            self._engine,
            rounds,
            findings,
            config=settings.config,
            digests=digests,
            prompts=settings.prompts,
            sizes=settings.sizes,
            training=training,
            online=online,
            loading_seconds=self._loading_seconds,
        )
        return contents, in_input_order(rounds)

    def profile(self, folder: RunFolder | None) -> None:
        if self._parallel.copies.rank:
            return
        doing("Profiling")
        settings, engine = self._settings, self._engine
        prompts = settings.prompts[: engine.config.batch_size]
        schedule = Schedule(engine.target, prompts, max_new_tokens=settings.max_new_tokens, sampling=settings.sampling)
        path = folder.path / "trace.json" if folder else None
        (questions,) = next(schedule.waves(engine.config.batch_size, 1))
        write_trace(engine, traced(questions, 0), path)

    def _recorded(self, coming: Iterable[Round], folder: RunFolder, on_progress: _Progress | None) -> list[Round]:
        rounds, done, total = [], 0, sum(len(prompt.turns) for prompt in self._settings.prompts)
        try:
            for round in with_progress(coming, total):
                folder.save_progress(round.turns)
                rounds.append(round)
                done += len(round.turns)
                if on_progress is not None:
                    on_progress({"turns": done, "all_turns": total})
        except KeyboardInterrupt:
            say(f"Interrupted. To resume, repeat the command with the same run folder, {folder.path}")
            raise
        return rounds

    def _rollout(self, asked: dict[str, Any]) -> Rollout:
        settings = self._settings
        doing("Rollouts: the target answers the prompts")
        options = dict(cache_dir=settings.cache_dir, batch_size=settings.batch_size, group=self._parallel.data_group)
        return Rollout(self._engine.target, settings.prompts, **(asked | options))

    def _rounds(self, folder: RunFolder | None) -> Iterable[Round]:
        if isinstance(self._evaluation, ReplayEvaluation):
            return self._evaluation  # what takes time is the rollout, which the cache keeps as it goes
        samplings = self._evaluation.schedule.samplings
        keys = zip(*self._parallel.world.each(journal_keys, self._engine, self._settings, samplings), strict=False)
        journal, earlier_kernels = self._parallel.on_writer(lambda: _open_journal(folder, list(map(digest, keys))))
        if earlier_kernels:
            self._findings.append(released.EARLIER_KERNELS)
        journal.writes = self._parallel.writes
        return self._evaluation.rounds(journal)


def _open_journal(folder: RunFolder | None, keys: list[str]) -> tuple[Journal, bool]:
    """Under whichever of the job's keys it was begun with, and whether that is an earlier release's."""
    assert folder is not None
    header, _, rounds = (folder.journal.read_bytes() if folder.journal.exists() else b"").partition(b"\n")
    key = next((key for key in keys if key.encode() in header and b"\n" in rounds), keys[0])
    journal = Journal(folder.journal, key)
    if journal.replaced:
        say("The unfinished evaluation in this folder had other settings, code or weights; starting afresh.")
    elif journal.finished:
        say(f"Resuming after {len(journal.finished)} finished rounds.")
    return journal, key != keys[0]


def _unused_training(*, trained: bool) -> list[Finding]:
    keys = {override.lstrip("+").partition("=")[0] for override in HydraConfig.get().overrides.task} - {"train.online"}
    if any(key.startswith("train.updates") for key in keys):
        return [Finding("unused_settings", "The train.updates settings have no effect without train.online=true.")]
    if not trained and any(key.startswith(("train.", "train/")) for key in keys):
        message = "Nothing was trained, so the train settings have no effect; train.enabled=true trains a loaded head."
        return [Finding("unused_settings", message)]
    return []


def report_results(
    results: dict[str, Any], outputs: list[dict[str, Any]], folder: Path, logger: Any, *, report: bool
) -> None:
    """Print the table, write the report, call the logger, and end with the two answers. A faulty run then fails."""
    in_sweep, failure = HydraConfig.get().mode is RunMode.MULTIRUN, _failure(results)
    print_figures(results, brief=in_sweep)
    print(f"Results: {shortest(folder)}", flush=True)
    early_answers = threading.Timer(_SECONDS_BEFORE_ANSWERS, print_answers, [results])
    early_answers.start()
    try:
        with narrated(aloud=True, job=job_name(is_swept)):
            if report:
                _write_report(folder, quietly=in_sweep)
            if logger is not None:
                _log(logger, results, outputs, folder)
        if failure and not in_sweep:
            say(wrapped(f"Error: {failure}"))
    finally:
        early_answers.cancel()
        early_answers.join()
        if not in_sweep:
            print()
        print_answers(results)
    if failure:
        raise SpecloopError(failure) if in_sweep else _AlreadySaid(failure)


def _write_report(folder: Path, *, quietly: bool) -> None:
    doing("Writing the report")
    with _as_warning("report.html was not written", folder):
        from specloop.reporting.report import Report

        path = Report(folder).save()
        if not quietly:
            print(f"Report:  {shortest(path)}", flush=True)


def _log(logger: Any, results: dict[str, Any], outputs: list[dict[str, Any]], folder: Path) -> None:
    doing("Logging the run")
    training = results["training"]
    with _as_warning("The logger failed", folder):
        logger.log(results, outputs, **logged_as(folder), history=training["history"] if training else ())


class _AlreadySaid(SystemExit):
    """Exits with status 1 and prints nothing, so that the answers stay the last lines."""

    def __init__(self, failure: str) -> None:
        super().__init__(failure)
        self.code = 1


def logged_as(folder: Path) -> dict[str, Any]:
    job = HydraConfig.get()
    swept = job.mode is RunMode.MULTIRUN
    name = _run_name(shareable_overrides(), job.job.num if swept else None)
    return {"folder": folder, "name": name, "group": Path(job.sweep.dir).name if swept else None}


def _run_name(overrides: list[str], number: int | None) -> str:
    """The overrides. If they do not fit, the swept ones go first; if those do not fit, the job's number does."""
    if len(" ".join(overrides)) <= _LONGEST_NAME:
        return " ".join(overrides) or "defaults"
    swept = list(filter(is_swept, overrides))
    rest = [override for override in overrides if override not in swept]
    if len(" ".join(swept)) > _LONGEST_NAME:
        pairs, width = [each.partition("=") for each in swept], max(_LONGEST_NAME // 2 // len(swept), 8)
        swept = [f"#{number}", *(f"{key}={printable(value, width)}" for key, _, value in pairs)]
    return " ".join(swept + rest)[:_LONGEST_NAME]


def _failure(results: dict[str, Any]) -> str | None:
    if count_faults(results):
        return "an output fails the lossless check, or differs by more than rounding explains"
    if failed := results["counts"]["failed_turns"]:
        return f"{failed} of {results['counts']['turns']} turns failed; the notes give each one's error"
    return None


@contextmanager
def _as_warning(what: str, folder: Path) -> Iterator[None]:
    """The figures stand without a page or an upload, and a sweep still needs its objective."""
    try:
        yield
    except Exception as error:
        if wants_traceback():
            raise
        logging.getLogger(__name__).warning("%s: %r. The results are whole, in %s", what, error, folder)
