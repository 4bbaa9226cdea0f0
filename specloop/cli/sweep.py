"""A sweep whose jobs differ by more than a grid can say. It is composed here, and run by Hydra's launcher."""

import copy
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from hydra.errors import CompactHydraException, HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from specloop.cli.config import CONFIG_DIR, check_overrides, loader_for, parse_override
from specloop.cli.method_keys import MethodKey, overrides_of, require_methods
from specloop.compat.hydra import compose_job, failure_of, run_sweep
from specloop.errors import SpecloopError

Task = Callable[[DictConfig], Any]


@dataclass(frozen=True)
class Job:
    name: str
    config: DictConfig  # with its `hydra` node


@dataclass(frozen=True)
class Outcome:
    name: str
    folder: Path
    failure: str | None


class Sweep:
    """The jobs of one command. `given` is its command line, without the per-method overrides `keys`."""

    def __init__(self, config_name: str, given: Namespace, keys: Sequence[MethodKey]) -> None:
        self.keys = keys
        self._config_name, self._config_dir = given.config_name or config_name, given.config_dir
        self._loader = loader_for(given.config_dir, _primary_folder(given.config_path))
        overrides = [(line, parse_override(line).is_hydra_override()) for line in given.overrides]
        self._hydra_lines = [line for line, is_hydras in overrides if is_hydras]
        typed = [line for line, is_hydras in overrides if not is_hydras]
        # Hydra would leave a swept group at its default here, which may lack the keys that the other overrides set.
        chosen = [self._choices(line)[0] if self._is_swept_group(line) else line for line in typed]
        mode = ["hydra.mode=MULTIRUN"] if given.multirun else []
        self.config = self._loader.load_configuration(
            self._config_name, [*chosen, *self._hydra_lines, *mode], RunMode.MULTIRUN
        )
        self._hydra_lines += mode
        self.config.hydra.overrides.task = typed
        self.is_multirun = self.config.hydra.mode is RunMode.MULTIRUN
        self.is_grid = str(self.config.hydra.sweeper["_target_"]).endswith(".BasicSweeper")
        parameters = self.config.hydra.sweeper.get("params") or {}
        self._typed = typed
        self.lines = [*(f"{key}={value}" for key, value in parameters.items()), *typed]

    def grid(self, lines: Sequence[str]) -> list[list[str]]:
        """Every combination of the swept values. A later override replaces an earlier one of the same key."""
        latest = {parse_override(line).get_key_element(): line for line in lines}
        return [list(job) for job in product(*map(self._choices, latest.values()))]

    def compose(self, method: str | None, lines: Sequence[str], *, from_defaults: bool = False) -> DictConfig:
        """One job's config. `from_defaults` starts from specloop's own primary config, and not from the user's."""
        loader = loader_for(self._config_dir) if from_defaults else self._loader
        name = "config" if from_defaults else self._config_name
        hydra_lines = [line for line in self._hydra_lines if not from_defaults or "hydra.searchpath" in line]
        try:
            return compose_job(loader, name, [*hydra_lines, *lines])
        except (HydraException, ValueError) as error:
            cause = str(error)
        try:
            check_overrides(name, lines, self._config_dir)
        except SpecloopError as error:
            cause = str(error)
        raise SpecloopError(cause if method is None else f"{method}: {cause}")

    def launch(self, jobs: Sequence[Job], task: Task) -> list[Outcome]:
        """Run every job, whichever of them fail."""
        configs = {job.name: job.config for job in jobs}
        batch = [[job.name] for job in jobs]  # a launcher prints these, and asks `_look_up` for their configs
        returns = run_sweep(self.config, task, partial(_look_up, configs), batch=batch)
        return [_outcome(job, returned) for job, returned in zip(jobs, returns, strict=True)]

    def run_by_drafter(self, task: Task) -> None:
        """Run an ordinary sweep, in which a job's method is its choice of `drafter`."""
        if not self.is_grid:
            self._search(task)
            return
        jobs = {}
        methods: dict[str, None] = {}
        for shared in self.grid(self.lines):
            method = self._drafter_of(shared)
            methods[method] = None
            for lines in self.grid([*shared, *overrides_of(method, self.keys)]):
                jobs[" ".join(lines)] = method, lines
        require_methods(self.keys, methods)
        require_success(self.launch([Job(name, self.compose(*job)) for name, job in jobs.items()], task))

    def for_one_run(self) -> list[str]:
        """The per-method overrides of a command that is not a sweep, as plain overrides."""
        method = self._drafter_of(self.grid(self.lines)[0])
        require_methods(self.keys, [method])
        return overrides_of(method, self.keys)

    def _search(self, task: Task) -> None:
        choices = [line for line in self.lines if parse_override(line).key_or_group == "drafter"]
        methods = {self._drafter_of(lines): lines for lines in self.grid(choices)}
        require_methods(self.keys, methods)
        for key in self.keys:
            if parse_override(key.override).is_sweep_override():
                raise SpecloopError(f"{key.word}: a search takes one value for a method's own key")
        fixed = [line for line in self._typed if not parse_override(line).is_sweep_override()]
        for method, lines in methods.items():
            self.compose(method, [*fixed, *lines, *overrides_of(method, self.keys)])
        run_sweep(self.config, task, self._trial, arguments=self._typed)

    def _trial(self, lines: Sequence[str]) -> DictConfig:
        method = self._drafter_of(lines)
        return self.compose(method, [*lines, *overrides_of(method, self.keys)])

    def _drafter_of(self, lines: Sequence[str]) -> str:
        overrides = list(map(parse_override, lines))
        chosen = [each.value() for each in overrides if each.get_key_element() == "drafter"]
        if chosen:
            return str(chosen[-1])
        groups = [line for line, each in zip(lines, overrides, strict=True) if self._is_group(each.key_or_group)]
        return str(self.compose(None, groups).hydra.runtime.choices.get("drafter"))

    def _is_group(self, key: str) -> bool:
        return bool(self._loader.get_group_options(key))

    def _is_swept_group(self, line: str) -> bool:
        override = parse_override(line)
        return override.is_sweep_override() and self._is_group(override.key_or_group)

    def _choices(self, line: str) -> list[str]:
        if not parse_override(line).is_sweep_override():
            return [line]
        (override,) = OverridesParser.create(config_loader=self._loader).parse_overrides([line])
        if not override.is_discrete_sweep():
            raise SpecloopError(f"{line} needs a searching sweeper, such as hydra/sweeper=optuna")
        choices = [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if not choices:
            raise SpecloopError(f"{line} gives no value")
        return choices


def sweep_of(config_name: str, given: Namespace, keys: Sequence[MethodKey]) -> Sweep | None:
    """None for a command that Hydra can run unaided: one with no per-method key and no `baselines`."""
    if keys:
        return Sweep(config_name, given, keys)
    has_own_files = given.config_name or given.config_dir or given.config_path
    if has_own_files or any(
        line.lstrip("+").startswith(("experiment", "hydra.searchpath")) for line in given.overrides
    ):
        with suppress(HydraException, SpecloopError, OSError, ValueError):  # Hydra meets it again, and reports it
            sweep = Sweep(config_name, given, keys)
            if "baselines" in sweep.config:
                return sweep
    return None


def require_success(outcomes: Sequence[Outcome]) -> None:
    if failed := [outcome for outcome in outcomes if outcome.failure is not None]:
        sys.stdout.flush()
        causes = [f"  {outcome.name}: {outcome.failure}" for outcome in failed]
        raise SpecloopError("\n".join([f"{len(failed)} of {len(outcomes)} jobs failed.", *causes]))


def _primary_folder(config_path: str | None) -> str:
    """Hydra takes a relative `--config-path` from the folder of the command's own file."""
    if config_path is None:
        return CONFIG_DIR
    return config_path if "://" in config_path else str(Path(sys.argv[0]).absolute().parent / config_path)


def _look_up(configs: dict[str, DictConfig], names: Sequence[str]) -> DictConfig:
    return copy.deepcopy(configs[names[0]])


def _outcome(job: Job, returned: JobReturn) -> Outcome:
    assert returned.hydra_cfg is not None
    folder = Path(OmegaConf.select(returned.hydra_cfg, "hydra.runtime.output_dir"))
    error = failure_of(returned)
    if error is None:
        return Outcome(job.name, folder, None)
    cause = str(error).removeprefix("Error: ") if isinstance(error, CompactHydraException) else repr(error)
    return Outcome(job.name, folder, cause)
