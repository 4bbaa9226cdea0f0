"""The `train` group of a job."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig

from specloop import released
from specloop.cli.config import build, shipped_config
from specloop.data import Prompt
from specloop.engine import Engine
from specloop.errors import SpecloopError, require_flag
from specloop.progress import begin
from specloop.training.default_rate import AtDefaultRate
from specloop.training.run import train_on
from specloop.training.sources import read_prompts


class TrainingJob:
    """Its settings are checked on construction, before a model is loaded."""

    def __init__(self, config: dict[str, Any], *, skip_failed_updates: bool = False) -> None:
        options, cache_dir = dict(config["train"]), config["cache_dir"]
        self._drafter = released.without_new_defaults("drafter", config["drafter"], shipped_config)
        self._enabled = options.pop("enabled")
        online, updates = options.pop("online", False), options.pop("updates", {})
        require_flag("train.online", online)
        self._cache_dir = None if cache_dir is None else str(cache_dir)
        if self._enabled != "auto" and not isinstance(self._enabled, bool):
            raise SpecloopError(f"train.enabled must be auto, true or false; got {self._enabled!r}")
        self._data = build("train.data", {"_target_": "specloop.TrainingData", **options.pop("data", {})})
        if self._data.prompts is not None:
            raise SpecloopError("train.data.prompts is for Python; on the command line, set train.data.path")
        self._prompts = None if self._data.path is None else read_prompts(self._data)
        if "optimizer" in options:
            make = partial(build, "train.optimizer", options["optimizer"])
            options["optimizer"] = AtDefaultRate(make) if _has_default_rate(options["optimizer"]) else make
            options["optimizer"]([torch.nn.Parameter(torch.zeros(1, 1))])  # a bad key must not wait for the rollouts
        if "schedule" in options:
            options["schedule"] = build("train.schedule", options["schedule"])
        self._training = build("train", {"_target_": "specloop.Training", **options})
        updates = {"_target_": "specloop.OnlineTraining", **updates, "skip_failed_updates": skip_failed_updates}
        learner = build("train.updates", updates, training=self._training)
        self.learner = learner if online else None

    def run(
        self,
        engine: Engine,
        folder: Path,
        evaluation_prompts: Sequence[Prompt],
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
        on_entry: Callable[[dict[str, float]], None] | None = None,
    ) -> dict[str, Any] | None:
        """None if the drafter is not to be trained. Every rank of `group` calls it, and gets the same result."""
        if not (getattr(engine.drafter, "needs_training", False) if self._enabled == "auto" else self._enabled):
            return None
        begin("Preparing to train the drafter")
        prompts = self._prompts or read_prompts(self._data, folder)
        settings = self._data, self._training, self._cache_dir
        return train_on(
            engine, prompts, folder, *settings, evaluation_prompts, self._drafter, group=group, on_entry=on_entry
        )


def _has_default_rate(optimizer: dict[str, Any]) -> bool:
    """A sweep over `lr` may pass through the default's value, so the overrides count too."""
    overrides = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
    if any(line.lstrip("+").startswith(("train.optimizer.lr=", "train.optimizer=")) for line in overrides):
        return False
    shipped = (shipped_config(f"train/optimizer/{name}") for name in ("muon", "adamw"))
    return any(all(optimizer.get(key) == each[key] for key in ("_target_", "lr")) for each in shipped)
