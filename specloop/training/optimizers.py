"""The default optimiser, and learning-rate schedules."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from specloop.compat.torch import cpu_has_bf16
from specloop.errors import require_number

# Jordan et al. (2024): five rounds of this quintic bring every singular value near 1.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ADAM_UPDATE_RMS = 0.2


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bf16()


class Muon(torch.optim.AdamW):
    """An optimiser that uses Muon for matrices and AdamW for the other weights.

    Muon's updates are scaled to AdamW's size, so one learning rate serves both.

    `torch.optim.Muon` takes matrices alone and always works in bf16, which most CPUs emulate far too slowly.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], *, lr: float = 6e-3, momentum: float = 0.9, weight_decay: float = 0.1
    ) -> None:
        require_number("train.optimizer.momentum", momentum, 0, 1, "between 0 and 1")
        parameters = list(parameters)
        matrices = {"params": [weight for weight in parameters if weight.ndim > 1], "momentum": momentum}
        others = {"params": [weight for weight in parameters if weight.ndim <= 1], "weight_decay": 0.0}
        super().__init__([matrices, others], lr=lr, betas=(0.9, 0.95), weight_decay=weight_decay)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the matrices by their orthogonalised momentum, and the other weights by AdamW."""
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.grad is not None:
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), velocity=torch.zeros_like(weight))  # AdamW's loader wants `step`
                velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                update = _orthogonalised(weight.grad.lerp(velocity, group["momentum"]))
                size = _ADAM_UPDATE_RMS * math.sqrt(max(weight.shape[-2:]))
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * size)
                weight.grad = None  # so that AdamW passes over it
        super().step()


def _orthogonalised(update: Tensor) -> Tensor:
    if update.shape[-2] > update.shape[-1]:
        return _orthogonalised(update.mT).mT
    x = update / update.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.dtype == torch.float32 and has_fast_bf16(x.device) else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


@dataclass(frozen=True, kw_only=True)
class LinearSchedule:
    """A learning-rate schedule with linear warm-up and linear decay.

    The rate rises over the first `warmup` share of the steps, and then falls to `final` times its peak.
    """

    warmup: float = 0.03
    final: float = 0.0

    def __post_init__(self) -> None:
        require_number("train.schedule.warmup", self.warmup, 0, 1, "a share of the steps, between 0 and 1")
        require_number("train.schedule.final", self.final, 0, 1, "a share of the peak rate, between 0 and 1")

    def __call__(self, step: int, steps: int) -> float:
        """The factor on the peak learning rate at `step`, of `steps` in all."""
        warm = math.ceil(self.warmup * steps)
        if step < warm:
            return (step + 1) / warm
        return self.final + (1 - self.final) * self._remaining((step - warm) / (steps - warm))

    def _remaining(self, progress: float) -> float:
        return 1 - progress


class CosineSchedule(LinearSchedule):
    """A learning-rate schedule with linear warm-up and cosine decay. Its settings are `LinearSchedule`'s."""

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
