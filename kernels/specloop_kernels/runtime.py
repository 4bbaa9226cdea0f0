"""Defines and launches Triton kernels: compiled for CUDA tensors, interpreted for CPU tensors, in one process.

`triton.jit` picks one of the two for good when it decorates, and Triton's own helpers are decorated by whoever imports
it first. So kernels are always decorated for compilation, and the interpreter is switched on around a single launch.

The interpreter patches `triton.language` during a launch, so no other thread may compile Triton code meanwhile.
"""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from .backend import HAS_TRITON

if HAS_TRITON:
    import triton.language as tl
    from triton import JITFunction
else:
    tl = None

# The interpreter pays for each operation, not for each element, so it wants few, large blocks.
INTERPRETER_BLOCK = 65536

# These arguments follow a call's longest text, its count of tokens, or a loop on the host. Triton would compile again,
# inside a timed round, whenever one became 1 or a multiple of 16.
_VARYING = (
    "capacity",
    "history_stride",
    "history_slices",
    "old_nodes",
    "new_nodes",
    "query_rows",
    "row_count",
    "x_token",
    "x_head",
    "other_token",
    "other_head",
    "search_pass",
    "span",
    "request_count",
    "node_count",
    "residual_token",
    "up_token",
)

_interpreter_lock = threading.Lock()

compile_seconds = 0.0  # spent so far in launches that had to compile or load a variant of their kernel


def jit(fn: Callable[..., Any]) -> Any:
    """Mark a kernel or a device function. Without Triton it stays a plain function that nothing calls."""
    return JITFunction(fn, do_not_specialize=_VARYING) if HAS_TRITON else fn


@jit
def loop_bound(value: "tl.tensor") -> "tl.tensor":
    """Wraps a run-time bound of `range`. Triton pipelines the loads of a `for` loop, and not those of a `while`."""
    return value


def constant(value: float) -> Any:
    """A module-level value that kernels may read."""
    return tl.constexpr(value) if HAS_TRITON else value


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """For a kernel's optional arguments, which it reads without strides."""
    return None if tensor is None else tensor.contiguous()


def unit_stride(tree: torch.Tensor) -> torch.Tensor:
    """[B, N] with adjacent nodes. A part of a wider tree is not copied."""
    return tree if tree.stride(1) == 1 else tree.contiguous()


def token_rows(x: torch.Tensor) -> torch.Tensor:
    """[B, n, ...] -> [B * n, C] with unit stride in C. A slice of a wider matmul's output is not copied."""
    rows = x.flatten(2).flatten(0, 1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu"


def block_size(device: torch.device, extent: int, *, gpu: int) -> int:
    """How many of `extent` elements a program takes at once. Fixed on a GPU: autotuning would break graph capture."""
    return min(next_power_of_2(max(extent, 16)), INTERPRETER_BLOCK) if is_interpreted(device) else gpu


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument."""
    if 0 not in grid:
        run = _run_interpreted if is_interpreted(args[0].device) else _run_compiled
        run(kernel, grid, *args, **constants)


def _run_compiled(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    global compile_seconds
    known, started = _variants(kernel), time.perf_counter()
    with torch.cuda.device(args[0].device):  # Triton launches on the current device, wherever the tensors are
        kernel[grid](*args, **constants)
    if _variants(kernel) > known:
        compile_seconds += time.perf_counter() - started


def _variants(kernel: Any) -> int:
    return sum(len(caches[0]) for caches in getattr(kernel, "device_caches", {}).values())


def _run_interpreted(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    with _interpreter_lock, _interpreting(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy remarks on the infinities that kernels use on purpose
        _interpreted(kernel.fn)[grid](*args, **constants)


@cache
def _interpreted(fn: Callable[..., Any]) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(fn)


@contextmanager
def _interpreting() -> Iterator[None]:
    """Interpret calls to device functions, ours and Triton's, and leave Triton as it was afterwards."""
    from triton.runtime.interpreter import _patch_lang

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is loop_bound:  # Triton 3.6's own conversion fails under NumPy 2.4
            return args[0].handle.data.item()
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    # A launch patches `triton.language` by itself. Helpers such as `tl.max` go through `triton.language.core`.
    patches = _patch_lang(tl.max.fn)
    try:
        patches.set_attr(JITFunction, "__call__", call)
        yield
    finally:
        patches.restore()
