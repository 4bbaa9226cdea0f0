import pytest
import torch

from specloop_kernels import runtime
from specloop_kernels.sampling import truncation, truncation_split
from tests.kernels import oracles
from tests.kernels.inputs import INF, NAN, each_dtype, floats, sampling, strided

SETTINGS = [
    {"top_k": 1},
    {"top_k": 7, "temperature": 0.5},
    {"top_k": 95},
    {"top_p": 0.9},
    {"top_p": 0.3, "temperature": 2.5},
    {"top_p": 0.0},
    {"min_p": 0.05, "temperature": 0.7},
    {"min_p": 1.0},
    {"top_k": 10, "top_p": 0.7, "temperature": 3.0},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.2, "temperature": 1.3},
]


@pytest.fixture(params=["short", "radix", pytest.param("split", marks=pytest.mark.slow)])
def _each_search(request, backend, monkeypatch):
    """Give short rows to the searches for long ones too: the twin's histograms, and the kernel that splits a row."""
    if request.param == ("split" if backend == "torch" else "radix"):
        pytest.skip("the other back end's search")
    if request.param == "radix":
        monkeypatch.setattr(truncation, "_SHORT_ROW", 0)
    if request.param == "split":
        monkeypatch.setattr(truncation, "block_size", lambda device, vocab, gpu: runtime.next_power_of_2(vocab) // 2)


each_search = pytest.mark.usefixtures("_each_search")


def assert_keeps_what_transformers_keeps(ops, logits, settings):
    thresholds = ops.truncation_threshold(logits, sampling(*settings))
    assert thresholds.dtype == (torch.float64 if logits.dtype == torch.float64 else torch.float32)
    for rows, limits, setting in zip(logits, thresholds, settings, strict=True):
        for row, threshold in zip(rows, limits, strict=True):
            assert torch.equal(row.double() >= threshold, oracles.kept_by_transformers(row, **setting)), setting


@each_dtype
@each_search
def test_matches_transformers(ops, dtype):
    logits = torch.randn(len(SETTINGS), 2, 101, dtype=torch.float64) * 3
    logits[:, 1] -= 40  # negative floats are ordered backwards
    assert_keeps_what_transformers_keeps(ops, strided(logits.to(dtype), NAN), SETTINGS)


@pytest.mark.usefixtures("small_blocks")
@each_search
def test_ties_across_blocks(ops):
    logits = torch.randint(-4, 5, (3, 1, 53)).bfloat16()
    assert_keeps_what_transformers_keeps(ops, logits, [SETTINGS[1], SETTINGS[3], SETTINGS[8]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_real_vocabulary(ops, dtype):
    assert_keeps_what_transformers_keeps(ops, (torch.randn(2, 1, 70_001) * 4).to(dtype), [SETTINGS[3], SETTINGS[9]])


def test_long_rows_with_negative_and_invalid_logits(ops):
    logits = torch.randn(1, 4, 2**15) - 3
    logits[0, 1, 9], logits[0, 2, 9], logits[0, 3, 1:] = NAN, -NAN, -INF
    thresholds = ops.truncation_threshold(strided(logits, NAN), sampling({"top_k": 999}))
    assert thresholds.tolist() == [[logits[0, 0].topk(999).values[-1].item(), -INF, -INF, -INF]]


@each_dtype
@each_search
def test_top_k_is_exact_to_the_last_bit(ops, dtype):
    info = torch.finfo(dtype)
    values = [info.max, 1 + info.eps, 1, info.tiny * info.eps, 0.0, -0.0, -info.tiny / 2, -1, -1 - info.eps, info.min]
    row = floats([*values, -INF, -INF]).to(dtype)
    params = sampling(*({"top_k": k} for k in range(1, 12)))
    thresholds = ops.truncation_threshold(row[torch.randperm(12)].expand(11, 1, 12), params)
    assert thresholds[:, 0].tolist() == [*values, -INF]


@each_search
def test_top_p_stops_where_the_mass_is_reached(ops):
    logits = floats([0.125, 0.5, 0.125, 0.25]).log().expand(4, 1, 4)
    params = sampling({"top_p": 0.49}, {"top_p": 0.51}, {"top_p": 0.76}, {"top_p": 1 - 1e-16})
    assert ops.truncation_threshold(logits, params)[:, 0].exp().tolist() == pytest.approx([0.5, 0.25, 0.125, 0.125])


@each_search
def test_rows_that_truncate_nothing(ops):
    active = {"top_k": 2, "top_p": 0.5, "min_p": 0.1}
    params = sampling({}, {"top_k": 9}, {"top_k": 2**40}, active | {"temperature": 0.0}, active, active, active)
    logits = torch.randn(7, 1, 9)
    logits[4, 0, 3], logits[5, 0, 8], logits[6] = NAN, INF, -INF
    assert ops.truncation_threshold(logits, params).flatten().tolist() == [-INF] * 7


@each_search
def test_a_vanishing_temperature_keeps_the_best_token(ops):
    params = sampling({"temperature": 1e-300, "top_p": 0.9}, {"temperature": 1e-300, "min_p": 0.1})
    assert ops.truncation_threshold(torch.tensor([1.0, 3, 2]).expand(2, 1, 3), params).tolist() == [[3], [3]]


@each_search
@pytest.mark.parametrize("use_top_k", [False, True])
@pytest.mark.parametrize("use_top_p", [False, True])
def test_a_filter_can_be_switched_off(ops, use_top_k, use_top_p):
    logits, params = torch.randn(1, 1, 3000), sampling({"top_k": 300, "top_p": 0.6, "min_p": 0.01})
    threshold = ops.truncation_threshold(logits, params, use_top_k=use_top_k, use_top_p=use_top_p)
    kept = oracles.kept_by_transformers(logits[0, 0], 1.0, 300 if use_top_k else 0, 0.6 if use_top_p else 1, 0.01)
    assert torch.equal(logits[0, 0] >= threshold[0], kept)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
@pytest.mark.usefixtures("small_blocks")
def test_many_rows_take_narrower_digits(ops, dtype, monkeypatch):
    monkeypatch.setattr(truncation_split, "_FEW_PROGRAMS", 0)
    logits = torch.randn(2, 1, 40) * 3
    logits[0, 0, 16:32] = -INF  # a slice without weight
    assert_keeps_what_transformers_keeps(ops, logits.to(dtype), [SETTINGS[3], SETTINGS[8]])


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_more_slices_than_one_sum_takes(ops):
    logits = torch.randn(1, 1, 1050).bfloat16()
    logits[0, 0, -3:] += 4
    threshold = ops.truncation_threshold(logits, sampling({"top_p": 0.5}), use_top_k=False)
    assert torch.equal(logits[0, 0] >= threshold[0], oracles.kept_by_transformers(logits[0, 0], top_p=0.5))


@pytest.mark.parametrize(("filters", "launches"), [((True, True), 7), ((False, True), 4), ((False, False), 2)])
@pytest.mark.skipif(not runtime.HAS_TRITON, reason="Triton is not installed")
def test_a_real_row_is_split_in_few_launches(monkeypatch, filters, launches):
    grids = []
    monkeypatch.setattr(runtime, "is_interpreted", lambda device: False)
    monkeypatch.setattr(runtime, "_run_compiled", lambda kernel, grid, *args, **constants: grids.append(grid))
    logits, options = torch.zeros(1, 1, 151_936).bfloat16(), dict(zip(("use_top_k", "use_top_p"), filters, strict=True))
    truncation.truncation_threshold(logits, sampling({}), **options, backend="triton")
    assert grids == [(1, 75)] * (launches - 1) + [(1, 1)]
