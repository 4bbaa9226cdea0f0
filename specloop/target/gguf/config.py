"""The transformers config that a GGUF file describes. What the file leaves open is settled as llama.cpp settles it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specloop.target.gguf.file import GgufFile, Value
from specloop.target.gguf.tokenizer import end_ids, special_id

Options = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "rope.scaling.original_context_length", "pooling_type")
_LLAMA3_CONTEXTS = [8192, *(2**power for power in range(4, 21))]


class _Keys:
    """The keys of a file's architecture. It notes those that were read: any other might change the model unseen."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file = file
        self._prefix = f"{architecture}."
        self._read = {self._prefix + key for key in _WITHOUT_EFFECT}

    def value(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        self._read.add(self._prefix + key)
        return self.file.value(self._prefix + key, kind, default)

    def positive(self, key: str, kind: type = int, default: float | None = None) -> Any:
        found: Any = self.value(key, kind, default)
        if not 0 < found < math.inf:
            raise self.file.refusal(f"its {self._prefix}{key} is {found}")
        return found

    def require(self, key: str, served: object) -> None:
        if (found := self.value(key, type(served), served)) != served:
            raise self.file.refusal(f"its {self._prefix}{key} is {found}, and only {served} can be reproduced")

    def flags(self, key: str) -> list[bool] | None:
        """None if the key holds no array."""
        if isinstance(self.file.metadata.get(self._prefix + key), np.ndarray):
            return self.value(key, np.ndarray).astype(bool).tolist()
        return None

    def require_all_read(self) -> None:
        if unread := [key for key in self.file.metadata if key.startswith(self._prefix) and key not in self._read]:
            raise self.file.refusal(f"it sets {', '.join(unread)}, whose effect cannot be reproduced")


def read_config(file: GgufFile) -> PreTrainedConfig:
    architecture = file.value("general.architecture", str)
    if (kind := file.value("general.type", str, "model")) != "model":
        raise file.refusal(f"its type is {kind!r}, not 'model'")
    if architecture not in _FAMILIES:
        raise file.refusal(
            f"its architecture is {architecture!r}, and only {', '.join(_FAMILIES)} are read from GGUF; "
            "load the original checkpoint, with quantization=q4_0 or q8_0"
        )
    keys = _Keys(file, architecture)
    options = _decoder(keys)
    options |= _FAMILIES[architecture](keys, options)
    keys.require_all_read()
    try:
        if ROPE_DIVISORS in file.tensors:
            options["rope_parameters"] = _llama3_rope(file, options)
        config = AutoConfig.for_model(**options)
    except StrictDataclassError as error:
        raise file.refusal(" ".join(str(error).split())) from error
    config.name_or_path = file.name
    return config


def _decoder(keys: _Keys) -> Options:
    """What all the families have."""
    file = keys.file
    layers = keys.positive("block_count")
    if layers > len(file.tensors):
        raise file.refusal(f"it has {layers} layers and only {len(file.tensors)} tensors")
    if "token_embd.weight" not in file.tensors:
        raise file.refusal("it lacks the tensor token_embd.weight")
    width = keys.positive("embedding_length")
    heads = keys.positive("attention.head_count")
    kv_heads = keys.positive("attention.head_count_kv", int, heads)
    if heads % kv_heads:
        raise file.refusal(f"its {heads} heads cannot share {kv_heads} KV heads")
    head_dim = keys.positive("attention.key_length", int, width // heads)
    keys.require("attention.value_length", head_dim)
    keys.require("rope.dimension_count", head_dim)
    keys.require("attention.causal", served=True)
    tokens = file.value("tokenizer.ggml.tokens", list, [])
    vocab_size = keys.positive("vocab_size", int, len(tokens) or file.tensors["token_embd.weight"].shape[0])
    if len(tokens) > vocab_size:
        raise file.refusal(f"it has {len(tokens)} tokens, and embeddings for {vocab_size}")
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab_size,
        "max_position_embeddings": keys.positive("context_length"),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": special_id(file, "bos"),
        "eos_token_id": end_ids(file) or None,
        "pad_token_id": None,
        "dtype": file.dtype,
    }


def _rope(keys: _Keys) -> Options:
    rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", float, 10_000.0)}
    kind = keys.value("rope.scaling.type", str, "linear")
    factor = keys.value("rope.scaling.factor", float, keys.value("rope.scale_linear", float, 0.0))  # 0 is "unset"
    if kind not in ("none", "linear", "yarn"):
        raise keys.file.refusal(f"its rope scaling is {kind!r}, and only linear, yarn and Llama 3's can be reproduced")
    if not 0 <= factor < math.inf:
        raise keys.file.refusal(f"its rope scaling factor is {factor}")
    if kind == "none" or factor in (0, 1):
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = keys.positive("rope.scaling.original_context_length", int, keys.positive("context_length"))
        rope["original_max_position_embeddings"] = original
        rope["beta_fast"] = keys.positive("rope.scaling.yarn_beta_fast", float, 32.0)
        rope["beta_slow"] = keys.positive("rope.scaling.yarn_beta_slow", float, 1.0)
        rope["truncate"] = keys.value("rope.scaling.yarn_truncate", bool, default=True)
    return rope


def _llama3_rope(file: GgufFile, options: Options) -> Options:
    """The file holds a divisor for each frequency. These are the settings that give the same divisors."""
    divisors, plain, size = file.floats(ROPE_DIVISORS).float(), options["rope_parameters"], options["head_dim"]
    if plain.get("rope_type") == "default" and divisors.shape == (size // 2,) and divisors.min() >= 1:
        stored = plain["rope_theta"] ** -(torch.arange(0, size, 2) / size) / divisors
        rope = plain | {"rope_type": "llama3", "factor": float(divisors.max())}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        for context in _LLAMA3_CONTEXTS:
            rope["original_max_position_embeddings"] = context
            trial: Options = options | {"rope_parameters": dict(rope), "max_position_embeddings": 2 * context}
            frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.for_model(**trial))
            if torch.allclose(frequencies, stored, rtol=1e-5, atol=0):
                return rope
    raise file.refusal(f"its {ROPE_DIVISORS} is not Llama 3's rope scaling, and cannot be reproduced")


def _dense(keys: _Keys, model_type: str) -> Options:
    keys.require("expert_count", 0)
    keys.require("expert_used_count", 0)
    return {"model_type": model_type, "intermediate_size": keys.positive("feed_forward_length")}


def _routed(keys: _Keys, model_type: str, count_key: str) -> Options:
    count, used = keys.positive("expert_count"), keys.positive("expert_used_count")
    if used > count:
        raise keys.file.refusal(f"it routes each token to {used} of {count} experts")
    options = {"model_type": model_type, count_key: count, "num_experts_per_tok": used}
    return options | {"intermediate_size": keys.positive("feed_forward_length")}


def _llama(keys: _Keys, _: Options) -> Options:
    if keys.value("expert_count", int, 0):
        return _routed(keys, "mixtral", "num_local_experts")
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return _dense(keys, "llama") | {option: name in keys.file.tensors for option, name in biases.items()}


def _qwen2(keys: _Keys, _: Options) -> Options:
    return _dense(keys, "qwen2")


def _qwen3(keys: _Keys, _: Options) -> Options:
    return _dense(keys, "qwen3")


def _qwen2_moe(keys: _Keys, _: Options) -> Options:
    return _routed(keys, "qwen2_moe", "num_experts") | {
        "moe_intermediate_size": keys.positive("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.positive("expert_shared_feed_forward_length"),
        "norm_topk_prob": False,
    }


def _qwen3_moe(keys: _Keys, _: Options) -> Options:
    width = keys.positive("expert_feed_forward_length")
    return _routed(keys, "qwen3_moe", "num_experts") | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _gemma(keys: _Keys, _: Options) -> Options:
    return _dense(keys, "gemma")


def _gemma2(keys: _Keys, decoder: Options) -> Options:
    return _dense(keys, "gemma2") | {
        "query_pre_attn_scalar": _query_scalar(decoder, layers_of_27b=46),
        "sliding_window": keys.positive("attention.sliding_window", int, 4096),
        "layer_types": _layer_types(keys, decoder, period=2),
        "attn_logit_softcapping": keys.positive("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.positive("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: _Keys, decoder: Options) -> Options:
    window = keys.value("attention.sliding_window", int, 0)
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", float, 10_000.0)}
    all_full = ["full_attention"] * decoder["num_hidden_layers"]
    return _dense(keys, "gemma3_text") | {
        "query_pre_attn_scalar": _query_scalar(decoder, layers_of_27b=62),
        "sliding_window": window or decoder["max_position_embeddings"],
        "layer_types": _layer_types(keys, decoder, period=6) if window else all_full,
        "rope_parameters": {"full_attention": decoder["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": keys.value("final_logit_softcapping", float, 0.0) or None,
    }


def _query_scalar(decoder: Options, *, layers_of_27b: int) -> int:
    """No file holds it. It is the size of a head, but in each Gemma's 27B, which is known by its depth."""
    if decoder["num_hidden_layers"] == layers_of_27b:
        return decoder["hidden_size"] // decoder["num_attention_heads"]
    return decoder["head_dim"]


def _layer_types(keys: _Keys, decoder: Options, *, period: int) -> list[str]:
    """The file has a flag for each layer that slides, or the period at which one layer sees the whole text."""
    key = "attention.sliding_window_pattern"
    if (slides := keys.flags(key)) is None:
        period = keys.positive(key, int, period)
        slides = [(layer + 1) % period != 0 for layer in range(decoder["num_hidden_layers"])]
    return ["sliding_attention" if each else "full_attention" for each in slides]


_FAMILIES: dict[str, Callable[[_Keys, Options], Options]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen2moe": _qwen2_moe,
    "qwen3moe": _qwen3_moe,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
}
