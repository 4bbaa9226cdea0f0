"""Switches the simulated device on, and off again without a trace."""

import gc
import importlib
import inspect
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import _lru_cache_wrapper
from unittest import mock

import torch
from torch.utils._python_dispatch import _pop_mode, _push_mode

from specloop_kernels.backend import HAS_TRITON

from .api import install_api
from .device import Gpu
from .functions import Functions
from .launches import install_launches
from .operators import Operators
from .state import during
from .twins import install_twins

# As they are imported, these look at the machine or subclass what is patched here.
_IMPORTED_FIRST = ("torch._dynamo", "transformers.modeling_utils", "transformers.generation.utils")
_running = threading.Lock()

_MEMORY = 2**31  # transformers keeps 1.2 GiB back when it loads a model onto a GPU


@contextmanager
def simulated_cuda(memory=_MEMORY, capability=(9, 0), kernels="twins"):
    """Yields the `Gpu`.

    memory      the device's, in bytes.
    capability  one of `device.CARDS`.
    kernels     "twins" takes each op's values from its torch twin. "interpreted" runs the Triton kernels themselves,
                with the GPU's block sizes, and is far slower.
    """
    if kernels not in ("twins", "interpreted"):
        raise ValueError(f"kernels must be 'twins' or 'interpreted', got {kernels!r}")
    gpu = Gpu(memory, tuple(capability))
    if not _running.acquire(blocking=False):
        raise RuntimeError("the simulated device is already on")
    with ExitStack() as stack:
        stack.callback(_running.release)
        for name in _IMPORTED_FIRST:
            importlib.import_module(name)
        _forget_devices()
        stack.callback(_forget_devices)
        stack.callback(setattr, gpu, "is_on", False)  # for the threads that outlive it
        gc.freeze()  # each capture collects garbage, which would take 0.3 s over all that the tests have imported
        stack.callback(gc.unfreeze)
        install_api(gpu, stack)
        if HAS_TRITON:
            install_launches(gpu, stack)
        if HAS_TRITON and kernels == "twins":
            install_twins(gpu, stack)
        _follow_threads_and_autograd(gpu, stack)
        stack.enter_context(_modes(gpu))
        yield gpu


@contextmanager
def _modes(gpu):
    _push_mode(Operators(gpu))  # `with` would also set flags that all threads share
    try:
        with Functions(gpu), during(stream=None, capture=None):
            yield
    finally:
        _pop_mode()


def _follow_threads_and_autograd(gpu, stack):
    """Modes belong to one thread, and `Functions` is off within the calls that it handles, such as `backward`."""
    run_thread, run_backward = threading.Thread._bootstrap_inner, torch.autograd._engine_run_backward

    def run_thread_on_device(thread):
        with _modes(gpu):
            run_thread(thread)

    def run_backward_on_device(*args, **kwargs):
        with Functions(gpu):
            return run_backward(*args, **kwargs)

    stack.enter_context(mock.patch.object(threading.Thread, "_bootstrap_inner", run_thread_on_device))
    stack.enter_context(mock.patch.object(torch.autograd, "_engine_run_backward", run_backward_on_device))


def _forget_devices():
    """Empty the caches of answers about a device: specloop's that take one, and transformers' about CUDA."""
    for name, module in list(sys.modules.items()):
        if not name.startswith("specloop") and name != "transformers.utils.import_utils":
            continue
        for key, value in list(vars(module).items()):
            if not isinstance(value, _lru_cache_wrapper):
                continue
            if "device" in inspect.signature(value).parameters or any(word in key for word in ("cuda", "gpu", "tf32")):
                value.cache_clear()
