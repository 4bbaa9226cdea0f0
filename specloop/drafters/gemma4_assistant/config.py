"""An assistant's config.json, and which of the target's keys and values each of its layers reads.

For a Gemma 4 target the config is transformers' own. For any other it has the same keys, and a model type that no
other program takes for Gemma's: its queries rotate as that target's keys do.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, PreTrainedConfig

from specloop.errors import SpecloopError, require_choice, require_flag, require_int, require_number
from specloop.target import Target

SLIDING, FULL = "sliding_attention", "full_attention"
OWN_TYPE = "specloop_gemma4_assistant"
# By the model type of the target's text model: the assistant's model type and class.
_PUBLISHED = {
    "gemma4_text": ("gemma4_assistant", "Gemma4AssistantForCausalLM"),
    "gemma4_unified_text": ("gemma4_unified_assistant", "Gemma4UnifiedAssistantForCausalLM"),
}
MODEL_TYPES = (*(model_type for model_type, _ in _PUBLISHED.values()), OWN_TYPE)
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_COPIED_FROM_GEMMA = (
    *("model_type", "rope_parameters", "sliding_window", "attention_k_eq_v", "max_position_embeddings"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
_OWN_DEFAULTS = dict(hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6, attention_bias=False)
_VARIANTS = ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp")


class Clusters(NamedTuple):
    """The vocabulary falls into `count` equal clusters, and only the tokens of the best `top_k` are scored."""

    count: int  # type: ignore[assignment]
    top_k: int


def source_layers(target: Target) -> dict[str, int]:
    """For each layer type, the target's last layer of that type that stores keys and values."""
    sources = {}
    for layer, spec in target.kv_specs.items():
        if spec.shares is None:
            sources[SLIDING if spec.span.window or spec.span.chunk else FULL] = layer
    if not sources:
        raise SpecloopError(
            f"drafter gemma4_assistant attends to the target's keys and values, and {target.name} has no attention "
            "layer; use drafter=eagle3 or mtp"
        )
    return sources


def is_gemma4(target: Target) -> bool:
    return target.held_model.config.get_text_config().model_type in _PUBLISHED


def fresh_config(target: Target, layers: int) -> dict[str, Any]:
    """The head is as wide as the target, so that it can borrow the target's `lm_head`."""
    sources, width = source_layers(target), target.feature_size(target.layer_count)
    theirs = target.held_model.config.get_text_config()
    earlier_type = SLIDING if SLIDING in sources else FULL
    last_type = FULL if FULL in sources else SLIDING
    specs = {kind: target.kv_specs[layer] for kind, layer in sources.items()}
    kv_heads = max(spec.kv_heads for spec in specs.values())
    text = dict(
        vocab_size=target.vocab_size,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=kv_heads * max(round(width / specs[last_type].key_size / kv_heads), 1),
        layer_types=[earlier_type] * (layers - 1) + [last_type],
        **_OWN_DEFAULTS,
    )
    config = dict(backbone_hidden_size=width, use_ordered_embeddings=False, tie_word_embeddings=True)
    if not is_gemma4(target):
        return config | dict(model_type=OWN_TYPE, text_config=text, embedding_scale=1 / _embedding_rms(target))
    text |= {key: getattr(theirs, key) for key in _COPIED_FROM_GEMMA} | dict(
        head_dim=specs[earlier_type].key_size,
        num_key_value_heads=specs[earlier_type].kv_heads,
        global_head_dim=specs[last_type].key_size,
        num_global_key_value_heads=specs[last_type].kv_heads,
        num_kv_shared_layers=layers,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
    )
    model_type, architecture = _PUBLISHED[theirs.model_type]
    # Other programs score the whole vocabulary, so by default the head learns all of it.
    return config | dict(
        model_type=model_type, architectures=[architecture], text_config=text, draft_vocab_size=target.vocab_size
    )


def _embedding_rms(target: Target) -> float:
    """The median over tokens."""
    table = target.table(target.held_model.get_input_embeddings())
    if table.is_meta:  # a projection prices shapes alone
        return 1.0
    return float(torch.linalg.vector_norm(table, dim=1).float().median()) * table.shape[1] ** -0.5


def read_text_config(stored: Mapping[str, Any], target: Target) -> PreTrainedConfig:
    """The config of the assistant's layers, if they can serve this target."""
    sources, text = source_layers(target), stored.get("text_config")
    require_choice("its model_type", stored.get("model_type"), MODEL_TYPES)
    if stored.get("quantization_config"):
        raise SpecloopError("it has a quantization_config; quantised heads are not supported")
    if not isinstance(text, dict):
        raise SpecloopError(f"its text_config must be a JSON object, got {text!r}")
    for key in _SIZES:
        require_int(f"its text_config.{key}", text.get(key), 1)
    if not isinstance(kinds := text.get("layer_types"), list) or len(kinds) != text["num_hidden_layers"]:
        raise SpecloopError(f"its text_config.layer_types must give each layer's type, got {kinds!r}")
    if stored["model_type"] == OWN_TYPE:
        require_number("its embedding_scale", stored.get("embedding_scale"), 1e-30, 1e30, "positive")
        keys: dict[str, Any] = _OWN_DEFAULTS | text
        config = PreTrainedConfig(**keys)
    elif is_gemma4(target):
        text = {"model_type": stored["model_type"].replace("assistant", "text")} | text
        require_choice("its text_config.model_type", text["model_type"], _PUBLISHED)
        if not isinstance(text.get("per_layer_config"), dict | None):
            raise SpecloopError("its text_config.per_layer_config must be a JSON object")
        config = AutoConfig.for_model(**text)
    else:
        raise SpecloopError(
            f"it was made for a Gemma 4 target, and {target.name} is none; leave drafter.checkpoint unset to train one"
        )
    for key in _VARIANTS:
        if value := getattr(config, key, None):
            raise SpecloopError(f"its text_config has {key}={value!r}, which no assistant can have")
    made_for, width = stored.get("backbone_hidden_size"), target.feature_size(target.layer_count)
    if made_for != width:
        raise SpecloopError(f"it was made for a target whose hidden size is {made_for!r}, and this target's is {width}")
    for kind in config.layer_types:
        if kind not in sources:
            raise SpecloopError(f"it has a layer of type {kind!r}, and the target has no such layer to read")
        if config.num_attention_heads % (kv_heads := target.kv_specs[sources[kind]].kv_heads):
            raise SpecloopError(f"its {config.num_attention_heads} heads cannot share the target's {kv_heads} KV heads")
    return config


def read_clusters(stored: Mapping[str, Any], vocab_size: int) -> Clusters | None:
    """The defaults are transformers' own."""
    ordered = stored.get("use_ordered_embeddings", False)
    require_flag("its use_ordered_embeddings", ordered)
    if not ordered:
        return None
    count, top_k = stored.get("num_centroids", 2048), stored.get("centroid_intermediate_top_k", 32)
    require_int("its centroid_intermediate_top_k", top_k, 1)
    require_int("its num_centroids", count, top_k)
    if vocab_size % count:
        raise SpecloopError(f"its num_centroids, {count}, does not divide its vocabulary of {vocab_size}")
    return Clusters(count, top_k)
