"""A guard that fails on any read of a tensor's values by the host, as a GPU would have to wait for."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class HostRead(BaseException):
    """Not an Exception, so that nothing on the way up rewraps it."""


class _Operators(TorchDispatchMode):
    READS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "unique", "equal", "bincount")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__.strip("_2") in [name.strip("_") for name in self.READS]:
            raise HostRead(function)
        return function(*args, **(kwargs or {}))


class _Methods(TorchFunctionMode):
    """On a CPU these never reach the dispatcher as reads."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in ("tolist", "numpy", "cpu", "__array__"):
            raise HostRead(name)
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in indices):
                raise HostRead("boolean indexing")
        return function(*args, **(kwargs or {}))


@contextmanager
def no_host_reads():
    with _Methods(), _Operators():
        yield


@contextmanager
def no_synchronisation():
    """The same on a CUDA device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def guard_steps(monkeypatch, guard=no_host_reads):
    """Run every step under the guard. Returns a list that gains an entry for each."""
    from specloop.engine.step import Stepper

    steps, step = [], Stepper.step

    def guarded(self, *arguments, **options):
        with guard():
            steps.append(step(self, *arguments, **options))
        return steps[-1]

    monkeypatch.setattr(Stepper, "step", guarded)
    return steps
