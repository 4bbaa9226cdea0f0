import pytest
import torch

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
