"""The engine that a config describes, on one rank or several.

The last target stays in memory, so a sweep or a notebook loads it once. torch is imported late, for `--help`'s sake.
"""

import gc
import inspect
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specloop.cli.command import world_size
from specloop.cli.config import build, composed, require_keys
from specloop.cli.settings import Settings, require_one_process
from specloop.errors import SpecloopError
from specloop.storage import parts_on_disk

if TYPE_CHECKING:
    from specloop.engine import Engine
    from specloop.parallel import Parallel
    from specloop.target import Target

_PARTS = ("drafter", "tree", "verifier", "policy")
_kept: list[tuple[object, "Target"]] = []


def build_engine(*overrides: str, config_dir: str | os.PathLike[str] | None = None) -> "Engine":
    """Build an engine from command-line overrides, as in `build_engine("drafter=ngram", "tree.depth=3")`.

    `config_dir` is the command's `--config-dir`. Consecutive calls with the same `target` settings share one target.
    Nothing is trained, and the groups `sampling`, `data`, `train` and `eval` are not used.
    """
    if not all(isinstance(override, str) for override in overrides):
        raise SpecloopError('each override is a string of its own: build_engine("drafter=ngram", "tree.depth=3")')
    config = composed(overrides, config_dir)
    return assemble(config, build_parts(config))


def build_parts(config: dict[str, Any]) -> dict[str, Any]:
    """All that needs no model, so that a mistake in it shows at once. Seeded, so that a part's own layers repeat."""
    import torch

    from specloop.core.seeding import seeded

    with seeded(0, torch.device("cpu")):
        parts = {group: build(group, config[group]) for group in _PARTS if group in config}
    if _leaves_depth_open(config):
        parts["tree"] = None  # the engine asks the drafter
    return parts


def _leaves_depth_open(config: Mapping[str, Any]) -> bool:
    return config.get("tree") == {"_target_": "specloop.Chain", "depth": None}


def _with_depth_recorded(engine: "Engine", config: dict[str, Any]) -> "Engine":
    """The results give the depth that was used, so that such a run compares with one that set it."""
    if _leaves_depth_open(config):
        config["tree"]["depth"] = engine.tree.depth
    return engine


def assemble(config: dict[str, Any], parts: dict[str, Any]) -> "Engine":
    require_one_process(config)
    return _whole_engine(config, load_target(config["target"]), parts)


def _whole_engine(config: dict[str, Any], target: "Target", parts: dict[str, Any]) -> "Engine":
    from specloop.drafters.ranking import caching_in

    cache_dir = config.get("cache_dir")
    with caching_in(None if cache_dir is None else str(cache_dir)):
        return _with_depth_recorded(build("engine", config["engine"], target, **parts), config)


def connect(settings: Settings) -> "Parallel":
    """Refuses ranks that were given different jobs. One process is one rank."""
    from specloop.evaluation.conditions import fingerprint
    from specloop.parallel import Parallel
    from specloop.storage import digest

    config = settings.config
    if world_size() == 1:
        return Parallel(**config["parallel"], device="cpu")  # the target chooses its own device
    parallel = _shared_parallel(**config["parallel"], device=config["target"].get("device") or "auto")
    groups = {group: digest(keys) for group, keys in config.items()}
    parallel.world.require_same({**groups, "the prompts": fingerprint(settings.prompts)})
    return parallel


@cache
def _shared_parallel(**options: Any) -> "Parallel":
    """The jobs of a sweep share their process groups."""
    from specloop.parallel import Parallel

    return Parallel(**options)


def assemble_on(parallel: "Parallel", settings: Settings, parts: dict[str, Any]) -> "Engine":
    """This rank's engine."""
    from specloop.engine import Engine
    from specloop.target import Target

    target, engine = dict(settings.config["target"]), dict(settings.config["engine"])
    if not settings.split:
        if parallel.world.size > 1 and "device" in target:
            target["device"] = str(parallel.device)
        return _whole_engine(settings.config, parallel.world.own(load_target, target), parts)

    for group, options, usual in (("target", target, "Target.from_pretrained"), ("engine", engine, "Engine")):
        if options.pop("_target_", None) != f"specloop.{usual}":
            raise SpecloopError(
                f"a split target needs {group}._target_=specloop.{usual}; keep that, or use parallel.data alone"
            )
    require_keys("target", target, inspect.signature(Target.from_pretrained).parameters)
    require_keys("engine", engine, [key for key in inspect.signature(Engine).parameters if key != "target"])
    target, engine = ({key: value for key, value in each.items() if value is not None} for each in (target, engine))
    if "name" not in target:
        raise SpecloopError("this target needs target.name to be set")
    target.pop("device", None)
    # Refused before the load where that is certain. MTP may find weights in the target, and a user's drafter its own.
    drafter = settings.config["drafter"]
    fresh = drafter.get("checkpoint", "") is None and drafter.get("load_format") != "dummy" and "fn" not in drafter
    settings.check_training(fresh and not getattr(parts["drafter"], "may_be_in_target", True))
    forget_target()
    split = parallel.engine(parallel.load_target(**target), **engine, **parts)
    settings.check_training(parallel.on_writer(lambda: getattr(parts["drafter"], "needs_training", False)))
    return _with_depth_recorded(split, settings.config)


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
    """It changes with the settings, with a model's files, and if the weights in memory are written to."""
    path = Path(str(config.get("name"))).expanduser().absolute()
    files = {file: file.stat().st_mtime_ns for file in [*parts_on_disk(path), *path.glob("*")] if file.is_file()}
    return dict(config), files, target.edited, target.weights_version
