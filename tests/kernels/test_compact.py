import pytest
import torch

from specloop_kernels import native
from specloop_kernels.attention.compact import compact_pool
from specloop_kernels.backend import HAS_TRITON
from tests.kernels import oracles
from tests.kernels.inputs import each_dtype, ints

needs_native = pytest.mark.skipif(not native.available(), reason="no C compiler")
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


@pytest.fixture(
    params=["torch", pytest.param("triton", marks=needs_triton), pytest.param("native", marks=needs_native)]
)
def backend(request, device):
    if request.param == "native" and device.type != "cpu":
        pytest.skip("the C kernel is for the CPU")
    return request.param


def assert_matches_oracle(backend, buffer, view, offsets, starts, paths, nodes):
    """Compacts `view(buffer)`, and compares the whole buffer so that stray writes show."""
    expected = buffer.clone()
    view(expected).copy_(oracles.compacted(view(buffer), offsets, starts, paths))
    args = (offsets, starts, [oracles.padded(path, nodes) for path in paths], [len(path) for path in paths])
    compact_pool(view(buffer), *(ints(arg).to(buffer.device) for arg in args), backend=backend)
    assert torch.equal(buffer, expected)


@each_dtype
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "view",
    [lambda buffer: buffer, lambda buffer: buffer[1:, 1:, :, 1:6], lambda buffer: buffer.transpose(0, 1)],
    ids=["whole", "sliced", "permuted"],
)
def test_matches_oracle(backend, device, dtype, view):
    buffer = torch.randn(2, 3, 60, 7).to(device, dtype)
    paths = [[0, 2, 3, 4, 7], [0, 1, 2], [], [0], [0, 2]]  # overlapping, a chain, idle, the root, at the very end
    assert_matches_oracle(backend, buffer, view, [0, 12, 24, 36, 48], [3, 0, 10**9, 11, 9], paths, 8)


def test_longest_overlapping_path(backend, device):
    buffer = torch.randn(3, 4, 260, 160, device=device)
    assert_matches_oracle(backend, buffer, lambda buffer: buffer, [0], [4], [[0, *range(2, 256)]], 256)


@each_dtype
@pytest.mark.usefixtures("small_blocks")
def test_a_ragged_pool(backend, device, dtype):
    buffer = torch.randn(2, 3, 30, 8).to(device, dtype)
    # An idle request's offset is stale, and the one at entry 0 overwrites its root.
    offsets, starts = [19, 10**9, 0, 6, 0], [3, 5, 0, 9, 0]
    paths = [[0, 2, 3, 4, 7], [], [1, 5], [0, 3], []]
    assert_matches_oracle(backend, buffer, lambda buffer: buffer[:, 1:, :, :7], offsets, starts, paths, 8)


@needs_native
@pytest.mark.parametrize(
    ("offset", "start", "path", "count"),
    [(6, 0, [0, 4], 2), (-1, 3, [0, 2], 2), (4, -1, [0, 2], 2), (4, 0, [0, -1], 2), (4, 0, [0, 2], 3)],
    ids=["past the end", "offset", "start", "node", "count"],
)
def test_the_c_kernel_checks_every_path_before_it_moves_any(offset, start, path, count):
    pool = torch.randn(1, 1, 10, 4)
    before = pool.clone()
    with pytest.raises(IndexError, match="path of request 1"):
        compact_pool(pool, *map(ints, ([0, offset], [0, start], [[0, 2], path], [2, count])), backend="native")
    assert torch.equal(pool, before)
