"""Whether two jobs are the same, so that one may carry on from the other's rounds."""

import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from specloop.cli.settings import Settings
from specloop.engine import Engine
from specloop.evaluation import conditions
from specloop.parallel.parts import Relay
from specloop.store import digest, weights_digest

_NO_EFFECT = ("logger", "cache_dir", "eval", "parallel", "profile")
_MOST_BYTES_READ = 2**20


def job_identity(engine: Engine, settings: Settings) -> str:
    """This rank's view. The machine and the ranks count too: rounds timed on two set-ups make no one speed."""
    config = {group: options for group, options in settings.config.items() if group not in _NO_EFFECT}
    drafter = engine.drafter.part if isinstance(engine.drafter, Relay) else engine.drafter
    return digest(
        config,
        (settings.cached_baseline, settings.batch_size, settings.trace, settings.arrival_rate, settings.sampling),
        conditions.fingerprint(settings.prompts),
        conditions.environment(engine),
        settings.sizes,
        [_stamp(file) for group in config if group not in ("data", "train") for file in _named_files(config[group])],
        weights_digest(drafter.state_dict()) if isinstance(drafter, torch.nn.Module) else None,
    )


def _named_files(options: Any) -> Iterator[Path]:
    """The code, models and checkpoints that a group's values name."""
    if isinstance(options, dict | list):
        for value in options.values() if isinstance(options, dict) else options:
            yield from _named_files(value)
    elif isinstance(options, str) and options:
        source = options.rpartition(":")[0]
        module = source or options.rpartition(".")[0]
        for name in filter(None, (options, source, getattr(sys.modules.get(module), "__file__", None))):
            # Unlike pathlib, os.path takes any text, however long or odd, for a file that is not there.
            path = os.path.expanduser(name)  # noqa: PTH111
            members = sorted(Path(path).iterdir()) if os.path.isdir(path) else [Path(path)]  # noqa: PTH112
            yield from filter(os.path.isfile, members)


def _stamp(file: Path) -> object:
    status = file.stat()
    return zlib.crc32(file.read_bytes()) if status.st_size <= _MOST_BYTES_READ else (status.st_size, status.st_mtime_ns)
