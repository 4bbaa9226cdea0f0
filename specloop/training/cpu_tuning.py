"""Settings of the process that make training on a CPU faster."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# glibc cannot be asked for its settings. These are where its own adjustment ends once large tensors have been freed.
_USUAL_MALLOC = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 2**16}
_MOST_SCORES = 2**21  # texts × length², which bounds the attention scores that each head keeps for the backward pass


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """glibc gives large blocks back when they are freed, so every step would fault in its logits' pages again."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    try:
        yield
    finally:
        for setting, value in _USUAL_MALLOC.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


@contextmanager
def attending_by_matmuls(tokens: torch.Tensor, *, mixed: bool) -> Iterator[None]:
    """For short texts [B, T] in bf16, a CPU's flash attention takes twice as long as plain matmuls and a softmax."""
    if not mixed or tokens.device.type != "cpu" or tokens.numel() * tokens.shape[1] > _MOST_SCORES:
        yield
        return
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its name, it holds on a CPU too
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)
