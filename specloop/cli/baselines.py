"""`experiment=baselines`: the user's method and the usual baselines as one sweep, and then their comparison."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from specloop.cli.config import job_part, parse_override, swept_keys
from specloop.cli.early_checks import check_early
from specloop.cli.method_keys import overrides_of, require_methods
from specloop.cli.narration import is_first_rank, narrated
from specloop.cli.sweep import Job, Outcome, Sweep, Task, require_success
from specloop.errors import SpecloopError
from specloop.progress import begin, say, wrapped

Compare = Callable[[Sequence[str]], None]  # takes the arguments of `python -m specloop.compare`

_METHOD_GROUPS = ("drafter", "tree", "verifier", "policy", "train")
_OWN_KEYS = ("baselines", "method")
_BUNDLED_LIMIT = 30  # five of each category; 18 often leave a gain of 15% unclear
_TO_BE_GIVEN = "=???"
_CHECKPOINT = "drafter.checkpoint"
_NAME = r"\w[\w-]*"
_LONGEST_VALUE = 40  # in a folder's name
_LOCAL_LAUNCHERS = (".BasicLauncher", ".JoblibLauncher", ".LocalLauncher")


@dataclass(frozen=True)
class _Run:
    """One method, with one value of each swept key."""

    method: str
    swept: list[str]
    config: DictConfig


def run_baselines(sweep: Sweep, task: Task, compare: Compare) -> None:
    """Run every method, and compare those that finish."""
    with narrated(aloud=is_first_rank()):
        begin("Checking each method's settings")
        jobs = _named(_planned(sweep))
        # A cluster's nodes may have packages and files that this machine lacks.
        if str(sweep.config.hydra.launcher["_target_"]).endswith(_LOCAL_LAUNCHERS):
            check_early(jobs)
    outcomes = sweep.launch(jobs, task)
    finished = [outcome for outcome in outcomes if (outcome.folder / "results.json").exists()]
    try:
        if finished and is_first_rank():
            print(flush=True)
            compare(_comparison_arguments(sweep, jobs, finished))
    finally:
        require_success(outcomes)


def _planned(sweep: Sweep) -> list[_Run]:
    """The user's method comes first. A method that equals a baseline runs once, under the baseline's name."""
    if not sweep.is_grid:
        raise SpecloopError("experiment=baselines runs a grid; search for your method's settings first, on their own")
    if not sweep.is_multirun:
        raise SpecloopError("experiment=baselines is a sweep, so hydra.mode must be MULTIRUN")
    for key in swept_keys(sweep.lines):
        if _group(key) in (*_OWN_KEYS, "experiment"):
            raise SpecloopError(f"{key} cannot be swept with experiment=baselines")
    listed = _listed(sweep.config)
    shared_lines = [line for line in sweep.lines if _group(line) not in _METHOD_GROUPS]
    users_lines = [line for line in sweep.lines if _group(line) in _METHOD_GROUPS]
    chosen = {name: lines for name, lines in listed.items() if _is_wanted(sweep, name, lines)}
    runs, known = [], dict.fromkeys(chosen)
    for shared in sweep.grid(shared_lines):
        context = _swept_among(shared, shared_lines)
        baselines = [run for name in chosen for run in _baseline_runs(sweep, name, chosen[name], shared, context)]
        users = list(_users_runs(sweep, users_lines, shared, context, baselines))
        known |= dict.fromkeys(run.method for run in users)
        runs += [*users, *baselines]
    for given in sweep.keys:
        method = given.method
        if method in sweep.config.baselines and method not in listed and method not in known:
            raise SpecloopError(f"{given.word} has no effect, since baselines.{method}=null leaves that method out")
    require_methods(sweep.keys, dict.fromkeys([*known, *listed]))
    if not runs:
        raise SpecloopError("every baseline is left out and no method is given, so there is nothing to run")
    if is_first_rank():
        _note_unshared_training(sweep, chosen, users_lines)
    seed = secrets.randbits(31)
    for run in runs:
        _complete(run, seed)
    return runs


def _note_unshared_training(sweep: Sweep, baselines: Iterable[str], users_lines: Sequence[str]) -> None:
    """A user who has a baseline trained may well expect it to be trained on the same data, for as long."""
    for name in baselines:
        given = {each.key_or_group: each for each in map(parse_override, overrides_of(name, sweep.keys))}
        if "train.enabled" not in given or given["train.enabled"].value() is False:
            continue
        training = [line for line in users_lines if _group(line) == "train"]
        if unshared := [line for line in training if parse_override(line).key_or_group not in given]:
            remedy = " ".join(f"{name}:{line}" for line in unshared)
            say(wrapped(f"Note: your train settings do not reach {name}. To train it alike, add {remedy}"))


def _listed(config: DictConfig) -> dict[str, list[str]]:
    """Each baseline's overrides, less the baselines that are set to null."""
    listed: Any = OmegaConf.to_container(config).get("baselines")  # type: ignore[union-attr]
    if not isinstance(listed, dict):
        raise SpecloopError("baselines must map names to overrides; leave one out as baselines.suffix=null")
    for name, lines in listed.items():
        _require_name("a baseline's name", name)
        if lines is not None and not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
            raise SpecloopError(
                f"baselines.{name} must be null, which leaves it out, or a list of overrides; got {lines!r}. "
                f"Set a baseline's key as {name}:key=value, such as eagle3:drafter.checkpoint=FOLDER"
            )
    return {name: lines for name, lines in listed.items() if lines is not None}


def _require_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise SpecloopError(f"{what} names a folder, so it takes letters, digits, _ and - alone; got {name!r}")


def _is_wanted(sweep: Sweep, name: str, preset: list[str]) -> bool:
    """A baseline that needs weights runs only if the user sets one of its keys."""
    return bool(overrides_of(name, sweep.keys)) or not any(line.endswith(_TO_BE_GIVEN) for line in preset)


def _baseline_runs(sweep: Sweep, name: str, preset: list[str], shared: list[str], context: list[str]) -> Iterator[_Run]:
    given = overrides_of(name, sweep.keys)
    given_keys = [parse_override(line).get_key_element() for line in given]
    needed = [line.removesuffix(_TO_BE_GIVEN) for line in preset if line.endswith(_TO_BE_GIVEN)]
    # Another choice for a group, such as tree=static, may lack the keys that the preset sets in that group.
    kept = [line for line in preset if _group(line) not in given_keys and not line.endswith(_TO_BE_GIVEN)]
    for own in sweep.grid([*kept, *given]):
        config = sweep.compose(name, [*shared, *own])
        _require_same_conditions(name, own)
        # The user's own YAML may set a method too, which no choice of overrides would undo.
        clean: Any = OmegaConf.to_container(sweep.compose(name, own, from_defaults=True))
        with open_dict(config):
            for group in _METHOD_GROUPS:
                config[group] = clean[group]
        missing = [key for key in needed if key not in given_keys]
        if _lacks_weights(clean["drafter"]):
            missing.append(_CHECKPOINT)
        if "train.enabled" in given_keys and clean["train"]["enabled"]:
            missing = [key for key in missing if key != _CHECKPOINT]
        if missing:
            raise SpecloopError(f"the baseline {name} has no weights; give {name}:{missing[0]}=NAME_OR_FOLDER")
        run = _Run(name, [*_swept_among(own, given), *context], config)
        if _cannot_be_replayed(config) and not given:
            if is_first_rank():
                say(f"{name} is left out: it reads logits, which a replay lacks.")
        else:
            yield run


def _users_runs(
    sweep: Sweep, lines: list[str], shared: list[str], context: list[str], baselines: Sequence[_Run]
) -> Iterator[_Run]:
    chosen_name = sweep.config.get("method")
    if chosen_name is not None:
        _require_name("method", chosen_name)
        if any(run.method == chosen_name for run in baselines):
            raise SpecloopError(f"method={chosen_name} is the name of a baseline; give your method another name")
    for own in sweep.grid(lines):
        config = sweep.compose(None, [*shared, *own])
        if not (own or chosen_name) and _settings(config) == _default_method(sweep, config):
            return
        twin = any(_settings(config) == _settings(run.config) for run in baselines)
        if twin and chosen_name is None:
            continue
        name = chosen_name or _name_of(config)
        if name in sweep.config.baselines and chosen_name is None:
            name = f"my_{name}"
        given = overrides_of(name, sweep.keys)
        for more in sweep.grid(given):
            _require_same_conditions(name, more)
            final = sweep.compose(name, [*shared, *own, *more]) if more else config
            yield _Run(name, [*_swept_among(own, lines), *_swept_among(more, given), *context], final)


def _settings(config: DictConfig) -> dict[str, Any]:
    contents: Any = OmegaConf.to_container(job_part(config))
    return contents


def _default_method(sweep: Sweep, config: DictConfig) -> dict[str, Any]:
    """The settings of `config`, had the user given no method."""
    defaults = _settings(sweep.compose(None, [], from_defaults=True))
    return _settings(config) | {group: defaults[group] for group in _METHOD_GROUPS}


def _name_of(config: DictConfig) -> str:
    """The file of a drafting function, the class of a user's drafter, or the choice of `drafter`."""
    choice = str(config.hydra.runtime.choices.get("drafter"))
    drafter = _settings(config)["drafter"]
    target = str(drafter.get("_target_"))
    if drafter.get("fn"):
        source = str(drafter["fn"]).rpartition(":")[0].removesuffix(".py")
        name = re.split(r"[./\\]", source)[-1]
    elif choice == "user":
        name = re.split(r"[.:]", target)[-1]
    else:
        name = "plain" if choice == "none" else choice
    return "_".join(re.findall(_NAME, name)) or "mine"


def _require_same_conditions(method: str, lines: Sequence[str]) -> None:
    """The other engine keys also apply to the job's plain decoding, which its speed-up is measured against."""
    for line in lines:
        if _group(line) not in _METHOD_GROUPS and parse_override(line).key_or_group != "engine.max_concurrency":
            raise SpecloopError(
                f"{method}:{line} would give one method other conditions than the rest; set {line} for all methods"
            )


def _lacks_weights(drafter: Any) -> bool:
    """Whether the drafter, or a part of a merged one, is a head without a checkpoint."""
    if not isinstance(drafter, dict):
        return False
    is_head = "checkpoint" in drafter and "load_format" in drafter
    return (is_head and not drafter["checkpoint"]) or any(map(_lacks_weights, drafter.values()))


def _cannot_be_replayed(config: DictConfig) -> bool:
    return config.eval.get("mode") == "replay" and config.drafter.get("_target_") == "specloop.TokenRecycling"


def _complete(run: _Run, seed: int) -> None:
    """Name the job's method, and settle what every job would otherwise choose for itself."""
    config = run.config
    with open_dict(config):
        del config["baselines"]
        config.method = run.method
    if config.data.get("path") is None and config.data.get("limit") == "auto":
        config.data.limit = _BUNDLED_LIMIT
    if config.sampling.get("seed", 0) is None:
        config.sampling.seed = seed


def _named(runs: Sequence[_Run]) -> list[Job]:
    """A job's folder has its name, such as `suffix` or `suffix,seed=1`, which `compare` then shows."""
    jobs: dict[str, Job] = {}
    for run in runs:
        name = ",".join([run.method, *(_in_brief(line) for line in run.swept if line != f"drafter={run.method}")])
        if name in jobs:
            name += f",{len(jobs)}"
        if OmegaConf.to_container(run.config.hydra.sweep)["subdir"] == "${hydra.job.num}":  # type: ignore[index, call-overload]
            run.config.hydra.sweep.subdir = name
        jobs[name] = Job(name, run.config)
    return list(jobs.values())


def _in_brief(line: str) -> str:
    key, _, value = line.partition("=")
    return re.split(r"[+./@]", key)[-1] + "=" + re.sub(r"[^\w.-]+", "_", value)[-_LONGEST_VALUE:].strip("_")


def _comparison_arguments(sweep: Sweep, jobs: Sequence[Job], finished: Sequence[Outcome]) -> list[str]:
    """The first job is the reference. Swept seeds are pooled, and other shared keys that are swept make groups."""
    from specloop.evaluation.results import flattened  # imported late, for --help's sake

    arguments = [*(str(outcome.folder) for outcome in finished), "--out", str(sweep.config.hydra.sweep.dir)]
    swept = tuple(f"{key}." for key in swept_keys(sweep.lines) if _group(key) not in _METHOD_GROUPS)
    names = {outcome.name for outcome in finished}
    settings = [dict(flattened(_settings(job.config))) for job in jobs if job.name in names]
    # A swept group, such as target=smollm2_135m,smollm2_360m, stands for the keys in which its choices differ.
    keys = [key for key in settings[0] if f"{key}.".startswith(swept)]
    keys = [key for key in keys if any(each.get(key) != settings[0][key] for each in settings)]
    if keys:
        arguments += ["--rows", "method"]
    for key in keys:
        arguments += ["--mean-over" if key.endswith(".seed") else "--within", key]
    return arguments


def _swept_among(job: Sequence[str], lines: Sequence[str]) -> list[str]:
    """Those of a job's overrides whose keys `lines` sweep."""
    keys = swept_keys(lines)
    return [line for line in job if parse_override(line).key_or_group in keys]


def _group(line: str) -> str:
    return re.split(r"[./@=]", line.lstrip("+~"))[0]
