"""Which matmul serves a model's linear layers.

Speculation pays only if a few tokens cost little more than one, and on a CPU `F.linear` is not tuned for that. So the
native kernel comes first. Without it, two private torch ops serve, each of which keeps a second copy of the weights.
Every one is checked against `F.linear` before use, and their order follows `experiments/matmul.py`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specloop.compat.torch import onednn_linear, without_subclass_functions
from specloop.core.memory import free_memory
from specloop.errors import SpecloopError, require_choice
from specloop.target.derived import Derived
from specloop.target.fp8 import Fp8Matmul, fp8_recipe
from specloop.target.packed import NativeMatmul, PackedWeight, block_type, is_plain_linear
from specloop.target.quantization import is_quantized_tensor
from specloop_kernels import native
from specloop_kernels.native.panels import TYPES, Panels

Matmul = Callable[[Any], Tensor]  # of a tensor, or for an `Fp8Matmul` of its codes and scales

FP32_ROUNDING = 2**-24
_TYPICAL_ROWS = 8
_MERGED_SHARE = 1 / 2  # of a GPU's free memory: the most that a model may take, if parts of it are to be copied


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    transposed: bool  # as a Conv1D's weight is

    @property
    def matrix(self) -> Tensor:
        """[outputs, inputs]"""
        return self.weight.detach().T if self.transposed else self.weight.detach()

    @property
    def kind(self) -> object:
        """Only layers of one kind can be merged."""
        return type(self.weight) is PackedWeight, is_quantized_tensor(self.weight), fp8_recipe(self.weight)


@dataclass(frozen=True)
class TorchMatmul:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.flatten(0, -2), self.weight, self.bias).unflatten(0, x.shape[:-1])


def _native(weight: Tensor, bias: Tensor | None, tolerance: float = FP32_ROUNDING) -> Matmul:
    return NativeMatmul([(Panels(weight), bias)])


def _fbgemm(weight: Tensor, bias: Tensor | None, tolerance: float = FP32_ROUNDING) -> Matmul | None:
    """fp32 arithmetic over weights held in 16 bits: half the bytes to read. None if that would change the weights.

    A bf16 checkpoint fits, but for the last bits of weights under 2^-17. It is accepted when what each row loses is
    at most `tolerance` of its size: for a target, the rounding of one fp32 operation.
    """
    for rows in weight.split(256):
        if not ((rows.half().float() - rows).norm(dim=1) <= rows.norm(dim=1) * tolerance).all():
            return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply, width = torch.ops.quantized.linear_dynamic_fp16.op, len(weight)

    def matmul(x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], width)
        # Asking `packed` for a __torch_function__ is slow: a fifth of a small matmul's time.
        with without_subclass_functions():
            return multiply(x, packed)

    return matmul


def _onednn(weight: Tensor, bias: Tensor | None, tolerance: float = FP32_ROUNDING) -> Matmul:
    multiply, width = onednn_linear(weight, bias, _TYPICAL_ROWS), len(weight)
    return lambda x: multiply(x) if x.numel() else x.new_empty(*x.shape[:-1], width)


PACKERS: dict[str, Callable[..., Matmul | None]] = {"native": _native, "fbgemm": _fbgemm, "onednn": _onednn}


@cache
def works_here(name: str) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(size, generator=generator).float() for size in [(70, 40), (70,), (1, 15, 40)])
    try:
        for dtype in TYPES if name == "native" else [torch.float16]:
            rounded = weight.to(dtype).float()
            matmul = PACKERS[name](rounded, bias)
            if matmul is None or not torch.allclose(matmul(x), nn.functional.linear(x, rounded, bias), atol=1e-4):
                return False
    except (AttributeError, RuntimeError):  # this build of torch lacks the op, or this CPU the instructions
        return False
    return True


@dataclass
class Matmuls:
    """Makes the matmuls of one model, and counts its layers by the one that serves them.

    names    those to try for each layer, before `F.linear`.
    merges   whether layers that read the same input become one matmul, which on a GPU copies their weights.
    owns     whether the model's own weights may then become views of that copy.
    derived  records the copies of weights that these matmuls, and the passes lowered with them, hold.
    """

    names: list[str]
    merges: bool = True
    owns: bool = False
    tolerance: float = FP32_ROUNDING
    derived: Derived = field(default_factory=partial(Derived, updatable=False))
    _served: dict[int, str] = field(default_factory=dict)  # by the id of a weight

    @classmethod
    def choose(cls, setting: str, device: torch.device, dtype: torch.dtype) -> Self:
        require_choice("target.matmul", setting, ["auto", *PACKERS, "torch"])
        if setting == "native" and device.type == "cpu" and (failure := native_failure()):
            raise SpecloopError(f"target.matmul=native needs the native kernels, but {failure}")
        suited = [name for name in PACKERS if dtype in (TYPES if name == "native" else [torch.float32])]
        names = [name for name in suited if device.type == "cpu" and setting in ("auto", name) and works_here(name)]
        return cls(["native"] if "native" in names else names)

    @property
    def native(self) -> bool:
        """If so, the model's weights must have been through `pack_weights`."""
        return self.names == ["native"]

    def of(self, layers: Sequence[Linear]) -> Matmul | None:
        """One matmul for these layers of one kind, side by side. None leaves them as they are."""
        if self.native:
            packed = [(weight.panels, bias) for weight, bias, _ in layers if isinstance(weight, PackedWeight)]
            if not packed:
                return None
            native_matmul = NativeMatmul(packed)
            self.derived.add(native_matmul.update)
            return native_matmul
        with torch.inference_mode(False), torch.no_grad():
            biases = [layer.bias for layer in layers if layer.bias is not None]
            bias = self.derived.compute(torch.cat, biases) if biases else None
            if (recipe := fp8_recipe(layers[0].weight)) and not any(layer.transposed for layer in layers):
                return Fp8Matmul.merging([layer.weight for layer in layers], bias, recipe, owns=self.owns)
            if is_quantized_tensor(layers[0].weight):
                return None
            weight = layers[0].matrix if len(layers) == 1 else self.derived.compute(_merged, layers)
            if self.owns and len(layers) > 1:
                for layer, rows in zip(layers, weight.split([len(each.matrix) for each in layers]), strict=True):
                    layer.weight.data = rows.T if layer.transposed else rows
        for name in self.names:
            if matmul := PACKERS[name](weight.contiguous(), bias, self.tolerance):
                self.derived.give_up()  # torch's packed weights cannot be written to
                self._served |= {id(layer.weight): name for layer in layers}
                return matmul
        return TorchMatmul(weight, bias)

    def serve_modules(self, modules: Iterable[nn.Module]) -> None:
        """For modules that run as they are. Natively packed weights need nothing more."""
        for layer in nn.ModuleList(modules if self.names and not self.native else []).modules():
            if is_plain_linear(layer) and (weight := layer.get_parameter("weight")).dtype == torch.float32:
                vars(layer)["forward"] = self.of([Linear(weight, cast(Tensor, layer.bias), isinstance(layer, Conv1D))])

    def count(self, model: nn.Module) -> dict[str, int]:
        weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
        return dict(Counter(map(self._name_of, weights)))

    def _name_of(self, weight: Tensor) -> str:
        if isinstance(weight, PackedWeight):
            return block_type(weight) or "native"
        return "fp8" if weight.is_cuda and fp8_recipe(weight) else self._served.get(id(weight), "torch")


def _merged(layers: Sequence[Linear]) -> Tensor:
    return torch.cat([layer.matrix for layer in layers])


def native_failure() -> str | None:
    """Why the native kernels cannot serve."""
    return native.failure() or (None if works_here("native") else "their matmul gives wrong values on this machine")


def require_integer_kernels(
    what: str, device: torch.device, dtype: torch.dtype, *, matmul: str = "auto", compile: bool = False
) -> None:
    """Integer blocks run on the native kernels alone. `what` names the setting or the file that asks for them."""
    if device.type != "cpu":
        raise SpecloopError(f"{what} runs on a CPU alone; set device=cpu, or on a GPU use quantization=fp8")
    if dtype != torch.float32:
        raise SpecloopError(f"{what} keeps activations in float32, so dtype cannot be {dtype}; use auto")
    if compile:
        raise SpecloopError(f"{what} runs on the native kernels, which target.compile does not use; unset it")
    if matmul not in ("auto", "native"):
        raise SpecloopError(f"{what} runs on the native kernels, so target.matmul cannot be {matmul!r}; use auto")
    if failure := native_failure():
        raise SpecloopError(f"{what} needs the native kernels, but {failure}")


def has_room_to_merge(model: nn.Module, device: torch.device) -> bool:
    return sum(weight.nbytes for weight in model.parameters()) <= _MERGED_SHARE * free_memory(device)
