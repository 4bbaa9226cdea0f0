"""From a hub id or a folder to a transformers model and its tokenizer."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from specloop.core.seeding import seeded
from specloop.errors import SpecloopError, require_choice
from specloop.target import tiny

_DTYPES = {
    **{name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")},
    **{"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64},
}


def load_model(
    name: str, *, device: str | torch.device, dtype: str | torch.dtype, load_format: str, **hub: Any
) -> PreTrainedModel:
    require_choice("load_format", load_format, ["auto", "dummy"])
    device = _device(device)
    if isinstance(dtype, str):
        require_choice("dtype", dtype, ["auto", *_DTYPES])
    config = _config(name, hub)
    if dtype == "auto":
        dtype = torch.float32 if device.type == "cpu" else config.dtype or torch.float32
    dtype = _DTYPES.get(str(dtype), dtype)

    try:
        if load_format == "dummy" or name == tiny.NAME:
            # Seeded so that runs repeat. Large models are made where they will run; tiny is the same on every device.
            with seeded(0, device), torch.device("cpu") if name == tiny.NAME else device:
                model = AutoModelForCausalLM.from_config(
                    config, dtype=dtype, trust_remote_code=hub["trust_remote_code"]
                )
        else:
            loaded: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True, **hub)
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{len(missing)} tensors are missing and would be random, among them {missing[0]}")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise SpecloopError(f"cannot load {name!r} as a causal language model: {_first_line(error)}") from error
    return model.to(device)


def load_tokenizer(name: str, **hub: Any) -> PreTrainedTokenizerBase | None:
    """None for a model that comes without one; it then takes token ids only."""
    if name == tiny.NAME:
        return tiny.tiny_tokenizer()
    folder = Path(name)
    if folder.is_dir() and not any(any(folder.glob(files)) for files in ("tokenizer*", "vocab.*", "*.model")):
        return None
    try:
        return AutoTokenizer.from_pretrained(name, **hub)
    except (OSError, ValueError) as error:
        raise SpecloopError(f"cannot load the tokenizer of {name!r}: {_first_line(error)}") from error


def loaded_commit(name: str, revision: str | None) -> str | None:
    """The hub's cache keeps a model's files in a folder named for their commit."""
    if name == tiny.NAME or Path(name).exists():
        return None
    path = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(path).parent.name if isinstance(path, str) else revision


def _config(name: str, hub: dict[str, Any]) -> PreTrainedConfig:
    if name == tiny.NAME:
        return tiny.tiny_config()
    try:
        return AutoConfig.from_pretrained(name, **hub)
    except (OSError, ValueError) as error:
        problem = "cannot read the model folder" if Path(name).is_dir() else "no folder or reachable hub model is named"
        raise SpecloopError(f"{problem} {name!r}: {_first_line(error)}") from error


def _device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(name).partition(":")
    require_choice("device", kind, ["auto", "cpu", "cuda"])
    if kind == "cuda" and index not in [*map(str, range(torch.cuda.device_count())), *[""] * torch.cuda.is_available()]:
        raise SpecloopError(f"device {name} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device(name if kind == "cuda" else "cpu")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
