"""Tree and prefill attention against SDPA and against an oracle that lists, for each node, the entries that it sees."""

from itertools import accumulate
from math import tanh

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import specloop_kernels as kernels
from specloop_kernels.attention.prefill import prefill_attention
from specloop_kernels.attention.tree import pooled_tree_attention
from tests.kernels.inputs import INF, NAN, each_dtype, ints, random_trees, strided
from tests.kernels.test_large_offsets import spread

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def bits(visible):
    """[B, n, N] bool -> signed 64-bit words, by Python's integers."""

    def words(row):
        number = sum(seen << node for node, seen in enumerate(row))
        return [((number >> shift) + 2**63) % 2**64 - 2**63 for shift in range(0, len(row), 64)]

    return ints([[words(row) for row in request] for request in visible.tolist()])


def case(starts, nodes, *, new=None, heads=2, groups=1, sizes=(12, 6), dtype=torch.float64, related=None):
    """Random trees with absent nodes. All of the cache that is not text or an older node is NaN."""
    batch, old = len(starts), nodes - (new or nodes)
    tokens, parents = random_trees(batch, nodes, 9)
    depths, _ = kernels.tree_mask(parents)
    if related is None:
        related = torch.eye(nodes, dtype=torch.bool).repeat(batch, 1, 1)
        for request, node in (parents >= 0).nonzero().tolist():
            related[request, node] |= related[request, parents[request, node]]
    shapes = (heads, sizes[0]), (groups, sizes[0]), (groups, sizes[1])
    queries, keys, values = (torch.randn(batch, nodes - old, *shape).to(dtype) for shape in shapes)
    cache = torch.randn(batch, groups, max(starts) + nodes + 2, sum(sizes)).to(dtype)
    for request, start in enumerate(starts):
        cache[request, :, start + old :] = NAN
    for tensor in (queries, keys, values):
        tensor[tokens[:, old:] < 0] = NAN
    return [queries, keys, values, cache, ints(starts), depths.where(tokens >= 0, -1), related[:, old:]]


def oracle(queries, keys, values, cache, starts, depths, related, *, scale=None, softcap=None, sinks=None, **span):
    def reaches(query, key):
        return (
            (key >= span.get("first", 0) or key == query)
            and query - key < span.get("window", INF)
            and query // span.get("chunk", INF) == key // span.get("chunk", INF)
            and (key <= query or not span.get("causal"))
        )

    (_, new, heads, size), cache = queries.shape, cache.clone()
    output = torch.zeros(*queries.shape[:3], values.shape[3], dtype=torch.float64)
    for b, (start, depth) in enumerate(zip(starts.tolist(), depths.tolist(), strict=True)):
        old = len(depth) - new
        live = [i for i in range(new) if depth[old + i] >= 0]
        for i in live:
            cache[b, :, start + old + i] = torch.cat([keys[b, i], values[b, i]], dim=1)
        for i in live:
            nodes = [j for j, seen in enumerate(related[b, i].tolist()) if seen and depth[j] >= 0]
            places = [(entry, entry) for entry in range(start)] + [(start + j, start + depth[j]) for j in nodes]
            seen = [entry for entry, position in places if reaches(start + depth[old + i], position)]
            for head in range(heads):
                entries = cache[b, head * keys.shape[2] // heads, seen].double()
                scores = entries[:, :size] @ queries[b, i, head].double() * (scale or size**-0.5)
                if softcap:
                    scores.apply_(lambda score: softcap * tanh(score / softcap))
                sink = scores.new_full((1,), -INF if sinks is None else float(sinks[head]))
                output[b, i, head] = torch.cat([scores, sink]).softmax(0)[:-1] @ entries[:, size:]
    return output, cache


def attend(backend, device, tensors, view=lambda tensor: tensor, **options):
    """Runs the op on a pool that holds the requests' caches end to end. Returns its output, and the caches."""
    *floats, cache, starts, depths, related = (tensor.to(device, copy=True) for tensor in tensors)
    batch, _, entries, _ = cache.shape
    *floats, pool = map(view, [*floats, cache.transpose(0, 1).flatten(1, 2).contiguous()])
    offsets = torch.arange(batch, device=device) * entries
    options = {key: value.to(device) if torch.is_tensor(value) else value for key, value in options.items()}
    tree = starts, depths, bits(related).to(device)
    output = pooled_tree_attention(*floats, pool, offsets, *tree, **options, backend=backend)
    return output.cpu(), pool.cpu().unflatten(1, (batch, entries)).transpose(0, 1)


@pytest.fixture
def agrees(backend, device):
    def check(tensors, view=lambda tensor: tensor, **options):
        output, cache = attend(backend, device, tensors, view, **options)
        expected, expected_cache = oracle(*tensors, **options)
        assert output.dtype == cache.dtype
        tolerance = TOLERANCE[output.dtype]
        torch.testing.assert_close(output.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)

    return check


def test_equals_sdpa(backend, device):
    start, nodes = 150, 7
    tensors = case([start], nodes, heads=6, groups=2, sizes=(24, 40), dtype=torch.float32)
    output, cache = attend(backend, device, tensors)
    keys, values = cache[:, :, : start + nodes].split([24, 40], dim=3)
    mask = torch.ones(nodes, start + nodes, dtype=torch.bool).tril(start)
    expected = scaled_dot_product_attention(tensors[0].transpose(1, 2), keys, values, mask, enable_gqa=True)
    torch.testing.assert_close(output, expected.transpose(1, 2), rtol=1e-5, atol=1e-5)


@each_dtype
def test_views_of_each_type(agrees, dtype):
    agrees(case([0, 21], 5, heads=6, groups=2, dtype=dtype), lambda tensor: strided(tensor, NAN))


@pytest.mark.parametrize(("nodes", "new"), [(1, 1), (33, 33), (64, 3), (65, 65), (256, 40)])
def test_tree_sizes(agrees, nodes, new):
    agrees(case([3, 9], nodes, new=new))


OPTIONS = {
    "plain": {},
    "window": dict(window=4),
    "long window": dict(window=37),
    "chunk": dict(chunk=7),
    "first": dict(first=3),
    "causal": dict(causal=True),
    "softcap": dict(softcap=1.3, scale=0.7),
    "sinks": dict(sinks=torch.tensor([2.0, -INF])),
    "all": dict(window=20, chunk=26, first=2, causal=True, softcap=2.0, sinks=torch.tensor([0.5, 3.0])),
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.usefixtures("small_blocks")
def test_any_relation_over_several_splits(agrees, name):
    agrees(case([1, 50], 18, new=8, related=torch.rand(2, 18, 18) < 0.6), **OPTIONS[name])


@pytest.mark.usefixtures("small_blocks")
def test_a_group_may_straddle_tiles_of_rows(agrees):
    agrees(case([12], 4, heads=14, groups=2, dtype=torch.float32), sinks=torch.randn(14).half())


@pytest.mark.parametrize("tensor", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_only_the_nodes_that_see_it(agrees, tensor):
    tensors = case([9], 12, related=torch.eye(12, dtype=torch.bool)[None] | (torch.arange(12) == 0))
    node = int(tensors[5][0].argmax())
    assert node > 0
    tensors[tensor][0, node] = NAN
    agrees(tensors)


def test_what_nobody_sees_may_be_nan(agrees):
    related = torch.ones(1, 6, 6, dtype=torch.bool)
    related[:, :, 1] = False
    tensors = case([9], 6, new=2, related=related)
    tensors[3][0, :, [0, 1, 10]] = NAN
    agrees(tensors, first=2)


@pytest.mark.parametrize("start", [-1, 5, 10**6])
def test_an_idle_request_changes_nothing(agrees, start):
    tensors = case([5, 5], 3)
    tensors[3][0], tensors[4][0], tensors[5][0] = NAN, start, -1
    agrees(tensors)


@pytest.mark.usefixtures("small_blocks")
def test_huge_scores_and_a_node_that_sees_nothing(agrees):
    tensors = case([0, 30], 3)
    tensors[0] *= 1e4
    tensors[6][0, 1] = False
    agrees(tensors)


@pytest.mark.parametrize("dim", range(3))
@pytest.mark.large
def test_large_offsets(agrees, device, dim):
    tensors = case([1, 1, 0], 2, heads=3, groups=3, dtype=torch.float16)
    tensors[3] = tensors[3][:, :, :3].contiguous()
    agrees(tensors, lambda tensor: spread(tensor, dim, device) if tensor.shape[dim] == 3 else tensor)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize(("batch", "nodes"), [(1, 1), (2, 5), (1, 16), (40, 33)])
def test_real_shapes_equal_the_twin(sizes, batch, nodes):
    starts = torch.randint(500, 1500, (batch,)).tolist()
    tensors = case(starts, nodes, heads=32, groups=8, sizes=sizes, dtype=torch.bfloat16)
    found, expected = (attend(backend, "cuda", tensors) for backend in ("triton", "torch"))
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=3e-3, equal_nan=True)


@pytest.mark.parametrize(
    ("message", "shape", "options"),
    [
        ("3 query heads cannot share 2", dict(heads=3, groups=2), {}),
        ("window must be positive", {}, dict(window=0)),
        ("softcap must be positive", {}, dict(softcap=NAN)),
        ("first must be at least 0", {}, dict(first=-1)),
        (r"sinks must have shape \[2\]", {}, dict(sinks=torch.zeros(3))),
        ("queries must have unit stride", {}, dict(view=lambda tensor: tensor.mT.contiguous().mT)),
        ("pool entries, got 3, 3 and 2", {}, dict(view=lambda tensor: tensor[:, :2] if tensor.ndim == 3 else tensor)),
    ],
)
def test_errors_name_their_cause(message, shape, options):
    with pytest.raises(ValueError, match=message):
        attend("torch", "cpu", case([4], 3, **shape), **options)


def pooled(caches):
    """Caches [G, C, D] of any lengths -> a pool that holds them shuffled, with NaN between; and the offsets."""
    order, gap = torch.randperm(len(caches)).tolist(), torch.full_like(caches[0][:, :1], NAN)
    firsts = dict(zip(order, accumulate([1, *(caches[index].shape[1] + 1 for index in order)]), strict=False))
    pool = torch.cat([gap, *(part for index in order for part in (caches[index], gap))], dim=1)
    return pool, ints([firsts[index] for index in range(len(caches))])


def assert_pooled(op, backend, device, arguments, expected, expected_pool, view=lambda tensor: tensor, **options):
    """The op must fill `out` with `expected`, and leave exactly `expected_pool`."""
    arguments = [tensor.to(device, copy=True) for tensor in arguments]
    arguments[:4] = map(view, arguments[:4])
    options = {key: value.to(device) if torch.is_tensor(value) else value for key, value in options.items()}
    out = arguments[0].new_full(expected.shape, NAN)
    assert op(*arguments, **options, out=out, backend=backend) is out
    tolerance = TOLERANCE[out.dtype]
    torch.testing.assert_close(out.cpu().double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    torch.testing.assert_close(arguments[3].cpu(), expected_pool, rtol=0, atol=0, equal_nan=True)


def refilled(pool, offsets, caches):
    pool = pool.clone()
    for offset, cache in zip(offsets.tolist(), caches, strict=True):
        pool[:, offset : offset + cache.shape[1]] = cache
    return pool


@pytest.mark.parametrize("name", ["plain", "all"])
@pytest.mark.usefixtures("small_blocks")
def test_trees_in_a_ragged_pool(backend, device, name):
    starts, nodes = [40, 0, 3, 17], 5
    tensors = case(starts, nodes, new=4)
    tensors[5][2] = -1
    expected, written = oracle(*tensors, **OPTIONS[name])
    before, after = ([x[b, :, : start + nodes] for b, start in enumerate(starts)] for x in (tensors[3], written))
    pool, offsets = pooled(before)
    expected_pool = refilled(pool, offsets, after)
    offsets[2] = offsets[0]  # the idle request's is stale
    arguments = [*tensors[:3], pool, offsets, *tensors[4:6], bits(tensors[6])]
    assert_pooled(pooled_tree_attention, backend, device, arguments, expected, expected_pool, **OPTIONS[name])


@pytest.mark.large
def test_pool_entries_with_large_offsets(backend, device):
    tensors = case([1], 1, dtype=torch.float16)
    expected, written = oracle(*tensors)
    before, after = (cache[0].roll(1, 1)[:, :3].contiguous() for cache in (tensors[3], written))
    arguments = [*tensors[:3], before, ints([1]), *tensors[4:6], bits(tensors[6])]

    def view(tensor):
        return spread(tensor, 1, device) if tensor.ndim == 3 else tensor

    assert_pooled(pooled_tree_attention, backend, device, arguments, expected, after, view)


def prefill_case(chunks, *, heads=2, groups=1, sizes=(12, 6), dtype=torch.float64, **options):
    """For (start, length) pairs: the op's arguments, and the output and pool of the oracle, given each as a chain."""
    tokens, before, outputs, after = [], [], [], []
    for start, length in chunks:
        shapes = (heads, sizes[0]), (groups, sizes[0]), (groups, sizes[1])
        tokens.append([torch.randn(1, length, *shape).to(dtype) for shape in shapes])
        before.append(torch.randn(groups, start + length, sum(sizes)).to(dtype))
        before[-1][:, start:] = NAN
        chain = torch.arange(length)[None], torch.ones(1, length, length, dtype=torch.bool).tril()
        output, cache = oracle(*tokens[-1], before[-1][None], ints([start]), *chain, **options)
        outputs.append(output[0])
        after.append(cache[0])
    (pool, offsets), (starts, lengths) = pooled(before), zip(*chunks, strict=True)
    flat = [torch.cat(parts, dim=1)[0] for parts in zip(*tokens, strict=True)]
    arguments = [*flat, pool, offsets, ints(starts), ints([0, *accumulate(lengths)])]
    return arguments, torch.cat(outputs), refilled(pool, offsets, after)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "causal"])
@pytest.mark.usefixtures("small_blocks")
def test_prefill_of_ragged_chunks(backend, device, name):
    options = {key: value for key, value in OPTIONS[name].items() if key != "causal"}
    chunks = [(1, 35), (5, 0), (35, 8), (0, 1)]
    assert_pooled(prefill_attention, backend, device, *prefill_case(chunks, **options), **options)


@each_dtype
@pytest.mark.usefixtures("small_blocks")
def test_prefill_of_views_whose_groups_straddle_tiles(backend, device, dtype):
    found = prefill_case([(3, 7), (0, 2)], heads=6, groups=2, dtype=dtype)
    assert_pooled(prefill_attention, backend, device, *found, view=lambda tensor: strided(tensor, NAN))


def test_a_long_prefill_equals_sdpa(backend, device):
    start, length = 70, 700
    queries, keys, values = (torch.randn(start + length, *shape) for shape in [(2, 24), (1, 24), (1, 40)])
    by_head = (x.transpose(0, 1) for x in (queries, keys, values))
    expected = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(0, 1)[start:]
    written = torch.cat([keys, values], dim=2).transpose(0, 1).contiguous()
    pool = written.index_fill(1, torch.arange(start, start + length), NAN)
    arguments = [queries[start:], keys[start:], values[start:], pool, ints([0]), ints([start]), ints([0, length])]
    assert_pooled(prefill_attention, backend, device, arguments, expected.double(), written)


def test_one_chunks_nan_reaches_no_other(backend, device):
    arguments, expected, expected_pool = prefill_case([(2, 3), (4, 2), (0, 3)])
    entry = int(arguments[4][1])
    arguments[3][:, entry] = expected_pool[:, entry] = expected[3:5] = NAN
    arguments[2][3:5] = expected_pool[:, entry + 4 : entry + 6, 12:] = NAN
    assert_pooled(prefill_attention, backend, device, arguments, expected, expected_pool)


@pytest.mark.parametrize("dim", range(2))
@pytest.mark.large
def test_prefill_with_large_offsets(backend, device, dim):
    arguments, expected, expected_pool = prefill_case([(0, 3)], heads=3, groups=3, dtype=torch.float16)
    arguments[3:5] = arguments[3][:, 1:4].contiguous(), ints([0])
    pool, view = expected_pool[:, 1:4], lambda tensor: spread(tensor, dim, device)
    assert_pooled(prefill_attention, backend, device, arguments, expected, pool, view)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_prefill_at_real_shapes(sizes):
    found = prefill_case([(300, 150), (0, 1), (0, 97)], heads=8, groups=2, sizes=sizes, dtype=torch.bfloat16)
    assert_pooled(prefill_attention, "triton", "cuda", *found)


def test_out_must_be_contiguous():
    arguments, expected, _ = prefill_case([(0, 3)])
    with pytest.raises(ValueError, match="out must be contiguous"):
        prefill_attention(*arguments, out=expected.mT.contiguous().mT)
