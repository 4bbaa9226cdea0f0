"""Tree attention against SDPA and against an oracle that lists, for each node, the entries that it sees."""

from math import tanh

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import specloop_kernels as kernels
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
    depths, _ = kernels.tree_ancestry(parents)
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
    *floats, starts, depths, related = (tensor.to(device, copy=True) for tensor in tensors)
    floats = [view(tensor) for tensor in floats]
    options = {key: value.to(device) if torch.is_tensor(value) else value for key, value in options.items()}
    output = kernels.tree_attention(*floats, starts, depths, bits(related).to(device), **options, backend=backend)
    return output.cpu(), floats[3].cpu()


@pytest.fixture
def agrees(backend, device):
    def check(tensors, view=lambda tensor: tensor, **options):
        output, cache = attend(backend, device, tensors, view, **options)
        expected, expected_cache = oracle(*tensors, **options)
        assert output.dtype == cache.dtype
        tolerance = TOLERANCE[output.dtype]
        torch.testing.assert_close(output.double(), expected, rtol=tolerance, atol=tolerance)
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
        ("cache entries, got 3, 3 and 2", {}, dict(view=lambda tensor: tensor[:, :, :2])),
    ],
)
def test_errors_name_their_cause(message, shape, options):
    with pytest.raises(ValueError, match=message):
        attend("torch", "cpu", case([4], 3, **shape), **options)
