"""From a hub id or a folder to a transformers model and its tokenizer."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from specloop.core.seeding import seeded
from specloop.errors import SpecloopError, require_choice, require_flag
from specloop.target import tiny
from specloop.target.matmul import Matmuls
from specloop.target.packed import holds_matrix, pack_weights

_DTYPES = {
    **{name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")},
    **{"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64},
}


def load_model(
    name: str,
    *,
    device: str | torch.device,
    dtype: str | torch.dtype,
    load_format: str,
    trim: Callable[[PreTrainedModel], None] | None = None,
    matmul: str = "torch",
    **hub: Any,
) -> PreTrainedModel:
    """`trim` edits the model before it has weights. What it removes or shards is never read.

    If `matmul` comes to the native one, an fp32 model's matrices go from the checkpoint straight to their packed form.
    """
    require_choice("load_format", load_format, ["auto", "dummy"])
    device = resolve_device(device)
    if isinstance(dtype, str):
        require_choice("dtype", dtype, ["auto", *_DTYPES])
    config = _config(name, hub)
    if dtype == "auto":
        dtype = torch.float32 if device.type == "cpu" else config.dtype or torch.float32
    dtype = _DTYPES.get(str(dtype), dtype)

    with _loading(name):
        if trim is not None:
            model = _load_trimmed(name, trim, dtype, load_format == "dummy", hub)
        elif load_format == "dummy" or name == tiny.NAME:
            model = _random_model(config, device, dtype, hub)
        elif dtype == torch.float32 and _is_packed(config, Matmuls.choose(matmul, device, torch.float32)):
            model = _load_packed(name, config, hub)
        else:
            model = _stored_model(AutoModelForCausalLM, name, dtype, hub)
    if dtype == torch.float64:
        model.config._experts_implementation = "eager"  # the grouped products have no float64 form
    return model if device.type == "cpu" else model.to(device)


def load_skeleton(name: str, **hub: Any) -> PreTrainedModel:
    """The model's modules, without weights. Only its config is fetched."""
    config = _config(name, hub)
    with _loading(name), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=hub["trust_remote_code"])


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


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except SpecloopError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise SpecloopError(f"cannot load {name!r} as a causal language model: {_first_line(error)}") from error


def _random_model(
    config: PreTrainedConfig, device: torch.device, dtype: str | torch.dtype, hub: dict[str, Any]
) -> PreTrainedModel:
    """Seeded so that runs repeat. Large models are made where they will run; tiny is the same on every device."""
    with seeded(0, device), torch.device("cpu") if config.name_or_path == tiny.NAME else device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=hub["trust_remote_code"])


def _stored_model(family: Any, name: str, dtype: str | torch.dtype, hub: dict[str, Any]) -> PreTrainedModel:
    model, report = family.from_pretrained(name, dtype=dtype, output_loading_info=True, **hub)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{len(missing)} tensors are missing and would be random, among them {missing[0]}")
    return model


def _is_packed(config: PreTrainedConfig, matmuls: Matmuls) -> bool:
    return matmuls.native and getattr(config, "quantization_config", None) is None


def _load_packed(name: str, config: PreTrainedConfig, hub: dict[str, Any]) -> PreTrainedModel:
    def narrow(dtype: torch.dtype, model: PreTrainedModel) -> None:
        """transformers reads a tensor in the type that its parameter has, and makes all else in fp32."""
        for module in filter(holds_matrix, model.modules()):
            module.get_parameter("weight").data = module.get_parameter("weight").data.to(dtype)

    stored = _matrix_dtype(name, config, hub["revision"])
    model = _load_trimmed(name, partial(narrow, stored), torch.float32, False, hub)
    pack_weights(model, widen=True)
    for weight in model.parameters():  # one that is tied to a matrix, in a module of another kind
        if weight.is_floating_point() and weight.itemsize == 2:
            weight.data = weight.data.float()
    return model


def _matrix_dtype(name: str, config: PreTrainedConfig, revision: str | None) -> torch.dtype:
    """The 16-bit type that holds all of a checkpoint's matrices, else fp32. A config's `dtype` may be out of date."""
    found = set()
    with suppress(OSError):  # another format
        for path in _weight_files(name, config, revision):
            with safe_open(path, "pt") as stored:
                parts = map(stored.get_slice, stored.keys())
                found |= {part.get_dtype() for part in parts if len(part.get_shape()) == 2}
    return torch.bfloat16 if found == {"BF16"} else torch.float16 if found == {"F16"} else torch.float32


def _weight_files(name: str, config: PreTrainedConfig, revision: str | None) -> list[str]:
    """The safetensors files that transformers will read. A folder may hold others, from an earlier save."""
    file = partial(cached_file, name, revision=revision)
    named = getattr(config, "transformers_weights", None)
    try:
        path = str(file(named or SAFE_WEIGHTS_NAME))
    except OSError:
        path = str(file(named or SAFE_WEIGHTS_INDEX_NAME))
    if path.endswith(".safetensors.index.json"):
        return [str(file(shard)) for shard in set(json.loads(Path(path).read_bytes())["weight_map"].values())]
    return [path] if path.endswith(".safetensors") else []


def _load_trimmed(
    name: str, trim: Callable[[PreTrainedModel], None], dtype: str | torch.dtype, dummy: bool, hub: dict[str, Any]
) -> PreTrainedModel:
    skeleton, cpu = load_skeleton(name, **hub), torch.device("cpu")
    family, config = type(skeleton), skeleton.config

    def build(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        family.__init__(model, *args, **kwargs)
        if dummy:
            model._keys_to_ignore_on_load_missing = {"."}
        trim(model)

    # transformers finds a checkpoint's conversions by the class's name and module.
    trimmed: Any = type(family.__name__, (family,), {"__init__": build, "__module__": family.__module__})
    if dummy or name == tiny.NAME:
        # A part of tiny has the whole's weights. Other dummies may be too large to make whole.
        weights = _random_model(config, cpu, dtype, hub).state_dict() if name == tiny.NAME else {}
        with seeded(0, cpu):
            model = trimmed.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
        model.name_or_path = model.config.name_or_path = name
        vars(model).pop("_weight_conversions", None)  # the mark of a model that came from files
    else:
        model = _stored_model(trimmed, name, dtype, {**hub, "config": config})
    model.__class__ = family
    return model


def _config(name: str, hub: dict[str, Any]) -> PreTrainedConfig:
    require_flag("trust_remote_code", hub["trust_remote_code"])  # None would prompt, and "no" would count as true
    if name == tiny.NAME:
        return tiny.tiny_config()
    try:
        return AutoConfig.from_pretrained(name, **hub)
    except (OSError, ValueError) as error:
        problem = "cannot read the model folder" if Path(name).is_dir() else "no folder or reachable hub model is named"
        raise SpecloopError(f"{problem} {name!r}: {_first_line(error)}") from error


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(name).partition(":")
    require_choice("device", kind, ["auto", "cpu", "cuda"])
    if kind == "cuda" and index not in [*map(str, range(torch.cuda.device_count())), *[""] * torch.cuda.is_available()]:
        raise SpecloopError(f"device {name} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device(name if kind == "cuda" else "cpu")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
