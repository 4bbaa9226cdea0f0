"""The config and digests that describe an engine built in Python, with the keys that the command line has."""

import inspect
import json
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from specloop.cli.config import composed, shipped_config
from specloop.cli.identity import drafter_weights, file_digests
from specloop.core.code_identity import code_digest, state_digest
from specloop.core.dynamic_tree import DynamicTree
from specloop.core.sampling import Sampling
from specloop.core.shapes import Chain, StaticTree
from specloop.core.user_code import function_name, is_function
from specloop.drafters import Drafter, DraftModel, FunctionDrafter
from specloop.drafters.dflash import DFlash
from specloop.drafters.merged import Merged
from specloop.engine import Engine
from specloop.engine.config import EngineConfig
from specloop.engine.policies import DepthSchedule
from specloop.errors import SpecloopError
from specloop.evaluation.results import flattened
from specloop.storage import digest
from specloop.target import Target
from specloop.target.fingerprint import target_digest, weights_digest
from specloop.verifiers import FunctionVerifier

UNRECORDED = "unrecorded"
_LONGEST_VALUE = 2000  # characters of JSON; a longer value is recorded by its hash
# The attributes in which the built-in heads and `OnlineTraining` keep these arguments.
_ATTRIBUTES = {
    "engine": "_serving_engine",
    "copy_heads": "_wanted_copy_heads",
    "modules": "_module_count",
    "config_overrides": "_overrides",
    "adapt_vocabulary": "_adapts_vocabulary",
    "skip_failed_updates": "_skips_failed_updates",
}


def describe(
    engine: Engine, sampling: Sampling, groups: Mapping[str, Mapping[str, Any]], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The `config` and `digests` of results.json.

    groups    the keys of `data` and `eval` that are known.
    settings  dotted keys that the user states. They add to what is read from the engine.
    """
    config = composed(["logger=none"])
    parts = {"drafter": engine.drafter, "tree": engine.tree, "verifier": engine.verifier, "policy": engine.policy}
    config |= {role: _part(part) for role, part in parts.items()}
    config["target"] = _target(engine.target)
    config["sampling"] |= {key: _value(value) for key, value in asdict(sampling).items()}
    config["engine"] |= _engine(engine)
    if engine.learner is not None:
        config["train"] |= {"online": True, "updates": _part(engine.learner)}
    for group, keys in groups.items():
        config[group] |= {key: _value(value) for key, value in keys.items()}
    built_in = [role for role, part in parts.items() if _is_built_in(type(part))]
    _require_consistent(settings, {group: config[group] for group in ("sampling", "engine", "eval", *built_in)})
    for key, value in settings.items():
        _put(config, key, value)
    return config, {**file_digests(config), **dict(_digests(engine, config, parts))}


def _require_consistent(settings: Mapping[str, Any], known: dict[str, Any]) -> None:
    """A saved run must not claim a setting that it did not have."""
    for key, actual in flattened(known):
        if key in settings and actual not in (UNRECORDED, _value(settings[key])):
            raise SpecloopError(
                f"settings: {key} is {actual!r} in this run, not {settings[key]!r}. `settings` changes nothing in a "
                "run: it records what specloop cannot read for itself"
            )


def _put(config: dict[str, Any], key: str, value: Any) -> None:
    *path, last = str(key).split(".")
    group: Any = config
    for name in path:
        group = group.setdefault(name, {})
        if not isinstance(group, dict):
            raise SpecloopError(f"settings: cannot set {key!r}, since {name} is a value and not a group of keys")
    if isinstance(group.get(last), dict) and group[last]:
        raise SpecloopError(f"settings: {key!r} is a group; set one of its keys, as in '{key}.my_option'")
    group[last] = _value(value)


def _digests(engine: Engine, config: dict[str, Any], parts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What cannot be known gets a random digest, so that `compare` pools the run with no other."""
    target = engine.target
    if target.loaded_with is None or target.edited or target.weights_version:
        yield "target weights", target_digest(target)
    if weights := drafter_weights(engine):
        yield "drafter weights", weights
    for role, part in parts.items():
        if codes := list(_user_code(part)):
            yield f"{role} code", secrets.token_hex(12) if None in codes else digest(codes)
    for group in dict.fromkeys(key.partition(".")[0] for key, value in flattened(config) if value == UNRECORDED):
        yield f"{group} arguments", secrets.token_hex(12)


def _user_code(part: Any) -> Iterator[str | None]:
    """Hashes of the code as it is in memory, which a notebook has in no file, and of the values that steer it."""
    if part is None:
        return
    if not _is_built_in(type(part)):
        yield code_digest(part)
        yield digest(_plain_attributes(part))
    if isinstance(part, FunctionDrafter | FunctionVerifier):
        yield state_digest(_function_of(part))
    for inner in part.parts if isinstance(part, Merged) else ():
        yield from _user_code(inner)


def _plain_attributes(part: Any) -> dict[str, str]:
    """The public attributes that may be settings: those set after construction, or kept from `**options`."""
    attributes = {}
    for name, value in sorted(getattr(part, "__dict__", {}).items()):
        # A dict by token, or an empty one, is what the part has learned from requests.
        is_table = isinstance(value, Mapping) and not any(isinstance(key, str) for key in value)
        is_mode = name == "training" and isinstance(part, torch.nn.Module)
        if not (name.startswith("_") or is_table or is_mode):
            with suppress(TypeError, ValueError):  # a tensor, a model or another object
                attributes[name] = json.dumps(value)
    return attributes


def _function_of(part: FunctionDrafter | FunctionVerifier) -> Any:
    return part.function if isinstance(part, FunctionVerifier) else vars(part).get("_function")


def _target(target: Target) -> dict[str, Any]:
    if target.loaded_with is None:
        return {"_target_": _import_name(type(target)), "name": target.name}
    arguments = {key: _value(value) for key, value in target.loaded_with.items()}
    return {"_target_": f"{_import_name(type(target))}.from_pretrained", **arguments}


def _engine(engine: Engine) -> dict[str, Any]:
    """A setting is "auto" where that resolves to what the engine has."""
    actual = asdict(engine.config)
    automatic: dict[str, Any] = dict.fromkeys(("backend", "static", "graphs", "overlap"), "auto")
    usual = asdict(EngineConfig.resolve(engine.target.device, **(actual | automatic)))
    keys = actual | {key: "auto" for key in automatic if actual[key] == usual[key]}
    return {key: value for key, value in keys.items() if key in shipped_config("engine/default") or value != "auto"}


def _part(part: Any) -> dict[str, Any]:
    """Its class, and its constructor's arguments, each read from the attribute of that name or of `_name`."""
    if part is None:
        return {"_target_": None}
    held = {name.removeprefix("_"): value for name, value in sorted(getattr(part, "__dict__", {}).items())}
    if isinstance(part, torch.nn.Module):
        held |= dict(part.named_children())
    held |= {name: vars(part)[kept] for name, kept in _ATTRIBUTES.items() if kept in getattr(part, "__dict__", {})}
    held |= _kept_otherwise(part)
    arguments = {name: _value(held[name]) if name in held else UNRECORDED for name in _parameters(type(part))}
    if type(part) is FunctionDrafter:
        arguments["checkpoint"] = None  # as conf/drafter/user.yaml has it
    return {"_target_": _import_name(type(part)), **arguments}


def _kept_otherwise(part: Any) -> dict[str, Any]:
    """The arguments that a part does not hold under their own names."""
    held = getattr(part, "__dict__", {})
    if isinstance(part, Chain):
        return {}
    if isinstance(part, StaticTree):
        return {"choices": part.paths[1:], "depth": None}
    if isinstance(part, DynamicTree):
        return {"top_k": part.width}
    if isinstance(part, DepthSchedule):
        return {"depths": list(part.depths.items())}
    if isinstance(part, Merged):
        return dict(zip(("first", "second"), part.parts, strict=True))
    if isinstance(part, FunctionDrafter | FunctionVerifier):
        return {"fn": _function_of(part)}
    if isinstance(part, DraftModel):
        return {**vars(part.source), "name": part.source.model}
    if "_serving_engine" in held:
        return _of_head(part)
    if (recorded := held.get("specloop_configuration")) is not None:  # a user's trainable drafter
        return {"checkpoint": recorded.checkpoint, **recorded.arguments}
    if "_layers" in held:  # `LayerSkip`'s argument; its public `layers` are the layers that it chose
        return {"layers": held["_layers"]}
    return {}


def _of_head(drafter: Any) -> dict[str, Any]:
    held = vars(drafter)
    # The public attributes of these names hold what was resolved.
    arguments: dict[str, Any] = {name: held.get(f"_{name}") for name in ("taps", "context_limit")}
    arguments["load_format"] = "dummy" if held["_dummy"] else "auto"
    arguments["head"] = None  # another head has other weights, and so another digest
    if isinstance(drafter, DFlash) and not held["_has_own_decay"]:
        arguments["decay"] = None
    return arguments | held.get("head_options", {})


def _parameters(kind: type) -> list[str]:
    """Those of its constructor, and of each base class's that a `**options` reaches."""
    names: list[str] = []
    for each in kind.__mro__:
        if "__init__" not in vars(each) or each in (object, torch.nn.Module):
            continue
        parameters = list(inspect.signature(vars(each)["__init__"]).parameters.values())[1:]
        names += [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return list(dict.fromkeys(names))


def _value(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, Drafter):
        return _part(value)
    if isinstance(value, Target):
        value = value.held_model
    if isinstance(value, torch.nn.Module):
        name = getattr(value, "name_or_path", "") or type(value).__name__
        return f"{name} #{weights_digest(value.state_dict())[:8]}"
    if isinstance(value, os.PathLike | torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    if is_function(value):
        return _import_name(value)
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        hashed = state_digest(value)
        return UNRECORDED if hashed is None else f"{type(value).__name__} #{hashed[:8]}"
    return json.loads(text) if len(text) <= _LONGEST_VALUE else f"{type(value).__name__} #{digest(text)[:8]}"


def _is_built_in(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("specloop.")


def _import_name(code: Any) -> str:
    """As a config names it: "specloop.NGram", "mine.py:propose", or "__main__:propose" in a notebook."""
    if isinstance(code, partial):
        return _import_name(code.func)
    name, module = function_name(code), str(getattr(code, "__module__", ""))
    if _is_built_in(code):
        return f"specloop.{name}"
    source = getattr(code, "__globals__", {}).get("__file__") or getattr(sys.modules.get(module), "__file__", None)
    if source is None:
        return f"{module}:{name}"
    path = Path(source).absolute()
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{name}"
