"""The last target loaded stays in memory, so that a sweep or a notebook loads it once."""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specloop.cli.config import build

if TYPE_CHECKING:
    from specloop.target import Target

_kept: list[tuple[object, "Target"]] = []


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
