"""What each thread is in the middle of, and how the simulator steps outside its own simulation."""

import threading
from contextlib import contextmanager

import torch

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


class DeviceFault(BaseException):
    """A mistake that a real GPU would not report. It is no Exception, so that no fallback hides it."""


class _Thread(threading.local):
    to_device = None  # where the running call was told to put its result: True, False, or None if it was not told
    has_device_inputs = False  # whether the running call has. The tensors that it makes for itself then go there too.
    non_blocking = False
    stream = None  # None is the default stream
    capture = None  # the graph that is being captured
    skipped_launches = None  # a list, while an op's torch twin is to stand in for its kernels


thread = _Thread()


@contextmanager
def during(**values):
    """Set these attributes of `thread` for a while."""
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


@contextmanager
def plain_cpu():
    """Every tensor is the CPU tensor that it really is, and nothing is checked, counted or recorded."""
    with (
        torch._C.DisableTorchFunction(),
        torch.inference_mode(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
    ):
        yield


def is_cuda(device):
    if device is None:
        return False
    return isinstance(device, int) or str(device).startswith("cuda")


def tensors_in(nested):
    """pytree's functions would take most of an op's time."""
    if isinstance(nested, torch.Tensor):
        return [nested]
    if isinstance(nested, dict):
        nested = nested.values()
    elif not isinstance(nested, tuple | list):
        return []
    found = []
    for item in nested:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list, dict)):
            found += tensors_in(item)
    return found


def replace_each(kind, replace, nested):
    """A copy of nested tuples, lists and dicts, with `replace(item)` for each item of this kind."""
    if isinstance(nested, kind):
        return replace(nested)
    if isinstance(nested, dict):
        return {key: replace_each(kind, replace, value) for key, value in nested.items()}
    if isinstance(nested, (tuple, list)):
        items = [replace_each(kind, replace, item) for item in nested]
        return nested._make(items) if hasattr(nested, "_make") else type(nested)(items)
    return nested
