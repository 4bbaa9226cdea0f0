"""A transformers model with the weights of a GGUF file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specloop.compat.torch import parameter_table
from specloop.compat.transformers import load_edited
from specloop.target.block_types import choose_block_types
from specloop.target.gguf.dequantized import note_dequantized
from specloop.target.gguf.file import GgufFile
from specloop.target.gguf.weights import Weights
from specloop.target.packed import PackedWeight, holds_matrix
from specloop_kernels.native.blocks import Blocks


def load_packed(file: GgufFile, skeleton: PreTrainedModel, rounded_to: str | None) -> PreTrainedModel:
    """An fp32 model whose matrices go from the file to their packed form, one at a time.

    `rounded_to`, q8_0 or q4_0, is for a file of floats.
    """
    weights = Weights(file, skeleton)
    matrices = {f"{name}.weight" for name, module in skeleton.named_modules() if holds_matrix(module)}
    values = {}
    dequantized = set()
    for name, shape in weights.shapes.items():
        if name in matrices:
            values[name] = torch.zeros((), dtype=torch.float32).expand(shape)  # a stand-in that takes no memory
        else:
            values[name] = weights.floats(name).float()
            dequantized |= weights.quantized_types(name)
    model = _build(file, skeleton, values, lambda _: None, {"dtype": torch.float32})

    kinds = {} if rounded_to is None else choose_block_types(model, rounded_to)
    for name, modules in _holders(model).items():
        matrix: Tensor | Blocks | None = weights.blocks(name)
        if matrix is None:
            matrix = weights.floats(name)
            dequantized |= weights.quantized_types(name)
            if kind := kinds.get(modules[0]):
                matrix = Blocks.round(matrix, kind)
        packed = PackedWeight(matrix, torch.float32, transposed=False)
        for module in modules:
            parameter_table(module)["weight"] = packed
    note_dequantized(model, dequantized, "no integer kernel reads them")
    return model


def load_floats(
    file: GgufFile,
    skeleton: PreTrainedModel,
    edit: Callable[[PreTrainedModel], None],
    options: dict[str, Any],
    why: str,
) -> PreTrainedModel:
    """A model of ordinary tensors. `edit` and `options` are `load_edited`'s, and `why` says why it is not packed."""
    weights = Weights(file, skeleton)
    values = {name: weights.floats(name).to(options["dtype"]) for name in weights.shapes}
    model = _build(file, skeleton, values, edit, options)
    note_dequantized(model, file.quantized_types, why)
    return model


def _build(
    file: GgufFile,
    skeleton: PreTrainedModel,
    values: dict[str, Tensor],
    edit: Callable[[PreTrainedModel], None],
    options: dict[str, Any],
) -> PreTrainedModel:
    model, missing, _ = load_edited(type(skeleton), edit, None, config=skeleton.config, state_dict=values, **options)
    if missing:
        raise file.refusal(f"transformers found no values for {missing[0]}")
    model.name_or_path = model.config.name_or_path = file.name
    return model


def _holders(model: PreTrainedModel) -> dict[str, list[nn.Module]]:
    """The modules that hold each matrix, by its name. A tied embedding has two."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    holders: dict[str, list[nn.Module]] = {}
    for module in filter(holds_matrix, model.modules()):
        holders.setdefault(names[id(module.weight)], []).append(module)
    return holders
