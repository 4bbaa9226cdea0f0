from __future__ import annotations

from unittest import mock

import pytest
import torch

from specloop_kernels import runtime
from specloop_kernels.runtime import tl
from specloop_kernels.sampling import choose, noise
from tests.kernels import oracles
from tests.kernels.inputs import INF, NAN, each_dtype, ints, sampling, strided


@each_dtype
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("vocab", [1, 37])
def test_argmax_with_ties(ops, dtype, vocab):
    logits = strided(torch.randint(-12, -1, (2, 3, vocab)).to(dtype), INF)
    assert ops.choose_tokens(logits).tolist() == oracles.choices(logits)


@pytest.mark.parametrize("vocab", [4096, 151_936, 131_073])
def test_large_vocabularies(ops, vocab):
    logits = torch.randn(1, 3, vocab)
    logits[0, 0, -1] = logits[0, 1, [0, -1]] = logits[0, 2, [vocab // 2, vocab // 2 + 1, -2]] = 9
    assert ops.choose_tokens(logits).tolist() == [[vocab - 1, 0, vocab // 2]]


@pytest.mark.usefixtures("small_blocks")
def test_more_slices_than_one_merge_takes(ops):
    logits = torch.zeros(1, 2, 300)
    logits[0, 0, [40, 290]] = logits[0, 1, [280, 299]] = 1
    assert ops.choose_tokens(logits).tolist() == [[40, 280]]


@pytest.mark.parametrize("params", [None, sampling({"temperature": 1e-15})], ids=["greedy", "sampled"])
def test_float64_is_not_rounded(ops, params):
    logits = torch.ones(1, 1, 20, dtype=torch.float64)
    logits[0, 0, 13] += 1e-12
    assert ops.choose_tokens(logits, params, ints([[0]])).item() == 13


@each_dtype
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("truncate", [False, True])
def test_mixed_batch_matches_oracle(ops, dtype, truncate):
    logits = strided(torch.randn(3, 3, 37).to(dtype), INF)
    params = sampling({"temperature": 0.6, "stream": -5}, {"temperature": 0.0}, {"temperature": 4.0, "stream": 2**62})
    positions = strided(torch.randint(10**6, (3, 3)), 0)
    thresholds = None
    if truncate:
        thresholds = logits.topk(2).values[:, :, 1].to(torch.promote_types(dtype, torch.float32))
        thresholds[1] = INF  # a greedy request ignores its threshold
    choices = ops.choose_tokens(logits, params, positions, thresholds=thresholds)
    assert choices.tolist() == oracles.choices(logits, params, positions, thresholds)


def test_uses_the_published_noise(ops):
    logits, positions = torch.randn(1, 2, 70_001), ints([[3, 4]])
    scores = logits / 0.8 + ops.gumbel_noise(ints([-9, -9]), positions[0], 70_001)
    choices = ops.choose_tokens(logits, sampling({"temperature": 0.8, "stream": -9}), positions)
    assert torch.equal(choices, scores.argmax(2))


@each_dtype
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("params", [None, sampling({})], ids=["greedy", "sampled"])
def test_invalid_and_dead_rows(ops, dtype, params):
    logits = torch.randn(1, 7, 37).to(dtype)
    logits[0, 0], logits[0, 1, 36], logits[0, 2, 17], logits[0, 3], logits[0, 4] = NAN, NAN, INF, -INF, -INF
    logits[0, 4, 35], logits[0, 6, 0] = 1, 50
    live = torch.arange(7)[None] != 5
    thresholds = torch.zeros(1, 7, dtype=torch.promote_types(dtype, torch.float32))
    choices = ops.choose_tokens(logits, params, ints([[0] * 7]), thresholds=thresholds, live=live)
    assert choices.tolist() == [[-1, -1, -1, -1, 35, -1, 0]]


@pytest.mark.parametrize("width", [1000, 5000])
def test_nan_far_from_the_best_token(ops, width):
    logits = torch.randn(1, 2, width)
    logits[0, 0, 0] = logits[0, 1, -1] = NAN
    logits[0, :, width // 2] = 9
    assert ops.choose_tokens(logits).tolist() == [[-1, -1]]


def test_a_vanishing_temperature_is_greedy(ops):
    logits = torch.tensor([[[10.0, 30, 20]]])
    assert ops.choose_tokens(logits, sampling({"temperature": 1e-300}), ints([[0]])).item() == 1


def test_samples_follow_the_truncated_softmax(ops):
    draws = 100 if (ops.backend, ops.device.type) == ("triton", "cpu") else 20_000
    row = torch.tensor([1.0, 0.0, 2.0, -0.5, 0.5])
    params = sampling({"temperature": 1.5, "top_k": 4, "stream": 11})
    thresholds = ops.truncation_threshold(row[None, None], params).expand(1, draws)
    choices = ops.choose_tokens(row.expand(1, draws, 5), params, torch.arange(draws)[None], thresholds=thresholds)
    counts = choices[0].bincount(minlength=5)
    expected = draws * (row[[0, 1, 2, 4]] / 1.5).softmax(0)
    assert counts[3] == 0
    assert ((counts[[0, 1, 2, 4]] - expected) ** 2 / expected).sum() < 16.3  # chi-square, 3 degrees, at 0.001


@pytest.fixture
def one_program_a_row(monkeypatch):
    monkeypatch.setattr(choose, "_PROGRAMS", 1)


needs_triton = pytest.mark.skipif(not runtime.HAS_TRITON, reason="Triton is not installed")


@pytest.mark.parametrize("temperature", [1.0, 0.25])
@pytest.mark.usefixtures("one_program_a_row")
def test_a_late_token_that_wins_by_a_hair_is_not_skipped(ops, temperature):
    """The luckiest token of the last slice has the lowest logit that beats token 0, or just too low a one."""
    vocab, positions = 2**17, ints([[0, 1, 2, 3]])
    draws = ops.gumbel_noise(ints([7] * 4), positions[0], vocab)
    luck, lucky = draws[:, -2048:].max(1)
    lucky += vocab - 2048
    logits = torch.full((4, vocab), -40.0)
    logits[:, 0] = 0
    logits[range(4), lucky] = draws[:, 0] - luck + torch.tensor([1e-5, -1e-5, 1e-5, -1e-5])
    choices = ops.choose_tokens(
        logits[None] * temperature, sampling({"temperature": temperature, "stream": 7}), positions
    )
    assert choices.tolist() == [[lucky[0], 0, lucky[2], 0]]


@pytest.mark.parametrize("programs", [1, 12])
@pytest.mark.usefixtures("small_blocks")
def test_skipping_keeps_ties_and_invalid_rows(ops, monkeypatch, programs):
    monkeypatch.setattr(choose, "_PROGRAMS", programs)
    logits = torch.randn(1, 6, 70)
    logits[0, :3, 0], logits[0, 0, 69], logits[0, 1, 40] = 99, NAN, INF
    logits[0, 2, [20, 50]] = 1e30  # the noise rounds away
    logits[0, 3, :64], logits[0, 4] = -INF, torch.arange(70) / 4
    params, positions, thresholds = sampling({"stream": 3}), torch.arange(6)[None], torch.full((1, 6), -1.0)
    choices = ops.choose_tokens(logits, params, positions, thresholds=thresholds)
    assert choices[0, :3].tolist() == [-1, -1, 20]
    assert choices[:, 3:].tolist() == oracles.choices(logits[:, 3:], params, positions[:, 3:], thresholds[:, 3:])


@needs_triton
@pytest.mark.parametrize(
    ("peak", "threshold", "draws", "logarithms"), [(30, -INF, 1, 1), (16, -INF, 8, 1), (5, 5, 1, 1), (0, 99, 0, 0)]
)
@pytest.mark.usefixtures("small_blocks", "one_program_a_row")
def test_slices_that_cannot_win_cost_no_noise(monkeypatch, peak, threshold, draws, logarithms):
    spies = {name: mock.Mock(side_effect=getattr(noise, name)) for name in ("token_words", "gumbel")}
    for name, spy in spies.items():
        monkeypatch.setattr(choose, name, spy)
    logits, thresholds = torch.zeros(1, 1, 8 * 16), torch.full((1, 1), float(threshold))
    logits[0, 0, 3] = peak
    choice = choose.choose_tokens(logits, sampling({}), ints([[0]]), thresholds=thresholds, backend="triton")
    assert choice.item() == (3 if draws else -1)
    assert [spy.call_count for spy in spies.values()] == [draws, logarithms]


@runtime.jit
def _noise_and_ceiling(words, exact, ceilings, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    word = tl.load(words + index).to(tl.uint32)
    tl.store(exact + index, noise.gumbel(word))
    tl.store(ceilings + index, noise.gumbel_ceiling(word))


@needs_triton
def test_the_bounds_on_the_noise_hold(device):
    powers = 2 ** torch.arange(33)[:, None]  # the ceiling is tightest there
    words = torch.cat([(powers + torch.arange(-512, 512)).flatten(), torch.randint(2**32, (31 * 1024,))])
    words = words.clamp(0, 2**32 - 1).to(device)
    exact, ceilings = torch.empty(2, len(words), device=device)
    runtime.launch(_noise_and_ceiling, (16,), words, exact, ceilings, SIZE=4096)
    assert (exact < ceilings).all()
    assert (ceilings - exact)[exact > 5].max() < 0.07
    assert 0 < noise.MAX_GUMBEL.value - exact.max().item() < 0.01
