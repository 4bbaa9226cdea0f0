"""The `parallel` group of a job: the ranks that run it. A lone process is the case of one rank."""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig

from specloop.cli.command import world_size
from specloop.cli.config import build, require_keys
from specloop.cli.engine import forget_target, load_target
from specloop.cli.settings import Settings
from specloop.core.ranks import Ranks
from specloop.drafters import DFlash, Eagle3
from specloop.engine import Engine
from specloop.errors import SpecloopError
from specloop.evaluation.conditions import fingerprint
from specloop.parallel import Parallel
from specloop.store import digest
from specloop.target import Target

T = TypeVar("T")

_connected = cache(Parallel)  # the jobs of a sweep share their process groups


class JobRanks:
    """Every rank makes the same calls.

    everyone  all of the job's ranks.
    copies    the ranks in this one's place in each copy of the target.
    folder    the run's folder, as Hydra made it on rank 0.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._config, self._alone = settings, settings.config, world_size() == 1
        options = self._config["parallel"]
        if self._alone:
            self._parallel = Parallel(**options, device="cpu")  # the target chooses its own device
        else:
            self._parallel = _connected(**options, device=self._config["target"].get("device") or "auto")
        self.writes, self.data_group = self._parallel.writes, self._parallel.data_group
        self.everyone, self.copies = Ranks(None if self._alone else dist.group.WORLD), Ranks(self.data_group)
        groups = {group: digest(keys) for group, keys in self._config.items()}
        self.everyone.require_same({**groups, "the prompts": fingerprint(settings.prompts)})
        self.folder = self.everyone.first(Path, HydraConfig.get().runtime.output_dir)

    def by_writer(self, work: Callable[[], T]) -> T:
        """The rank that writes does the work, and every rank gets its result."""
        results = self.everyone.each(lambda: work() if self.writes else None)
        return cast(T, results[self._parallel.pipeline * self._parallel.tensor - 1])

    def assemble(self, parts: dict[str, Any]) -> Engine:
        target, engine = self._config["target"], self._config["engine"]
        if self._settings.split:
            return self._split_engine(dict(target), dict(engine), parts)
        if not self._alone and "device" in target:
            target = {**target, "device": str(self._parallel.device)}
        return build("engine", engine, self.everyone.own(load_target, target), **parts)

    def _split_engine(self, target: dict[str, Any], engine: dict[str, Any], parts: dict[str, Any]) -> Engine:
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
        self._settings.check_training(_surely_untrained(parts["drafter"]))
        forget_target()
        split = self._parallel.engine(self._parallel.load_target(**target), **engine, **parts)
        self._settings.check_training(self.by_writer(lambda: getattr(parts["drafter"], "needs_training", False)))
        return split


def _surely_untrained(drafter: object) -> bool:
    """Before it has seen the target. MTP may find weights there, and a user's drafter may load its own."""
    return isinstance(drafter, Eagle3 | DFlash) and drafter._checkpoint is None and not drafter._dummy
