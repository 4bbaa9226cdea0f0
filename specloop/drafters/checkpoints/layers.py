"""The part of config.json that describes a head's layers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig

from specloop.drafters.checkpoints.files import Config, section
from specloop.drafters.heads.base import layer_windows
from specloop.errors import SpecloopError, require_choice, require_int

# Options that some trainer or engine has and our heads lack, each with the value at which it changes nothing.
_NEUTRAL: Config = {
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
    "is_neox_style": True,
    "rope_is_neox_style": True,
}
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_UNDECLARED = {"head_dim", "layer_types", "sliding_window"}  # layers read them in families that do not declare them
_NO_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])  # else a reader takes the family's


def refuse_variants(keys: Config, known: Collection[str] | None = None) -> None:
    """With `known`, any other key that is switched on is taken for a variant too."""
    for key, value in keys.items():
        unknown = known is not None and key not in known and bool(value)
        if value not in (None, _NEUTRAL[key]) if key in _NEUTRAL else unknown:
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
        if part != 1 and family.model_type != "glm4_moe":
            refuse_variants({"partial_rotary_factor": part}, known=())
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
        if value is not None and rope.setdefault(name, value) != value:
            raise SpecloopError(f"its RoPE settings give {name} as both {rope[name]!r} and {value!r}")
    rope = {"rope_type": "default", "rope_theta": 10000.0} | rope
    require_choice("its rope_type", rope["rope_type"], _ROPE_TYPES)
    return rope


@contextmanager
def building() -> Iterator[None]:
    """transformers reports a bad config value by whichever exception it happens to cause."""
    try:
        yield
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
