"""Operators that take other arguments on CUDA than on a CPU. Each entry checks a call, and returns what computes it."""

import torch


def _histc(gpu, op, values, *args, **kwargs):
    """CUDA's alone counts integers."""
    if values.is_floating_point():
        return op
    return lambda values, *args, **kwargs: op(values.double(), *args, **kwargs).to(values.dtype)


def _grouped_mm(gpu, op, first, *args, **kwargs):
    if gpu.capability[0] not in (9, 10) or first.dtype != torch.bfloat16:
        gpu.wait("grouped_mm without its kernel, which reads the offsets")
    return op


CUDA_ONLY = {"histc": _histc, "_grouped_mm": _grouped_mm}
