"""A fault of each kind that the simulated device claims to catch, each beside the sound code that it must let pass."""

from __future__ import annotations

import threading

import pytest
import torch

from specloop_kernels import runtime, tree_mask
from specloop_kernels.backend import HAS_TRITON
from specloop_kernels.runtime import tl
from tests.host_reads import no_synchronisation
from tests.simulated_cuda import DeviceFault, taping

pytestmark = pytest.mark.simulated_gpu(memory=2**20)
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


@pytest.fixture(params=[torch.enable_grad, torch.inference_mode])
def any_mode(request):
    """In inference mode, composite operators reach the simulator whole."""
    with request.param():
        yield


def ramp():
    return torch.arange(4.0, device="cuda")


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()
    return graph, result


@runtime.jit
def _add(values, amount, COUNT: tl.constexpr):
    at = values + tl.arange(0, COUNT)
    tl.store(at, tl.load(at) + amount)


MIXES = {
    "arithmetic": lambda gpu, host: gpu + host,
    "cat": lambda gpu, host: torch.cat([gpu, host]),
    "matmul": lambda gpu, host: gpu @ host,
    "gather": lambda gpu, host: gpu.gather(0, host.long()),
    "out": lambda gpu, host: torch.add(gpu, 1, out=host),
    "into a host scalar": lambda gpu, host: host[0].add_(gpu[0]),
    "an index on the device": lambda gpu, host: host[gpu.long()],
    "index_put": lambda gpu, host: gpu.index_put((gpu.long(),), host),
    "a forgotten device": lambda gpu, host: gpu * torch.ones(4, device=host.device),
}


@pytest.mark.parametrize("mix", MIXES)
def test_mixed_devices(mix, any_mode):
    MIXES[mix](ramp(), ramp())
    with pytest.raises(RuntimeError, match="same device"):
        MIXES[mix](ramp(), torch.arange(4.0))


def test_a_host_scalar_mixes():
    assert (ramp() * torch.tensor(2.0)).tolist() == [0, 2, 4, 6]


def test_numpy():
    assert ramp().cpu().numpy().sum() == 6
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        ramp().numpy()


def test_a_host_generator():
    assert torch.rand(2, device="cuda", generator=torch.Generator("cuda")).is_cuda
    with pytest.raises(RuntimeError, match="for generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())


@needs_triton
def test_a_host_pointer_given_to_triton():
    _add[(1,)](values := ramp(), 2, COUNT=4)
    assert values.tolist() == [2, 3, 4, 5]
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        _add[(1,)](torch.zeros(4), 2, COUNT=4)


@needs_triton
def test_a_launch_that_triton_or_cuda_refuses():
    with pytest.raises(RuntimeError, match="invalid argument"):
        _add[(1, 65536)](ramp(), 2, COUNT=4)
    with pytest.raises(KeyError, match="num_wraps"):
        _add[(1,)](ramp(), 2, COUNT=4, num_wraps=4)


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "print": repr,
    "cpu": lambda x: x.cpu(),
    "a blocking upload": lambda x: torch.ones(2).cuda(),
    "tensor": lambda x: x.new_tensor([1, 2]),
    "copy_": lambda x: x.copy_(torch.ones(4)),
    "setting one element": lambda x: x.__setitem__(0, 1.0),
    "nonzero": lambda x: x.nonzero(),
    "where": torch.where,
    "unique": lambda x: x.unique(),
    "equal": lambda x: x.equal(x + 1),
    "a mask": lambda x: x[x > 1],
    "a list of indices": lambda x: x[[0, 2]],
    "a device scalar as an index": lambda x: x[x.argmax()],
    "repeat_interleave": lambda x: x.repeat_interleave(torch.ones_like(x, dtype=torch.int64)),
    "a stream": lambda x: torch.cuda.current_stream().synchronize(),
}
NO_WAITS = {
    "a non-blocking upload": lambda x: torch.ones(2).pin_memory().cuda(non_blocking=True),
    "a non-blocking download": lambda x: x.to("cpu", non_blocking=True),
    "a fill by a mask": lambda x: x.__setitem__(x > 1, 0.0),
    "a fill of a slice": lambda x: x.__setitem__(slice(2), 0.0),
    "indices on the device": lambda x: x[x.long()],
    "repeats of a known size": lambda x: x.repeat_interleave(x.long(), output_size=6).repeat_interleave(2),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_under_the_sync_debug_mode_or_in_a_capture(simulated_gpu, name, any_mode):
    x, counts = ramp(), simulated_gpu.reset_counts()
    WAITS[name](x)
    assert counts.waits == 1
    with no_synchronisation(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[name](x)
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(lambda: WAITS[name](x))


@pytest.mark.parametrize("name", NO_WAITS)
def test_what_does_not_wait(name, any_mode, simulated_gpu):
    with no_synchronisation():
        NO_WAITS[name](ramp())
    assert simulated_gpu.counts.waits == 0


@pytest.mark.parametrize(("mode", "survives"), [("global", False), ("thread_local", True)])
def test_another_threads_wait_during_a_capture(mode, survives):
    x, read = ramp(), []

    def read_one():
        try:
            read.append(x[1].item())
        except RuntimeError as error:
            read.append(error)

    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            (reader := threading.Thread(target=read_one)).start()
            reader.join()
    except RuntimeError:
        assert not survives and "capturing" in str(read[0])
    else:
        assert survives and read == [1]


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.sum], ids=["tolist", "numpy", "op"])
def test_a_non_blocking_copy_that_is_read_early(read):
    stream = torch.cuda.current_stream()
    first, arrived = ramp().to("cpu", non_blocking=True), stream.record_event()
    second = ramp().to("cpu", non_blocking=True)
    with pytest.raises(DeviceFault, match="without having waited"):
        read(first)
    arrived.synchronize()
    read(first)
    with pytest.raises(DeviceFault, match="without having waited"):
        read(second)  # it was queued after the event


def test_pinned_memory_that_is_refilled_during_its_upload():
    halves = torch.zeros(2, 4, pin_memory=True)
    halves[0].to("cuda", non_blocking=True)
    halves[1] = 1
    torch.cuda.synchronize()
    halves[0].to("cuda", non_blocking=True)
    halves.numpy()[0] = 1
    with pytest.raises(DeviceFault, match="changed pinned memory"):
        torch.cuda.synchronize()


def test_a_stream_that_does_not_wait_for_another():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x, ready = ramp(), side.record_event()
        later = ramp()
    with pytest.raises(DeviceFault, match="without having waited for the stream"):
        x + 1
    torch.cuda.current_stream().wait_event(ready)
    assert (x + 1).tolist() == [1, 2, 3, 4]
    with pytest.raises(DeviceFault, match="without having waited for the stream"):
        later + 1


def test_the_time_of_an_event_that_has_not_come():
    start, end = (torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) for _ in range(2))
    ramp()
    end.record()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) >= 0


def test_a_capture_runs_nothing(any_mode):
    x, index = ramp(), torch.tensor([3, 0], device="cuda")
    graph, picked = captured(lambda: x.add_(1)[torch.empty_like(index).copy_(index)])
    assert x.tolist() == [0, 1, 2, 3] and picked.isnan().all()
    graph.replay()
    graph.replay()
    assert x.tolist() == [2, 3, 4, 5] and picked.tolist() == [5, 2]


@pytest.mark.parametrize("how", ["freed", "resized"])
def test_a_replay_over_freed_memory(how):
    held = [ramp()]
    graph, doubled = captured(lambda: 2 * held[0])
    graph.replay()
    assert doubled.tolist() == [0, 2, 4, 6]
    held.pop() if how == "freed" else held[0].resize_(1000)
    with pytest.raises(DeviceFault, match="freed memory"):
        graph.replay()


@pytest.mark.parametrize("shared", [True, False])
def test_graphs_of_one_pool_spoil_each_other(shared):
    x, pool = ramp(), torch.cuda.graph_pool_handle()
    first, _ = captured(lambda: (x + 1) * 2, pool)
    second, result = captured(lambda: x * 3, pool if shared else None)
    second.replay()
    assert result.tolist() == [0, 3, 6, 9]
    first.replay()
    assert result.isnan().all() if shared else result.tolist() == [0, 3, 6, 9]


@needs_triton
def test_host_values_are_baked_into_a_graph():
    x, number, on_host, on_device = ramp(), [1], torch.tensor(10.0), torch.tensor(100.0, device="cuda")

    def work():
        total = x + number[0] + on_host + on_device
        _add[(1,)](total, 1000 * number[0], COUNT=4)
        return total

    graph, total = captured(work)
    number[0] = 2
    on_host.mul_(2)
    on_device.mul_(2)
    graph.replay()
    assert total[0].item() == 1211 and work()[0].item() == 2222


def test_an_upload_in_a_graph_reads_pinned_memory_at_each_replay():
    pinned = torch.zeros(2, pin_memory=True)
    graph, uploaded = captured(lambda: pinned.to("cuda", non_blocking=True))
    pinned += 7
    graph.replay()
    assert uploaded.tolist() == [7, 7]
    with pytest.raises(RuntimeError, match="unless pinned"):
        captured(lambda: torch.zeros(2).to("cuda", non_blocking=True))


@needs_triton
def test_a_tape_shows_a_host_value_or_an_address_that_changes(simulated_gpu):
    def tape(x, number, amount):
        with taping(simulated_gpu) as entries:
            _add[(1,)](x * number, amount, COUNT=4)
        return entries

    x, other = ramp(), ramp()
    assert tape(x, 2, 3) == tape(x, 2, 3)
    assert tape(x, 2, 3) not in (tape(other, 2, 3), tape(x, 5, 3), tape(x, 2, 5))


def test_memory_that_was_never_written():
    assert torch.empty(3, device="cuda").isnan().all() and ramp().long().new_empty(2).tolist() == [-1, -1]


def test_out_of_memory():
    most = torch.empty(2**20 - 8, dtype=torch.uint8, device="cuda")
    for allocate in (ramp, torch.ones(4).cuda, lambda: most + 1):
        with pytest.raises(torch.OutOfMemoryError):
            allocate()
    most = None
    assert len(ramp()) == 4


def test_a_graph_keeps_the_memory_of_its_temporaries():
    graph, _ = captured(lambda: torch.ones(3 * 2**16, device="cuda").sum())
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(3 * 2**16, device="cuda")
    del graph
    assert torch.ones(3 * 2**16, device="cuda").is_cuda


@needs_triton
def test_a_new_variant_is_counted(simulated_gpu):
    """Triton specialises on constants, on integers that are 1 or a multiple of 16, and on aligned pointers."""
    x, variants = torch.zeros(8, device="cuda"), []
    for values, amount, count in [(x, 2, 4), (x, 3, 4), (x, 16, 4), (x, 1, 4), (x[1:], 2, 4), (x, 2, 8), (x, 32, 4)]:
        _add[(1,)](values, amount, COUNT=count)
        variants.append(simulated_gpu.counts.variants)
    assert variants == [1, 1, 2, 3, 4, 5, 5]


@needs_triton
def test_work_is_counted_only_outside_graphs(simulated_gpu):
    parents = torch.tensor([[-1, 0, 0, 2]], device="cuda")

    def work():
        return tree_mask(parents + 0)[0] * 2

    counts, expected = simulated_gpu.reset_counts(), work()
    assert (counts.launches, counts.ops, counts.variants) == (1, 2, 1)
    graph, result = captured(work)
    graph.replay()
    assert (counts.launches, counts.ops, counts.variants, counts.captures, counts.replays) == (1, 2, 1, 1, 1)
    assert torch.equal(result, expected)
