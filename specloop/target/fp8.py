"""torchao's FP8 layers in the fused pass: the same codes, scales and matmul, in fewer launches.

Weights are e4m3, with a scale for each output. Each token's activations get their own scale, so the batch and the tree
do not change them. The `lm_head`, stacked experts and any layer with a size that is no multiple of 16 stay in bf16.
W8A8 and weight-only FP8 give different answers, so they share no cached rollouts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from specloop.compat.torch import scaled_matmul
from specloop_kernels.layers.fp8 import CODES, LEAST_PEAK, Quantised

_FIRST_CAPABILITY = (8, 9)


def why_no_fp8_matmul(device: torch.device, dtype: torch.dtype) -> str | None:
    """What a model lacks for FP8 matmuls with a scale for each token and each output."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        return "FP8 matmuls need a GPU of sm_89 or later"
    return None if dtype == torch.bfloat16 else "FP8 matmuls need dtype=bfloat16"


@dataclass(frozen=True)
class Recipe:
    """Layers can be merged only if theirs are equal."""

    least_peak: float
    fast_accumulation: bool


def fp8_recipe(weight: Any) -> Recipe | None:
    """None unless torchao multiplies this weight in e4m3, with a scale for each token and each output."""
    inputs: Any = getattr(weight, "act_quant_kwargs", None)
    if type(weight).__name__ != "Float8Tensor" or inputs is None:
        return None
    from torchao.quantization import PerRow

    by_rows = inputs.granularity == PerRow() and list(weight.block_size) == [1, weight.shape[-1]]
    in_e4m3 = inputs.float8_dtype == weight.qdata.dtype == CODES
    if not by_rows or not in_e4m3 or inputs.hp_value_ub is not None or weight.dtype != torch.bfloat16:
        return None
    return Recipe(inputs.hp_value_lb or LEAST_PEAK, weight.mm_config.use_fast_accum)


@dataclass(frozen=True)
class Fp8Matmul:
    """codes   [outputs, inputs] e4m3
    scales  [1, outputs] float32
    """

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    recipe: Recipe

    @classmethod
    def merging(cls, weights: Sequence[Any], bias: Tensor | None, recipe: Recipe, *, owns: bool) -> Self:
        """The layers side by side. With `owns`, their codes become views of the merged ones."""
        parts = [weight.qdata for weight in weights]
        codes = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
        if owns and len(parts) > 1:
            for part, rows in zip(parts, codes.split([len(part) for part in parts]), strict=True):
                part.data = rows
        return cls(codes, torch.cat([weight.scale for weight in weights]).view(1, -1), bias, recipe)

    def __call__(self, x: Quantised) -> Tensor:
        """[T, 1, outputs] in bf16."""
        if not len(x.codes):
            return self.scales.new_empty(0, 1, len(self.codes), dtype=torch.bfloat16)
        fast = self.recipe.fast_accumulation
        return scaled_matmul(x.codes, self.codes.T, x.scales, self.scales, self.bias, fast_accumulation=fast)[:, None]
