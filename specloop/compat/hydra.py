"""Hydra's private API, tested with the versions that pyproject.toml allows. Nothing private of OmegaConf is used."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig


def command_line() -> Namespace:
    """The flags and overrides as `hydra.main` will read them."""
    return get_args_parser().parse_args()


def config_loader(config_dir: str, extra_dir: Path | None) -> ConfigLoader:
    """The loader that `hydra.main` would use. `extra_dir` is `--config-dir`."""
    setup_globals()  # resolvers such as ${now:...}
    search_path = create_config_search_path(config_dir)
    if extra_dir is not None:
        search_path.prepend("command-line", f"file://{extra_dir}", SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def compose_job(loader: ConfigLoader, config_name: str, overrides: Sequence[str]) -> DictConfig:
    """One job's config, with its `hydra` node."""
    return loader.load_configuration(config_name, list(overrides), RunMode.RUN)


@contextmanager
def callers_hydra_set_aside() -> Iterator[None]:
    """Hydra is a singleton, and the caller may be a Hydra app itself."""
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = callers
