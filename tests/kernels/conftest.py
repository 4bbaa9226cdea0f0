from functools import partial

import pytest
import torch

import specloop_kernels
from specloop_kernels import runtime
from specloop_kernels.backend import HAS_TRITON


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param)


@pytest.fixture(scope="session", params=["torch", "triton"])
def backend(request):
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    return request.param


class Ops:
    """The package's ops on one back end and device. Tests pass CPU tensors and get CPU tensors."""

    def __init__(self, backend, device):
        self.backend, self.device = backend, device

    def __getattr__(self, name):
        if name not in specloop_kernels.__all__:
            raise AttributeError(name)
        return partial(self._call, getattr(specloop_kernels, name))

    def _call(self, op, *args, **kwargs):
        kwargs = {key: _move(value, self.device) for key, value in kwargs.items()}
        return _move(op(*_move(args, self.device), **kwargs, backend=self.backend), torch.device("cpu"))


def _move(value, device):
    if isinstance(value, specloop_kernels.SamplingParams):
        return value._make(_move(field, device) for field in value)
    if isinstance(value, tuple):
        return tuple(_move(item, device) for item in value)
    if not isinstance(value, torch.Tensor) or value.device.type == device.type:
        return value
    # `.to` would make a view contiguous, and strides are under test.
    whole = value.new_empty(0).set_(value.untyped_storage())
    return whole.to(device).as_strided(value.shape, value.stride(), value.storage_offset())


@pytest.fixture(scope="session")
def ops(backend, device):
    return Ops(backend, device)


@pytest.fixture
def small_blocks(monkeypatch):
    """Split small inputs over many interpreted programs, so that the merges run."""
    monkeypatch.setattr(runtime, "INTERPRETER_BLOCK", 16)


@pytest.fixture(autouse=True)
def _sanitized():
    """Every interpreted launch of these tests is also checked for memory faults."""
    if not HAS_TRITON:
        yield
        return
    from tests.kernels.sanitizer import sanitized

    with sanitized():
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
