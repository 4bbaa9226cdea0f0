"""MTP modules as DeepSeek-V3 and GLM-4-MoE store them: module m is layer L + m of the target's own checkpoint."""

import re
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from specloop.drafters.checkpoints import layouts, weights
from specloop.drafters.checkpoints.files import Config, Tensors, opened, section, write
from specloop.drafters.checkpoints.layouts import building, read_layers, write_layers
from specloop.drafters.mtp.head import BLOCK_KINDS, MTPHead
from specloop.errors import SpecloopError, require_int
from specloop.target import Target

_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")
_TABLES = {weights.EMBEDDING: "embed_tokens.weight", weights.LM_HEAD: "shared_head.head.weight"}


def has_mtp(target: Target) -> bool:
    """Whether the files that the target's weights came from also hold MTP modules."""
    model = target.held_model
    from_files = model.name_or_path and hasattr(model, "_weight_conversions")  # only `from_pretrained` sets that
    if not from_files or model.config.model_type not in ("deepseek_v3", "glm4_moe"):
        return False
    if not any(getattr(model.config, key, None) for key in _COUNTS):
        return False
    # transformers announces a module by default, and drops its tensors when it saves a model.
    with opened(target.name, target.revision, "MTP modules") as files:
        return any(_module_of(name, target.layer_count) >= 0 for name in files.shards)


def load_mtp(
    source: str, target: Target, *, revision: str | None = None, dummy: bool = False, modules: int | None = None
) -> MTPHead:
    if source == target.name:
        revision = revision or target.revision
    with opened(source, revision, "MTP modules") as files:
        config, first = files.config, target.layer_count
        layouts.require_drafter(config, "mtp")
        if layouts.is_speculators(config):
            raise SpecloopError("it has the speculators layout; only DeepSeek's is supported for MTP")
        layers = read_layers(config, BLOCK_KINDS)
        layouts.check_target(config | {"num_target_layers": layers.num_hidden_layers}, layers, target)
        layouts.checked_tap_sizes(config, layers, target, [first])
        stored: int = config.get(_COUNTS[0]) or config.get(_COUNTS[1]) or 0
        require_int(f"its {_COUNTS[0]}", stored, 1)
        if (count := modules or stored) > stored:
            raise SpecloopError(f"drafter.modules is {count}, and it has {stored}")
        if target.dtype != torch.float64:  # the grouped products have no float64 form
            layers._experts_implementation = target.held_model.config._experts_implementation
        with building():
            head = MTPHead(layers, tap=first, modules=count)
        if dummy:
            return weights.randomised(head, config, target)

        def wanted(name: str) -> bool:
            module = _module_of(name, first)
            return 0 <= module < count or module >= stored or name in ("d2t", "t2d")

        tensors = _without_repeated_tables(_dequantised(files.tensors(wanted), config), first, count)
        stored_name = partial(_stored_name, first=first)
        return weights.filled(head, tensors, config, target, stored_name=stored_name, split=_by_expert)


def save_mtp(head: MTPHead, folder: Path, target: Target, *, dtype: torch.dtype = torch.bfloat16) -> None:
    first = target.layer_count
    tensors = {_stored_name(name, first): tensor for name, tensor in _by_expert(weights.exported(head)).items()}
    config = write_layers(head.config) | dict.fromkeys(_COUNTS, head.stages)
    config |= {"num_hidden_layers": first, "draft_vocab_size": head.lm_head.out_features}
    write(folder, config | layouts.stamp("mtp", head, target), tensors, dtype)


def _module_of(name: str, first: int) -> int:
    """Negative for the target's own tensors."""
    return int(layer[1]) - first if (layer := re.match(r"model\.layers\.(\d+)\.", name)) else -1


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
        if not experts.endswith(".experts"):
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
            if (repeat := tensors.pop(name := f"model.layers.{first + module}.{table}", None)) is None:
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
