"""The `parallel` group of a job: connecting its ranks, and building each one's engine. One process is one rank."""

import inspect
from functools import cache
from typing import Any

from specloop.cli.command import world_size
from specloop.cli.config import build, require_keys
from specloop.cli.engine import forget_target, load_target
from specloop.cli.settings import Settings
from specloop.drafters import DFlash, Eagle3
from specloop.engine import Engine
from specloop.errors import SpecloopError
from specloop.evaluation.conditions import fingerprint
from specloop.parallel import Parallel
from specloop.storage import digest
from specloop.target import Target

_connected = cache(Parallel)  # the jobs of a sweep share their process groups


def connect(settings: Settings) -> Parallel:
    """Refuses ranks that were given different jobs."""
    config = settings.config
    if world_size() == 1:
        return Parallel(**config["parallel"], device="cpu")  # the target chooses its own device
    parallel = _connected(**config["parallel"], device=config["target"].get("device") or "auto")
    groups = {group: digest(keys) for group, keys in config.items()}
    parallel.world.require_same({**groups, "the prompts": fingerprint(settings.prompts)})
    return parallel


def assemble_on(parallel: Parallel, settings: Settings, parts: dict[str, Any]) -> Engine:
    """This rank's engine."""
    target, engine = dict(settings.config["target"]), dict(settings.config["engine"])
    if not settings.split:
        if parallel.world.size > 1 and "device" in target:
            target["device"] = str(parallel.device)
        return build("engine", engine, parallel.world.own(load_target, target), **parts)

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
    settings.check_training(_surely_untrained(parts["drafter"]))
    forget_target()
    split = parallel.engine(parallel.load_target(**target), **engine, **parts)
    settings.check_training(parallel.on_writer(lambda: getattr(parts["drafter"], "needs_training", False)))
    return split


def _surely_untrained(drafter: object) -> bool:
    """Before it has seen the target. MTP may find weights there, and a user's drafter may load its own."""
    return isinstance(drafter, Eagle3 | DFlash) and drafter._checkpoint is None and not drafter._dummy
