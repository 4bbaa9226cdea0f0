"""Quantised models: quantising at load, naming the scheme, and testing what its layers do to activations.

A quantised layer is called whole, through its own library, so no fast path computes with other weights. The one
exception is an FP8 layer, whose formula the fused pass repeats.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, TorchAoConfig
from transformers.quantizers.auto import AutoHfQuantizer, AutoQuantizationConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from specloop.compat.torch import is_traceable_wrapper_subclass
from specloop.errors import SpecloopError, require_choice
from specloop.target.fp8 import why_no_fp8_matmul
from specloop_kernels.layers.fp8 import LEAST_PEAK
from specloop_kernels.native.blocks import ROUNDED_TYPES

Quantization = str | Mapping[str, Any] | QuantizationConfigMixin | None

SCHEMES = ("int8", "int4", "fp8", "w8a8")
_FP8_MATMULS = "fp8 (W8A8)"  # what `fp8` means where the GPU has them
_ON_A_CPU = "on a CPU, quantization=q8_0 or q4_0 runs on integer kernels and needs no other package"
_OUTLIER, _OUTLIER_STRIDE = 16.0, 32


def _torchao_schemes() -> dict[str, Any]:
    """They need no further package."""
    from torchao import quantization as ao
    from torchao.float8.inference import Float8MMConfig

    local = dict(version=2, set_inductor_config=False)  # or torchao changes torch's settings for the whole process
    return {
        "int8": ao.Int8WeightOnlyConfig(**local),
        "int4": ao.IntxWeightOnlyConfig(vars(torch)["int4"], ao.PerGroup(32), version=2),
        "fp8": ao.Float8WeightOnlyConfig(**local),
        "w8a8": ao.Int8DynamicActivationInt8WeightConfig(**local),
        # Fast accumulation drops bits of long sums, and a step is bound by the weights' bytes in any case.
        _FP8_MATMULS: ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=ao.PerRow(),
            activation_value_lb=LEAST_PEAK,
            mm_config=Float8MMConfig(use_fast_accum=False),
            **local,
        ),
    }


def stored_quantization(config: PreTrainedConfig) -> Any:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )


def quantization_config(
    setting: Quantization, name: str, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> QuantizationConfigMixin | None:
    """What `from_pretrained` takes for this setting, given the checkpoint's own config."""
    if stored := stored_quantization(config):
        if setting is not None:
            raise SpecloopError(f"{name!r} is already quantised, by {_method(stored)}; leave quantization unset")
        if not AutoHfQuantizer.supports_quant_method(stored):  # transformers would load it without its scales
            raise SpecloopError(f"{name!r} is quantised by {_method(stored)}, which transformers cannot read")
    if setting is None or isinstance(setting, QuantizationConfigMixin):
        return setting
    if isinstance(setting, Mapping):
        return AutoQuantizationConfig.from_dict(dict(setting))
    require_choice("quantization", setting, [*ROUNDED_TYPES, *SCHEMES])
    if setting in ROUNDED_TYPES:  # transformers reads the floats, and `pack_weights` rounds them
        return None
    if find_spec("torchao") is None:
        remedy = "pip install 'specloop[quantization]'" + (f"; {_ON_A_CPU}" if device.type == "cpu" else "")
        raise SpecloopError(f"quantization={setting} needs torchao: {remedy}")
    if setting == "fp8" and why_no_fp8_matmul(device, dtype) is None:
        setting = _FP8_MATMULS
    return TorchAoConfig(_torchao_schemes()[setting])


def _method(settings: Any) -> str:
    method = settings.get("quant_method") if isinstance(settings, Mapping) else settings.quant_method
    return str(getattr(method, "value", method))


def is_quantized_tensor(tensor: Tensor) -> bool:
    """A subclass that stands for floats, or plain codes."""
    return is_traceable_wrapper_subclass(tensor) or tensor.itemsize == 1 or not tensor.is_floating_point()


def has_packed_weight(layer: nn.Module) -> bool:
    """torch.ao's layers hold no parameter: their `weight` and `bias` are methods that unpack them."""
    return isfunction(getattr(type(layer), "weight", None))


def is_quantized(layer: nn.Module) -> bool:
    """GPTQ and AWQ keep their codes in a buffer, and compressed-tensors may keep rounded floats."""
    marked = hasattr(layer, "qweight") or hasattr(layer, "quantization_scheme")
    return marked or has_packed_weight(layer) or any(map(is_quantized_tensor, layer.parameters(recurse=False)))


def describe(model: PreTrainedModel) -> str | None:
    """The library and the scheme, by the layers that the model really has: transformers may have dequantised it."""
    if not (layers := list(filter(is_quantized, model.modules()))):
        return None
    settings = stored_quantization(model.config)
    if isinstance(settings, TorchAoConfig):
        named = (name for name, scheme in _torchao_schemes().items() if scheme == settings.quant_type)
        return f"torchao {next(named, type(settings.quant_type).__name__)}"
    kinds = {type(weight) for layer in layers for weight in layer.parameters(recurse=False)} - {nn.Parameter}
    names = ", ".join(sorted({kind.__name__ for kind in kinds or map(type, layers)}))
    return f"{_method(settings)} ({names})" if settings else names


def dequantising(model: PreTrainedModel) -> str:
    """Says so if torchao turns the weights into floats at every call. That cost does not grow with the tokens."""
    kinds = {
        type(weight).__name__
        for weight in model.parameters()
        if weight.ndim == 2 and getattr(weight, "act_quant_kwargs", None) is None
    }
    if not kinds & {"Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor"}:
        return ""
    reason = "its weights are dequantised at every call, a cost that is flat in tokens and so flatters speculation"
    lacking = "Float8Tensor" in kinds and why_no_fp8_matmul(model.device, model.dtype)
    if lacking:
        return f"{reason} ({lacking})"
    return f"{reason} ({_ON_A_CPU})" if model.device.type == "cpu" else reason


def dense_weight(layer: Any) -> Tensor:
    """The floats that a quantised embedding or `lm_head` stands for."""
    if has_packed_weight(layer):
        return layer.weight().dequantize()
    if not is_traceable_wrapper_subclass(getattr(layer, "weight", None)):
        raise SpecloopError(f"a quantised {type(layer).__name__} has no weight that a draft head could borrow")
    return layer.weight.dequantize().to(layer.weight.dtype)


def rounds_activations(model: PreTrainedModel) -> bool:
    """Whether a quantised linear layer rounds its inputs. If so, one bit of difference can grow to a whole step.

    Refuses one whose rounding of a token depends on the other tokens of the pass.
    """
    rounds, generator = False, torch.Generator().manual_seed(0)
    for name, layer in model.named_modules():
        if not (is_quantized(layer) and isinstance(size := getattr(layer, "in_features", None), int)):
            continue
        a, b = torch.randn((2, size), generator=generator, device="cpu")
        a[::_OUTLIER_STRIDE] = b[::_OUTLIER_STRIDE] = _OUTLIER  # which makes 8-bit steps far coarser than bf16's
        x = torch.stack([a, b, (a + b) / 2])[None].to(model.device, model.dtype)
        louder = torch.cat([x[:, :1], 37 * x[:, 1:]], dim=1)
        y, again, beside = (layer(each)[0].double() for each in (x, x, louder))
        noise = 3 * (again[0] - y[0]).norm() + 1e-5 * y[0].norm()  # a kernel that adds atomically does not repeat
        if (beside[0] - y[0]).norm() > noise:
            raise SpecloopError(
                f"{type(model).__name__} cannot be served exactly: {name} quantises activations by all the tokens of a "
                "pass, so a token's logits would depend on the tree and the batch; use per-token or static scales, "
                "weight-only quantisation, or for LLM.int8 llm_int8_threshold=0"
            )
        rounds |= bool(((y[0] + y[1]) / 2 - y[2]).norm() > max(torch.finfo(model.dtype).eps, 1e-4) * y[2].norm())
    return rounds
