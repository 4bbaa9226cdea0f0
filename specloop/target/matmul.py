"""Matrix products for a CPU that make a few tokens cost little more than one.

With `F.linear` a second token nearly doubles the cost of a forward pass, and speculation cannot pay. The order of
preference here follows `experiments/matmul.py`. Both packed products are private torch ops, so each is checked against
`F.linear` before use, and each keeps a second copy of the weights.
"""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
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
    for rows in weight.split(256):
        if not ((rows.half().float() - rows).norm(dim=1) <= rows.norm(dim=1) * tolerance).all():
            return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply, width = torch.ops.quantized.linear_dynamic_fp16.op, len(weight)

    def product(x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], width)
        # Asking `packed` for a __torch_function__ is slow: a fifth of a small product's time.
        with torch._C.DisableTorchFunctionSubclass():
            return multiply(x, packed)

    return product


def _onednn(weight: Tensor, bias: Tensor | None, tolerance: float = FP32_ROUNDING) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply, width = torch.ops.mkldnn._linear_pointwise.default, len(weight)
    return lambda x: multiply(x, packed, bias, "none", [], "") if x.numel() else x.new_empty(*x.shape[:-1], width)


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


def packers_for(matmul: str) -> list[str]:
    require_choice("target.matmul", matmul, ["auto", *PACKERS, "torch"])
    return [name for name in PACKERS if matmul in ("auto", name) and works_here(name)]


def pack(weight: Tensor, bias: Tensor | None, packers: list[str], tolerance: float) -> tuple[str, Product]:
    """The first product that suits an fp32 layer on a CPU, and its name."""
    for name in packers:
        if product := PACKERS[name](weight, bias, tolerance):
            return name, product
    return "torch", partial(nn.functional.linear, weight=weight, bias=bias)


def pack_linears(model: nn.Module, matmul: str, tolerance: float = FP32_ROUNDING) -> dict[str, int]:
    """Give each linear layer its product, and count the layers by product."""
    packers = packers_for(matmul)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
    return require_used(matmul, Counter(_pack_layer(layer, packers, tolerance) for layer in layers))


def require_used(matmul: str, used: dict[str, int]) -> dict[str, int]:
    if matmul != "auto" and matmul not in used:
        raise SpecloopError(f"target.matmul={matmul} suits no layer of this model on this machine; use auto")
    return dict(used)


def _pack_layer(module: nn.Linear | Conv1D, packers: list[str], tolerance: float) -> str:
    weight = module.weight.detach()
    # Subclasses, quantised layers and patched layers have arithmetic of their own.
    stock = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
    if not (packers and stock and weight.device.type == "cpu" and weight.dtype == torch.float32):
        return "torch"
    weight = (weight.T if isinstance(module, Conv1D) else weight).contiguous()
    name, product = pack(weight, None if module.bias is None else module.bias.detach(), packers, tolerance)
    if name != "torch":
        vars(module)["forward"] = product
    return name
