"""The engine that a config describes. The last target stays in memory, so a sweep or a notebook loads it once."""

import gc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException

from specloop.cli.config import CONFIG_DIR, build, check_overrides, resolved
from specloop.cli.settings import require_one_process
from specloop.errors import SpecloopError

if TYPE_CHECKING:
    from specloop.engine import Engine
    from specloop.target import Target

_PARTS = ("drafter", "tree", "verifier", "policy")
_kept: list[tuple[object, "Target"]] = []


def build_engine(*overrides: str, config_dir: str | os.PathLike[str] | None = None) -> "Engine":
    """The engine that `python -m specloop.train_eval` builds: `build_engine("drafter=ngram", "tree.depth=3")`.

    `config_dir` is the command's `--config-dir`. Consecutive calls with the same `target` settings share one target.
    Nothing is trained, and what an engine does not hold (`sampling`, `data`, `train`, `eval`) goes unused.
    """
    config = _compose(overrides, config_dir)
    return assemble(config, build_parts(config))


def build_parts(config: dict[str, Any]) -> dict[str, Any]:
    """All that needs no model, so that a mistake in it shows at once. Seeded, so that a part's own layers repeat."""
    import torch  # here, so that --help does not wait for it

    from specloop.core.seeding import seeded

    with seeded(0, torch.device("cpu")):
        return {group: build(group, config[group]) for group in _PARTS if group in config}


def assemble(config: dict[str, Any], parts: dict[str, Any]) -> "Engine":
    require_one_process(config)
    return build("engine", config["engine"], load_target(config["target"]), **parts)


def _compose(overrides: tuple[str, ...], config_dir: str | os.PathLike[str] | None) -> dict[str, Any]:
    if not all(isinstance(override, str) for override in overrides):
        raise SpecloopError('each override is a string of its own: build_engine("drafter=ngram", "tree.depth=3")')
    folder, search = None, []
    if config_dir is not None:
        if not (folder := Path(config_dir).expanduser().absolute()).is_dir():
            raise SpecloopError(f"config_dir: no such folder: {folder}")
        search = ["hydra.searchpath=['file://{}']".format(folder.as_posix().replace("'", r"\'"))]
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None  # the caller may be a Hydra app itself
    try:
        with initialize_config_dir(CONFIG_DIR, version_base="1.3"):
            try:
                config = compose("config", [*overrides, *search])
            except (HydraException, ValueError) as error:
                check_overrides("config", overrides, folder)
                raise SpecloopError(str(error)) from error
            return resolved(config)
    finally:
        GlobalHydra.instance().hydra = callers


def load_target(config: Mapping[str, Any]) -> "Target":
    """Only one is kept, because two may not fit. A user's own factory may read anything, so it is always called."""
    if _kept and _kept[0][0] == _stamp(config, _kept[0][1]):
        return _kept[0][1]
    forget_target()
    target = build("target", config)
    if config.get("_target_") == "specloop.Target.from_pretrained":
        _kept.append((_stamp(config, target), target))
    return target


def forget_target() -> None:
    if _kept:
        _kept.clear()
        gc.collect()  # a model sits in reference cycles


def _stamp(config: Mapping[str, Any], target: "Target") -> object:
    """It changes with the settings, with a model folder's files, and if the weights in memory are written to."""
    folder = Path(str(config.get("name"))).expanduser().absolute()
    files = {file: file.stat().st_mtime_ns for file in folder.glob("*") if file.is_file()}
    writes = [weight._version for weight in target.held_model.parameters() if not weight.is_inference()]
    return dict(config), files, writes
