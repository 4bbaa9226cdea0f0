"""Which type a target's KV cache holds, and how keys and values are rounded to it."""

import torch
from torch import Tensor

from specloop.errors import SpecloopError, require_choice

_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_HEADROOM = 16  # over the largest key or value of a short text, since other texts reach further


def name_of(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_known(setting: str | torch.dtype) -> None:
    require_choice("target.kv_dtype", name_of(setting), ["auto", *_TYPES])


def requested(setting: str | torch.dtype, model_dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
    """The type that the setting names, or None for "auto"."""
    require_known(setting)
    if setting == "auto":
        return None
    dtype = _TYPES[name_of(setting)]
    if dtype != model_dtype and device.type != "cpu":
        raise SpecloopError("on a GPU the KV cache has the model's own dtype; set target.kv_dtype=auto")
    if dtype != model_dtype and dtype.itemsize >= model_dtype.itemsize:
        raise SpecloopError(
            f"target.kv_dtype={name_of(dtype)} is no narrower than the model's {name_of(model_dtype)}; use auto"
        )
    return dtype


def half_type_for(entries: Tensor) -> torch.dtype:
    """fp16, which is the finer type, unless these keys and values come near the end of its range."""
    fits = bool((entries.abs() * _HEADROOM <= torch.finfo(torch.float16).max).all())
    return torch.float16 if fits else torch.bfloat16


def rounded(entries: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values as a cache of `dtype` holds them. One that overflows becomes NaN, which reaches the logits.

    An infinite key could score minus infinity, and be ignored in silence.
    """
    if entries.dtype == dtype:
        return entries
    return entries.to(dtype).nan_to_num_(torch.nan, torch.nan, torch.nan)
