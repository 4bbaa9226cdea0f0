"""Rows more than 2^31 elements apart. On a CPU the storage between them is never touched, so it costs no memory."""

import pytest
import torch

import specloop_kernels as kernels
from tests.kernels import oracles
from tests.kernels.inputs import floats, ints, sampling

pytestmark = pytest.mark.large

# Each stride fits int32, so only a kernel that widens before it multiplies finds the last row.
STRIDE = 2**30 + 64


def spread(values, dim, device):
    """`values`, with its three entries along `dim` a STRIDE apart."""
    strides = list(values.stride())
    strides[dim] = STRIDE
    try:
        storage = torch.empty(2 * STRIDE + values.numel(), dtype=values.dtype, device=device)
    except RuntimeError:
        pytest.skip("cannot reserve the address space")
    return storage.as_strided(values.shape, strides).copy_(values)


@pytest.mark.parametrize("dim", [0, 1], ids=["requests", "nodes"])
def test_logits(backend, device, dim):
    values = torch.randn(3, 3, 37).bfloat16()
    params = kernels.SamplingParams(*(field.to(device) for field in sampling(*[{"top_k": 4}] * 3)))
    parents = ints([[-1, 0, 1]] * 3).to(device)
    tokens = values.argmax(2).roll(1, 1).to(device)
    lengths, penalty = ints([3] * 3).to(device), floats([1.5] * 3).to(device)

    def run(logits):
        thresholds = kernels.truncation_threshold(logits, params, backend=backend)
        return (
            thresholds,
            kernels.verify_greedy(logits, tokens, parents, backend=backend),
            kernels.choose_tokens(logits, params, tokens, thresholds=thresholds, backend=backend),
            kernels.verify_traversal(
                logits, tokens, parents, params, tokens, lengths, draft_logits=logits, backend=backend
            ),
            kernels.verify_relaxed(logits, tokens, parents, params, tokens, top_k=30, delta=1, backend=backend),
            kernels.apply_penalties(logits, tokens, lengths, lengths, tokens, parents, *[penalty] * 3, backend=backend),
        )

    torch.testing.assert_close(run(spread(values, dim, device)), run(values.to(device)), rtol=0, atol=0)


@pytest.mark.parametrize("dim", range(3), ids=["layers", "heads", "entries"])
def test_pool(backend, device, dim):
    values = torch.randn(3, 3, 3, 4).half()
    pool = spread(values, dim, device)
    kernels.compact_pool(pool, *(ints(arg).to(device) for arg in ([0], [0], [[0, 2]], [2])), backend=backend)
    assert torch.equal(pool.cpu(), oracles.compacted(values, [0], [0], [[0, 2]]))
