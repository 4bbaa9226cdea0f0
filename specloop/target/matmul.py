"""Matrix products for a CPU that make a few tokens cost little more than one.

With `F.linear` a second token nearly doubles the cost of a forward pass, and speculation cannot pay. The order of
preference here follows `experiments/matmul.py`. Both packed products are private torch ops, so each is checked against
`F.linear` before use, and each keeps a second copy of the weights.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specloop.errors import SpecloopError, require_choice

Product = Callable[[Tensor], Tensor]
Module = TypeVar("Module", bound=nn.Module)

FP32_ROUNDING = 2**-24
_TYPICAL_ROWS = 8


def _fbgemm(weight: Tensor, bias: Tensor | None, tolerance: float = FP32_ROUNDING) -> Product | None:
    """fp32 arithmetic over weights held in 16 bits: half the bytes to read. None if that would change the weights.

    A bf16 checkpoint fits, but for the last bits of weights under 2^-17. It is accepted when what each row loses is
    at most `tolerance` of its size: for a target, the rounding of one fp32 operation.
    """
    for rows in weight.split(4096):
        if not ((rows.half().float() - rows).norm(dim=1) <= rows.norm(dim=1) * tolerance).all():
            return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16
    return lambda x: multiply(x, packed) if x.numel() else nn.functional.linear(x, weight)


def _onednn(weight: Tensor, bias: Tensor | None, tolerance: float = FP32_ROUNDING) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "") if x.numel() else nn.functional.linear(x, weight)


PACKERS: dict[str, Callable[..., Product | None]] = {"fbgemm": _fbgemm, "onednn": _onednn}


@cache
def works_here(name: str) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(size, generator=generator).half().float() for size in [(24, 40), (24,), (1, 3, 40)])
    try:
        product = PACKERS[name](weight, bias)
        return product is not None and torch.allclose(product(x), nn.functional.linear(x, weight, bias), atol=1e-4)
    except (AttributeError, RuntimeError):  # this build of torch lacks the op, or this CPU the instructions
        return False


def sharing_tensors(module: Module) -> Module:
    """New modules around the same tensors, which can be packed without changing the original."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())})


def pack_linears(model: nn.Module, matmul: str, tolerance: float = FP32_ROUNDING) -> dict[str, int]:
    """Give each fp32 linear layer on a CPU the first product that suits it, and count the layers by product."""
    require_choice("target.matmul", matmul, ["auto", *PACKERS, "torch"])
    names = [name for name in PACKERS if matmul in ("auto", name) and works_here(name)]
    used: Counter[str] = Counter()
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            used[_pack(module, names, tolerance)] += 1
    if matmul != "auto" and not used[matmul]:
        raise SpecloopError(f"target.matmul={matmul} suits no layer of this model on this machine; use auto")
    return dict(used)


def _pack(module: nn.Linear | Conv1D, names: list[str], tolerance: float) -> str:
    weight = module.weight.detach()
    # Subclasses, quantised layers and patched layers have arithmetic of their own.
    stock = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
    if stock and weight.device.type == "cpu" and weight.dtype == torch.float32:
        weight = (weight.T if isinstance(module, Conv1D) else weight).contiguous()
        for name in names:
            if product := PACKERS[name](weight, None if module.bias is None else module.bias.detach(), tolerance):
                vars(module)["forward"] = product
                return name
    return "torch"
