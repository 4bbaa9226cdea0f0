"""Telling layouts apart, choosing one to write, and what each says about the target."""

import logging
from collections.abc import Collection, Sequence

from transformers import PreTrainedConfig

from specloop.drafters.checkpoints.files import FORMAT, Config, section
from specloop.drafters.checkpoints.layers import refuse_variants, write_layers
from specloop.drafters.heads import Head, sizing
from specloop.errors import SpecloopError, require_choice
from specloop.target import Target

LAYOUTS = ("auto", "specforge", "speculators")

_SPECULATORS_KEYS = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "model_type", "_name_or_path"),
    *("speculators_config", "speculators_model_type", "speculators_version", "transformer_layer_config"),
    *("draft_vocab_size", "target_hidden_size", "tie_word_embeddings", "use_cache", "specloop"),
)

log = logging.getLogger(__name__)


def is_speculators(config: Config) -> bool:
    return "speculators_model_type" in config


def require_drafter(config: Config, wanted: str) -> None:
    if not (found := _drafter(config)):
        raise SpecloopError("its config describes an ordinary model or an EAGLE-1 head, and no such drafter")
    if found != wanted:
        hint = f"use drafter={found}" if found in ("eagle3", "dflash", "mtp") else "specloop does not implement that"
        raise SpecloopError(f"it is a checkpoint of {found}; {hint}")


def _drafter(config: Config) -> str | None:
    if stated := config.get("speculators_model_type") or section(config, "specloop").get("drafter"):
        return stated
    architectures = str(config.get("architectures") or "")
    if "dflash_config" in config or "DFlash" in architectures:  # its successors keep the key and change the class
        return "dflash" if "DFlashDraftModel" in architectures or not architectures else architectures
    if "draft_vocab_size" in config or "Eagle3" in architectures:
        return "eagle3"
    return "mtp" if config.get("num_nextn_predict_layers") or config.get("num_mtp_layers") else None


def layer_keys(config: Config, own_keys: Collection[str]) -> Config:
    """`own_keys` are those that this drafter adds to a speculators config."""
    if config.get("quantization_config"):
        raise SpecloopError("it has a quantization_config; quantised heads are not supported")
    if not is_speculators(config):
        return config
    refuse_variants(config, known=[*_SPECULATORS_KEYS, *own_keys])
    return section(config, "transformer_layer_config")


def flag(keys: Config, key: str, default: bool = False) -> bool:
    if not isinstance(value := default if keys.get(key) is None else keys[key], bool):
        raise SpecloopError(f"its {key} must be true or false, got {value!r}")
    return value


def stated_taps(config: Config, conventions: dict[str, int]) -> list[int] | None:
    """The taps that the config states, or None. `conventions` has each dotted key, and what to add to its ids."""
    readings = {}
    for path, offset in {"specloop.taps": 0, **conventions}.items():
        parent, _, key = path.rpartition(".")
        if (ids := (section(config, parent) if parent else config).get(key)) is None:
            continue
        if not isinstance(ids, list) or not ids or any(type(index) is not int for index in ids):
            raise SpecloopError(f"its {path} must list layer ids, got {ids!r}")
        readings[path] = [index + offset for index in ids]
    if len(set(map(tuple, readings.values()))) > 1:
        meanings = " but ".join(f"{path} means hidden_states {taps}" for path, taps in readings.items())
        raise SpecloopError(f"its taps contradict each other: {meanings}; set drafter.taps")
    return next(iter(readings.values()), None)


def refuse_last_state(config: Config, taps: Sequence[int], target: Target) -> None:
    """For heads trained on an engine's states: there the last one has not passed the final norm, and ours has."""
    if target.layer_count in taps and "specloop" not in config:
        raise SpecloopError(f"it reads the output of layer {target.layer_count - 1} before the final norm: no tap does")


def check_target(config: Config, layers: PreTrainedConfig, target: Target) -> None:
    _require_equal("vocabulary size", layers.vocab_size, target.vocab_size)
    for count in (config.get("num_target_layers"), section(config, "specloop").get("target_layers")):
        _require_equal("layer count", count or target.layer_count, target.layer_count)


def tap_sizes(config: Config, layers: PreTrainedConfig, target: Target, taps: Sequence[int]) -> list[int]:
    sizes = sizing.tap_sizes(target, taps)
    _require_equal("hidden size", config.get("target_hidden_size") or layers.hidden_size, sizes[0])
    return sizes


def _require_equal(what: str, stored: object, actual: int) -> None:
    if stored != actual:
        raise SpecloopError(f"it was made for a target whose {what} is {stored!r}, and this target's is {actual}")


def choose_layout(layout: str, obstacles: dict[str, dict[str, bool]]) -> str:
    """`obstacles` has, for each layout from the most widely loaded, what it cannot hold and whether the head has it."""
    require_choice("layout", layout, LAYOUTS)
    reasons = []
    for name in obstacles if layout == "auto" else [layout]:
        if not (present := [what for what, found in obstacles[name].items() if found]):
            return name
        reasons.append(f"the {name} layout cannot hold {' or '.join(present)}")
    raise SpecloopError(f"cannot save this head: {', and '.join(reasons)}")


def warn_of_unserved_taps(taps: Sequence[int], target: Target) -> None:
    if list(taps) != sorted(set(taps) - {target.layer_count}):
        log.warning(
            "serving engines will not reproduce the taps %s: they capture distinct states, in ascending order, "
            "and none after the final norm",
            list(taps),
        )


def stamp(drafter: str, head: Head, target: Target) -> Config:
    """What no layout has a place for. Other readers ignore it."""
    return {
        "specloop": {
            "format": FORMAT,
            "drafter": drafter,
            "taps": list(head.taps),
            "target_layers": target.layer_count,
            "own_tables": sorted({"embed_tokens", "lm_head"} - head.borrowed),
        }
    }


def speculators_config(drafter: str, head: Head, target: Target, *, architecture: str, depth: int) -> Config:
    proposal = dict(proposal_type="greedy", speculative_tokens=depth, verifier_accept_k=1, accept_tolerance=0.0)
    verifier = dict(
        name_or_path=target.held_model.name_or_path or None, architectures=[type(target.held_model).__name__]
    )
    return {
        "architectures": [architecture],
        "speculators_model_type": drafter,
        "speculators_config": dict(
            algorithm=drafter, default_proposal_method="greedy", proposal_methods=[proposal], verifier=verifier
        ),
        "transformer_layer_config": write_layers(head.config),
        "draft_vocab_size": head.lm_head.out_features,
    }
