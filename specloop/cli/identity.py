"""What makes two jobs the same job, so that the second may resume the first's journal and training state."""

import os
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from specloop import released
from specloop.cli.config import shipped_config
from specloop.cli.settings import Settings
from specloop.core.sampling import Sampling
from specloop.core.user_code import imported_files, is_installed
from specloop.engine import Engine
from specloop.evaluation import conditions
from specloop.evaluation.results import flattened
from specloop.parallel.parts import Relay
from specloop.storage import digest, parts_on_disk
from specloop.target.fingerprint import weights_digest
from specloop.target.quantization import dequantising

_PACKAGE = Path(__file__).resolve().parents[1]
_NO_EFFECT = ("logger", "cache_dir", "eval", "parallel", "profile", "method")
_NAME_NO_INPUT = ("logger", "cache_dir", "sampling.stop", "method")
_MOST_BYTES_READ = 2**20


def journal_keys(engine: Engine, settings: Settings, samplings: Sequence[Sampling]) -> list[str]:
    """This rank's key for the job, then the keys under which an earlier release stored the same answers.

    The machine and the ranks count too, because rounds timed on two set-ups do not add up to one speed.
    """
    config = {
        group: released.without_new_defaults(group, options, shipped_config)
        for group, options in settings.config.items()
        if group not in _NO_EFFECT
    }
    named = [file for group in config if group not in ("data", "train") for file in _named_files(config[group])]
    sampling = released.sampling_text(settings.sampling)
    asked = [settings.cached_baseline, settings.batch_size, settings.trace, settings.arrival_rate, sampling]
    if settings.unmixed:
        asked.append("unmixed")
    if settings.count_repeats:
        asked.append("count_repeats")
    prompts, stamps = conditions.fingerprint(settings.prompts), [*map(_stamp, named), *_helper_stamps(named)]
    weights = drafter_weights(engine)
    now = conditions.environment(engine)
    environments = [now]
    if not released.answered_otherwise(samplings, named):
        environments += released.environments(now, dequantising(engine.target.held_model))
    return [digest(config, asked, prompts, each, settings.sizes, stamps, weights) for each in environments]


def drafter_weights(engine: Engine) -> str | None:
    drafter = engine.drafter.part if isinstance(engine.drafter, Relay) else engine.drafter
    return weights_digest(drafter.state_dict()) if isinstance(drafter, torch.nn.Module) else None


def file_digests(config: Mapping[str, Any]) -> dict[str, str]:
    """For each setting that names a user's code, data or model: a hash of those files, and of what they import."""
    digests = {}
    for key, value in flattened(config):
        if key.startswith(_NAME_NO_INPUT):
            continue
        named = [file.resolve() for file in _named_files(value)]
        if files := [file for file in named if not (file.is_relative_to(_PACKAGE) or is_installed(file))]:
            digests[f"{key} contents"] = digest(list(map(_stamp, files)), _helper_stamps(files))
    return digests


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
            members = sorted(Path(path).iterdir()) if os.path.isdir(path) else parts_on_disk(Path(path))  # noqa: PTH112
            yield from filter(os.path.isfile, members)


def _helper_stamps(named: list[Path]) -> list[object]:
    """Of the user's modules that the named files import, directly or not."""
    own = {file.resolve() for file in named if file.suffix == ".py"}
    helpers = {helper for file in own if not file.is_relative_to(_PACKAGE) for helper in imported_files(file)}
    return [_stamp(file) for file in sorted(helpers - own)]


def _stamp(file: Path) -> object:
    if file.resolve() == _PACKAGE / "__init__.py":
        return released.PACKAGE_STAMP
    status = file.stat()
    return zlib.crc32(file.read_bytes()) if status.st_size <= _MOST_BYTES_READ else (status.st_size, status.st_mtime_ns)
