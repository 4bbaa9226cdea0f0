"""Which of a GGUF file's quantised tensors run as floats, and why. The model carries the note, and so do its copies."""

from collections.abc import Collection

import torch
from torch import nn

from specloop.target.matmul import native_failure

_NOTE = "_specloop_dequantized"


def dequantized_note(model: nn.Module) -> str:
    """Empty unless the model came from a GGUF file with such tensors."""
    return vars(model).get(_NOTE, "")


def note_dequantized(model: nn.Module, types: Collection[str], cause: str) -> None:
    if types:
        vars(model)[_NOTE] = f"its tensors in {', '.join(sorted(types))} were dequantised at load ({cause})"


def why_not_packed(device: torch.device, dtype: torch.dtype, *, split: bool) -> str:
    """Why none of a file's tensors can run on the integer kernels."""
    if device.type != "cpu":
        return "the integer kernels run on a CPU"
    if dtype != torch.float32:
        return "the integer kernels need dtype=float32"
    if split:
        return "a split target has no integer kernels"
    return native_failure() or "target.matmul, target.compile or a subclass rules out the integer kernels"
