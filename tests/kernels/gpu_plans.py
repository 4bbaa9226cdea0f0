"""Runs kernels in the interpreter with the grids and block sizes that a GPU gets."""

from contextlib import contextmanager
from unittest import mock

from specloop_kernels import runtime
from specloop_kernels.attention import plan
from specloop_kernels.attention.plan import Hardware

H100 = Hardware(processors=132, generation=9, shared_memory=227 * 1024)


@contextmanager
def gpu_plans(gpu=H100):
    def interpret(kernel, grid, *args, **constants):
        if "UPCAST" in constants:
            constants["UPCAST"] = args[0].itemsize == 2
        runtime._run_interpreted(kernel, grid, *args, **constants)

    with (
        mock.patch.multiple(runtime, is_interpreted=lambda device: False, _run_compiled=interpret),
        mock.patch.object(plan, "hardware", lambda device: gpu),
    ):
        yield
