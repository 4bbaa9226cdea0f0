"""Convolutions and scans over trees, against the one-token recurrence along each path, in float64."""

import pytest
import torch

from specloop_kernels import native
from specloop_kernels.ancestry import tree_mask_torch
from specloop_kernels.backend import HAS_TRITON
from specloop_kernels.layers import convolution, scan
from tests.kernels.inputs import INF, NAN, ints, random_trees

LAYERS, ROOM = 2, 40


@pytest.fixture(params=["torch", "triton", "native"])
def way(request, device):
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if request.param == "native" and not (device.type == "cpu" and native.available()):
        pytest.skip("no native kernels")
    return {"backend": request.param, "device": device}


class Convolution:
    """One layer of two: the other's state must follow its own, empty, nodes. Tokens are a list of [B, n, ...]."""

    def __init__(self, batch, *, backend, device, width=4, channels=37, silu=True):
        self.device, self.options, self.backend = device, {"silu": silu, "backend": backend}, backend
        self.weight, self.bias = torch.randn(channels, width).T, torch.randn(channels) if silu else None
        self.states = torch.randn(LAYERS, batch + 1, width - 1, channels, device=device)[:, 1:]
        self.nodes = torch.full((LAYERS, batch + 1, ROOM, channels), NAN, device=device)[:, 1:]

    def tokens(self, batch, count):
        return [torch.randn(batch, count, self.weight.shape[1] + 5)[..., 2:-3]]

    def step(self, state, x):
        window = torch.cat([state, x[None]])
        output = (window * self.weight).sum(0) + (0 if self.bias is None else self.bias)
        return window[1:], output * output.sigmoid() if self.options["silu"] else output

    def _arguments(self, tokens):
        return *(x if x is None else x.to(self.device) for x in (*tokens, self.weight, self.bias)), self.states[1]

    def tree(self, tokens, visible):
        arguments = *self._arguments(tokens), self.nodes[1], visible.to(self.device)
        return convolution.tree_convolution(*arguments, **self.options).cpu()

    def prefill(self, tokens, counts):
        return convolution.prefill_convolution(*self._arguments(tokens), counts.to(self.device), **self.options).cpu()

    def commit(self, *verdict):
        verdict = (x.to(self.device) for x in verdict)
        convolution.commit_convolution(self.states, self.nodes, *verdict, backend=self.backend)


class Scan:
    def __init__(self, batch, *, backend, device, delta, heads=2, groups=1, sizes=(12, 20)):
        self.device, self.backend, self.delta, self.heads, self.groups = device, backend, delta, heads, groups
        self.sizes, self.skip = sizes, None if delta else torch.randn(heads)
        skip = None if delta else self.skip.to(device)
        self.options = {"rule": scan.Rule(delta, delta, 0.5), "skip": skip, "backend": backend}
        self.states = torch.randn(LAYERS, batch + 1, heads, *sizes, device=device)[:, 1:]
        shapes = (groups, sizes[0]), (heads, sizes[1]), (heads,)
        self.nodes = [torch.full((LAYERS, batch + 1, ROOM, *shape), NAN, device=device)[:, 1:] for shape in shapes]

    def tokens(self, batch, count):
        queries, keys = torch.randn(batch, count, 2, self.groups, self.sizes[0]).unbind(2)
        decays, rates = torch.rand(batch, count, 2, self.heads).unbind(2)
        return [queries, keys, torch.randn(batch, count, self.heads, self.sizes[1]), -decays / 4, rates]

    def step(self, state, query, key, value, decay, rate):
        if self.delta:
            query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        query, key = (x.repeat_interleave(self.heads // self.groups, dim=0) for x in (query / 2, key))
        state = state * decay.exp()[:, None, None]
        update = rate[:, None] * (value - torch.einsum("hkv,hk->hv", state, key) if self.delta else value)
        state = state + key[:, :, None] * update[:, None]
        return state, torch.einsum("hkv,hk->hv", state, query) + (0 if self.delta else self.skip[:, None] * value)

    def tree(self, tokens, visible):
        *tokens, visible = (x.to(self.device) for x in (*tokens, visible))
        factors = scan.Factors(*(x[1] for x in self.nodes))
        return scan.tree_scan(*tokens, self.states[1], factors, visible, **self.options).cpu()

    def prefill(self, tokens, counts):
        *tokens, counts = (x.to(self.device) for x in (*tokens, counts))
        return scan.prefill_scan(*tokens, self.states[1], counts, **self.options).cpu()

    def commit(self, *verdict):
        verdict = (x.to(self.device) for x in verdict)
        scan.commit_scan(self.states, scan.Factors(*self.nodes), *verdict, backend=self.backend)


KINDS = {
    "convolution": Convolution,
    "short convolution": lambda batch, **way: Convolution(batch, width=2, silu=False, **way),
    "delta": lambda batch, **way: Scan(batch, delta=True, **way),
    "mamba2": lambda batch, **way: Scan(batch, delta=False, **way),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def committed(layer):
    return layer.states[1].cpu().clone()


def along(layer, state, tokens, row, path):
    """The state after the path, and its tokens' outputs."""
    state, outputs = state[row].double(), []
    for node in path:
        state, output = layer.step(state, *(x[row, node].double() for x in tokens))
        outputs.append(output)
    return state, outputs


def assert_close(found, expected, tolerance=3e-5):
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


def trees(batch, nodes):
    """Request 0 is a chain, the last is idle, and the rest have empty slots."""
    tokens, parents = random_trees(batch, nodes, 5)
    tokens[-1] = -1
    return tree_mask_torch(parents) & (tokens >= 0)[:, :, None]


def assert_scores_every_path(layer, tokens, visible, output, state, tolerance=3e-5):
    for row, node in visible.any(2).nonzero().tolist():
        path = visible[row, node].nonzero()[:, 0]
        assert_close(output[row, node], along(layer, state, tokens, row, path)[1][-1], tolerance)
    assert not output[~visible.any(2)].any()


def assert_commits(layer, tokens, paths, nodes):
    state, padded = committed(layer), [[*path, *[-1] * (nodes - len(path))] for path in paths]
    layer.commit(ints(padded), ints([len(path) for path in paths]))
    for row, path in enumerate(paths):
        assert_close(committed(layer)[row], along(layer, state, tokens, row, path)[0], 3e-5 if path else 0)


@each_kind
@pytest.mark.parametrize("levels", [[1], [5], [19], [1, 3, 17, 2]], ids=str)
@pytest.mark.sample(6)
def test_a_tree_is_scored_along_each_path_and_one_is_committed(kind, levels, way):
    layer, nodes = KINDS[kind](3, **way), sum(levels)
    tokens, visible, state = layer.tokens(3, nodes), trees(3, nodes), committed(layer)
    for x in tokens:
        x[~visible.any(2)] = NAN
    parts = [slice(sum(levels[:level]), sum(levels[: level + 1])) for level in range(len(levels))]
    outputs = [layer.tree([x[:, part] for x in tokens], visible[:, part, : part.stop]) for part in parts]
    assert torch.equal(committed(layer), state)
    assert_scores_every_path(layer, tokens, visible, torch.cat(outputs, dim=1), state)
    leaf = visible[1].any(1).nonzero()[-1, 0]
    assert_commits(layer, tokens, [[0, 1][:nodes], visible[1, leaf].nonzero()[:, 0].tolist(), []], nodes)


@each_kind
@pytest.mark.parametrize("counts", [[1, 0], [2, 0, 7], [70, 17]], ids=str)
def test_prefill_advances_each_row_by_its_own_count(kind, counts, way):
    layer = KINDS[kind](len(counts), **way)
    tokens, state = layer.tokens(len(counts), max(counts)), committed(layer)
    for row, count in enumerate(counts):
        for x in tokens:
            x[row, count:] = NAN
    output = layer.prefill(tokens, ints(counts))
    for row, count in enumerate(counts):
        after, expected = along(layer, state, tokens, row, range(count))
        assert_close(committed(layer)[row], after, 3e-5 if count else 0)
        assert not output[row, count:].any()
        if count:
            assert_close(output[row, :count], torch.stack(expected))


@pytest.mark.parametrize(
    ("kind", "argument", "poison"),
    [
        ("convolution", 0, NAN),
        *((kind, at, NAN) for kind in ("delta", "mamba2") for at in (1, 2, 3, 4)),
        ("delta", 2, INF),
    ],
)
def test_a_nan_reaches_only_its_descendants(kind, argument, poison, way):
    layer, parents = KINDS[kind](1, **way), ints([[-1, 0, 0, 1, 2, *[0] * 12, 4, 1]])
    tokens, visible, state = layer.tokens(1, 19), tree_mask_torch(parents), committed(layer)
    tokens[argument][0, 1] = poison
    output, spoilt = layer.tree(tokens, visible), visible[:, :, 1]
    assert not output[spoilt].isfinite().any()
    output[spoilt] = 0
    assert_scores_every_path(layer, tokens, visible & ~spoilt[..., None], output, state)
    assert_commits(layer, tokens, [[0, 2, 4, 17]], 19)


@pytest.mark.parametrize("decay", [0, -3000])
def test_repeated_keys_and_steep_decays_lose_no_precision(decay, way):
    """With equal keys and rates near 2, the terms of a power series for the solve reach a million."""
    layer = Scan(1, delta=True, **way)
    tokens, visible, state = layer.tokens(1, 18), trees(2, 18)[:1], committed(layer)
    tokens[1][:] = tokens[1][:, :1].clone()
    tokens[3] /= 100
    tokens[3][:, 2], tokens[4][:] = decay, 1.9
    assert_scores_every_path(layer, tokens, visible, layer.tree(tokens, visible), state)


@pytest.mark.parametrize("delta", [True, False])
def test_heads_wider_than_a_tile_in_several_groups(delta, way):
    layer = Scan(2, delta=delta, heads=4, groups=2, sizes=(32, 70), **way)
    tokens, visible, state = layer.tokens(2, 4), trees(3, 4)[:2], committed(layer)
    assert_scores_every_path(layer, tokens, visible, layer.tree(tokens, visible), state)
    assert_commits(layer, tokens, [[0, 1, 2], [0]], 4)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_tokens_keep_an_fp32_state(kind, dtype, way):
    layer = KINDS[kind](2, **way)
    tokens, visible, state = [x.to(dtype) for x in layer.tokens(2, 3)], trees(2, 3), committed(layer)
    output = layer.tree(tokens, visible)
    assert output.dtype == dtype
    assert_scores_every_path(layer, tokens, visible, output, state, 1e-2)
    assert_commits(layer, tokens, [[0, 1], []], 3)


@each_kind
@pytest.mark.skipif(not native.available(), reason="no native kernels")
def test_native_values_are_bit_equal_in_a_tree_in_text_and_step_by_step(kind):
    layer = KINDS[kind](1, backend="native", device="cpu")
    tokens, start, path = layer.tokens(1, 6), layer.states.clone(), [0, 2, 3, 5]
    in_tree = layer.tree(tokens, tree_mask_torch(ints([[-1, 0, 0, 2, 2, 3]])))[:, path]
    layer.commit(ints([path]), ints([4]))
    after = committed(layer)
    layer.states.copy_(start)
    assert torch.equal(layer.prefill([x[:, path] for x in tokens], ints([4])), in_tree)
    assert torch.equal(committed(layer), after)
    layer.states.copy_(start)
    for step, node in enumerate(path):
        alone = layer.tree([x[:, node : node + 1] for x in tokens], torch.ones(1, 1, 1, dtype=torch.bool))
        assert torch.equal(alone[:, 0], in_tree[:, step])
        layer.commit(ints([[0]]), ints([1]))


@each_kind
@pytest.mark.skipif(not native.available(), reason="no native kernels")
def test_native_commits_refuse_a_path_outside_the_nodes(kind):
    layer = KINDS[kind](2, backend="native", device="cpu")
    state = committed(layer)
    with pytest.raises(IndexError, match=f"request 1 leaves the {ROOM} nodes"):
        layer.commit(ints([[0], [ROOM]]), ints([1, 1]))
    assert torch.equal(committed(layer), state)
