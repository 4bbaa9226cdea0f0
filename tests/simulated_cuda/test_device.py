"""What torch offers on CUDA works on the simulated device, and the device goes without a trace."""

import copy
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.checkpoint import checkpoint

from specloop import Engine
from specloop_kernels import runtime, tree_mask
from specloop_kernels.attention import tree
from specloop_kernels.attention.plan import hardware
from tests.models import reference, tiny_target
from tests.simulated_cuda import simulated_cuda

CUDA = torch.device("cuda", 0)


def test_tensors_lie_where_torch_puts_them(simulated_gpu):
    x = torch.ones(2, 2, device="cuda")
    with torch.device("cuda"):
        by_default = nn.Linear(2, 2).weight
    made = x[0], x.T @ x, x.new_zeros(1), 2**x, torch.ones(1).to(x), torch.as_tensor([1], device=0), copy.deepcopy(x)
    assert {tensor.device for tensor in (*made, by_default, torch.ones(1).type_as(x))} == {CUDA}
    assert all(tensor.is_cpu for tensor in (torch.ones(1), x.cpu(), torch.zeros_like(x, device="cpu")))
    assert x.to("cuda") is x and x.cuda() is x
    pinned = torch.ones(2).pin_memory()
    assert pinned.is_pinned() and pinned[1:].is_pinned() and not pinned.clone().is_pinned()


def test_meta_tensors_take_no_memory(simulated_gpu):
    with torch.device("meta"):
        layer = nn.Linear(4, 4)
    x = torch.ones(4, device="cuda").to("meta")
    assert layer(x).is_meta and torch.cuda.memory_allocated() == 0
    assert layer.to_empty(device="cuda").weight.is_cuda and torch.cuda.memory_allocated() == 80


def test_a_module_moves_to_the_device_and_back(simulated_gpu):
    layer = nn.Linear(16, 16, bias=False)
    weights = layer.weight.tolist()
    assert layer.cuda().weight.is_cuda and torch.cuda.memory_allocated() == 1024
    assert layer.to("cpu").weight.is_cpu and layer.weight.tolist() == weights
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 1024)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 0 and torch.cuda.mem_get_info() == (2**31, 2**31)


def test_files_keep_or_take_a_device(simulated_gpu, tmp_path):
    x = torch.arange(3, device="cuda")
    torch.save(x, tmp_path / "x.pt")
    save_file({"x": x}, tmp_path / "x.safetensors")
    loaded = [torch.load(tmp_path / "x.pt"), torch.load(tmp_path / "x.pt", map_location="cpu")]
    loaded += [load_file(tmp_path / "x.safetensors", device)["x"] for device in ("cuda", "cpu")]
    assert [(each.is_cuda, each.tolist()) for each in loaded] == [(True, [0, 1, 2]), (False, [0, 1, 2])] * 2


def test_training_equals_the_cpus_and_never_waits(simulated_gpu):
    def trained(device):
        torch.manual_seed(0)
        layer, x = nn.Linear(4, 4).to(device), torch.randn(3, 4).to(device)
        optimizer, counts = torch.optim.AdamW(layer.parameters(), fused=True), simulated_gpu.reset_counts()
        with torch.autocast(device, torch.bfloat16):
            output = checkpoint(lambda x: layer(x) * torch.arange(4, device=x.device), x, use_reentrant=False)
        output[:, 1:].sum().backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
        optimizer.step()
        assert output.dtype == torch.bfloat16 and layer.weight.grad.device.type == device and not counts.waits
        return layer.weight.tolist()

    assert trained("cuda") == trained("cpu")


def test_a_function_that_a_trace_takes_whole_sees_the_device(simulated_gpu):
    def device_of(x):
        return handle_torch_function(device_of, (x,), x) if has_torch_function((x,)) else x.device

    assert device_of(torch.ones(1, device="cuda")) == CUDA


def test_threads_see_the_device_and_have_their_own_stream(simulated_gpu):
    def work():
        return torch.ones(1, device="cuda").device, torch.cuda.current_stream()

    with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (CUDA, torch.cuda.default_stream())


def test_fp8_matmuls():
    def multiply(width=32, column_major=True):
        first, second = (torch.randn(size, width, device="cuda").to(torch.float8_e4m3fn) for size in (3, 16))
        by_row, by_column = torch.rand(3, 1, device="cuda"), torch.rand(1, 16, device="cuda")
        expected = ((first.double() * by_row) @ (second.double().T * by_column)).bfloat16()
        second, rows = second.T if column_major else second.T.contiguous(), functional.ScalingType.RowWise
        torch.testing.assert_close(
            torch._scaled_mm(first, second, by_row, by_column, out_dtype=expected.dtype), expected
        )
        torch.testing.assert_close(functional.scaled_mm(first, second, by_row, rows, by_column, rows), expected)

    with simulated_cuda(capability=(8, 9)):
        multiply()
        with pytest.raises(RuntimeError, match="divisible by 16"):
            multiply(width=24)
        with pytest.raises(RuntimeError, match="col_major"):
            multiply(column_major=False)
    with simulated_cuda(capability=(8, 0)), pytest.raises(RuntimeError, match="compute capability"):
        multiply()


def test_a_second_device_knows_nothing_of_the_first():
    pytest.importorskip("triton")

    def visible_state():
        patched = torch.cuda, torch.Tensor, torch.autocast, torch.serialization, threading.Thread, runtime.JITFunction
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        op = tree.pooled_tree_attention.__code__, tree_mask.__kwdefaults__
        return [dict(vars(each)) for each in patched], modes, op, runtime.compile_seconds, torch.Generator

    def decode(capability):
        with simulated_cuda(capability=capability) as gpu:
            (output,) = Engine(tiny_target(device="cuda")).generate([[1, 2]], max_new_tokens=3)
            assert output.token_ids == reference(tiny_target().model, [1, 2], 3)
            return hardware(CUDA).generation, gpu.counts.variants

    generation, variants = decode((9, 0))
    before = visible_state()
    assert generation == 9 and variants > 0 and decode((8, 9)) == (8, variants)
    assert visible_state() == before and before[1] == (0, 0)
    assert not hardware.cache_info().currsize and "simulated" not in repr(torch.cuda.is_available)


def test_bad_settings_and_a_second_switch_are_refused(simulated_gpu):
    for settings, message in [({}, "already on"), (dict(capability=(1, 0)), "choose from"), (dict(kernels=0), "twins")]:
        with pytest.raises((RuntimeError, ValueError), match=message), simulated_cuda(**settings):
            pass
    assert torch.ones(1, device="cuda").is_cuda


@pytest.mark.slow
def test_a_module_runs_as_a_command(tmp_path):
    (tmp_path / "card.py").write_text("import sys, torch\nprint(torch.cuda.mem_get_info()[1], *sys.argv[1:])")
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.simulated_cuda", "--memory", "2", "--capability", "8.9", "card", "--flag"]
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, root, root / "kernels")))}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True, timeout=300)
    assert done.stdout == f"{2**31} --flag\n" and "simulated RTX 4090: 0 captures" in done.stderr
