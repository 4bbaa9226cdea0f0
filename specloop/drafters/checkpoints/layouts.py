"""A head's config.json: its layout, its layers, and what it says about the target."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from inspect import getmembers, isclass
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig

from specloop.drafters.checkpoints.files import FORMAT, Config, section
from specloop.drafters.checkpoints.readings import Reading
from specloop.drafters.head import Head, layer_windows, tap_sizes
from specloop.drafters.rotary import INTERLEAVING_KEYS
from specloop.errors import SpecloopError, require_choice, require_int, require_number
from specloop.target import Target

LAYOUTS = ("auto", "specforge", "speculators")

_PARTIAL_ROPE = "apply_partial_rotary_factor"
_SPECULATORS_KEYS = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "model_type", "_name_or_path"),
    *("speculators_config", "speculators_model_type", "speculators_version", "transformer_layer_config"),
    *("draft_vocab_size", "target_hidden_size", "tie_word_embeddings", "use_cache", "specloop", _PARTIAL_ROPE),
    *("target_model_name_or_path", "base_model_name_or_path"),
    *("max_anchors", "num_anchors"),  # these concern training alone
)
# Options that some trainer or engine has and our heads lack, each with the value at which it changes nothing.
NEUTRAL: Config = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "eh_proj_before_attn": False,
    "parallel_drafting": False,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 1,
    "input_embedding_scale": 1,
    "logit_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "mtp_hidden_states_first": False,
}
_UNIMPLEMENTED = {"domino": "Domino", "peagle": "P-EAGLE", "dspine": "DSpine", "selected_prefix": "DSpine"}
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Layers read these in families that do not declare them.
_UNDECLARED = {"head_dim", "layer_types", "sliding_window", *INTERLEAVING_KEYS}
_NO_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])  # else a reader takes the family's


def is_speculators(config: Config) -> bool:
    return "speculators_model_type" in config


def is_foreign(config: Config) -> bool:
    """Whether another program wrote it."""
    return "specloop" not in config


def require_head(config: Config, kind: type[Head]) -> None:
    """A checkpoint never runs code, so that of a changed head opens only with its class."""
    if not _describes(config, kind):
        raise SpecloopError(_what_else(config))
    saved = section(config, "specloop").get("head")
    if saved is not None and saved != kind.__name__:
        raise SpecloopError(f"it was trained as the changed head {saved}; set drafter.head=file.py:{saved}")


def _describes(config: Config, kind: type[Head]) -> bool:
    if stated := _stated_drafter(config):
        return stated == kind.family
    return _unimplemented(config) is None and kind.recognises(config)


def _stated_drafter(config: Config) -> str | None:
    return config.get("speculators_model_type") or section(config, "specloop").get("drafter")


def _unimplemented(config: Config) -> str | None:
    marks = f"{_stated_drafter(config)} {config.get('architectures')} {config.get('dflash_config')}".lower()
    return next((name for mark, name in _UNIMPLEMENTED.items() if mark in marks), None)


def _what_else(config: Config) -> str:
    for file in sorted(Path(__file__).parents[1].glob("*/head.py")):
        module = import_module(f"specloop.drafters.{file.parent.name}.head")
        for _, kind in getmembers(module, isclass):
            if kind.__module__ == module.__name__ and issubclass(kind, Head) and _describes(config, kind):
                return f"it is a checkpoint of {kind.family}; use drafter={kind.family}"
    found = _unimplemented(config) or _stated_drafter(config)
    if not found and "dflash_config" in config:
        found = config.get("architectures")
    if found:
        return f"it is a checkpoint of {found}; specloop does not implement that"
    return "its config describes an ordinary model or an EAGLE-1 head, and no such drafter"


def layer_keys(config: Config, own_keys: Collection[str]) -> Config:
    """`own_keys` are those that this drafter adds to a speculators config."""
    if config.get("quantization_config"):
        raise SpecloopError("it has a quantization_config; quantised heads are not supported")
    if not is_speculators(config):
        return config
    refuse_variants(config, known=[*_SPECULATORS_KEYS, *own_keys])
    return section(config, "transformer_layer_config")


def rotation_as_trained(config: Config, keys: Config, *, patches_mrope: bool = False) -> tuple[Config, list[Reading]]:
    """The layers' `keys`, without a `partial_rotary_factor` that the trainer ignored; and the other reading.

    speculators has copied that factor from targets, and its Llama and Qwen3 layers rotate whole heads all the same.
    `patches_mrope` says that it has a patch for this drafter, which applies the factor if there is an `mrope_section`.
    """
    rope = _rope(keys)
    if rope.get("partial_rotary_factor", 1) == 1:
        return keys, []
    has_mrope = any("mrope_section" in section(keys, key) for key in ("rope_parameters", "rope_scaling"))
    patched = patches_mrope and has_mrope
    ignored = is_speculators(config) and is_foreign(config) and rope["rope_type"] == "default" and not patched
    applies = flag(config, _PARTIAL_ROPE, not ignored)
    if not applies:
        del rope["partial_rotary_factor"]
        keys = keys | {"rope_parameters": rope, "rope_scaling": None, "partial_rotary_factor": None}
    return keys, [Reading({_PARTIAL_ROPE: not applies})] if is_foreign(config) else []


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
    if target.layer_count in taps and is_foreign(config):
        raise SpecloopError(f"it reads the output of layer {target.layer_count - 1} before the final norm: no tap does")


def check_target(config: Config, layers: PreTrainedConfig, target: Target) -> None:
    _require_equal("vocabulary size", layers.vocab_size, target.vocab_size)
    for count in (config.get("num_target_layers"), section(config, "specloop").get("target_layers")):
        _require_equal("layer count", count or target.layer_count, target.layer_count)


def checked_tap_sizes(config: Config, layers: PreTrainedConfig, target: Target, taps: Sequence[int]) -> list[int]:
    sizes = tap_sizes(target, taps)
    _require_equal("hidden size", config.get("target_hidden_size") or layers.hidden_size, sizes[0])
    return sizes


def _require_equal(what: str, stored: object, actual: int) -> None:
    if stored != actual:
        raise SpecloopError(f"it was made for a target whose {what} is {stored!r}, and this target's is {actual}")


def choose_layout(layout: str, obstacles: dict[str, dict[str, bool]]) -> str:
    """`obstacles` has, for each layout from the most widely loaded, what it cannot hold and whether the head has it."""
    reasons = []
    for name in obstacles if layout == "auto" else [layout]:
        if not (present := [what for what, found in obstacles[name].items() if found]):
            return name
        reasons.append(f"the {name} layout cannot hold {' or '.join(present)}")
    raise SpecloopError(f"cannot save this head: {', and '.join(reasons)}")


def stamp(drafter: str, head: Head, target: Target) -> Config:
    """What no layout has a place for. Other readers ignore it."""
    own = {
        "format": FORMAT,
        "drafter": drafter,
        "taps": list(head.taps),
        "target_layers": target.layer_count,
        "own_tables": sorted({"embed_tokens", "lm_head"} - head.borrowed),
    }
    if not head.is_changed():
        return {"specloop": own}
    name = type(head).__name__
    return {"specloop": own | {"head": name}, "architectures": [name]}  # or an engine takes it for the stock head


def speculators_config(drafter: str, head: Head, target: Target, *, architecture: str, depth: int) -> Config:
    proposal = dict(proposal_type="greedy", speculative_tokens=depth, verifier_accept_k=1, accept_tolerance=0.0)
    verifier = dict(architectures=[type(target.held_model).__name__])
    return {
        "architectures": [architecture],
        "speculators_model_type": drafter,
        "speculators_config": dict(
            algorithm=drafter, default_proposal_method="greedy", proposal_methods=[proposal], verifier=verifier
        ),
        "transformer_layer_config": write_layers(head.config),
        "draft_vocab_size": head.lm_head.out_features,
    }


def refuse_variants(keys: Config, known: Collection[str] | None = None) -> None:
    """Refuse variants that are not implemented. With `known`, any other key that is switched on counts as one."""
    for key, value in keys.items():
        if key in (known or ()):
            continue
        is_neutral = value in (None, NEUTRAL[key]) if key in NEUTRAL else known is None or not value
        if not is_neutral:
            raise SpecloopError(f"its config has {key}={value!r}, a variant that specloop does not implement")


def read_layers(keys: Config, families: Collection[str]) -> PreTrainedConfig:
    refuse_variants(keys)
    require_choice("its model_type", keys.get("model_type"), families)
    for key in _SIZES:
        require_int(f"its {key}", keys.get(key), 1)
    if (groups := keys.get("num_key_value_heads")) is not None:
        require_int("its num_key_value_heads", groups, 1)
        if keys["num_attention_heads"] % groups:
            raise SpecloopError(f"its num_key_value_heads, {groups}, does not divide its num_attention_heads")
    family, rope = CONFIG_MAPPING[keys["model_type"]], _rope(keys)
    keys = _describing_layers(keys, family) | {"rope_parameters": rope}
    if (part := rope.get("partial_rotary_factor")) is not None:
        require_number("its partial_rotary_factor", part, 0.01, 1, "above 0 and at most 1")
        keys["partial_rotary_factor"] = part
    if keys.get("head_dim") is None:
        keys.pop("head_dim", None)
    with building():
        if set(keys.get("layer_types") or ()) == {"full_attention"}:  # some are copied whole from the target
            keys["layer_types"] = ["full_attention"] * keys["num_hidden_layers"]
        config = family(**keys)
    for kind in getattr(config, "layer_types", None) or ():
        require_choice("each of its layer_types", kind, ["full_attention", "sliding_attention"])
        if kind == "sliding_attention":
            name = "the sliding_window of its sliding layers (which in qwen3 also needs use_sliding_window)"
            require_int(name, getattr(config, "sliding_window", None), 1)
    return config


def _describing_layers(keys: Config, family: type[PreTrainedConfig]) -> Config:
    """The other keys are dropped, or a later export would repeat them when they are no longer true."""
    own, common = ({field.name for field in fields(kind)} for kind in (family, PreTrainedConfig))
    return {key: value for key, value in keys.items() if key in (own - common) | _UNDECLARED} | _NO_TOKENS


def _rope(keys: Config) -> Config:
    """transformers 5 writes `rope_parameters`; before it, `rope_theta` and `rope_scaling`."""
    old = {key: keys.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope: Config = {}
    for key, value in [*section(keys, "rope_parameters").items(), *section(keys, "rope_scaling").items(), *old.items()]:
        name = "rope_type" if key == "type" else key
        value = "default" if value == "mrope" else value  # for text, all its axes hold the same position
        if value is not None and rope.setdefault(name, value) != value:
            raise SpecloopError(f"its RoPE settings give {name} as both {rope[name]!r} and {value!r}")
    rope = {"rope_type": "default", "rope_theta": 10000.0} | rope
    rope = {key: value for key, value in rope.items() if not key.startswith("mrope_")}
    require_choice("its rope_type", rope["rope_type"], _ROPE_TYPES)
    return rope


@contextmanager
def building() -> Iterator[None]:
    """transformers reports a bad config value by whichever exception it happens to cause."""
    try:
        yield
    except SpecloopError:
        raise
    except (StrictDataclassError, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise SpecloopError(f"its config describes no valid layer: {' '.join(str(error).split())}") from error


def write_layers(config: PreTrainedConfig) -> Config:
    keys = _describing_layers(config.to_dict(), type(config))
    rope = keys["rope_parameters"]
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    if not any(layer_windows(config)) and "sliding_window" in keys:  # engines would apply it to every layer
        keys["sliding_window"] = None
    return keys | {
        "model_type": config.model_type,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        "tie_word_embeddings": False,
    }
