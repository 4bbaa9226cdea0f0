"""From overrides to a config, and from its groups to objects, with one clear error for each kind of mistake."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from specloop.compat.hydra import callers_hydra_set_aside, compose_job, config_loader
from specloop.core.user_code import blamed_on, claim_for_job, load_function
from specloop.errors import SpecloopError, require_choice

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout keeps them at its top.
CONFIG_DIR = str(_PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf")

# Their packages are imported afresh for each job. Another group's may be a library that registers ops on import.
_DECODING_GROUPS = ("drafter", "tree", "verifier", "policy")
_PATH_KEYS = ("path", "cache_dir")
_PATH_OR_TEXT_KEYS = ("name", "model", "checkpoint", "json_schema", "grammar")  # or a hub id, or the schema itself
_VERBATIM_KEYS = ("logger", "template_kwargs", "system", "stop", "regex")
_FOR_ONE_METHOD = "To give a key to one drafter of a sweep, put its name first: eagle3:drafter.checkpoint=FOLDER"


@cache
def shipped_config(name: str) -> dict[str, Any]:
    """The keys and defaults in one of specloop's own config files, such as "data/default". Do not edit the result."""
    contents: Any = OmegaConf.to_container(OmegaConf.load(Path(CONFIG_DIR, f"{name}.yaml")))
    contents.pop("defaults", None)
    return contents


def job_config(config: DictConfig) -> dict[str, Any]:
    """The running job's config. Relative paths start from where the command was typed, even after Hydra's chdir."""
    hydra, plain = HydraConfig.get(), resolved(config)
    return _anchored("", plain, Path(hydra.runtime.cwd)) if hydra.job.chdir else plain


def _anchored(key: str, value: Any, start: Path) -> Any:
    if isinstance(value, dict) and key not in (*_VERBATIM_KEYS, "json_schema"):
        return {name: _anchored(name, each, start) for name, each in value.items()}
    if isinstance(value, list) and key not in _VERBATIM_KEYS:
        return [_anchored(key, each, start) for each in value]
    if type(value) not in (str, int) or key in _VERBATIM_KEYS or re.match(r"~|\w+://|$", text := str(value)):
        return value
    code = re.fullmatch(r"(.+\.py):\w+", text)
    file = code[1] if code else text
    # Unlike pathlib, os.path takes any text, however long or odd, for a file that is not there.
    there, here = (os.path.exists(path) for path in (start / file, file))  # noqa: PTH110
    is_path = (there or not here) if code or key in _PATH_KEYS else (there and key in _PATH_OR_TEXT_KEYS)
    return str(start / text) if is_path else value


def composed(overrides: Sequence[str], config_dir: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """The config that `python -m specloop.train_eval` would have, outside any job."""
    folder, search = None, []
    if config_dir is not None:
        if not (folder := Path(config_dir).expanduser().absolute()).is_dir():
            raise SpecloopError(f"config_dir: no such folder: {folder}")
        search = ["hydra.searchpath=['file://{}']".format(folder.as_posix().replace("'", r"\'"))]
    with callers_hydra_set_aside(), initialize_config_dir(CONFIG_DIR, version_base="1.3"):
        try:
            config = compose("config", [*overrides, *search])
        except (HydraException, ValueError) as error:
            check_overrides("config", overrides, folder)
            raise SpecloopError(str(error)) from error
        return resolved(config)


def job_part(config: DictConfig) -> DictConfig:
    """A copy of a composed config without its `hydra` node, as a job receives it."""
    config = copy.deepcopy(config)
    with open_dict(config):
        del config["hydra"]
    return config


def resolved(config: DictConfig) -> dict[str, Any]:
    """A chain's depth is left to the drafter, unless another key refers to it. It is then the default of 4."""
    raw: Any = OmegaConf.to_container(config)
    if raw.get("tree") == {"_target_": "specloop.Chain", "depth": None} and re.search(r"\$\{\.*tree\.depth", str(raw)):
        config = copy.deepcopy(config)
        with read_write(config):
            config.tree.depth = 4
    try:
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise SpecloopError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return plain


def require_keys(group: str, options: Mapping[str, Any], known: Iterable[str]) -> None:
    """Hydra lets `+key=value` add anything, and a key that nothing reads would make a sweep of identical runs."""
    known = list(known)
    for key in options:
        require_choice(f"a key of {group}", key, known)


def require_exactly(group: str, options: Mapping[str, Any], keys: Collection[str]) -> None:
    """Refuse unknown and missing keys. A default stands in its YAML file alone. The whole config's `group` is ""."""
    require_keys(group or "the config", options, keys)
    for key in keys:
        if key not in options:
            name = f"{group}.{key}" if group else key
            raise SpecloopError(f"the config lacks {name}, and the run needs it; its default is in {CONFIG_DIR}")


def build(group: str, config: Mapping[str, Any], *arguments: Any, **parts: Any) -> Any:
    """Call a group's `_target_`, a dotted name or "file.py:name", with its other keys. A null key is left out."""
    options = dict(config)
    name = options.pop("_target_", None)
    if name is None:
        if options:
            raise SpecloopError(f"{group}=none takes no keys, got {', '.join(options)}")
        return None
    with blamed_on(f"{group}._target_={name}"):
        factory = _factory(group, name)
        options = {key: _nested(f"{group}.{key}", value) for key, value in options.items() if value is not None}
        _check_signature(group, factory, options, given=len(arguments), supplied=parts)
        return factory(*arguments, **options, **parts)


def _factory(group: str, name: str) -> Callable[..., Any]:
    if ":" in name:
        return load_function(f"{group}._target_", name)
    if group.partition(".")[0] in _DECODING_GROUPS:
        claim_for_job(f"{group}._target_", name)
    return get_object(name)


def _nested(key: str, value: Any) -> Any:
    if not isinstance(value, dict) or "_target_" not in value:
        return value
    if ":" not in value["_target_"] and key.partition(".")[0] in _DECODING_GROUPS:
        claim_for_job(f"{key}._target_", value["_target_"])
    return build(key, value) if ":" in value["_target_"] else instantiate(value, _convert_="all")


def _check_signature(
    group: str, factory: Callable[..., Any], options: Mapping[str, Any], *, given: int, supplied: Mapping[str, Any]
) -> None:
    parameters = [p for p in list(inspect.signature(factory).parameters.values())[given:] if p.name not in supplied]
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        require_keys(group, options, [p.name for p in named] or ["_target_"])
    if "checkpoint" in options:  # its saved config may give the rest
        return
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in options:
            raise SpecloopError(f"this {group} needs {group}.{parameter.name} to be set")


def check_overrides(config_name: str, lines: Sequence[str], config_dir: str | os.PathLike[str] | None) -> None:
    """Refuses only what Hydra refuses, and leaves to Hydra what it cannot put better."""
    overrides = list(map(parse_override, lines))
    loader = loader_for(config_dir)
    for job in _sample_jobs(overrides, loader):
        try:
            compose_job(loader, config_name, job)
        except Exception:  # Hydra meets it again and reports it, unless it is explained here
            try:
                _explain(list(map(parse_override, job)), loader, partial(compose_job, loader, config_name))
            except SpecloopError as error:
                if "drafter" in swept_keys(lines) and str(error).startswith("a key of drafter"):
                    raise SpecloopError(f"{error} {_FOR_ONE_METHOD}") from None
                raise
            return


def output_folder(config_name: str, lines: Sequence[str], config_dir: str | None, *, sweep: bool) -> Path | None:
    """Where the command will write, if that can be known before Hydra starts, even with a mistake in `lines`."""
    for chosen in (lines, [line for line in lines if line.lstrip("+").startswith("hydra.")]):
        with suppress(Exception):  # `check_overrides` or Hydra reports it
            loader = loader_for(config_dir)
            hydra = compose_job(
                loader, config_name, next(_sample_jobs(list(map(parse_override, chosen)), loader))
            ).hydra
            return Path(hydra.sweep.dir if sweep or hydra.mode is RunMode.MULTIRUN else hydra.run.dir).absolute()
    return None


def swept_keys(lines: Sequence[str]) -> list[str]:
    with suppress(SpecloopError):  # Hydra reports it
        return [override.key_or_group for override in map(parse_override, lines) if override.is_sweep_override()]
    return []


def loader_for(config_dir: str | os.PathLike[str] | None, primary_folder: str = CONFIG_DIR) -> ConfigLoader:
    folder = None if config_dir is None else Path(config_dir).absolute()
    if folder is not None and not folder.is_dir():
        raise SpecloopError(f"no such config folder: {folder}")
    return config_loader(primary_folder, folder)


def parse_override(line: str) -> Override:
    try:
        return OverridesParser.create().parse_override(line)
    except HydraException as error:
        raise SpecloopError(
            f"cannot read the override {line!r} ({str(error).splitlines()[0]}). Write key=value, with no space around "
            """the =, and quote a value that holds punctuation: "key='a (b)'"."""
        ) from None


def _sample_jobs(overrides: list[Override], loader: ConfigLoader) -> Iterator[list[str]]:
    """A sweep's first job, and one more for each further choice of a group."""
    if any(override.value_type is ValueType.GLOB_CHOICE_SWEEP for override in overrides):
        return
    options = list(map(_options, overrides))
    yield (first := [lines[0] for lines in options])
    for index, override in enumerate(overrides):
        if loader.get_group_options(override.key_or_group):
            yield from ([*first[:index], line, *first[index + 1 :]] for line in options[index][1:])


def _options(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    values = list(override.sweep_string_iterator()) if override.is_choice_sweep() else []
    return [f"{override.get_key_element()}={value}" for value in values or ["0"]]  # any number stands for a range


def _explain(overrides: list[Override], loader: ConfigLoader, load: Callable[[list[str]], DictConfig]) -> None:
    """The groups are chosen first, as they decide which keys there are."""
    if any(override.key_or_group == "hydra.searchpath" for override in overrides):
        return  # it may hold choices that `loader` does not list
    groups = [override for override in overrides if loader.get_group_options(override.key_or_group)]
    for override in groups:
        choice = str(override.value()).removesuffix(".yaml")
        if not (override.is_delete() or isinstance(override.value(), dict | list) or "/" in choice):
            require_choice(override.key_or_group, choice, loader.get_group_options(override.key_or_group))
    accepted = [str(override.input_line) for override in groups]
    with suppress(HydraException):
        for override in overrides:
            if override not in groups:
                if not (override.is_add() or override.is_force_add()):
                    _require_key(override.key_or_group, load(accepted), loader)
                accepted.append(str(override.input_line))


def _require_key(key: str, config: DictConfig, loader: ConfigLoader) -> None:
    node: Any = OmegaConf.to_container(config)
    parts = key.split(".")
    for depth, part in enumerate(parts):
        parent = ".".join(parts[:depth])
        if not isinstance(node, dict):
            return
        known = [str(name) for name in node]
        if not parent:
            known += [group for group in loader.list_groups("") if group not in known]
        if part not in known:
            homes = [name for name, group in node.items() if isinstance(group, dict) and part in group]
            if homes and not parent:
                raise SpecloopError(f"the config has no key {key!r}. Did you mean '{homes[0]}.{key}'?")
            require_choice(f"a key of {parent or 'the config'}", part, known)
        node = node.get(part)
