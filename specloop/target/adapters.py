"""peft adapters: the model inside a `PeftModel`, and a folder that holds an adapter. peft loads lazily."""

import copy
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    find_adapter_config_file,
)

from specloop.core.seeding import seeded
from specloop.errors import SpecloopError
from specloop.target import tiny
from specloop.target.gguf.location import is_gguf
from specloop.target.quantization import describe

# These live in the model's layers alone. Others add tokens or pass state round the model, and would be left out.
_IN_LAYERS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "LN_TUNING", "TRAINABLE_TOKENS")
_SWITCHES = ("disable_adapters", "active_adapter", "merged_adapters", "scaling")
_WEIGHT_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


class Adapter(NamedTuple):
    """Where an adapter and its base model are. One folder may hold both."""

    name: str
    revision: str | None
    base: str
    base_revision: str | None


def find_adapter(name: str, revision: str | None) -> Adapter | None:
    """None if `name` is a plain model."""
    try:
        path = None if name == tiny.NAME or is_gguf(name) else find_adapter_config_file(name, revision=revision)
    except (OSError, ValueError):  # no such model, which loading its config explains
        return None
    if path is None:
        return None
    if find_spec("peft") is None:
        raise SpecloopError(f"{name!r} holds an adapter, which needs peft: pip install 'specloop[peft]'")
    if Path(name, "config.json").is_file() and any(Path(name, file).is_file() for file in _WEIGHT_FILES):
        return Adapter(name, revision, name, revision)
    try:
        config = json.loads(Path(path).read_bytes())
        base = config["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise SpecloopError(f"{path} must name the adapter's base model in base_model_name_or_path")
    if base == name:
        raise SpecloopError(f"{name!r} holds no base model's weights; name the base in {path}")
    return Adapter(name, revision, base, config.get("revision"))


@contextmanager
def base_files(adapter: Adapter) -> Iterator[str]:
    """The base model alone. transformers would apply an adapter that lies beside it, and check only the adapter."""
    if adapter.base != adapter.name:
        if find_adapter(adapter.base, adapter.base_revision):
            raise SpecloopError(f"the base of {adapter.name!r}, {adapter.base!r}, holds an adapter too; merge that one")
        yield adapter.base
        return
    with TemporaryDirectory() as folder:
        for file in Path(adapter.base).iterdir():
            if not file.name.startswith("adapter_"):
                Path(folder, file.name).symlink_to(file.absolute())
        yield folder


def with_adapter(model: PreTrainedModel, adapter: Adapter) -> PreTrainedModel:
    """Merged where that changes no more than an fp32 rounding, so that the fused pass and the caches serve it."""
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
    _require_in_layers(config)
    config.inference_mode = True
    is_precise = model.dtype.itemsize >= 4 and describe(model) is None
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    with seeded(0, model.device):
        wrapped = PeftModel(model, config)
    report = wrapped.load_adapter(adapter.name, "default", torch_device="cpu", revision=adapter.revision)
    for keys, fault in (report.missing_keys, "are missing"), (report.unexpected_keys, "fit no layer of the base model"):
        if keys:
            raise ValueError(f"{len(keys)} of the adapter's tensors {fault}, among them {min(keys)}")
    # Merging into a tied table would change its twin too.
    keeps_tables = tables == (model.get_input_embeddings(), model.get_output_embeddings())
    merges = is_precise and (keeps_tables or not model.all_tied_weights_keys)
    model = wrapped.merge_and_unload() if merges else wrapped.get_base_model()
    model.name_or_path = model.config.name_or_path = adapter.name
    return model.eval()


def unwrapped(model: Any) -> Any:
    """The transformers model of a `PeftModel`, with the adapter's layers in it. Any other is returned as it is."""
    peft = sys.modules.get("peft")
    if peft is None:
        return model
    configs = getattr(model, "peft_config", None)
    for config in configs.values() if isinstance(configs, dict) else ():
        _require_in_layers(config)
    if isinstance(model, peft.PeftMixedModel):
        return model.base_model.model
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def is_adapted(layer: Any) -> bool:
    return hasattr(type(layer), "get_base_layer")


def adapter_switches(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """The attributes of peft's layers that change what the model computes, each with its layer."""
    # transformers' models have a method of that name.
    layers = [each for each in model.modules() if isinstance(getattr(type(each), "disable_adapters", None), property)]
    return [(layer, name) for layer in layers for name in _SWITCHES if hasattr(layer, name)]


def require_no_pending_unmerge(model: nn.Module) -> None:
    """peft unmerges a disabled layer in its next pass. A target's copy would do that to the caller's weights."""
    if any(is_adapted(layer) and layer.merged and layer.disable_adapters for layer in model.modules()):
        raise SpecloopError("the model's adapter is both merged and disabled; call its unmerge_adapter() first")


@torch.inference_mode(False)
def merged_weight(layer: Any) -> Tensor:
    """Of an adapted embedding or `lm_head`, whose own `weight` is the base model's."""
    if not (layer.merged or layer.disable_adapters):
        layer = copy.deepcopy(layer)
        layer.merge()
    return layer.get_base_layer().weight.detach()


def _require_in_layers(config: Any) -> None:
    kind = "aLoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type
    kind = getattr(kind, "value", kind)
    if kind not in _IN_LAYERS:
        raise SpecloopError(
            f"a peft adapter of type {kind} cannot be served exactly; the types that can are {', '.join(_IN_LAYERS)}. "
            "If peft can merge it, pass model.merge_and_unload()"
        )
