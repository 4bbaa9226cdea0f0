"""Hydra's private API, tested with the versions that pyproject.toml allows. Nothing private of OmegaConf is used."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log, setup_globals
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf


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


class _SweepLoader(ConfigLoaderImpl):
    """Every launcher asks its loader for each job's config, and may pickle the loader for its workers."""

    def __init__(self, compose: Callable[[Sequence[str]], DictConfig]) -> None:
        super().__init__(create_config_search_path(None))
        self._compose = compose

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = self._compose(sweep_overrides)
        OmegaConf.copy_cache(from_config=master_config, to_config=config)  # so that all jobs have one ${now:...}
        return config


def run_sweep(
    config: DictConfig,
    task: Callable[[DictConfig], Any],
    compose: Callable[[Sequence[str]], DictConfig],
    *,
    batch: Sequence[Sequence[str]] | None = None,
    arguments: Sequence[str] = (),
) -> Sequence[JobReturn]:
    """What `hydra.main` does for `-m`, with each job's config made by `compose`.

    The launcher runs `batch`, and its jobs' results are returned. Without a batch, the sweeper sweeps `arguments`.
    """
    version.setbase("1.3")
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    callbacks, config_name = Callbacks(config), config.hydra.job.config_name
    callbacks.on_multirun_start(config=config, config_name=config_name)
    context = HydraContext(config_loader=_SweepLoader(compose), callbacks=callbacks)
    setup: dict[str, Any] = dict(hydra_context=context, task_function=task, config=config)
    returns: list[JobReturn] = []
    if batch is None:
        Plugins.instance().instantiate_sweeper(**setup).sweep(arguments=list(arguments))
    else:
        launcher = Plugins.instance().instantiate_launcher(**setup)
        Path(config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        OmegaConf.save(config, Path(config.hydra.sweep.dir, "multirun.yaml"))
        size = config.hydra.sweeper.get("max_batch_size") or len(batch)
        for start in range(0, len(batch), size):
            returns += launcher.launch(batch[start : start + size], initial_job_idx=start)
    callbacks.on_multirun_end(config=config, config_name=config_name)
    return returns


def failure_of(job: JobReturn) -> BaseException | None:
    """The error that ended a job. Reading `return_value` would print the job's overrides, and raise the error."""
    return job._return_value if job.status is JobStatus.FAILED else None


@contextmanager
def callers_hydra_set_aside() -> Iterator[None]:
    """Hydra is a singleton, and the caller may be a Hydra app itself."""
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = callers
