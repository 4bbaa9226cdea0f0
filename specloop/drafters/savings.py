"""`drafter.vocab_size` and `drafter.quantization`: edits to a copy of a drafter's modules that make a draft cheaper."""

import torch
from torch import Tensor, nn

from specloop.compat.torch import parameter_table
from specloop.errors import SpecloopError
from specloop.target.matmul import require_integer_kernels
from specloop.target.packed import PackedWeight, describe_blocks, is_plain_linear, pack_weights
from specloop.target.packed_experts import pack_experts
from specloop.target.quantization import is_quantized


@torch.inference_mode(False)
def keep_rows(layer: nn.Module, rows: Tensor) -> None:
    """Cut a linear layer to these outputs, with their stored values. Its old tensors are not written to."""
    if not (isinstance(layer, nn.Linear) and is_plain_linear(layer)):
        raise SpecloopError(
            f"drafter.vocab_size cannot trim a {type(layer).__name__} that is adapted, patched or quantised by another "
            "library; leave it unset, or give the drafter a plain output layer"
        )
    parameters = parameter_table(layer)
    for name, tensor in parameters.items():
        if isinstance(tensor, PackedWeight):
            parameters[name] = PackedWeight(tensor.panels.select(rows), tensor.dtype, transposed=False)
        elif tensor is not None:
            parameters[name] = nn.Parameter(tensor.detach()[rows.to(tensor.device)], requires_grad=False)
    vars(layer)["out_features"] = len(rows)


def require_integer_drafts(quantization: str, device: torch.device, dtype: torch.dtype) -> None:
    setting = f"drafter.quantization={quantization}"
    if device.type != "cpu":
        raise SpecloopError(f"{setting} runs on a CPU alone; on a GPU leave it unset. drafter.vocab_size works on both")
    require_integer_kernels(setting, device, dtype)


def round_weights(model: nn.Module, quantization: str) -> None:
    """Put integer blocks in place of the weights of linear layers and experts, which are not written to."""
    held = describe_blocks(model)
    if any(map(is_quantized, model.modules())) or (held and not held.startswith(quantization)):
        raise SpecloopError("the drafter is already quantised; leave drafter.quantization unset")
    pack_weights(model, quantization=quantization)
    pack_experts(model, quantization=quantization)
    if describe_blocks(model) is None:
        raise SpecloopError(
            f"drafter.quantization={quantization} changed no layer: it needs widths that are multiples of 32"
        )
