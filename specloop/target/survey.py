"""Learning a model's layers by watching one forward pass, and refusing what cannot be served exactly."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask

from specloop.compat.transformers import attention_implementation, is_stateful, set_attention_implementation
from specloop.errors import SpecloopError
from specloop.target.attention import attending_with, attention
from specloop.target.kv_cache import AttentionSpan, KVSpec
from specloop.target.mixers import MixerRecorder, has_known_mixers, intercept, mixing_by

COARSE_ROUNDING = 0.1  # of a pass in 16 bits, unless its depth is shown to add more

_SURVEY, _WIDE_EAGER = "specloop_survey", "specloop_wide_eager"
_KNOWN_STATES = "and specloop keeps state only for attention, convolutions, the gated delta rule and Mamba2"
_BYPASSES = "its attention bypasses transformers' AttentionInterface"
_OWN_MASK = "it builds or edits its attention mask"
_SERVED_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_HYBRID_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "mamba", "attention", "mlp", "moe"}


def _span_as_mask(
    *, mask_function: Callable[..., Tensor], config: Any = None, local_size: int | None = None, **_ignored: Any
) -> AttentionSpan:
    """Stand in for transformers' mask builder, so that each layer is handed its span where it expects its mask.

    Some families state their window only through the mask, and some configs carry a window that the model ignores.
    """
    if local_size is None or getattr(config, "attention_chunk_size", None) != local_size:
        return AttentionSpan(window=local_size)
    zero = torch.tensor(0)
    sees_previous_chunk = mask_function(zero, zero, zero + local_size, zero + local_size - 1)
    return AttentionSpan(window=local_size) if sees_previous_chunk else AttentionSpan(chunk=local_size)


def _eager_of(module: nn.Module) -> Callable[..., tuple[Tensor, Any]] | None:
    return getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)


def _eager_in_fp32(module: nn.Module, query: Tensor, *tensors: Tensor | None, **options: Any) -> tuple[Tensor, None]:
    eager = _eager_of(module)
    assert eager is not None
    output, _ = eager(module, *(None if x is None else x.float() for x in (query, *tensors)), **options)
    return output.to(query.dtype), None


AttentionInterface.register(_WIDE_EAGER, _eager_in_fp32)
AttentionMaskInterface.register(_WIDE_EAGER, eager_mask)
AttentionInterface.register(_SURVEY, attention)
AttentionMaskInterface.register(_SURVEY, _span_as_mask)


@contextmanager
def attending_by(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    previous = attention_implementation(model.config)
    set_attention_implementation(model.config, implementation)
    try:
        yield
    finally:
        set_attention_implementation(model.config, previous)


def reference_logits(model: PreTrainedModel, texts: Tensor) -> Tensor:
    """By the family's own eager attention. Its scores are fp32: in 16 bits, large ones would be the larger error."""
    attentions = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
    wide = model.dtype.itemsize < 4 and attentions and all(map(_eager_of, attentions))
    with attending_by(model, _WIDE_EAGER if wide else "eager"):
        return model(input_ids=texts, use_cache=False).logits


def rounding_tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """The relative error that two right computations may differ by. A GPU may multiply fp32 as TF32."""
    return COARSE_ROUNDING if dtype.itemsize < 4 else 1e-2 if device.type == "cuda" else 1e-4


def refusal(model: PreTrainedModel, reason: str) -> SpecloopError:
    return SpecloopError(f"{type(model).__name__} cannot be served exactly: {reason}")


def why_trees_differ(model: PreTrainedModel) -> str:
    fault = "a tree's logits differ from its own eager logits"
    placed = "position_ids" in signature(model.forward).parameters
    return fault if placed else f"it takes no position_ids, so {fault}"


def check_architecture(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise SpecloopError(f"a target is a transformers causal model, got {type(model).__name__}; see from_pretrained")
    if model.config.is_encoder_decoder:
        raise refusal(model, "it is an encoder-decoder")
    if model.get_output_embeddings() is None:
        raise refusal(model, "it has no language-model head; load it with AutoModelForCausalLM")
    # transformers calls few hybrids compatible. `surveying_mixers` tests their layers instead.
    hybrid = has_known_mixers(model)
    served = _SERVED_LAYER_TYPES | _HYBRID_LAYER_TYPES if hybrid else _SERVED_LAYER_TYPES
    unserved = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - served
    if any("index" in kind or "sparse" in kind or "compressed" in kind for kind in unserved):
        raise refusal(model, "its attention is sparse: it selects or compresses keys, in a cache of its own")
    if unserved or (is_stateful(model) and not hybrid):
        raise refusal(model, f"it has {', '.join(sorted(unserved)) or 'recurrent'} layers, {_KNOWN_STATES}")
    if not hybrid and not any(map(_eager_of, model.modules())) and not model.is_backend_compatible():
        raise refusal(model, _BYPASSES)
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1:
        raise refusal(model, f"its weights lie on several devices ({', '.join(sorted(devices))})")


class ShapeRecorder:
    """Stands in for attention, and notes each call's KV shape."""

    def __init__(self) -> None:
        self.shapes: list[KVSpec] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, _mask: object, **_options: Any) -> Tensor:
        self.shapes.append(KVSpec(key.shape[1], key.shape[3], value.shape[3]))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


def survey_layers(model: PreTrainedModel) -> list[KVSpec]:
    """Each call of attention, in order."""
    recorder, specs, given = ShapeRecorder(), list[KVSpec](), list[tuple[Tensor, Tensor, AttentionSpan]]()

    def record(query: Tensor, key: Tensor, value: Tensor, mask: AttentionSpan | None, **options: Any) -> Tensor:
        if not isinstance(mask, AttentionSpan | None):
            raise refusal(model, _OWN_MASK)
        if getattr(options["module"], "is_causal", True) is False and not getattr(model.config, "is_decoder", True):
            raise refusal(model, "its attention is bidirectional, since its config has is_decoder=False")
        span, output = mask or AttentionSpan(window=options.get("sliding_window")), recorder(query, key, value, mask)
        same = (call for call, each in enumerate(given) if each[0] is key and each[1] is value and each[2] == span)
        layer = getattr(options["module"], "layer_idx", None)
        specs.append(replace(recorder.shapes[-1], span=span, layer=layer, shares=next(same, None)))
        given.append((key, value, span))
        return output

    tokens = torch.zeros((1, 2), dtype=torch.int64, device=model.device)
    try:
        with attending_by(model, _SURVEY), attending_with(record):
            model(input_ids=tokens, use_cache=False, logits_to_keep=tokens[0])
    except (AttributeError, TypeError) as error:
        if AttentionSpan.__name__ in str(error):
            raise refusal(model, _OWN_MASK) from error
        raise
    if not specs and not has_known_mixers(model):
        raise refusal(model, _BYPASSES)
    numbered = all(isinstance(spec.layer, int) for spec in specs)
    return specs if numbered else [replace(spec, layer=None) for spec in specs]


@contextmanager
def surveying_mixers(model: PreTrainedModel, layers: Sequence[nn.Module]) -> Iterator[MixerRecorder]:
    """Around `survey_layers`: notes a hybrid's convolutions and scans, and refuses one that mixes tokens another way.

    The stand-ins mix none. So each layer's first token is made NaN, and if that spreads, the layer has a mixer that is
    not intercepted. A NaN shows it however little that mixer adds to the logits.
    """
    recorder, planted = MixerRecorder(), 0.0

    def plant(index: int, _layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        nonlocal planted
        hidden = (args[0] if args else kwargs["hidden_states"]).clone()
        hidden[:, 0] = torch.nan
        recorder.layer, planted = index, _share_of_nan(hidden)
        return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})

    def look(layer: nn.Module, _args: object, output: Any) -> None:
        if _share_of_nan(output if isinstance(output, Tensor) else output[0]) > planted:
            where = f"its layer {recorder.layer}, a {type(layer).__name__},"
            raise refusal(model, f"{where} mixes tokens by a function that is not intercepted, {_KNOWN_STATES}")

    with ExitStack() as stack:
        if has_known_mixers(model):
            if not layers:
                raise refusal(model, "it has recurrent layers, and its layers are not in one list")
            intercept(model)
            stack.enter_context(mixing_by(recorder))
            for index, layer in enumerate(layers):
                stack.enter_context(layer.register_forward_pre_hook(partial(plant, index), with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(look))
        yield recorder


def _share_of_nan(hidden: Tensor) -> float:
    return int(hidden.isnan().sum()) / hidden.numel()


def exact_length(config: PreTrainedConfig) -> tuple[int, str] | None:
    """The length past which the model's arithmetic depends on the shape of a forward pass, with the cause."""
    if getattr(config, "attn_temperature_tuning", False):
        return int(config.floor_scale) - 1, "attention temperature tuning"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(nested for nested in rope.values() if isinstance(nested, dict))]:
        if settings.get("rope_type") == "longrope":
            return settings["original_max_position_embeddings"], "longrope"
        if settings.get("rope_type") == "dynamic":
            return config.max_position_embeddings, "dynamic RoPE"
    return None


def has_changing_rope(module: nn.Module) -> bool:
    """Whether the module replaces its own frequencies whenever transformers runs a long text."""
    kinds = vars(module).get("rope_type")
    return any(kind in ("dynamic", "longrope") for kind in (kinds.values() if isinstance(kinds, dict) else [kinds]))


def freeze_rope(module: Any) -> None:
    """Dynamic RoPE and longrope read the length on the host, to switch at `exact_length`. No text gets that far."""
    kinds = getattr(module, "rope_type", None)
    for layer_type, kind in (kinds if isinstance(kinds, dict) else {"": kinds}).items():
        prefix = f"{layer_type}_" if layer_type else ""
        if kind in ("dynamic", "longrope") and hasattr(module, f"{prefix}original_inv_freq"):
            setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
            module.rope_type = {**module.rope_type, layer_type: "default"} if layer_type else "default"
