"""Runs from Python, which are saved as the command line saves its own."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from specloop.cli.description import describe
from specloop.cli.folders import held, keep_earlier_results
from specloop.cli.settings import answer_room
from specloop.core.sampling import Sampling
from specloop.data.prompt import Prompts
from specloop.engine import Engine, Output
from specloop.errors import SpecloopError, require_choice, require_flag, require_instance, require_int
from specloop.evaluation.adaptation import findings_of_online
from specloop.evaluation.assembly import build_results, examine
from specloop.evaluation.given_outputs import Outputs, rounds_of
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.results import GIVEN_IN_PYTHON
from specloop.evaluation.rollout import ReplayEvaluation, Rollout
from specloop.evaluation.rounds import Turn, in_input_order
from specloop.evaluation.schedule import Schedule
from specloop.evaluation.tasks import Metric, load_metrics
from specloop.findings import Finding
from specloop.reporting.files import RunFolder
from specloop.reporting.report import Report
from specloop.reporting.terminal import print_results, with_progress
from specloop.rollouts.replay_guards import require_replayable

_UNTRAINED = Finding(
    "untrained_drafter",
    "The drafter has no checkpoint, and specloop has not trained it. evaluate trains nothing: see train_drafter.",
)
_COMMAND = "config"  # train_eval's, whose folders these are


class RunResult:
    """A run's figures and outputs, from `evaluate` or `RunResult.from_outputs`."""

    def __init__(self, results: dict[str, Any], turns: Sequence[Turn], tokenizer: Any) -> None:
        self._results, self._turns, self._tokenizer = results, turns, tokenizer

    @classmethod
    def from_outputs(
        cls,
        engine: Engine,
        outputs: Outputs,
        *,
        sampling: Sampling,
        max_new_tokens: int,
        plain: Outputs | None = None,
        name: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Self:
        """A run from the outputs of your own loop. It has acceptance figures, and no speeds.

        outputs   those that `engine` gave. An item may be a list: the turns of one conversation.
        sampling, max_new_tokens  what the loop used, which the outputs do not record.
        plain     plain decoding's outputs for the same requests, in the same order. Without them nothing is compared.
        name, settings  as for `evaluate`.
        """
        stated = _checked(engine, sampling, name, settings)
        require_int("max_new_tokens", max_new_tokens, 1)
        rounds, findings = rounds_of(engine, outputs, plain)
        turns = in_input_order(rounds)
        longest = max(len(turn.output.token_ids) for turn in turns)
        if longest > max_new_tokens:
            raise SpecloopError(
                f"max_new_tokens is {max_new_tokens}, but an output has {longest} tokens; give the loop's highest limit"
            )
        data = {**_data(None, len({turn.prompt_index for turn in turns})), "max_new_tokens": max_new_tokens}
        config, digests = describe(engine, sampling, {"data": data, "eval": {"mode": "outputs"}}, stated)
        results = build_results(engine, rounds, findings, config=config, digests=digests, prompts=None, mode="outputs")
        return cls(results, turns, engine.target.tokenizer)

    @property
    def results(self) -> dict[str, Any]:
        """The contents of results.json, such as `results["metrics"]["acceptance_length"]`."""
        return self._results

    @property
    def outputs(self) -> list[Output]:
        """One output for each turn, in input order."""
        return [turn.output for turn in self._turns]

    def show(self) -> None:
        """Print the terminal's table, and whether the run was lossless and faster."""
        print_results(self._results)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write results.json, outputs.jsonl and report.html, and return the folder.

        Results that the folder already holds are first copied to `.earlier/`.
        """
        path = Path(folder).expanduser()
        try:
            with held(path, _COMMAND):
                _require_one_run(path)
                if keep_earlier_results(path, _COMMAND, sweep=False):
                    shutil.rmtree(path / ".hydra", ignore_errors=True)  # it describes the run that was copied
                RunFolder(path).save(self._results, self._turns, self._tokenizer)
                Report(path).save()
        except OSError as error:
            raise SpecloopError(f"cannot save the run in {path}: {error}") from error
        return path

    def __repr__(self) -> str:
        return f"<RunResult of {len(self._turns)} turns: see .results, .show() and .save(folder)>"


def evaluate(
    engine: Engine,
    prompts: Sequence[Any],
    *,
    max_new_tokens: int | None = None,
    sampling: Sampling | None = None,
    mode: str = "live",
    metrics: Sequence[str | Metric] = (),
    trace: int = 20,
    unmixed: bool = False,
    count_repeats: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> RunResult:
    """Measure an engine against plain decoding, as `train_eval` does, and print whether it is lossless and faster.

    prompts   what `Engine.generate` takes, or the result of `specloop.data.load_prompts`.
    max_new_tokens  by default what data.max_new_tokens=auto gives.
    mode, metrics, trace, unmixed, count_repeats  the `eval` keys of those names. A metric may be a function.
    cache_dir  where a replay's rollout is kept.
    name      the method's name in `compare`'s tables.
    settings  more config keys to record, such as `{"drafter.gain": 2}`. They change nothing in the run.
    quiet     print nothing.

    The drafter first forgets its earlier requests, and the prefix cache is emptied. Nothing is trained beforehand.
    """
    sampling = Sampling() if sampling is None else sampling
    stated = _checked(engine, sampling, name, settings)
    require_choice("mode", mode, ["live", "replay"])
    require_int("trace", trace, 0)
    require_flag("unmixed", unmixed)
    require_flag("count_repeats", count_repeats)
    sampling = sampling.seeded()
    if max_new_tokens is None:
        max_new_tokens = answer_room({"engine": asdict(engine.config)}, scored=bool(metrics))
    asked: dict[str, Any] = dict(max_new_tokens=max_new_tokens, sampling=sampling)
    checked = Schedule(engine.target, prompts, limits=engine.config.length_limits, **asked).prompts
    scorers = load_metrics(metrics, checked)

    options: dict[str, Any] = dict(trace=trace, count_repeats=count_repeats)
    groups = {
        "data": {**_data(prompts, len(checked)), "max_new_tokens": max_new_tokens},
        "eval": {**options, "mode": mode, "unmixed": unmixed, "metrics": list(scorers)},
    }
    config, digests = describe(engine, sampling, groups, stated)  # before a drafter learns from the run

    evaluation: LiveEvaluation | ReplayEvaluation
    if mode == "replay":
        require_replayable(engine)
        evaluation = ReplayEvaluation(engine, Rollout(engine.target, checked, cache_dir=cache_dir, **asked), **options)
    else:
        evaluation = LiveEvaluation(engine, checked, unmixed=unmixed, **asked, **options)
    total = sum(len(prompt.turns) for prompt in checked)
    rounds = list(evaluation if quiet else with_progress(evaluation, total))

    findings, online = examine(evaluation, rounds, scorers)
    if online is not None:
        findings += findings_of_online(online)
    elif getattr(engine.drafter, "needs_training", False):
        findings.append(_UNTRAINED)
    results = build_results(engine, rounds, findings, config=config, digests=digests, prompts=checked, online=online)
    run = RunResult(results, in_input_order(rounds), engine.target.tokenizer)
    if not quiet:
        run.show()
    return run


def _checked(
    engine: Engine, sampling: Sampling, name: str | None, settings: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The config keys that the user states."""
    require_instance("engine", engine, Engine, "build one as specloop.Engine(target, drafter=...)")
    require_instance("sampling", sampling, Sampling, "specloop.Sampling() is greedy")
    if engine.target.replica.is_split:
        raise SpecloopError("a split target's runs come from `torchrun -m specloop.train_eval`, and not from Python")
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise SpecloopError(f"name must be some text, got {name!r}")
    if settings is not None and not isinstance(settings, Mapping):
        raise SpecloopError(f'settings must be a dict such as {{"drafter.gain": 2}}, got {settings!r}')
    return {**({} if name is None else {"method": name}), **(settings or {})}


def _data(prompts: object, count: int) -> dict[str, Any]:
    if isinstance(prompts, Prompts) and prompts.loaded_with is not None:
        return prompts.loaded_with
    return {"path": GIVEN_IN_PYTHON, "limit": count}


def _require_one_run(folder: Path) -> None:
    if (folder / "rounds.journal").exists():
        raise SpecloopError(
            f"{folder} holds an unfinished evaluation, which saving would delete; choose another folder"
        )
    # `compare` does not look for runs inside a run.
    inner = (path.relative_to(folder) for path in folder.glob("*/**/results.json"))
    if any(not any(part.startswith(".") for part in path.parts) for path in inner):
        raise SpecloopError(
            f"{folder} holds other runs; save this one in a folder of its own, such as {folder / 'mine'}"
        )
