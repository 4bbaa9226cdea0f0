"""From a hub id, a folder or a GGUF file to a transformers model and its tokenizer."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file, is_accelerate_available

from specloop.compat.transformers import ignore_missing_keys, load_edited, set_experts_implementation
from specloop.core.seeding import seeded
from specloop.errors import SpecloopError, require_choice, require_flag
from specloop.target import tiny
from specloop.target.adapters import Adapter, base_files, find_adapter, with_adapter
from specloop.target.gguf.dequantized import why_not_packed
from specloop.target.gguf.location import hub_commit, is_gguf
from specloop.target.matmul import Matmuls, require_integer_kernels
from specloop.target.multimodal import keep_text_only
from specloop.target.packed import describe_blocks, holds_matrix, pack_weights
from specloop.target.packed_experts import pack_experts, route_natively, stacked_weights
from specloop.target.quantization import Quantization, describe, quantization_config, stored_quantization
from specloop.target.spare_tensors import require_spare
from specloop_kernels.native.blocks import ROUNDED_TYPES

Trim = Callable[[PreTrainedModel], None]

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
    trim: Trim | None = None,
    matmul: str = "torch",
    quantization: Quantization = None,
    **hub: Any,
) -> PreTrainedModel:
    """`trim` edits the model before it has weights. What it removes or shards is never read.

    If `matmul` resolves to native, an fp32 model's matrices go from the checkpoint straight to their packed form.
    """
    require_choice("load_format", load_format, ["auto", "dummy"])
    device = resolve_device(device)
    if isinstance(dtype, str):
        require_choice("dtype", dtype, ["auto", *_DTYPES])
    rounded_to = quantization if isinstance(quantization, str) and quantization in ROUNDED_TYPES else None
    if rounded_to and trim:
        raise SpecloopError(f"a split target cannot have quantization={rounded_to}; load it whole")
    if adapter := find_adapter(name, hub.get("revision")):
        if rounded_to:
            raise SpecloopError(
                f"quantization={rounded_to} cannot apply the adapter in {name!r}; merge it, and save the model"
            )
        if trim:
            raise SpecloopError(f"a split target cannot apply the adapter in {name!r}; merge it, and save the model")
        how: dict[str, Any] = dict(device=device, dtype=dtype, load_format=load_format, quantization=quantization)
        how |= hub | {"revision": adapter.base_revision}
        with _loading(name), base_files(adapter) as base:
            model = load_model(base, **how)
            return model if load_format == "dummy" else with_adapter(model, adapter)
    config = _config(name, hub)
    if dtype == "auto":
        dtype = torch.float32 if device.type == "cpu" else config.dtype or torch.float32
    dtype = _DTYPES[dtype] if isinstance(dtype, str) else dtype
    if rounded_to:
        require_integer_kernels(f"quantization={rounded_to}", device, dtype, matmul=matmul)

    is_random = load_format == "dummy" or name == tiny.NAME
    with _loading(name):
        options: dict[str, Any] = {"dtype": dtype}
        if (scheme := quantization_config(quantization, name, config, device, dtype)) is not None:
            options["quantization_config"] = scheme
        quantized = scheme is not None or bool(stored_quantization(config))
        if quantized and torch.cuda.is_available() and is_accelerate_available():
            options["device_map"] = {"": device}  # some quantisers would choose one, and their layers cannot move
        packs = not trim and not quantized and dtype == torch.float32 and Matmuls.choose(matmul, device, dtype).native
        if is_random:
            if packs and not rounded_to and is_gguf(name):
                _require_floats(name, hub)
            model = _load_random(config, device, trim, options, hub)
            if rounded_to:
                _pack(model, rounded_to)
        elif is_gguf(name):
            model = _load_gguf(name, config, device, trim, options, hub, packs=packs, quantization=quantization)
        elif packs:
            model = _load_packed(name, config, hub, rounded_to)
        else:
            model = _load_stored(name, config, trim, options, hub)
    if model.get_output_embeddings() is None:  # a wrapper around a whole causal model
        model = getattr(model, "language_model", model)
    if quantization is not None and not (describe(model) or describe_blocks(model)):
        raise SpecloopError(f"quantization={quantization} changed no layer of {name!r}")
    if dtype == torch.float64:
        set_experts_implementation(model.config, "eager")  # the grouped matmuls have no float64 form
    return model if model.device == device else model.to(device)


def load_skeleton(name: str, **hub: Any) -> PreTrainedModel:
    """The model's modules, without weights. Only its config is fetched."""
    if adapter := find_adapter(name, hub.get("revision")):
        name, hub = adapter.base, hub | {"revision": adapter.base_revision}
    config = _config(name, hub)
    with _loading(name):
        return _from_config(config, "meta", hub)


def load_tokenizer(name: str, **hub: Any) -> PreTrainedTokenizerBase | None:
    """None for a model that comes without one; it then takes token ids only."""
    if (adapter := find_adapter(name, hub.get("revision"))) and not _has_tokenizer(adapter):
        name, hub = adapter.base, hub | {"revision": adapter.base_revision}
    if name == tiny.NAME:
        return tiny.tiny_tokenizer()
    if is_gguf(name):
        from specloop.target.gguf.file import GgufFile
        from specloop.target.gguf.tokenizer import read_tokenizer

        return read_tokenizer(GgufFile(name, hub.get("revision")))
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
    if is_gguf(name):
        return hub_commit(name, revision)
    paths = (try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "adapter_config.json"))
    return next((Path(path).parent.name for path in paths if isinstance(path, str)), revision)


def _has_tokenizer(adapter: Adapter) -> bool:
    """Trainers save one beside the adapter, with the template and the tokens that it was trained with."""
    try:
        return cached_file(adapter.name, "tokenizer_config.json", revision=adapter.revision) is not None
    except OSError:
        return False


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except SpecloopError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise SpecloopError(f"cannot load {name!r} as a causal language model: {_first_line(error)}") from error


def _from_config(
    config: PreTrainedConfig, device: str | torch.device, hub: dict[str, Any], **options: Any
) -> PreTrainedModel:
    """As a causal model if transformers has one for the type, else as its image-text model without the encoders."""
    remote = hub["trust_remote_code"] and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    causal = remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if not causal and config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder")
    wrapped = not causal and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
    with torch.device(device):
        model = auto.from_config(deepcopy(config), trust_remote_code=hub["trust_remote_code"], **options)
    keep_text_only(model)
    return model


def _load_random(
    config: PreTrainedConfig, device: torch.device, trim: Trim | None, options: dict[str, Any], hub: dict[str, Any]
) -> PreTrainedModel:
    """Seeded so that runs repeat. Large models are made where they will run; tiny is the same on every device."""
    name, quantize = config.name_or_path, "quantization_config" in options
    # A part of tiny has the whole's weights. Other dummies may be too large to make whole.
    made_whole = not trim or quantize or name == tiny.NAME
    with seeded(0, device):
        place = "meta" if not made_whole else "cpu" if name == tiny.NAME else device
        whole = _from_config(config, place, hub, dtype=options["dtype"])
    if not trim and not quantize:
        return whole

    def edit(model: PreTrainedModel) -> None:
        ignore_missing_keys(model)
        _trim(trim, model)

    with seeded(0, torch.device("cpu")):
        weights = whole.state_dict() if made_whole else {}
        model, _, _ = load_edited(type(whole), edit, None, config=whole.config, state_dict=weights, **options)
    model.name_or_path = model.config.name_or_path = name
    return model


def _load_stored(
    name: str, config: PreTrainedConfig, trim: Trim | None, options: dict[str, Any], hub: dict[str, Any]
) -> PreTrainedModel:
    skeleton = _from_config(config, "meta", hub)
    edit = partial(_trim, trim)
    model, missing, unread = load_edited(type(skeleton), edit, name, config=skeleton.config, **options, **hub)
    if missing:
        raise ValueError(f"{len(missing)} tensors are missing and would be random, among them {missing[0]}")
    require_spare(unread, config)
    return model


def _load_gguf(
    name: str,
    config: PreTrainedConfig,
    device: torch.device,
    trim: Trim | None,
    options: dict[str, Any],
    hub: dict[str, Any],
    *,
    packs: bool,
    quantization: Quantization,
) -> PreTrainedModel:
    from specloop.target.gguf.file import GgufFile
    from specloop.target.gguf.model import load_floats, load_packed

    file, skeleton = GgufFile(name, hub["revision"]), _from_config(config, "meta", hub)
    if quantization is not None and file.quantized_types:
        if quantization != file.main_type:
            types = " with ".join([file.main_type, *sorted(file.quantized_types - {file.main_type})])
            raise SpecloopError(f"{name!r} is already quantised, in {types}; set quantization=null")
        quantization = None  # what the file keeps in floats stays so
    if packs:
        return load_packed(file, skeleton, quantization if isinstance(quantization, str) else None)
    why = why_not_packed(device, options["dtype"], split=trim is not None)
    return load_floats(file, skeleton, partial(_trim, trim), options, why)


def _require_floats(name: str, hub: dict[str, Any]) -> None:
    """Random weights are floats, so their speed would not be that of a quantised file."""
    from specloop.target.gguf.file import GgufFile

    if GgufFile(name, hub["revision"]).quantized_types:
        raise SpecloopError(
            f"{name!r} is quantised, and load_format=dummy would time floats in its place; "
            "use load_format=auto, or add quantization=q8_0 or q4_0"
        )


def _trim(trim: Trim | None, model: PreTrainedModel) -> None:
    keep_text_only(model)
    if trim:
        trim(model)


def _load_packed(name: str, config: PreTrainedConfig, hub: dict[str, Any], quantization: str | None) -> PreTrainedModel:
    def narrow(dtype: torch.dtype, model: PreTrainedModel) -> None:
        """transformers reads a tensor in the type that its parameter has, and makes all else in fp32."""
        for module in filter(holds_matrix, model.modules()):
            module.get_parameter("weight").data = module.get_parameter("weight").data.to(dtype)
        for layer, key in stacked_weights(model):
            layer.get_parameter(key).data = layer.get_parameter(key).data.to(dtype)

    stored = _matrix_dtype(name, config, hub["revision"])
    model = _load_stored(name, config, partial(narrow, stored), {"dtype": torch.float32}, hub)
    _pack(model, quantization)
    for weight in model.parameters():  # one that is tied to a matrix, in a module of another kind
        if weight.is_floating_point() and weight.itemsize == 2:
            weight.data = weight.data.float()
    return model


def _pack(model: PreTrainedModel, quantization: str | None) -> None:
    pack_experts(model, widen=True, quantization=quantization)
    pack_weights(model, widen=True, quantization=quantization)
    if quantization:  # integer blocks stay packed in `target.model`
        route_natively(model)


def _matrix_dtype(name: str, config: PreTrainedConfig, revision: str | None) -> torch.dtype:
    """The 16-bit type that holds all of a checkpoint's matrices, else fp32. A config's `dtype` may be out of date."""
    found = set()
    with suppress(OSError):  # another format
        for path in _weight_files(name, config, revision):
            with safe_open(path, "pt") as stored:
                for key in stored.keys():  # noqa: SIM118
                    part = stored.get_slice(key)
                    axes = len(part.get_shape())
                    if axes == 2 or (axes == 3 and "conv" not in key):  # a matrix, or stacked experts
                        found.add(part.get_dtype())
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


def _config(name: str, hub: dict[str, Any]) -> PreTrainedConfig:
    require_flag("trust_remote_code", hub["trust_remote_code"])  # None would prompt, and "no" would count as true
    if name == tiny.NAME:
        return tiny.tiny_config()
    if is_gguf(name):  # imported late, since only such a file needs the gguf package
        from specloop.target.gguf.config import read_config
        from specloop.target.gguf.file import GgufFile

        return read_config(GgufFile(name, hub.get("revision")))
    try:
        return AutoConfig.from_pretrained(name, **hub)
    except (OSError, ValueError) as error:
        problem = "cannot read the model folder" if Path(name).is_dir() else "no folder or reachable hub model is named"
        files = sorted(Path(name).glob("*.gguf"))
        if files or "gguf" in Path(name).name.lower():
            problem = f"name a GGUF file itself, as in {files[0] if files else f'{name}/model.gguf'}; {problem}"
        raise SpecloopError(f"{problem} {name!r}: {_first_line(error)}") from error


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(name).partition(":")
    require_choice("device", kind, ["auto", "cpu", "cuda"])
    if kind != "cuda":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if not torch.cuda.is_available() or index not in ["", *map(str, range(count))]:
        raise SpecloopError(f"device {name} was asked for, but torch sees {count} CUDA devices")
    return torch.device(name)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
