"""Operators that take other arguments on CUDA than on a CPU. Each entry checks a call, and returns what computes it."""

import torch

from .state import replace_each


def _histc(gpu, op, values, *args, **kwargs):
    """CUDA's alone counts integers."""
    if values.is_floating_point():
        return op
    return lambda values, *args, **kwargs: op(values.double(), *args, **kwargs).to(values.dtype)


def _grouped_mm(gpu, op, first, *args, **kwargs):
    if gpu.capability[0] not in (9, 10) or first.dtype != torch.bfloat16:
        gpu.wait("grouped_mm without its kernel, which reads the offsets")
    return op


def _scaled_mm(gpu, op, *args, **kwargs):
    """On meta tensors, torch checks the types, the layouts and the sizes as it does for CUDA."""
    if gpu.capability < (8, 9):
        raise RuntimeError("torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9")
    meta_args, meta_kwargs = replace_each(torch.Tensor, _meta_twin, (args, kwargs))
    dtype = op(*meta_args, **meta_kwargs).dtype
    names = [argument.name for argument in op._schema.arguments]

    def multiply(*args, **kwargs):
        given = dict(zip(names, args, strict=False)) | kwargs
        first, second, bias = given["self"], given["mat2"], given.get("bias")
        first_scales = _one_scale(given["scale_a"], (len(first), 1))
        second_scales = _one_scale(given["scale_b"], (1, second.shape[1]))
        product = first.float() @ second.float() * first_scales * second_scales
        return (product if bias is None else product + bias).to(dtype)

    return multiply


def _meta_twin(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _one_scale(scales, by_row):
    (scales,) = scales if isinstance(scales, list) else [scales]
    if scales.numel() != 1 and scales.shape != by_row:
        raise NotImplementedError("the simulated device scales FP8 by tensor or by row, and not by block")
    return scales


CUDA_ONLY = {"histc": _histc, "_grouped_mm": _grouped_mm, "_scaled_mm": _scaled_mm, "_scaled_mm_v2": _scaled_mm}
