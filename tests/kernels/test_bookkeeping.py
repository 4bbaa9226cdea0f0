"""The ops around a step's forward pass, in torch, Triton and C, against plain Python."""

import math
import random

import pytest
import torch

from specloop_kernels import ancestry, native, ngram_search, prune_tree, verify_greedy, verify_match
from specloop_kernels.backend import HAS_TRITON
from specloop_kernels.bookkeeping import flatten, ring, step_result, text, validate
from specloop_kernels.drafting import dynamic_tree, levels
from tests.kernels import oracles
from tests.kernels.inputs import INF, NAN, ints, random_trees, sampling, strided

in_c = pytest.mark.skipif(not native.available(), reason="no C compiler")
in_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture(
    params=[
        pytest.param(("torch", "cpu"), id="torch"),
        pytest.param(("native", "cpu"), id="native", marks=in_c),
        pytest.param(("triton", "cpu"), id="triton", marks=in_triton),
        pytest.param(("triton", "cuda"), id="cuda", marks=on_gpu),
    ]
)
def run(request):
    """Calls an op on CPU tensors, and copies back what it changed in place."""
    backend, device = request.param

    def moved(value):
        return value.to(device) if isinstance(value, torch.Tensor) else value

    def call(op, *args, **options):
        there = list(map(moved, args))
        result = op(*there, **{key: moved(value) for key, value in options.items()}, backend=backend)
        for arg, changed in zip(args, there, strict=True):
            if changed is not arg and arg.is_contiguous():
                arg.copy_(changed)
        return [part.tolist() for part in result] if isinstance(result, tuple) else result

    call.backend = backend
    return call


def tree_mask_of(parents):
    paths = [oracles.path_to(node, parents) for node in range(len(parents))]
    return [len(path) - 1 for path in paths], [[node in path for node in range(len(parents))] for path in paths]


def by_request(parts):
    return list(zip(*parts, strict=True))


@pytest.mark.parametrize("nodes", [1, 5, 33, pytest.param(256, marks=pytest.mark.slow)])
def test_tree_mask(run, nodes):
    _, parents = random_trees(2, nodes, 9)
    assert by_request(run(ancestry.tree_mask, strided(parents, 0))) == list(map(tree_mask_of, parents.tolist()))


def validated(tokens, parents, root, room, covered, vocab):
    def sound(node, token, parent):
        if node == 0 or token == -1:
            return parent == -1 and (node > 0 or token == root)
        return 0 <= token < vocab and covered[node] and parent in range(node) and tokens[parent] != -1

    nodes = list(enumerate(zip(tokens, parents, strict=True)))
    flaw = next((node for node, pair in nodes if root != -1 and not sound(node, *pair)), -1)
    if root == -1 or flaw >= 0:
        tokens, parents = oracles.padded([root], len(nodes)), [-1] * len(nodes)
    depths, visible = tree_mask_of(parents)
    cut = ([x if depth <= room else -1 for x, depth in zip(xs, depths, strict=True)] for xs in (tokens, parents))
    return *cut, depths, visible, flaw


@pytest.mark.parametrize(("batch", "nodes"), [(4, 1), (24, 6), (3, 19)])
def test_validation(run, batch, nodes):
    rng, (tokens, parents) = random.Random(0), random_trees(batch, nodes, 9)
    roots, room, covered = tokens[:, 0].clone(), torch.randint(nodes, (batch,)), torch.rand(batch, nodes) > 0.02
    roots[2::7] = -1
    for row in range(2, batch):
        rng.choice([tokens, parents])[row, rng.randrange(nodes)] = rng.choice([-2, -1, 0, 3, 9, 2**32, -(2**40)])
    tokens[1, -1], parents[1, -1], covered[1] = 9, 0, True
    rows = by_request(part.tolist() for part in (tokens, parents, roots, room, covered))
    found = run(validate.validate_tree, strided(tokens, 0), parents, roots, room, 9, covered=covered)
    assert by_request(found) == [validated(*row, 9) for row in rows]
    assert max(found[-1]) >= 0 > min(found[-1])


@pytest.mark.parametrize("context_limit", [None, 6])
def test_bounds(run, context_limit):
    history, lengths, active = torch.randint(50, (12, 9)), torch.randint(1, 9, (12,)), torch.rand(12) < 0.8
    limits = lengths + torch.randint(7, (12,))
    found = run(text.step_bounds, history, lengths, limits, active, depth=3, context_limit=context_limit)
    for row, result in enumerate(by_request(found)):
        length = int(lengths[row])
        fitting = [n for n in range(4) if length + n + 1 <= limits[row] and length + n <= (context_limit or INF)]
        root, room = (history[row, length - 1], max(fitting, default=0)) if active[row] else (-1, 0)
        assert result == (root, length - 1, room)


@pytest.mark.parametrize(("width", "root"), [(1, True), (4, True), (4, False), (40, False)])
def test_uncached_text(run, width, root):
    history, lengths, wanted = torch.randint(50, (8, 9)), torch.randint(1, 10, (8,)), torch.rand(8) < 0.8
    before = torch.randint(7, (8,))
    found = run(text.uncached_text, history, lengths, cached := before.clone(), wanted, width=width, root=root)
    for row, result in enumerate(by_request(found)):
        start = min(before[row], lengths[row] - 1)
        unread = history[row, start : lengths[row] - int(not root)].tolist()[: width * wanted[row]]
        chain = tree_mask_of(list(range(-1, width - 1)))
        assert result == (oracles.padded(unread, width), start, *chain, [max(len(unread) - 1, 0)])
        assert cached[row] == before[row] + len(unread)


def test_step_result(run):
    tokens, parents = (
        ints([[7, 1, 2, -1], [8, -1, -1, -1], [5, 4, 3, 2]]),
        ints([[-1, 0, 1, -1], [-1] * 4, [-1, 0, 0, 2]]),
    )
    path, kept_path = (
        ints([[0, 1, -1, -1], [0, -1, -1, -1], [0, 2, 3, -1]]),
        ints([[0, 1, -1, -1], *[[0, -1, -1, -1]] * 2]),
    )
    kept = kept_path, ints([[1, 6, -1, -1], [9, -1, -1, -1], [3, -1, -1, -1]]), ints([2, 1, 1])
    draft, active = (tokens + 50, parents + 70, ints([-1, 2, -1])), torch.tensor([True, True, False])
    assert run(step_result.pack_result, tokens, parents, *draft, path, ints([2, 1, 3]), *kept, active).tolist() == [
        [2, 1, 2, 2, 1, -1, *[1, 6, -1, -1], *[0, 1, -1, -1], *[7, 1, 2, -1], *[-1, 0, 1, -1]],
        [1, 0, 0, 0, 1, 2, *[9, -1, -1, -1], *[0, -1, -1, -1], *[58, 49, 49, 49], *[69] * 4],
        [1, 2, 2, 3, 0, -1, *[3, -1, -1, -1], *[0, -1, -1, -1], *[5, 4, 3, 2], *[-1, 0, 0, 2]],
    ]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_path_is_stored_by_position(run, dtype):
    paths, lengths = [[0, 2, 3], [], [0]], [7, 3, 2]
    features, stored = torch.randn(3, 5, 21).to(dtype), torch.randn(3, 4 + 1, 21).to(dtype)
    expected = stored.clone()
    for row, path in enumerate(paths):
        for back, node in enumerate(reversed(path)):
            expected[row, (lengths[row] - 2 - back) % 4] = features[row, node]
    path, count = ints([oracles.padded(path, 5) for path in paths]), ints(list(map(len, paths)))
    run(ring.store_path, stored, strided(features, NAN), path, count, ints(lengths), most=3)
    assert torch.equal(stored[:, :4], expected[:, :4])


@pytest.mark.parametrize(("nodes", "new"), [(1, 1), (5, 5), (70, 3)])
def test_flattening(run, nodes, new):
    (tokens, parents), old, starts = random_trees(2, nodes, 9), nodes - new, [11, 4]
    tokens[1, -1] = -1
    depths, visible = ancestry.tree_mask(parents, backend="torch")
    found = run(flatten.flatten_block, tokens[:, old:], ints(starts), strided(depths, 0), visible[:, old:])
    for row, result in enumerate(by_request(found)):
        row_depths, words = oracles.ancestry(parents[row].tolist())
        row_depths[old:] = [level if tokens[row, node] >= 0 else -1 for node, level in enumerate(row_depths)][old:]
        positions = [starts[row] + level if level >= 0 else 0 for level in row_depths[old:]]
        cells = list(range(row * new, (row + 1) * new))
        assert result == (
            [max(token, 0) for token in tokens[row, old:].tolist()],
            positions,
            cells,
            row_depths,
            words[old:],
        )


@pytest.mark.parametrize(
    ("vocab", "width", "normalise", "dtype"),
    [
        (2, 3, True, torch.float32),
        (700, 1, False, torch.float32),
        (1003, 4, True, torch.float32),
        (40, 2, True, torch.float64),
    ],
)
def test_top_tokens(run, monkeypatch, vocab, width, normalise, dtype):
    monkeypatch.setattr("specloop_kernels.runtime.INTERPRETER_BLOCK", 512)
    logits, tokens, ids = 3 * torch.randn(3, 3, vocab, dtype=dtype), torch.zeros(3, 3).long(), torch.randperm(vocab) + 5
    logits[0, 1, :-1], logits[0, 2], logits[1, 0, vocab // 2], logits[1, 1, -1], tokens[1, 2] = -INF, -INF, NAN, INF, -1
    if vocab > 600 and (width == 1 or run.backend != "torch"):
        logits[0, 0, [130, 131, 600 if width == 1 else 300]] = 20
    options = {"width": width, "ids": ids if normalise else None, "normalise": normalise}
    best, scores = run(levels.top_tokens, strided(logits, INF), strided(tokens, 0), torch.arange(3) < 2, **options)
    for row, node in torch.ones(3, 3).nonzero().tolist():
        x = logits[row, node].tolist()
        order = [v for v in sorted(range(vocab), key=lambda v: -x[v]) if row == 0 and x[v] > -INF][:width]
        total = math.log(sum(map(math.exp, x))) if normalise and order else 0
        assert best[row][node] == oracles.padded([int(ids[v]) if normalise else v for v in order], width)
        expected = [x[v] - total for v in order] + [-INF] * (width - len(order))
        assert scores[row][node] == pytest.approx(expected, abs=1e-5)


def test_appending_a_level(run):
    tokens, children = ints([[9, 1, 2], [8, 3, -1]]), ints([[[10, 11], [20, 21]], [[30, -1], [40, 41]]])
    assert run(levels.append_level, tokens, children, ints([-1, 0, 0, 1, 1, 2]), ints([0, 0, 1, 0, 1, 0])) == [
        [[9, 1, 2, 10, 11, 20], [8, 3, -1, 30, -1, -1]],
        [[-1, 0, 0, 1, 1, 2], [-1, 0, -1, 1, -1, -1]],
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("width", "nodes", "keep", "expand"), [(1, 9, -INF, -INF), (3, 5, -INF, -INF), (3, 30, -3, -1.5)]
)
def test_growing_candidates(run, dtype, width, nodes, keep, expand):
    """Scores are whole halves, so that sums are exact and ties are common."""
    batch, capacity, level = 3, 1 + (1 + 2 * width) * width, range(1)
    table, scores = dynamic_tree.new_candidates(ints([4, 5, 6]), capacity), torch.zeros(batch, capacity, dtype=dtype)
    candidates, scratch = [[(4 + row, -1, 0.0)] for row in range(batch)], [[0] for _ in range(batch)]
    for expanded in (width, width, 0):
        children = torch.randint(-1, 7, (batch, len(level), width))
        steps = torch.randint(4, children.shape).to(dtype) / -2
        steps[2, -1, -1] = NAN
        options = {
            "start": level.start,
            "expanded": expanded,
            "nodes": nodes,
            "keep_floor": keep,
            "expand_floor": expand,
        }
        run(dynamic_tree.grow_candidates, table, scores, children, steps, **options)
        for row, (found, sources) in enumerate(zip(candidates, scratch, strict=True)):
            first = len(found)
            for source, tokens, logs in zip(
                sources[level.start :], children[row].tolist(), steps[row].tolist(), strict=True
            ):
                for token, step in zip(tokens, logs, strict=True):
                    score = found[source][2] + step if min(source, token) >= 0 else -INF
                    found.append((token, max(source, 0), score if score >= keep else -INF))
            all_scores = [score for _, _, score in found]
            best = sorted(range(first, len(found)), key=lambda at: -all_scores[at])[:expanded]
            best = [at for at in best if sum(score >= all_scores[at] for score in all_scores) < nodes]
            sources += oracles.padded(sorted(at for at in best if -INF < all_scores[at] >= expand), expanded)
        level = range(level.stop, level.stop + width)
    for row, (found, sources) in enumerate(zip(candidates, scratch, strict=True)):
        assert by_request([*table[:2, row].tolist(), scores[row].tolist()]) == found
        expected = [(found[at][0], (at - 1) // width, at) if at > 0 else (-1, -1, -1) for at in sources[1:]]
        assert by_request(table[2:, row, 1 : len(sources)].tolist()) == expected


@in_c
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("nodes", [1, 7, 50])
def test_c_prunes_as_the_twin_does(dtype, nodes):
    tokens, parents = random_trees(9, 40, 9)
    scores = torch.zeros(9, 40, dtype=dtype)
    for node in range(1, 40):
        scores[:, node] = scores[range(9), parents[:, node]] - torch.randint(3, (9,))
    scores[tokens < 0], tokens[8, 0] = NAN, -1
    found, expected = (prune_tree(tokens, parents, scores, nodes, backend=each) for each in ("native", "torch"))
    torch.testing.assert_close(found, expected)


@in_c
@pytest.mark.parametrize("pick", ["earliest", "latest"])
@pytest.mark.parametrize(("min_ngram", "max_ngram", "depth", "matches"), [(1, 1, 1, 1), (2, 4, 5, 3), (1, 99, 40, 64)])
def test_c_finds_ngrams(pick, min_ngram, max_ngram, depth, matches):
    history, lengths = torch.randint(3, (6, 50)), [50, 19, 33, 1, 0, 70]
    history[1] = 0
    options = {"min_ngram": min_ngram, "max_ngram": max_ngram, "depth": depth, "matches": matches, "pick": pick}
    expected = [oracles.ngram(row[:length], **options) for row, length in zip(history.tolist(), lengths, strict=True)]
    assert ngram_search(strided(history, 0), ints(lengths), **options, backend="native").tolist() == expected


@in_c
def test_c_noise_is_the_twins():
    streams, positions, steps = ints([0, -3, 2**40 + 5]), ints([7, 2**33, 0]), ints([0, 1, 9])
    for options in ({}, {"steps": steps, "purposes": steps + 1000}, {"ids": torch.randint(50_001, (999,))}):
        found, expected = (
            levels.draft_gumbel(streams, positions, 50_001, **options, backend=each) for each in ("native", "torch")
        )
        torch.testing.assert_close(found, expected, rtol=3e-7, atol=5e-7)


@in_c
@pytest.mark.parametrize(("nodes", "vocab"), [(1, 1), (33, 11), (6, 300)])
def test_c_verifies_as_defined(nodes, vocab):
    logits, (tokens, parents) = 4 * torch.randn(6, nodes, vocab), random_trees(6, nodes, vocab)
    logits[1] = logits[1].round()  # ties
    params = sampling(
        {"stream": -3}, {"temperature": 0.0}, {"temperature": 9.0, "stream": 8}, {"temperature": 0.05}, {}, {}
    )
    positions, thresholds = torch.randint(99, (6, nodes)), logits.median(2).values
    logits[4, nodes // 3, -1], logits[2, -1, 0], logits[3, -1] = NAN, INF, -INF
    for arguments in ((), (params, positions, thresholds)):
        choices = oracles.choices(logits, *arguments)
        guessed = ints(choices).gather(1, parents.clamp(min=0))
        tree = torch.where((parents >= 0) & (guessed >= 0) & (torch.rand(6, nodes) < 0.9), guessed, tokens), parents
        tree[0][5, 0] = -1
        if arguments:
            verdict = verify_match(
                strided(logits, INF), *tree, params, positions, thresholds=thresholds, backend="native"
            )
        else:
            verdict = verify_greedy(strided(logits, INF), *tree, backend="native")
        oracles.assert_verdict(verdict, choices, *tree)


@in_c
@pytest.mark.parametrize("temperature", [1e-30, 0.1, 0.7])
def test_c_skips_no_token_that_could_win(temperature):
    """Enough rows for threads, and one high token, so that the rest win only with large noise."""
    logits, roots = torch.randn(64, 1, 5000) * temperature, torch.zeros(64, 1).long()
    logits[:, :, 77] = 9 * temperature
    params = sampling(*({"temperature": temperature, "stream": row} for row in range(64)))
    found, expected = (
        verify_match(logits, roots, roots - 1, params, roots, backend=each) for each in ("native", "torch")
    )
    torch.testing.assert_close(found, expected)
    assert temperature < 1e-9 or 8 < (found[1] == 77).sum() < 56
