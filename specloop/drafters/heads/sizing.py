"""The size of a fresh head, and the states that it reads, for a given target."""

from collections.abc import Sequence
from typing import Any

from specloop.errors import SpecloopError
from specloop.target import Target

_DEFAULT_HEAD_SIZE = 64


def default_taps(target: Target) -> tuple[int, ...]:
    """Eagle3's low, middle and high states. Below 7 layers those would repeat, so: the first, middle and last."""
    layers = target.layer_count
    return (2, layers // 2, layers - 3) if layers >= 7 else (0, layers // 2, layers)


def tap_sizes(target: Target, taps: Sequence[int]) -> list[int]:
    if not isinstance(taps, Sequence) or not taps or not all(type(tap) is int for tap in taps):
        raise SpecloopError(f"drafter.taps must list indices into the target's hidden_states, got {taps!r}")
    return [target.feature_size(tap) for tap in taps]


def layer_sizes(target: Target, layers: int) -> dict[str, Any]:
    """Arguments for a Llama or Qwen3 config: the target's own sizes, where its family has them."""
    config = target.held_model.config.get_text_config()
    width = target.held_model.get_input_embeddings().get_parameter("weight").shape[1]
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if width % (2 * heads):  # Llama's config wants whole heads, and RoPE wants even ones
        heads = kv_heads = width // _DEFAULT_HEAD_SIZE if width % _DEFAULT_HEAD_SIZE == 0 else 1
    rope = getattr(config, "rope_parameters", None) or {}
    return dict(
        vocab_size=target.vocab_size,
        hidden_size=width,
        intermediate_size=getattr(config, "intermediate_size", None) or 4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width // heads,
        rms_norm_eps=getattr(config, "rms_norm_eps", 1e-6),
        max_position_embeddings=min(target.context_limit, 2**31 - 1),
        rope_parameters={"rope_type": "default", "rope_theta": float(rope.get("rope_theta", 10000))},
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,
    )
