import pytest
import torch

from specloop_kernels import compact_kv
from tests.kernels import oracles
from tests.kernels.inputs import each_dtype, ints


def assert_matches_oracle(backend, buffer, view, starts, paths, nodes):
    """Compacts `view(buffer)`, and compares the whole buffer so that stray writes show."""
    expected = buffer.clone()
    view(expected).copy_(oracles.compacted(view(buffer), starts, paths))
    args = (starts, [oracles.padded(path, nodes) for path in paths], [len(path) for path in paths])
    compact_kv(view(buffer), *(ints(arg).to(buffer.device) for arg in args), backend=backend)
    assert torch.equal(buffer, expected)


@each_dtype
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "view",
    [lambda buffer: buffer, lambda buffer: buffer[1:, :, 1:, :, 1:6], lambda buffer: buffer.transpose(0, 2)],
    ids=["whole", "sliced", "permuted"],
)
def test_matches_oracle(backend, device, dtype, view):
    buffer = torch.randn(2, 5, 3, 12, 7).to(device, dtype)
    paths = [[0, 2, 3, 4, 7], [0, 1, 2], [], [0], [0, 2]]  # overlapping, a chain, idle, the root, at the very end
    assert_matches_oracle(backend, buffer, view, [3, 0, 10**9, 11, 9], paths, 8)


def test_longest_overlapping_path(backend, device):
    buffer = torch.randn(3, 1, 4, 260, 160, device=device)
    assert_matches_oracle(backend, buffer, lambda buffer: buffer, [4], [[0, *range(2, 256)]], 256)
