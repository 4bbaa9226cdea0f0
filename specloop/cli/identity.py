"""What makes two jobs the same job, so that the second may resume the first's journal and training state."""

import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from specloop.cli.config import CONFIG_DIR
from specloop.cli.settings import Settings
from specloop.core.sampling import Sampling
from specloop.core.user_code import imported_files, is_installed
from specloop.engine import Engine
from specloop.evaluation import conditions
from specloop.evaluation.results import flattened
from specloop.parallel.parts import Relay
from specloop.storage import digest
from specloop.target.fingerprint import weights_digest
from specloop.target.quantization import dequantising

_PACKAGE = Path(__file__).resolve().parents[1]
_NO_EFFECT = ("logger", "cache_dir", "eval", "parallel", "profile")
_NAME_NO_INPUT = ("logger", "cache_dir", "sampling.stop")
_MOST_BYTES_READ = 2**20

# The keys of the first release's config files, which stored jobs were hashed with. Never add a key to these: any other
# counts only when it is set away from its default.
_HEAD = "checkpoint revision load_format vocab_size greedy decay"
_FIRST_KEYS = {
    "target/pretrained": "name revision device dtype load_format matmul compile trust_remote_code",
    "drafter/ngram": "max_ngram min_ngram pick",
    "drafter/user": "fn",
    "drafter/draft_model": "name revision load_format trust_remote_code greedy",
    "drafter/eagle3": f"{_HEAD} taps passes layout",
    "drafter/mtp": f"{_HEAD} modules passes",
    "drafter/dflash": f"{_HEAD} taps layers block_size anchors layout",
    "tree/chain": "depth",
    "tree/static": "choices depth",
    "tree/dynamic": "nodes depth top_k keep_above expand_above",
    "verifier/user": "fn",
    "verifier/typical": "epsilon delta",
    "verifier/relaxed": "top_k delta span",
    "policy/schedule": "depths",
    "policy/acceptance_gate": "threshold window retry_after",
    "policy/adaptive": "memory",
    "sampling/default": "temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty seed stop "
    "json_schema regex grammar",
    "data/default": "path limit categories max_new_tokens column chat seed",
    "engine/default": "batch_size max_num_tokens max_concurrency backend graphs overlap",
    "train/default": "enabled epochs batch_size accumulation loss temperature precision clip validations seed data",
    "train/default:data": "path limit column chat seed answers temperature max_new_tokens max_length held_out "
    "batch_size features",
    "train/optimizer/muon": "lr momentum weight_decay",
    "train/optimizer/adamw": "lr betas weight_decay",
    "train/schedule/linear": "warmup final",
    "train/schedule/cosine": "warmup final",
}
# The first release stamped specloop/__init__.py as it did a user's module. The version says more, and is in the key.
_FIRST_PACKAGE_STAMP = 0xCBE0F2EE


def without_new_defaults(group: str, options: Any) -> Any:
    """A group's options, less the keys that were added after the first release and still hold their defaults."""
    if not isinstance(options, dict):
        return options
    # The choice is known by its keys, since a user's config may extend ours or replace its `_target_`.
    choices = [choice for choice in _choices(group) if choice[0].keys() <= options.keys()]
    defaults, first = max(choices, key=lambda choice: len(choice[0]), default=({}, set()))
    return {
        key: without_new_defaults(f"{group}/{key}", value)
        for key, value in options.items()
        if key in first or key not in defaults or value != defaults[key]
    }


@cache
def _choices(group: str) -> list[tuple[dict[str, Any], set[str]]]:
    """For each of the first release's choices of a group: today's defaults, and the keys that it had then."""
    choices = []
    for name, keys in _FIRST_KEYS.items():
        file, _, inner = name.partition(":")
        if Path(file).parent / inner == Path(group):
            defaults: Any = OmegaConf.to_container(OmegaConf.load(Path(CONFIG_DIR, f"{file}.yaml")))
            defaults.pop("defaults", None)
            choices.append((defaults[inner] if inner else defaults, {"_target_", *keys.split()}))
    return choices


def journal_keys(engine: Engine, settings: Settings) -> list[str]:
    """This rank's key for the job, then those that it could have had on the first release's kernels.

    The machine and the ranks count too, because rounds timed on two set-ups do not add up to one speed.
    """
    config = {
        group: without_new_defaults(group, options)
        for group, options in settings.config.items()
        if group not in _NO_EFFECT
    }
    named = [file for group in config if group not in ("data", "train") for file in _named_files(config[group])]
    sampling = _sampling_text(settings.sampling)
    asked: tuple[object, ...] = (
        settings.cached_baseline,
        settings.batch_size,
        settings.trace,
        settings.arrival_rate,
        sampling,
    )
    asked = (*asked, *["unmixed"] * settings.unmixed)
    if settings.count_repeats:
        asked = (*asked, "count_repeats")
    prompts, stamps = conditions.fingerprint(settings.prompts), [*map(_stamp, named), *_helper_stamps(named)]
    weights = drafter_weights(engine)
    now = conditions.environment(engine)
    then = now | {"backend": "torch"} if now["backend"] == "native" else now  # releases called the C kernels torch
    earlier = [then | kernels for kernels in ({}, *_first_kernels(now), _without_dequantising(now, engine))]
    return [digest(config, asked, prompts, each, settings.sizes, stamps, weights) for each in [now, *earlier]]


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


def _without_dequantising(environment: Mapping[str, Any], engine: Engine) -> dict[str, Any]:
    """Earlier releases ran such a target as it runs now, and did not say that it dequantises."""
    reason = dequantising(engine.target.held_model)
    execution = environment["execution"].removesuffix(f"; and {reason}").removesuffix(f", because {reason}")
    return {"execution": execution}


def _first_kernels(environment: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """How the first release may have run a target that is now fused."""
    if environment["execution"].startswith("fused"):
        layers = sum(environment["matmul"].values())
        splits = [{"fbgemm": count, "onednn": layers - count} for count in range(layers + 1)]
        for execution, split in [*(("traced", split) for split in splits), ("modules", {"torch": layers})]:
            yield {"execution": execution, "matmul": {name: count for name, count in split.items() if count}}


def _sampling_text(sampling: Sampling) -> str:
    """Its `repr`, less the new fields at their defaults."""
    first, values = _FIRST_KEYS["sampling/default"].split(), vars(sampling)
    names = [field.name for field in fields(sampling) if field.name in first or values[field.name] != field.default]
    return f"{type(sampling).__qualname__}({', '.join(f'{name}={values[name]!r}' for name in names)})"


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


def _helper_stamps(named: list[Path]) -> list[object]:
    """Of the user's modules that the named files import, directly or not."""
    own = {file.resolve() for file in named if file.suffix == ".py"}
    helpers = {helper for file in own if not file.is_relative_to(_PACKAGE) for helper in imported_files(file)}
    return [_stamp(file) for file in sorted(helpers - own)]


def _stamp(file: Path) -> object:
    if file.resolve() == _PACKAGE / "__init__.py":
        return _FIRST_PACKAGE_STAMP
    status = file.stat()
    return zlib.crc32(file.read_bytes()) if status.st_size <= _MOST_BYTES_READ else (status.st_size, status.st_mtime_ns)
