"""Triton launches. Triton's own binder checks the arguments and keys the variants, and nothing is compiled."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

from specloop_kernels import runtime

from .graphs import fill
from .memory import is_pinned, on_device
from .state import plain_cpu, tensors_in, thread

_DEVICE = "simulated"  # Triton keeps variants by device, so a real GPU's stay apart
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


def install_launches(gpu, stack):
    from triton import JITFunction
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    bind, launched = JITFunction.run, set()
    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)
    simulated_driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: _DEVICE, get_current_stream=lambda device: 0
    )

    def count_variant(kernel, key, signature, device, *_):
        gpu.counts.variants += 1
        gpu.counts.variants_by_kernel[kernel.__name__] += 1
        kernel.device_caches[device][0][key] = key
        return key

    def run(kernel, *args, grid, warmup, **constants):
        launched.add(kernel)
        with plain_cpu():
            bind(kernel, *args, grid=grid, warmup=True, **constants)
        if not warmup:
            _launch(gpu, kernel, grid, args, constants)

    def forget_variants():
        for kernel in launched:
            kernel.device_caches.pop(_DEVICE, None)

    stack.callback(forget_variants)
    stack.enter_context(mock.patch.object(driver, "_active", simulated_driver))
    stack.enter_context(mock.patch.multiple(JITFunction, run=run, _do_compile=count_variant))
    stack.enter_context(mock.patch.object(runtime, "compile_seconds", runtime.compile_seconds))


def _launch(gpu, kernel, grid, args, constants):
    if not all(on_device(tensor) or is_pinned(tensor) for tensor in tensors_in((args, constants))):
        raise ValueError(f"Pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
    if not callable(grid) and any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=False)):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument: {kernel.__name__} has the grid {grid}")
    if thread.capture is None:
        gpu.counts.launches += 1
    if gpu.tape is not None:
        gpu.tape.add(kernel.__name__, (grid, *args), constants)
    if thread.skipped_launches is None:
        run_as_kernel(gpu, partial(_interpret, kernel, grid), args, constants)
    else:
        thread.skipped_launches.append(kernel)


def _interpret(kernel, grid, /, *args, **constants):
    if "UPCAST" in constants:  # the interpreter's 16-bit matmuls are wrong
        constants["UPCAST"] = args[0].itemsize == 2
    runtime._run_interpreted(kernel, grid, *args, **constants)


def run_as_kernel(gpu, function, args, kwargs, results=()):
    """Run or capture a function as one piece of the device's work. What it returns is copied into `results`."""
    if thread.capture is not None:
        thread.capture.add(function, args, kwargs, results)
        return
    gpu.enqueue(tensors_in((args, kwargs)), tensors_in(results))
    with plain_cpu():
        fill(results, function(*args, **kwargs))
