from __future__ import annotations

import math

import pytest
import torch

from specloop_kernels.runtime import jit, launch, tl
from specloop_kernels.sampling import noise
from tests.kernels import oracles
from tests.kernels.inputs import floats, ints, strided

# Random123's known answers for philox4x32-10: counter, key, output.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@jit
def _philox_kernel(words, counter, stream):
    one = tl.arange(0, 1)
    group, position = tl.load(counter + one), tl.load(counter + 1)
    w0, w1, w2, w3 = noise.philox(tl.load(stream), group, position, tl.load(counter + 2), tl.load(counter + 3))
    tl.store(words + one, w0)
    tl.store(words + one + 1, w1)
    tl.store(words + one + 2, w2)
    tl.store(words + one + 3, w3)


@jit
def _gumbel_kernel(values, words, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(values + index, noise.gumbel(tl.load(words + index).to(tl.uint32)))


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_philox_known_answers(backend, device, counter, key, output):
    assert oracles.philox(counter, key) == output
    stream = ints([(key[0] + (key[1] << 32) + 2**63) % 2**64 - 2**63]).to(device)
    counter = ints(counter).to(device)
    if backend == "torch":
        words = torch.cat(noise.philox_torch(stream, *counter))
    else:
        words = torch.empty_like(counter)
        launch(_philox_kernel, (1,), words, counter, stream)
    assert words.tolist() == output


def test_extreme_words_stay_finite_and_distinct(backend, device):
    words = ints(
        [0, 1, 2, 100, 127, 128, 129, 300, 2**16, 2**24 + 1, 2**31, *(2**32 - n for n in (999, 257, 129, 2, 1))]
    )
    if backend == "torch":
        values = noise.gumbel_torch(words.to(device))
    else:
        values = torch.empty(16, device=device)
        launch(_gumbel_kernel, (1,), values, words.to(device), SIZE=16)
    expected = floats([oracles.gumbel_of(word) for word in words.tolist()])
    torch.testing.assert_close(values.cpu().double(), expected, rtol=3e-7, atol=5e-7)
    assert values[0].item() == pytest.approx(33 * math.log(2))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("vocab", [1, 6, 37])
def test_matches_oracle(ops, vocab):
    keys = [(0, 0, 0, 0), (-1, 5, 1, 2), (-(2**63), 2**31 + 3, 7, 0), (2**63 - 1, 2**32 + 1, 2**32 - 1, 3)]
    streams, positions, steps, purposes = ints(keys).unbind(1)
    values = ops.gumbel_noise(streams, positions, vocab, steps=steps, purpose=purposes)
    expected = [[oracles.gumbel(key[0], key[1], token, *key[2:]) for token in range(vocab)] for key in keys]
    assert values.dtype == torch.float32
    torch.testing.assert_close(values.double(), floats(expected), rtol=3e-7, atol=5e-7)


def test_pinned_values(ops):
    """Seeded outputs that people have published depend on these."""
    values = ops.gumbel_noise(ints([0, -1234567890123456789]), ints([0, 77]), 49152)
    assert values[0, :4].tolist() == pytest.approx([0.67484, -0.753587, -0.285719, 0.072474], abs=2e-6)
    assert values[1, -4:].tolist() == pytest.approx([0.352025, -0.502532, -0.825684, 3.032181], abs=2e-6)


@pytest.mark.parametrize("purpose", [2, ints(2), ints([2, 2])], ids=["int", "scalar", "rows"])
def test_forms_of_purpose(ops, purpose):
    values = ops.gumbel_noise(strided(ints([3, 4]), 0), ints([9, 9]), 1, purpose=purpose)
    assert values[:, 0].tolist() == pytest.approx([oracles.gumbel(stream, 9, 0, 0, 2) for stream in (3, 4)], abs=1e-6)


def test_is_standard_gumbel(ops):
    values = ops.gumbel_noise(ints([1, 1, 2]), ints([0, 1, 0]), 50_000).double()
    quantiles = (-(-values).exp()).exp().flatten().sort().values
    distance = (quantiles - torch.linspace(0, 1, len(quantiles))).abs().max()
    assert distance * len(quantiles) ** 0.5 < 1.95  # Kolmogorov-Smirnov at 0.001
    assert (values.corrcoef() - torch.eye(3)).abs().max() < 0.02
