"""Tree attention with a GPU's plans: its results, and how evenly its programs share the work."""

from __future__ import annotations

import random
from collections import Counter

import pytest
import torch

pytest.importorskip("triton")

from specloop_kernels.attention.plan import MAX_SPLITS, plan_tree
from specloop_kernels.attention.splits import count_splits
from specloop_kernels.attention.tree import pooled_tree_attention
from specloop_kernels.runtime import cdiv, jit, launch, tl
from tests.kernels.calls import pooled_attention_call
from tests.kernels.gpu_plans import H100, gpu_plans
from tests.kernels.inputs import ints
from tests.kernels.sanitizer import LOAD, Region, sanitized
from tests.kernels.test_attention import OPTIONS, assert_pooled, bits, case, oracle, pooled, refilled


def ragged_case(starts, nodes, *, idle=(), options=None, **shape):
    """The op's arguments, and the oracle's output and pool."""
    tensors = case(starts, nodes, **shape)
    tensors[5][list(idle)] = -1
    expected, written = oracle(*tensors, **options or {})
    before, after = ([x[b, :, : start + nodes] for b, start in enumerate(starts)] for x in (tensors[3], written))
    pool, offsets = pooled(before)
    return [*tensors[:3], pool, offsets, *tensors[4:6], bits(tensors[6])], expected, refilled(pool, offsets, after)


@pytest.fixture
def unwritten_is_nan():
    """In this mode torch fills new tensors, so that reading a part which no program wrote shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sample(2)
@pytest.mark.usefixtures("unwritten_is_nan")
def test_requests_with_different_counts_of_splits(name):
    starts, options = [70, 0, 200, 33, 5, 90], OPTIONS[name]
    found = ragged_case(starts, 20, new=3, idle=[5], related=torch.rand(6, 20, 20) < 0.6, options=options)
    with gpu_plans(H100._replace(processors=12)):
        assert_pooled(pooled_tree_attention, "triton", "cpu", *found, **options)


@pytest.mark.parametrize(
    ("starts", "nodes", "shape", "processors"),
    [
        pytest.param([3, 700, 3, 3], 8, dict(heads=4, sizes=(16, 256), dtype=torch.half), 4, id="a merge in turns"),
        pytest.param([40, 9], 2, dict(heads=4, groups=2), 1, id="no split"),
        pytest.param([150], 2, dict(dtype=torch.float16), 3, id="one request"),
        pytest.param([2] * 129 + [3000], 1, {}, 8, id="a large batch", marks=pytest.mark.slow),
        pytest.param([0, 2500, 40], 5, dict(heads=8, groups=2), 132, id="an H100", marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("unwritten_is_nan")
def test_each_kind_of_plan(starts, nodes, shape, processors):
    options = {"scale": 1.0}  # sharp, so that any split may hold a row's largest weight
    found = ragged_case(starts, nodes, options=options, **shape)
    with gpu_plans(H100._replace(processors=processors)):
        assert_pooled(pooled_tree_attention, "triton", "cpu", *found, **options)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("nodes", [1, 5])
def test_a_graph_divides_anew_when_the_lengths_change(nodes):
    """It also gives the same bits at every replay."""
    starts = [8000, *range(0, 310, 10)]
    arguments, *_ = ragged_case(starts, nodes, idle=[7], heads=8, groups=8, sizes=(128, 128), dtype=torch.bfloat16)
    arguments = [tensor.cuda() for tensor in arguments]
    arguments[3].nan_to_num_()
    lengths = arguments[5].clone()
    arguments[5].zero_()
    pooled_tree_attention(*arguments, backend="triton")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = pooled_tree_attention(*arguments, backend="triton")
    arguments[5].copy_(lengths)
    graph.replay()
    first = found.clone()
    graph.replay()
    assert torch.equal(found, first)
    torch.testing.assert_close(found, pooled_tree_attention(*arguments, backend="torch"), rtol=2e-2, atol=2e-2)


def entries_read(starts, *, depths=None, processors=16, **options):
    """How many entries of the pool each program reads, counted from its loads. One KV head of 16 processors has the
    wave of 32 programs that each of Llama 8B's eight has on an H100."""
    depths = ints(depths or [[0]] * len(starts))
    (batch, nodes), size = depths.shape, 16
    queries, keys, values = torch.zeros(3, batch, nodes, 1, size, dtype=torch.float16)
    ends = (ints(starts) + nodes).cumsum(0)
    pool = torch.zeros(1, int(ends[-1]), 2 * size, dtype=torch.float16)
    indices = ends - ints(starts) - nodes, ints(starts), depths, torch.ones(batch, nodes, 1, dtype=torch.int64)
    with gpu_plans(H100._replace(processors=processors)), sanitized(keep=True) as launches:
        pooled_tree_attention(queries, keys, values, pool, *indices, **options, backend="triton")
    assert [each.kernel for each in launches] == ["_attention_kernel", "_merge_splits_kernel"]
    elements = Counter()
    for access in launches[0].accesses:
        if access.kind == LOAD:
            elements[access.program] += int(Region(pool).holds(access.addresses).sum())
    return [count // (2 * size) for count in elements.values() if count]


def test_a_long_request_among_short_ones_is_shared():
    starts = [256] * 20 + [32768] + [256] * 11
    read = entries_read(starts)
    assert sum(read) == sum(starts)
    assert max(read) <= 1.25 * sum(starts) / 32


@pytest.mark.parametrize("batch", [1, 4, 16, 32])
@pytest.mark.sample(1)
def test_an_even_batch_is_shared_evenly_in_one_wave(batch):
    read = entries_read([8192 // batch] * batch)
    assert sum(read) == 8192
    assert len(read) <= 32
    assert max(read) <= 8192 / 32 + 64  # the tile of nodes is work too


def test_idle_requests_take_no_share():
    """The live one's only node comes last."""
    read = entries_read([2000] * 4, depths=[[-1] * 9, [-1] * 9, [-1] * 8 + [0], [-1] * 9], processors=4)
    assert sum(read) == 2000
    assert max(read) <= 1.3 * 2000 / 8


@pytest.mark.parametrize("span", [dict(window=1025), dict(chunk=9216)], ids=["window", "chunk"])
def test_only_the_text_that_is_seen_counts(span):
    read = entries_read([1024, 10240], processors=4, **span)
    assert (len(read), sum(read)) == (8, 2048)


@jit
def count_kernel(tiles, counts, wave):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(counts + at, count_splits(tl.load(tiles + at), wave))


def counted(batches, wave):
    tiles = torch.tensor([batch + [0] * (128 - len(batch)) for batch in batches], dtype=torch.int32)
    counts = torch.empty_like(tiles)
    launch(count_kernel, (len(batches),), tiles, counts, wave)
    return [row[: len(batch)] for row, batch in zip(counts.tolist(), batches, strict=True)]


@pytest.mark.parametrize("wave", [2, 5, 16, 33, 264])
def test_any_batch_fits_the_grid_and_no_split_exceeds_twice_the_fair_share(wave):
    draw = random.Random(wave)
    batches = [[int(2 ** draw.uniform(-2, 12)) for _ in range(draw.choice([2, 3, 9, 32, 128]))] for _ in range(30)]
    batches += [[0, 0], [1] * 128, [2] * min(wave, 128)]
    for tiles, counts in zip(batches, counted(batches, wave), strict=True):
        assert 1 <= min(counts) <= max(counts) <= MAX_SPLITS
        assert sum(counts) <= len(tiles) + wave - 1
        longest = max((cdiv(t, n) for t, n in zip(tiles, counts, strict=True) if n < MAX_SPLITS), default=0)
        assert longest <= cdiv(2 * sum(tiles), wave)


def test_nearly_even_batches_leave_no_program_for_a_second_wave():
    draw = random.Random(0)
    batches = [[draw.randint(490, 510) for _ in range(batch)] for batch in range(2, 34)]
    assert max(sum(counts) for counts in counted(batches, 33)) <= 33


@pytest.mark.parametrize("nodes", [1, 16, 256])
def test_scratch_memory_does_not_grow_with_the_batch(nodes):
    def scratch(batch):
        queries, _, _, pool, *_ = pooled_attention_call(
            "meta", batch=batch, nodes=nodes, context=32768, dtype=torch.bfloat16
        ).args
        with gpu_plans():
            return 2 * (plan_tree(queries, pool).wave - 1) * queries[0].numel() * 4

    assert scratch(2) == scratch(1024) <= 17 * 2**20
