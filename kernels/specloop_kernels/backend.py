"""Choosing which of an op's implementations runs."""

from importlib.util import find_spec
from typing import Literal

import torch

from . import native

Backend = Literal["triton", "native", "torch"]
BACKENDS = ("auto", "triton", "native", "torch")
HAS_TRITON = find_spec("triton") is not None
_CPU = torch.device("cpu")


def resolve_backend(backend: str, device: torch.device | str) -> Backend:
    """The back end that a `backend=` argument selects on this device: "triton", "native" or "torch".

    triton  the Triton kernels. On a CPU they run in Triton's interpreter.
    native  the CPU's C kernels. An op that has no C kernel runs its torch twin.
    torch   the torch twins alone.
    auto    triton on a GPU, and native on a CPU. It is torch where Triton or a C compiler is missing.
    """
    if backend == "native" and device == _CPU and native.available():  # every op of a step: `device.type` is slow
        return "native"
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: choose one of {', '.join(BACKENDS)}")
    if backend == "torch":
        return "torch"
    kind = torch.device(device).type
    if backend == "auto":
        if kind == "cuda" and HAS_TRITON:
            return "triton"
        return "native" if kind == "cpu" and native.available() else "torch"
    if backend == "native":
        if kind != "cpu":
            raise ValueError(f"backend 'native' runs on cpu tensors, not on {kind}: use 'auto'")
        if not native.available():
            raise RuntimeError(f"backend 'native' needs the C kernels, but {native.failure()}: use 'torch' or 'auto'")
        return "native"
    if not HAS_TRITON:
        raise ImportError("backend 'triton' needs the triton package, which is not installed: use 'torch' or 'auto'")
    if kind not in ("cuda", "cpu"):
        raise ValueError(f"backend 'triton' runs on cuda and cpu tensors, not on {kind}: use 'torch' or 'auto'")
    return "triton"


def state_backend(backend: str, state: torch.Tensor) -> Backend:
    """`resolve_backend` for a recurrent state. The kernels keep one in fp32, so float64 runs in torch."""
    resolved = resolve_backend(backend, state.device)
    return resolved if state.dtype == torch.float32 else "torch"
