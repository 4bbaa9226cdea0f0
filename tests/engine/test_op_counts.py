"""How many ops a GPU's step would launch, counted on a CPU with static shapes and the Triton back end."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specloop import Chain, Eagle3, Engine, Sampling, Target
from specloop_kernels import runtime
from specloop_kernels.backend import HAS_TRITON
from tests.models import tiny_model

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")

LAYERS = 32


class DeviceOps(TorchDispatchMode):
    """Counts kernels without running them. Their outputs are left as zeros, which are valid indices."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.counts = Counter()
        monkeypatch.setattr(runtime, "_run_interpreted", lambda kernel, *_, **__: self.counts.update([kernel.__name__]))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if "empty" in name:
            return result.zero_()
        if not function.is_view and name != "_unsafe_view":
            self.counts[name] += 1
        return result


@torch.no_grad()  # inference mode would show composite ops, such as `contiguous`, in place of the copies that they make
def ops_of_a_step(target, rows, **parts):
    engine = Engine(target, backend="triton", static=True, **parts)
    engine._runner._allocate(rows, 32)
    launcher = engine._runner.launcher
    launcher.resize_pools(rows * 32)
    stepper, sequences = launcher.stepper, launcher.stepper.sequences
    sequences.admit(range(rows), [[1]] * rows, limits=[32] * rows, samplings=[Sampling()] * rows, streams=range(rows))
    with pytest.MonkeyPatch.context() as patch, DeviceOps(patch) as ops:
        for _ in range(2):  # the first fills tables
            ops.counts.clear()
            stepper.step(sequences, engine.tree, range(rows))
    return ops.counts


def as_on_a_gpu(model):
    """Lowered around torch's own matmuls, which there are cuBLAS's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("specloop.target.runner._is_gpu", lambda device: True)
        patch.setattr("specloop.target.matmul.works_here", lambda name: False)
        return Target(model)


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def llama(request):
    return as_on_a_gpu(tiny_model(dtype=request.param, num_hidden_layers=LAYERS))


@pytest.mark.parametrize("rows", [1, 4])
def test_a_step_launches_few_ops(llama, rows):
    plain = ops_of_a_step(llama, rows)
    drafted = ops_of_a_step(llama, rows, drafter=Eagle3(load_format="dummy", vocab_size=8), tree=Chain(depth=4))
    assert 8 * LAYERS < plain.total() <= 14 * LAYERS, plain
    assert plain.total() < drafted.total() <= plain.total() + 200, drafted - plain
