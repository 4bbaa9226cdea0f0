"""The native programs' ops, against float64 and against their twins."""

import copy
import gc
import itertools
import math
import os
import platform
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

from specloop_kernels import native
from specloop_kernels.attention.tree import pooled_tree_attention
from specloop_kernels.layers import rowwise
from specloop_kernels.layers.rowwise import Norm
from specloop_kernels.native import library
from specloop_kernels.native.batch import Batch, Nodes
from specloop_kernels.native.panels import TYPES, Panels
from specloop_kernels.native.program import Program
from tests.kernels.oracles import path_to

pytestmark = pytest.mark.skipif(not native.available(), reason="no C compiler")

HERE = Path(__file__).parent
HALVES = TYPES[1:]
ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x.clamp(min=0),
    "tanh": torch.tanh,
}
UNLIMITED = (None, None, 0, False)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_near(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance, equal_nan=True)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)


def run(build, *inputs, **options):
    """The one result of `build(program, *operands)`."""
    program = Program()
    operands = [program.input(*x.shape[1:]) for x in inputs]
    return program.finish(build(program, *operands))(*inputs, **options)[0]


def random_norm(rng, heads, size):
    tables = [rng.choice([None, torch.randn(1, size), torch.randn(heads, size)]) for _ in range(2)]
    return Norm(*tables, rng.choice([1e-2, 1e-6]), size > 2 and rng.random() < 0.5)


def normalised(x, norm):
    x = x.double()
    if norm is None:
        return x
    x = x - x.mean(2, keepdim=True) * norm.centred
    x = x / (x.square().mean(2, keepdim=True) + norm.eps).sqrt()
    return x * (1 if norm.weight is None else norm.weight) + (0 if norm.bias is None else norm.bias)


class RandomMatmul:
    def __init__(self, seed, inputs=None):
        rng, sizes = random.Random(seed), [1, 2, 7, 15, 16, 17, 31, 32, 33, 64, 97, 130, 259]
        torch.manual_seed(seed)
        self.inputs, self.gated = inputs or rng.choice(sizes), seed % 3 == 0
        widths = [rng.choice(sizes)] * 2 if self.gated else rng.choices(sizes, k=rng.randint(1, 3))
        self.weights = [(torch.randn(width, self.inputs) / self.inputs**0.5).to(rng.choice(TYPES)) for width in widths]
        self.biases = [rng.choice([None, torch.randn(width)]) for width in widths]
        self.outputs, self.adds = widths[0] if self.gated else sum(widths), rng.random() < 0.5
        self.norm = rng.choice([None, random_norm(rng, 1, self.inputs)])
        self.activation = rng.choice([None, None, *ACTIVATIONS])
        program = Program()
        x, residual = program.input(1, self.inputs), program.input(1, self.outputs)
        matrices = list(zip(map(Panels, self.weights), self.biases, strict=True))
        options = dict(norm=self.norm, activation=self.activation, gated=self.gated)
        self.program = program.finish(
            program.multiply(x, matrices, residual=residual if self.adds else None, **options)
        )

    def arguments(self, rows):
        return torch.randn(rows, 1, self.inputs), torch.randn(rows, 1, self.outputs)

    def __call__(self, x, residual):
        return self.program(x, residual)[0]

    def exact(self, x, residual):
        x, activate = normalised(x, self.norm), ACTIVATIONS.get(self.activation, lambda y: y)
        parts = [x @ w.double().T + (0 if b is None else b) for w, b in zip(self.weights, self.biases, strict=True)]
        return (activate(parts[0]) * parts[1] if self.gated else activate(torch.cat(parts, 2))) + residual * self.adds


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25, 500])
def test_matmuls_equal_float64(rows):
    for seed in range(12 * rows, 12 * rows + 12):
        matmul = RandomMatmul(seed)
        arguments = matmul.arguments(rows)
        assert_near(matmul(*arguments), matmul.exact(*arguments))


@pytest.mark.parametrize(("seed", "inputs"), [*((seed, None) for seed in range(9)), (9, 3001), (10, 3001)])
def test_a_matmuls_row_does_not_depend_on_the_other_rows_or_the_threads(seed, inputs):
    matmul = RandomMatmul(seed, inputs)  # 3,001 inputs split the rows into blocks
    x, residual = matmul.arguments(110)
    whole = matmul(x, residual)
    assert_near(whole, matmul.exact(x, residual), 1e-4)
    for count, size in itertools.product([1, 2, 3], [1, 3, 6, 7, 13, 107]):
        with threads(count):
            assert_same(matmul(x[3 : 3 + size], residual[3 : 3 + size]), whole[3 : 3 + size])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_and_inf_stay_in_their_row_of_a_matmul(poison):
    for seed in range(12):
        matmul = RandomMatmul(seed)
        x, residual = matmul.arguments(2 + seed)
        clean = matmul(x, residual)
        x[0, 0, -1] = poison
        found = matmul(x, residual)
        assert_same(found[1:], clean[1:])
        assert found[0].isnan().all() or poison == math.inf


@pytest.mark.parametrize("dtype", TYPES)
def test_a_weights_nan_stays_in_its_column(dtype):
    weight = torch.randn(40, 9).to(dtype)
    weight[3, 8], weight[19, 0] = math.nan, math.inf
    x = torch.randn(3, 1, 9)
    assert_near(run(lambda p, x: p.multiply(x, [(Panels(weight), None)]), x), x.double() @ weight.double().T)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[1::2, ::3], lambda w: w[:1].expand(5, -1)])
@pytest.mark.parametrize("widened", [False, True])
def test_panels_hold_a_weight_exactly_in_the_narrowest_type(dtype, view, widened):
    weight = torch.randn(259, 301).to(dtype)
    weight = view(weight.float() if widened else weight)
    with threads(2):
        panels, ids = Panels(weight), torch.randperm(len(weight)).repeat(2, 1).T
        assert TYPES[panels.type] == dtype
        assert_same(panels.rows(ids), weight.float()[ids])


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_value_is_widened_exactly(dtype):
    weight = every_value(dtype)[:, None]
    panels = Panels(weight)
    assert_same(panels.rows(torch.arange(2**16)), weight.float())
    assert_same(run(lambda p, x: p.multiply(x, [(panels, None)]), torch.ones(1, 1, 1))[0].T, weight.float())
    numbers = weight[~weight.isnan()][:, None].float()
    narrowed = Panels(numbers)
    assert TYPES[narrowed.type] == dtype
    assert torch.equal(narrowed.rows(torch.arange(len(numbers))).view(torch.int32), numbers.view(torch.int32))


@pytest.mark.parametrize("dtype", HALVES)
def test_the_cache_rounds_as_torch_does_around_every_16_bit_value_and_tie(dtype):
    grid = every_value(dtype).double()
    grid = grid[grid.isfinite()].unique()
    past = 1.5 * grid[-1:] - 0.5 * grid[-2:-1]  # the tie that rounds to infinity
    points = torch.cat([every_value(dtype).float(), ((grid[1:] + grid[:-1]) / 2).float(), past.float(), -past.float()])
    values = torch.cat([points, *(points.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf))])[None, None]
    pool, zero = torch.zeros(1, 1, 1, 1 + values.numel(), dtype=dtype), torch.zeros(1, 1, dtype=torch.int64)
    batch = Batch(pool, zero[0], 1, [UNLIMITED], [Nodes(zero[0], zero, zero[0], zero, zero[None] == 0, 0)])
    found = run(lambda p, *qkv: p.attend(0, *qkv), torch.ones(1, 1, 1), torch.ones(1, 1, 1), values, batch=batch)
    assert_same(pool[0, :, :, 1:], values.to(dtype))
    assert_same(found, values.to(dtype).float())


@pytest.mark.parametrize("size", [1, 3, 16, 17, 64, 100])
def test_rowwise_ops_equal_float64_and_their_twins(size):
    rng = random.Random(size)
    for rows, heads, count in [(1, 1, 3), (5, 3, 1), (4, 2, 2), (33, 4, 3)]:
        x, y, turns = torch.randn(rows, heads, size), torch.randn(rows, heads, size), torch.randn(rows, 2, size)
        x[1:2, 0, -1] = math.nan
        norm, pairs = random_norm(rng, heads, size), torch.randint(size, (2, size), dtype=torch.int32)

        def check(name, exact, *arguments, count=count, **options):
            """The tensors of three dimensions are the program's inputs."""
            program, inputs = Program(), []

            def operand(each):
                if getattr(each, "ndim", 0) != 3:
                    return each
                inputs.append(each)
                return program.input(*each.shape[1:])

            out = getattr(program, name)(*map(operand, arguments), **{k: operand(v) for k, v in options.items()})
            with threads(count):
                (found,) = program.finish(out)(*inputs)
            assert_near(found, exact)
            assert_near(found, getattr(rowwise, name)(*arguments, **options, backend="torch"))
            assert_same(program(*(each[-1:] for each in inputs))[0], found[-1:])

        check("normalise", normalised(x, norm), x, norm)
        check("normalise", normalised(x, norm) + y, x, norm, residual=y)
        for kind, function in ACTIVATIONS.items():
            check("activate", function(x.double()) * y, x, kind, up=y)
        halves = torch.stack([torch.arange(size), torch.arange(size).roll(size // 2)]).int()
        for each, order in itertools.product((None, norm), (pairs, halves)):
            check("rotate", (normalised(x, each)[:, :, order] * turns[:, None]).sum(2), x, order, turns, norm=each)
        assert_same(run(Program.join, x, y[:, :, :2]), torch.cat([x, y[:, :, :2]], 2))


@pytest.mark.parametrize("kind", rowwise.ACTIVATIONS)
def test_activations_hold_over_the_whole_range(kind):
    sizes = torch.cat([torch.logspace(-30, 12, 2000), torch.linspace(0, 100, 4001), torch.tensor([math.nan])])
    x = torch.cat([sizes, -sizes])[None, None]
    found, exact = run(lambda p, x: p.activate(x, kind), x), ACTIVATIONS[kind](x.double())
    torch.testing.assert_close(found.double(), exact, rtol=2e-6, atol=0 if kind == "tanh" else 3e-7, equal_nan=True)


def test_a_long_program_reuses_memory_and_reads_views():
    weight, norm, x = torch.randn(20, 10) / 3, Norm(None, None, 1e-6, False), torch.randn(7, 1, 10)
    program = Program()
    states, exact = [program.input(1, 10)] * 2, [x.double()] * 2
    for _ in range(6):
        both = program.multiply(states[-1], [(Panels(weight), None)], norm=norm)
        gated = program.activate(both.columns(0, 1, 10, 10), "tanh", up=both.columns(10, 1, 10, 10))
        states.append(program.normalise(gated, norm, residual=states[-2]))
        gate, up = (normalised(exact[-1], norm) @ weight.double().T).chunk(2, 2)
        exact.append(normalised(gate.tanh() * up, norm) + exact[-2])
    last = states[-1]
    program.finish(states[3], program.join(last.columns(0, 2, 5, 3), last.columns(3, 2, 5, 2)))
    program, kept = copy.deepcopy(program), x.clone()
    gc.collect()
    with threads(3):
        middle, end = program(x)
    assert_near(middle, exact[3])
    assert_near(end, exact[-1].view(7, 2, 5), 1e-3)
    assert_same(x, kept)


class RandomAttention:
    """Two blocks of trees, in layer 1 of a pool that holds NaN wherever there is no text or earlier node."""

    ROOM = 150  # more than two tiles of keys

    def __init__(self, seed, dtype=torch.float32, span=UNLIMITED, scoring=()):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.kv_heads, group = rng.choice([(1, 1), (2, 3), (3, 2), (1, 17)])
        self.heads, self.sizes = self.kv_heads * group, rng.choice([(1, 1), (12, 6), (7, 65), (64, 64), (33, 130)])
        options = dict(scale=0.2, softcap=1.5, sinks=torch.randn(self.heads))
        self.span, self.scoring = span, {key: options[key] for key in scoring}
        self.offsets = torch.randperm(5) * (self.ROOM + 9) + torch.randint(9, (5,))
        self.pool = torch.full((2, self.kv_heads + 1, 5 * (self.ROOM + 9), sum(self.sizes) + 3), math.nan, dtype=dtype)
        self.blocks = [self._block(rng, 3, 9, rng.choice([4, 9]), 2), self._block(rng, 1, 21, 21, 0)]
        self.cells = [(block, *divmod(c, block.tokens.shape[1])) for block in self.blocks for c in block.cells.tolist()]
        shapes = (self.heads, self.sizes[0]), *((self.kv_heads, size) for size in self.sizes)
        self.inputs = [torch.randn(len(self.cells), *shape).to(dtype).float() for shape in shapes]

    def _block(self, rng, rows, nodes, new, first_slot):
        starts = torch.tensor(rng.sample([0, 1, 7, 16, 60, self.ROOM - nodes], rows))
        depths, visible = torch.zeros(nodes, rows, dtype=torch.int64).T, torch.zeros(rows, nodes, nodes, dtype=bool)
        tokens = torch.randint(-1, 5, (rows, new))
        for row in range(rows):
            parents = [-1, *(rng.choice([node, rng.randint(0, node)]) for node in range(nodes - 1))]
            for node in range(nodes):
                visible[row, node, path := path_to(node, parents)] = True
                depths[row, node] = len(path) - 1
            if self.span[3]:  # a block sees its later tokens, unless it is causal
                visible[row] = True
            first = self.offsets[first_slot + row]
            self.pool[1, : self.kv_heads, first : first + starts[row] + nodes - new, : sum(self.sizes)].normal_()
        cells = ((tokens >= 0) | (torch.rand(rows, new) < 0.5)).flatten().nonzero()[:, 0]
        return Nodes(cells, tokens, starts, depths, visible[:, nodes - new :], first_slot)

    def __call__(self, pool=None, layer=1, room=ROOM):
        self.written = self.pool.clone() if pool is None else pool
        batch = Batch(self.written, self.offsets, room, [(1, 1, 0, True), self.span], self.blocks)
        return run(lambda p, *qkv: p.attend(layer, *qkv, **self.scoring), *self.inputs, batch=batch)

    def exact(self):
        """The outputs and the pool, one token and one key at a time."""
        (window, chunk, first, causal), (key_size, value_size), pool = self.span, self.sizes, self.pool.double()
        layer, out = pool[1, : self.kv_heads, :, : key_size + value_size], []
        for (block, row, column), key, value in zip(self.cells, *self.inputs[1:], strict=True):
            node = column + block.depths.shape[1] - block.tokens.shape[1]
            if block.tokens[row, column] >= 0:
                layer[:, self.offsets[block.first_slot + row] + block.starts[row] + node] = torch.cat([key, value], 1)
        for (block, row, column), query in zip(self.cells, self.inputs[0].double(), strict=True):
            start, depths = int(block.starts[row]), block.depths[row].tolist()
            old = len(depths) - block.tokens.shape[1]
            present, at = [True] * old + (block.tokens[row] >= 0).tolist(), start + depths[old + column]
            positions = [*range(start), *(start + depth for depth in depths)]
            related = [True] * start + (block.visible[row, column] & torch.tensor(present)).tolist()
            seen = [
                int(self.offsets[block.first_slot + row]) + entry
                for entry, k in enumerate(positions)
                if related[entry] and present[old + column] and (k >= first or k == at) and not (causal and k > at)
                if (not window or at - k < window) and (not chunk or at // chunk == k // chunk)
            ]
            keys, values = layer[:, seen].repeat_interleave(self.heads // self.kv_heads, 0).split(self.sizes, 2)
            scores = (keys * query[:, None]).sum(2) * self.scoring.get("scale", key_size**-0.5)
            if cap := self.scoring.get("softcap"):
                scores = cap * (scores / cap).tanh()
            sinks = self.scoring.get("sinks", torch.full((self.heads,), -math.inf))
            out.append((torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1, None] * values).sum(1))
        return torch.stack(out), pool.to(self.pool.dtype)

    def twin(self):
        pool = self.pool[1, : self.kv_heads, :, : sum(self.sizes)].nan_to_num()
        span, out = dict(zip(["window", "chunk", "first", "causal"], self.span, strict=True)), []
        parts = (x.split([len(block.cells) for block in self.blocks]) for x in self.inputs)
        for (cells, tokens, starts, depths, visible, slot), *flat in zip(self.blocks, *parts, strict=True):
            grids = [x.new_zeros(tokens.numel(), *x.shape[1:]).index_copy(0, cells, x) for x in flat]
            depths, nodes = depths.contiguous().clone(), depths.shape[1]
            depths[:, nodes - tokens.shape[1] :][tokens < 0] = -1
            ancestors = (visible.long() << torch.arange(nodes)).sum(2, keepdim=True)
            places = pool, self.offsets[slot : slot + len(tokens)], starts, depths, ancestors
            grids = [x.unflatten(0, tokens.shape) for x in grids]
            found = pooled_tree_attention(*grids, *places, **span, **self.scoring, backend="torch")
            out.append(found.flatten(0, 1)[cells])
        return torch.cat(out)


SPANS = [
    UNLIMITED,
    (1, None, 0, False),
    (5, None, 0, False),
    (None, 4, 0, False),
    (None, None, 1, False),
    (None, None, 9, False),
    (None, None, 0, True),
    (6, 8, 3, True),
    (2**40, 2**40, 0, False),
    (None, None, 2**32, False),
]


@pytest.mark.parametrize("span", SPANS, ids=str)
def test_attention_equals_float64_and_its_twin_on_any_threads(span):
    scorings = [(), ("scale", "softcap"), ("sinks",), ("softcap", "sinks")]
    for seed, (dtype, scoring) in enumerate(zip([*TYPES, torch.float32], scorings, strict=True), 4 * SPANS.index(span)):
        attention = RandomAttention(seed, dtype, span, scoring)
        found, (expected, pool) = attention(), attention.exact()
        assert found.isfinite().all()
        assert_near(found, expected)
        assert_same(attention.written, pool)
        if dtype == torch.float32 and max(limit or 0 for limit in span) < 2**31:
            assert_near(found, attention.twin())
        for count in (2, 3):
            with threads(count):
                assert_same(attention(), found)


@pytest.mark.parametrize("span", SPANS[:6], ids=str)
def test_a_node_gets_the_very_output_of_its_path_decoded_alone(span):
    attention = RandomAttention(SPANS.index(span), span=span, scoring=["sinks"])
    tree = attention.blocks[1]
    tree = tree._replace(tokens=tree.tokens.abs(), cells=torch.arange(21))
    inputs = [torch.randn(21, *x.shape[1:]) for x in attention.inputs]
    attention.blocks, attention.inputs = [tree], inputs
    whole, pool = attention(), attention.pool.clone()
    for depth, node in enumerate(tree.visible[0, -1].nonzero()[:, 0].tolist()):
        root = tree.depths[:, :1]
        attention.blocks = [Nodes(root[0], root, tree.starts + depth, root, tree.visible[:, :1, :1], 0)]
        attention.inputs = [x[node : node + 1] for x in inputs]
        assert_same(attention(pool)[0], whole[node])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(3), ids=["query", "key", "value"])
def test_nan_and_inf_reach_only_the_tokens_that_see_them(which, poison):
    attention = RandomAttention(3)
    clean = attention()
    for row in [at for at, (block, *cell) in enumerate(attention.cells) if block.tokens[tuple(cell)] >= 0][1::9]:
        attention.inputs[which][row] = poison
    found, spoilt = attention(), ~attention.exact()[0].isfinite().flatten(1).all(1)
    assert spoilt.any() and not spoilt.all()
    assert_same(found[~spoilt], clean[~spoilt])
    assert not found[spoilt].isfinite().any()


HUGE = 2**63 - 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *itertools.product(["starts", "offsets", "cells", "first_slot"], [-1, HUGE, -HUGE]),
        ("starts", RandomAttention.ROOM - 20),
        ("offsets", 5 * (RandomAttention.ROOM + 9) - 20),
        ("cells", 21),
        ("first_slot", 5),
        ("depths", HUGE),
        ("depths", 2**32),
        ("room", 20),
        ("layer", 2),
        ("rows", 1),
        ("rows", -1),
        ("heads", 2),
        ("channels", 4),
    ],
)
def test_a_pass_that_lies_outside_its_pool_is_refused_before_any_write(field, value):
    attention = RandomAttention(0)
    attention.blocks[1].tokens.fill_(0)
    attention()
    options = {"room": HUGE} if value == HUGE else {}
    if field in ("room", "layer"):
        options[field] = value
    elif field == "first_slot":
        attention.blocks[1] = attention.blocks[1]._replace(first_slot=value)
    elif field == "offsets":
        attention.offsets[0] = value
    elif field in Nodes._fields:
        getattr(attention.blocks[1], field)[-1] = value
    elif field == "rows":
        attention.inputs = [torch.cat([x, x])[: len(x) + value] for x in attention.inputs]
    else:  # one fewer than it needs
        attention.pool = (attention.pool[:, value:] if field == "heads" else attention.pool[..., value:]).contiguous()
    with pytest.raises(IndexError, match="outside its KV pool"):
        attention(**options)
    assert_same(attention.written, attention.pool)


def test_a_malformed_batch_is_refused():
    attention = RandomAttention(0)
    pool, offsets, block = attention.pool, attention.offsets, attention.blocks[0]
    good = dict(pool=pool, offsets=offsets, room=64, spans=[UNLIMITED] * 2, blocks=[block])
    Batch(**good)
    spans = [(0, None, 0, False), (None, -1, 0, False), (None, None, -1, False), (None, None)]
    for change in [
        *({"pool": each} for each in (pool.double(), pool[0], pool[..., 1:], pool.to("meta"))),
        *({"offsets": each} for each in (offsets.int(), offsets[::2], offsets[None])),
        *({"spans": each} for each in ([UNLIMITED], *([span] * 2 for span in spans))),
        *({"blocks": [block._replace(**{name: getattr(block, name).int()})]} for name in Nodes._fields[:5]),
        *({"blocks": [block._replace(**{name: getattr(block, name).to("meta")})]} for name in Nodes._fields[:5]),
        *({"blocks": [block._replace(**{name: getattr(block, name)[::2]})]} for name in Nodes._fields[:5]),
        {"blocks": [block._replace(depths=block.depths[:, :2], visible=block.visible[:, :, :2])]},
    ]:
        with pytest.raises((TypeError, ValueError)):
            Batch(**good | change)
    with pytest.raises(IndexError, match="batch"):
        run(lambda p, *qkv: p.attend(0, *qkv), *attention.inputs)


def test_a_malformed_program_is_refused():
    program, panels, norm = Program(), Panels(torch.randn(6, 4)), Norm(None, None, 1e-6, False)
    x, heads, turns = program.input(1, 4), program.input(3, 4), program.input(2, 4)
    pairs, layer, out = torch.zeros(2, 4, dtype=torch.int32), [(panels, None)], program.activate(x, "relu")
    for cause, bad in [
        ("empty", partial(Panels, torch.zeros(0, 4))),
        ("weight must be", partial(Panels, torch.zeros(4, 4).double())),
        ("weight must have", partial(Panels, torch.zeros(4))),
        *(("ids must be", partial(panels.rows, torch.tensor([0, each]))) for each in (-1, 6, HUGE, 0.0)),
        *(("exceed", partial(x.columns, *each)) for each in [(1, 1, 4, 4), (-1, 1, 1, 1), (0, 2, 3, 2), (0, 1, 1, 0)]),
        ("x must be", partial(program.multiply, heads, layer)),
        ("needs a matrix", partial(program.multiply, x, [])),
        ("gated", partial(program.multiply, x, layer, gated=True)),
        ("bias", partial(program.multiply, x, [(panels, torch.zeros(5))])),
        ("residual", partial(program.multiply, x, layer, residual=x)),
        ("residual", partial(program.normalise, x, norm, residual=heads)),
        ("norm's weight", partial(program.normalise, x, norm._replace(weight=torch.ones(1, 3)))),
        ("norm's weight", partial(program.normalise, heads, norm._replace(weight=torch.ones(2, 4)))),
        ("unknown activation", partial(program.activate, x, "swish")),
        ("up must be", partial(program.activate, x, "relu", up=heads)),
        *(("pairs must", partial(program.rotate, x, each, turns)) for each in (pairs - 1, pairs + 4, pairs.long())),
        ("turns must be", partial(program.rotate, x, pairs, heads)),
        ("adjacent", partial(program.rotate, x, pairs, heads.columns(0, 2, 8, 4))),
        ("y must be", partial(program.join, x, heads)),
        ("cannot share", partial(program.attend, 0, heads, turns, turns)),
        ("layer -1", partial(program.attend, -1, x, x, x)),
        ("keys must be", partial(program.attend, 0, heads, x, heads)),
        ("sinks", partial(program.attend, 0, heads, x, x, sinks=torch.zeros(1))),
        ("of this program", partial(program.activate, Program().input(1, 999), "relu")),
        *(
            ("distinct results", partial(program.finish, *each))
            for each in ([x], [out, out], [out.columns(0, 1, 2, 2)])
        ),
    ]:
        with pytest.raises((IndexError, TypeError, ValueError), match=cause):
            bad()
    first, second, third = torch.ones(2, 1, 4), torch.ones(2, 3, 4), torch.ones(2, 2, 4)
    assert_same(program.finish(out)(first, second, third)[0], first)
    for inputs in [
        (first, second),
        (first, third, second),
        (first, second[:1], third),
        (first.to("meta"), second, third),
    ]:
        with pytest.raises(ValueError):
            program(*inputs)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize(("flags", "name"), [("-mavx2 -mfma -mf16c", "AVX2"), ("", "generic")])
def test_the_kernels_pass_on_other_instruction_sets(flags, name):
    if flags and native.instruction_set() == "generic":
        pytest.skip("this CPU has no AVX2")
    script = (
        "import sys, pytest; from specloop_kernels import native;"
        f"assert native.instruction_set() == {name!r}; sys.exit(pytest.main(sys.argv[1:]))"
    )
    files = [
        HERE / f"test_{each}.py" for each in ("native", "native_integers", "bookkeeping", "compact", "distillation")
    ]
    command = [sys.executable, "-c", script, "-q", "-x", "-m", "not slow and not gpu", "-k", "not triton", *files]
    done = subprocess.run(command, env={**os.environ, "SPECLOOP_CFLAGS": flags}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def run_harness(folder, compiler, flags, emulator=()):
    """Checks its errors, and returns its float and its integer instruction set."""
    flags = [*(flag for flag in library.FLAGS if flag != "-shared"), *flags.split(), f"-I{library.SOURCES}"]
    sources, harness = [HERE / "native_harness.c", *library.SOURCES.glob("*.c")], folder / "harness"
    built = subprocess.run([compiler, *flags, *sources, "-o", harness, "-lm"], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    if emulator and not shutil.which(emulator[0]):
        pytest.skip("they compile, but there is no emulator")
    output = subprocess.run([*emulator, harness], capture_output=True, text=True, check=True).stdout
    floats, integers, *errors = output.split()
    assert len(errors) == 14 and all(float(error) < 1e-5 for error in errors), output
    return int(floats), int(integers)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="no compiler for aarch64")
def test_the_kernels_compile_for_neon_and_run_in_an_emulator(tmp_path):
    flags = "-static -march=armv8.2-a+dotprod"
    assert run_harness(tmp_path, "aarch64-linux-gnu-gcc", flags, ["qemu-aarch64", "-cpu", "max"]) == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "flags", "sets"),
    [("avx_vnni", "-march=haswell -mavxvnni", (2, 1)), ("avx512bw", "-march=skylake-avx512", (1, 2))],
)
def test_the_integer_kernels_of_other_x86_cpus(tmp_path, feature, flags, sets):
    features = Path("/proc/cpuinfo")
    if not features.exists() or feature not in features.read_text().split():
        pytest.skip(f"this CPU has no {feature}")
    assert run_harness(tmp_path, "cc", flags) == sets
