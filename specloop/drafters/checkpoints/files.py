"""The files of a checkpoint, in a folder or on the hub."""

import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from specloop.drafters.checkpoints.readings import require_known
from specloop.drafters.overwriting import WEIGHTS, require_no_other_weights
from specloop.drafters.provenance import Provenance
from specloop.errors import SpecloopError
from specloop.storage import check_seal, replacing, save_sealed

Config = dict[str, Any]
Tensors = dict[str, Tensor]

FORMAT = 1
MASK_EMBEDDING = "mask_embedding.pt"
_TARGET_KEYS = ("target_model_name_or_path", "base_model_name_or_path")
_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"


class Files:
    """Hub files are fetched by name, when first needed, and all from one commit.

    `overrides` replace keys of the config.
    """

    def __init__(self, source: str, revision: str | None, overrides: Mapping[str, Any] | None = None) -> None:
        self.source, self._revision, self._local = source, revision, Path(source).is_dir()
        if Path(source).is_file():
            raise SpecloopError(f"it is a file; give the folder that holds {_CONFIG}")
        path = self.require(_CONFIG)
        if not self._local:
            self._revision = path.parent.name
        self.overrides = dict(overrides or {})
        require_known(self.overrides, stored := _read_json(path))
        self.config = _overridden(stored, self.overrides)
        if "specloop" in self.config and (found := section(self.config, "specloop").get("format")) != FORMAT:
            raise SpecloopError(f"it has format {found!r}, and this release of specloop reads format {FORMAT}")

    @cached_property
    def shards(self) -> dict[str, str]:
        """The safetensors file that holds each tensor. Empty if there are none."""
        if path := self.find(WEIGHTS):
            with _reading(path), safe_open(path, framework="pt") as file:
                check_seal(path)
                return dict.fromkeys(file.keys(), WEIGHTS)
        shards = section(_read_json(path), "weight_map") if (path := self.find(_INDEX)) else {}
        if strays := [shard for shard in shards.values() if not isinstance(shard, str) or Path(shard).name != shard]:
            raise SpecloopError(f"{_INDEX} names {strays[0]!r}, which is not a file beside it")
        return shards

    def provenance(self, wanted: Callable[[str], bool] = lambda _: True) -> Provenance:
        """The record in the file of the first wanted tensor, and the target that the config names. An override wins."""
        shard = next((shard for name, shard in self.shards.items() if wanted(name)), None)
        recorded = Provenance() if shard is None else Provenance.read(self.require(shard))
        if overriding := _target_name(_overridden({}, self.overrides)):
            return replace(recorded, target_name=overriding)
        return recorded.named(_target_name(self.config))

    def tensors(self, wanted: Callable[[str], bool] = lambda _: True) -> Tensors:
        if not self.shards:
            return {name: tensor for name, tensor in self._unpickled().items() if wanted(name)}
        tensors: Tensors = {}
        names = list(filter(wanted, self.shards))
        for shard in sorted({self.shards[name] for name in names}):
            path = self.require(shard)
            with _reading(path), safe_open(path, framework="pt") as file:
                # Cloned, because the file is mapped and may change later.
                tensors |= {name: file.get_tensor(name).clone() for name in names if self.shards[name] == shard}
        return tensors

    def _unpickled(self) -> Tensors:
        if (path := self.find(_PICKLE)) is None:
            where = "it has" if self._local else "the hub gave"
            raise SpecloopError(f"{where} none of {WEIGHTS}, {_INDEX} and {_PICKLE}")
        tensors = unpickle(path)
        if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
            raise SpecloopError(f"{_PICKLE} holds something other than named tensors")
        return tensors

    def find(self, name: str) -> Path | None:
        if self._local:
            return path if (path := Path(self.source, name)).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name, revision=self._revision))
        except EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise SpecloopError(f"it is no folder, and the hub did not give its {name}: {reason}") from error

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise SpecloopError(
                f"it has no {name}" if self._local else f"it is no folder, and the hub did not give its {name}"
            )
        return path


@contextmanager
def opened(source: str, revision: str | None, kind: str, overrides: Mapping[str, Any] | None = None) -> Iterator[Files]:
    """Every refusal raised inside names the checkpoint."""
    try:
        yield Files(source, revision, overrides)
    except SpecloopError as error:
        raise SpecloopError(f"cannot load {source!r} as {kind}: {error}") from error


def unpickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError, ValueError, LookupError) as error:
        raise SpecloopError(f"{path.name} is damaged, or holds objects that are unsafe to unpickle") from error


def section(config: Config, key: str) -> Config:
    if not isinstance(found := config.get(key) or {}, dict):
        raise SpecloopError(f"{key} must be a JSON object, got {found!r}")
    return found


def _target_name(config: Config) -> str | None:
    verifier = section(section(config, "speculators_config"), "verifier")
    names = [verifier.get("name_or_path"), *map(config.get, _TARGET_KEYS)]
    return next((name for name in names if name and isinstance(name, str)), None)


def _overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    merged = dict(config)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(config.get(key) or {}, dict)
        merged[key] = _overridden(section(config, key), value) if nested else value
    return merged


def write(
    folder: Path, config: Config, tensors: Tensors, provenance: Provenance, *, dtype: torch.dtype, overwrite: bool
) -> None:
    if dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise SpecloopError(f"dtype must be torch.bfloat16, float16, float32 or float64, got {dtype!r}")
    folder = folder.expanduser().resolve()
    require_replaceable(folder)
    stored = {name: _for_storage(name, tensor, dtype) for name, tensor in tensors.items()}
    config = config | dict.fromkeys(["dtype", "torch_dtype"], str(dtype).removeprefix("torch."))
    if "speculators_config" in config:
        config["speculators_config"]["verifier"]["name_or_path"] = provenance.target_name
    else:
        config[_TARGET_KEYS[0]] = provenance.target_name
    with replacing(folder) as scratch:
        scratch.mkdir()
        if MASK_EMBEDDING in stored:  # engines look for it in a file of its own
            torch.save(stored.pop(MASK_EMBEDDING), scratch / MASK_EMBEDDING)
        save_sealed(save_file, stored, scratch / WEIGHTS, {"format": "pt", **provenance.metadata()})
        if not overwrite:
            require_no_other_weights(folder / WEIGHTS, scratch / WEIGHTS)
        (scratch / _CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _for_storage(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        dtype = tensor.dtype
    elif name.endswith("e_score_correction_bias"):  # rounding it changes which experts are chosen
        dtype = torch.promote_types(dtype, torch.float32)
    tensor = tensor.detach().to("cpu", dtype, copy=True).contiguous()
    if not tensor.isfinite().all():
        raise SpecloopError(f"cannot save the head: {name} is not finite in {dtype}")
    return tensor


def require_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise SpecloopError(f"cannot write a checkpoint to {folder}: it is a file")
    names = {path.name for path in folder.iterdir()}
    if _CONFIG in names and "specloop" in _read_json(folder / _CONFIG):
        names -= {_CONFIG, WEIGHTS, MASK_EMBEDDING}
    if names:
        raise SpecloopError(f"{folder} holds {min(names)}, which specloop did not write; save to another folder")


def _read_json(path: Path) -> Config:
    with _reading(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise SpecloopError(f"{path.name} must hold a JSON object")
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SpecloopError:
        raise
    except (OSError, ValueError, RecursionError, SafetensorError) as error:
        raise SpecloopError(f"{path.name} is damaged: {error}") from error
