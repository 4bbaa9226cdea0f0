"""A mistyped override gets the nearest valid one. Hydra's own advice is to add the mistake with `+`."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from specloop.cli.config import CONFIG_DIR, wants_traceback
from specloop.errors import SpecloopError, require_choice


def command(config_name: str) -> Callable[[Callable[[DictConfig], Any]], Callable[[], Any]]:
    """`hydra.main` over our configs, with the overrides checked first."""

    def decorate(job: Callable[[DictConfig], Any]) -> Callable[[], Any]:
        main = hydra.main(config_path=CONFIG_DIR, config_name=config_name, version_base="1.3")(job)

        @functools.wraps(job)
        def checked() -> Any:
            given = get_args_parser().parse_args()
            if given.overrides and not (given.config_path or given.shell_completion or wants_traceback()):
                try:
                    check_overrides(given.config_name or config_name, given.overrides, given.config_dir)
                except SpecloopError as error:
                    raise SystemExit(f"Error: {error}") from None
            try:
                return main()
            except KeyboardInterrupt:
                if not wants_traceback():  # not an exit: a shell's loop stops only if the signal ends the process
                    sys.excepthook = lambda *_: None
                raise

        return checked

    return decorate


def check_overrides(config_name: str, lines: Sequence[str], config_dir: str | os.PathLike[str] | None) -> None:
    """Refuses only what Hydra refuses, and leaves to Hydra what it cannot put better."""
    overrides = list(map(_parse, lines))
    search_path = create_config_search_path(CONFIG_DIR)
    if config_dir is not None:
        if not (folder := Path(config_dir).absolute()).is_dir():
            raise SpecloopError(f"no such config folder: {folder}")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(search_path)

    def compose(job: list[str]) -> DictConfig:
        return loader.load_configuration(config_name, job, RunMode.RUN)

    for job in _sample_jobs(overrides, loader):
        try:
            compose(job)
        except Exception:  # Hydra meets it again and reports it, unless it is explained here
            _explain(list(map(_parse, job)), loader, compose)
            return


def _parse(line: str) -> Override:
    try:
        return OverridesParser.create().parse_override(line)
    except HydraException as error:
        raise SpecloopError(
            f"cannot read the override {line!r} ({str(error).splitlines()[0]}). Write key=value, with no space around "
            """the =, and quote a value that holds punctuation: "key='a (b)'"."""
        ) from None


def _sample_jobs(overrides: list[Override], loader: ConfigLoaderImpl) -> Iterator[list[str]]:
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


def _explain(overrides: list[Override], loader: ConfigLoaderImpl, compose: Callable[[list[str]], DictConfig]) -> None:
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
                    _require_key(override.key_or_group, compose(accepted), loader)
                accepted.append(str(override.input_line))


def _require_key(key: str, config: DictConfig, loader: ConfigLoaderImpl) -> None:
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
