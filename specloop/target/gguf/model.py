"""A transformers model with the weights of a GGUF file."""

from collections.abc import Callable, Iterable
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
from specloop.target.packed import PackedWeight, describe_blocks, holds_matrix
from specloop.target.packed_experts import PackedExperts, matrices_of, route_natively, stacked_weights
from specloop_kernels.native.blocks import Blocks


def load_packed(file: GgufFile, skeleton: PreTrainedModel, rounded_to: str | None) -> PreTrainedModel:
    """An fp32 model whose matrices go from the file to their packed form, one at a time.

    `rounded_to`, q8_0 or q4_0, is for a file of floats.
    """
    weights = Weights(file, skeleton)
    matrices = {f"{name}.weight" for name, module in skeleton.named_modules() if holds_matrix(module)}
    stacks = _stacked_names(skeleton)
    values = {}
    dequantized = set()
    for name, shape in weights.shapes.items():
        if name in matrices or name in stacks:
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
    for name in stacks:
        experts: Iterable[Tensor | Blocks] | None = weights.expert_blocks(name)
        if experts is None:
            experts = matrices_of(weights.floats(name), transposed=False, rounded_to=rounded_to)
            dequantized |= weights.quantized_types(name)
        layer, _, key = name.rpartition(".")
        parameter_table(model.get_submodule(layer))[key] = PackedExperts(experts, torch.float32, transposed=False)
    if describe_blocks(model):  # they stay packed in `target.model`
        route_natively(model)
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


def _stacked_names(model: PreTrainedModel) -> list[str]:
    """Of the experts' weights."""
    names = {module: name for name, module in model.named_modules()}
    return [f"{names[layer]}.{key}" for layer, key in stacked_weights(model)]


def _holders(model: PreTrainedModel) -> dict[str, list[nn.Module]]:
    """The modules that hold each matrix, by its name. A tied embedding has two."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    holders: dict[str, list[nn.Module]] = {}
    for module in filter(holds_matrix, model.modules()):
        holders.setdefault(names[id(module.weight)], []).append(module)
    return holders
