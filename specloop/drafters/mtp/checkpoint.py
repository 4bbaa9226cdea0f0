"""MTP modules in a target's own files. DeepSeek-V3 and GLM-4-MoE store module m as layer L + m, and Qwen as `mtp.`."""

import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig

from specloop.compat.transformers import came_from_files, experts_implementation, set_experts_implementation
from specloop.drafters.checkpoints import layouts, weights
from specloop.drafters.checkpoints.engines import CHANGED_NETWORK, ENGINES, Limit
from specloop.drafters.checkpoints.files import Config, Files, Tensors, opened, section
from specloop.drafters.checkpoints.layouts import building, read_layers, write_layers
from specloop.drafters.mtp.head import BLOCK_KINDS, COUNT_KEYS, MTPHead, is_qwen
from specloop.drafters.provenance import Provenance
from specloop.drafters.rotary import INTERLEAVING_KEYS
from specloop.errors import SpecloopError, require_int
from specloop.storage import replacing
from specloop.target import Target

_TABLES = {weights.EMBEDDING: "embed_tokens.weight", weights.LM_HEAD: "shared_head.head.weight"}
_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}
_NOT_OF_LAYERS = {"model_type", "quantization_config", "specloop", "architectures", "draft_vocab_size"}


def has_mtp(target: Target) -> bool:
    """Whether the files that the target's weights came from also hold MTP modules."""
    model = target.held_model
    config = model.config.get_text_config()
    announced = any(getattr(config, key, None) for key in COUNT_KEYS)
    if not (model.name_or_path and came_from_files(model) and (announced or is_qwen(config.model_type))):
        return False
    # transformers announces a module by default, and drops its tensors when it saves a model.
    with opened(target.name, target.revision, "MTP modules") as files:
        found = any(_module_of(name, target.layer_count) >= 0 or ".mtp" in name for name in files.shards)
        if found and config.model_type not in BLOCK_KINDS:
            raise SpecloopError(
                f"specloop does not implement the modules of {config.model_type}; "
                "to train fresh ones in their place, set drafter.load_format=dummy and train.enabled=true"
            )
        return found


def load_mtp(files: Files, target: Target, kind: type[MTPHead], *, modules: int | None, dummy: bool) -> MTPHead:
    config, first = files.config, target.layer_count
    if layouts.is_speculators(config):
        raise SpecloopError("it has the speculators layout; MTP reads DeepSeek's and Qwen's own")
    layers, stored = _layers(section(config, "text_config") or config)
    qwen = is_qwen(layers.model_type)
    layouts.check_target(config | {"num_target_layers": layers.num_hidden_layers}, layers, target)
    layouts.checked_tap_sizes(config, layers, target, [first])
    if (count := modules or stored) > stored:
        raise SpecloopError(f"drafter.modules is {count}, and it has {stored}")
    if target.dtype != torch.float64:  # the grouped matmuls have no float64 form
        set_experts_implementation(layers, experts_implementation(target.held_model.config))
    with building():
        head = kind(layers, tap=first, modules=count)
    if dummy:
        return weights.randomised(head, config, target)

    def wanted(name: str) -> bool:
        module = _module_of(name, first)
        return 0 <= module < count or module >= stored or (module < 0 and "specloop" in config)

    tensors = _without_repeated_tables(_dequantised(files.tensors(wanted), config), first, count)
    stored_name = _qwen_name if qwen else partial(_stored_name, first=first)
    head = weights.filled(head, _by_expert(tensors), config, target, stored_name=stored_name, split=_by_expert)
    if any(_module_of(name, first) < 0 and ".layers." in name for name in files.shards):  # a whole model's files
        return head.set_origin(files.provenance(wanted).named(files.source))
    return head.set_origin(files.provenance())


def _layers(keys: Config) -> tuple[PreTrainedConfig, int]:
    """The block's config, and how many modules there are."""
    if is_qwen(keys.get("model_type")):
        if (count := keys.get("mtp_num_hidden_layers", 1)) != 1:
            raise SpecloopError(f"its mtp_num_hidden_layers is {count!r}, and specloop implements Qwen's one layer")
        with building():
            return CONFIG_MAPPING[keys["model_type"]](**{key: keys[key] for key in keys.keys() - _NOT_OF_LAYERS}), 1
    layers = read_layers(keys, BLOCK_KINDS)
    if layers.model_type != "glm4_moe" and getattr(layers, "partial_rotary_factor", None) not in (None, 1):
        layouts.refuse_variants({"partial_rotary_factor": layers.partial_rotary_factor}, known=())
    layouts.refuse_variants({key: True for key in INTERLEAVING_KEYS if keys.get(key) is False}, known=())
    stored: int = keys.get(COUNT_KEYS[0]) or keys.get(COUNT_KEYS[1]) or 0
    require_int(f"its {COUNT_KEYS[0]}", stored, 1)
    return layers, stored


def export_mtp(head: MTPHead, target: Target) -> tuple[Config, Tensors]:
    if is_qwen(head.config.model_type):
        config = {key: value for key, value in head.config.to_dict().items() if key[0] != "_"}
    else:
        config = write_layers(head.config) | dict.fromkeys(COUNT_KEYS, head.stages)
    config |= {"num_hidden_layers": target.layer_count, "draft_vocab_size": head.lm_head.out_features}
    config |= layouts.stamp("mtp", head, target)
    return config, _by_expert(_as_stored(head, target))


def mtp_limits(head: MTPHead, target: Target) -> Iterator[Limit]:
    """Engines run MTP only as a part of the target's own architecture, and read it from the target's files."""
    if not has_mtp(target):
        yield Limit(ENGINES, "a target that has no MTP modules of its own", "train drafter=eagle3")
        return
    if head.is_changed():
        yield CHANGED_NETWORK
    if head.vocabulary is not None:
        yield Limit(ENGINES, "a reduced vocabulary", "train with drafter.vocab_size at the target's size")
    if head.stages > 1:
        yield Limit(ENGINES, "several modules, which engines do not chain as training does", "set drafter.modules=1")


def save_with_target(head: MTPHead, folder: Path, target: Target, provenance: Provenance) -> None:
    """The target's checkpoint, with these modules in place of its own, in its shards, types and layout of experts."""
    obstacles = {
        "a reduced vocabulary; train with drafter.vocab_size at the target's size": head.vocabulary is not None,
        "a changed head": head.is_changed(),
        "modules for a target whose files have none": not has_mtp(target),
    }
    if reason := next((what for what, found in obstacles.items() if found), None):
        raise SpecloopError(f"the target's checkpoint cannot hold {reason}")
    if folder.exists():
        raise SpecloopError(f"{folder} exists; save to a new folder")
    source = Path(target.name)
    if not source.is_dir():
        source = Path(snapshot_download(target.name, revision=target.revision))
    fused = _as_stored(head, target)
    trained = fused | _by_expert(fused)
    shards = Files(str(source), None).shards
    if any(f"{name}_scale_inv" in shards for name in trained):
        raise SpecloopError("the target's modules are stored in FP8, which specloop reads and does not write")
    with replacing(folder) as scratch:
        scratch.mkdir()
        for file in filter(Path.is_file, source.iterdir()):
            if file.name not in {shards[name] for name in trained.keys() & shards.keys()}:
                shutil.copyfile(file, scratch / file.name)
                continue
            tensors = load_file(file)
            for name in tensors.keys() & trained.keys():
                tensors[name] = trained[name].detach().to(tensors[name], copy=True)
            metadata = Provenance(prompts=provenance.prompts).metadata()
            save_file(tensors, scratch / file.name, {"format": "pt", **metadata})


def _as_stored(head: MTPHead, target: Target) -> Tensors:
    name_of = _qwen_name if is_qwen(head.config.model_type) else partial(_stored_name, first=target.layer_count)
    return {name_of(name): tensor for name, tensor in weights.exported(head).items()}


def _module_of(name: str, first: int) -> int:
    """The index of the module that a tensor belongs to. It is negative for the target's own tensors."""
    if name.startswith("mtp."):
        return 0
    return int(layer[1]) - first if (layer := re.match(r"model\.layers\.(\d+)\.", name)) else -1


def _qwen_name(name: str) -> str:
    part, _, rest = name.removeprefix("layers.0.").partition(".")
    return f"mtp.{_QWEN_NAMES[part]}.{rest}" if name.startswith("layers.0.") and part in _QWEN_NAMES else name


def _stored_name(name: str, first: int) -> str:
    if name in _TABLES:
        return f"model.layers.{first}.{_TABLES[name]}"
    if not name.startswith("layers."):
        return name
    _, module, rest = name.split(".", 2)
    rest = rest.removeprefix("mtp_block.").replace("post_norm.", "shared_head.norm.")
    return f"model.layers.{first + int(module)}.{rest}"


def _by_expert(tensors: Tensors) -> Tensors:
    """transformers stacks the experts' matrices, and files hold each on its own. These are views."""
    split = {}
    for name, tensor in tensors.items():
        experts, _, kind = name.rpartition(".")
        if not experts.endswith(".experts") or tensor.ndim != 3:
            split[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for index, matrices in enumerate(tensor):
            names = [f"{experts}.{index}.{part}.weight" for part in parts]
            split |= dict(zip(names, matrices.chunk(len(parts)), strict=True))
    return split


def _without_repeated_tables(tensors: Tensors, first: int, count: int) -> Tensors:
    for table in _TABLES.values():
        for module in range(1, count):
            name = f"model.layers.{first + module}.{table}"
            if (repeat := tensors.pop(name, None)) is None:
                continue
            if not torch.equal(tensors.get(f"model.layers.{first}.{table}", torch.empty(0)), repeat):
                raise SpecloopError(f"{name} is not a copy of the first module's; the modules must share one")
    return tensors


def _dequantised(tensors: Tensors, config: Config) -> Tensors:
    """DeepSeek's FP8 has one scale for each block of a matrix. Blocks at the edges may be partial."""
    block = section(config, "quantization_config").get("weight_block_size") or [128, 128]
    if not isinstance(block, list) or len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise SpecloopError(f"its weight_block_size must be two positive integers, got {block!r}")
    for name in [name for name in tensors if f"{name}_scale_inv" in tensors]:
        tensors[name] = _scaled(name, tensors[name], tensors.pop(f"{name}_scale_inv").float(), block)
    return tensors


def _scaled(name: str, weight: Tensor, scales: Tensor, block: list[int]) -> Tensor:
    if weight.dtype != torch.float8_e4m3fn or weight.ndim != 2:
        raise SpecloopError(f"{name} has scales, but is no FP8 matrix; was it scaled already?")
    rows, columns = (torch.arange(length) // size for length, size in zip(weight.shape, block, strict=True))
    if list(scales.shape) != (expected := [int(rows[-1]) + 1, int(columns[-1]) + 1]):
        raise SpecloopError(f"{name}_scale_inv has shape {list(scales.shape)}; blocks of {block} need {expected}")
    return weight.float() * scales[rows][:, columns]
