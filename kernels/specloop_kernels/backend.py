"""Choosing which of an op's implementations runs."""

from importlib.util import find_spec
from typing import Literal

import torch

BACKENDS = ("auto", "triton", "torch", "native")
HAS_TRITON = find_spec("triton") is not None


def resolve_backend(backend: str, device: torch.device | str) -> Literal["triton", "torch"]:
    """The back end, "triton" or "torch", that a `backend=` argument means on this device.

    `auto` is Triton on CUDA, if installed, and torch otherwise. `triton` on a CPU runs Triton's interpreter.
    `native` asks for an op's C kernel, and is torch for an op that has none.
    """
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: choose one of {', '.join(BACKENDS)}")
    if backend == "torch":
        return "torch"
    kind = torch.device(device).type
    if backend == "native":
        if kind != "cpu":
            raise ValueError(f"backend 'native' runs on cpu tensors, not on {kind}: use 'auto'")
        return "torch"
    if backend == "auto":
        return "triton" if HAS_TRITON and kind == "cuda" else "torch"
    if not HAS_TRITON:
        raise ImportError("backend 'triton' needs the triton package, which is not installed: use 'torch' or 'auto'")
    if kind not in ("cuda", "cpu"):
        raise ValueError(f"backend 'triton' runs on cuda and cpu tensors, not on {kind}: use 'torch' or 'auto'")
    return "triton"
