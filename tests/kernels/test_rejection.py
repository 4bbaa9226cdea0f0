import math
from functools import partial

import pytest
import torch
from scipy.stats import chisquare

import specloop_kernels as kernels
from tests.kernels import oracles
from tests.kernels.inputs import INF, NAN, each_dtype, floats, ints, random_trees, sampling, shared_cases, strided

each_rule = pytest.mark.parametrize("rule", ["rejection", "block", "traversal"])
each_draft = pytest.mark.parametrize("draft", ["one_hot", "with_replacement", "without_replacement"])


def draw_child(tokens, parents, node, scores, replacement):
    """Sample `node`'s token for each request from its parent's `scores` [B, V]."""
    scores = scores.double().clone()
    for sibling in range(0 if replacement else node):
        rows = (parents[:, sibling] == parents[:, node]) & (parents[:, node] >= 0)
        scores[rows, tokens[rows, sibling]] = -INF
    drawn = torch.multinomial(scores.softmax(1), 1)[:, 0]
    tokens[:, node] = drawn.where(parents[:, node] >= 0, -1)


def assert_matches_oracle(ops, rule, draft, *, batch, nodes, vocab, dtype=torch.float32):
    replacement = draft != "without_replacement"
    logits = torch.randn(batch, nodes, vocab) * 2
    draft_logits = (logits + torch.randn_like(logits) * 1.5 + 30).to(dtype)
    draft_logits[:, :, 3::5] = -INF
    logits = logits.to(dtype)
    tokens, parents = random_trees(batch, nodes, vocab)
    for node in range(1, nodes):
        draw_child(tokens, parents, node, draft_logits[range(batch), parents[:, node]], replacement)
    settings = [{"temperature": 0.8}, {"top_k": 9}, {"temperature": 1.5, "top_p": 0.9}]
    params = sampling(*(settings[b % 3] | {"stream": 2**40 * b - 7} for b in range(batch)))
    positions, steps = kernels.tree_mask(parents)[0] + 50, torch.arange(batch) + 3
    thresholds = kernels.truncation_threshold(logits, params)

    expected = []
    for b, (stream, step) in enumerate(zip(params.stream.tolist(), steps.tolist(), strict=True)):
        tree, at = (tokens[b].tolist(), parents[b].tolist()), positions[b].tolist()
        shaping = partial(oracles.softmax, temperature=params.temperature[b].item())
        p = [shaping(row, threshold=low) for row, low in zip(logits[b].tolist(), thresholds[b].tolist(), strict=True)]
        q = None if draft == "one_hot" else draft_logits[b].tolist()
        children = partial(
            oracles.proposals, tokens=tree[0], parents=tree[1], draft=q, replacement=replacement, vocab=vocab
        )
        u = [oracles.uniform(stream, at[node], step, node) for node in range(nodes)]
        last, r = getattr(oracles, rule)(p, children, tree[0], u)
        scores = {v: math.log(x) + oracles.gumbel(stream, at[last], v, step, 2) for v, x in enumerate(r) if x}
        expected.append(oracles.verdict(last, max(scores, key=scores.get), *tree))

    logits[tokens < 0] = NAN
    draft_logits[(parents[:, None] != torch.arange(nodes)[:, None]).all(2)] = NAN
    verdict = getattr(ops, f"verify_{rule}")(
        strided(logits, NAN),
        strided(tokens, 0),
        strided(parents, 0),
        params,
        strided(positions, 0),
        steps,
        thresholds=thresholds,
        draft_logits=None if draft == "one_hot" else strided(draft_logits, INF),
        replacement=replacement,
    )
    assert oracles.by_request(verdict) == expected


@each_rule
@each_draft
@pytest.mark.usefixtures("small_blocks")
def test_matches_oracle(ops, backend, rule, draft):
    assert_matches_oracle(ops, rule, draft, batch=60 if backend == "torch" else 4, nodes=7, vocab=21)


@each_dtype
def test_dtypes(ops, dtype):
    assert_matches_oracle(ops, "traversal", "without_replacement", batch=2, nodes=5, vocab=13, dtype=dtype)


@pytest.mark.slow
@each_rule
@each_draft
def test_matches_oracle_on_many_trees(ops, rule, draft):
    assert_matches_oracle(ops, rule, draft, batch=12, nodes=8, vocab=13)


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "vocab"), [(65, 13), (256, 13), (4, 70_001)])
def test_matches_oracle_at_size(ops, nodes, vocab):
    assert_matches_oracle(ops, "traversal", "without_replacement", batch=2, nodes=nodes, vocab=vocab)


def run(ops, rule, logits, tokens, parents, *, streams=1, **options):
    """One tree, given as lists, under several streams."""
    logits, tokens, parents = (
        part.expand(streams, *part.shape) for part in (floats(logits), ints(tokens), ints(parents))
    )
    options = {key: floats(value).expand(streams, *floats(value).shape) for key, value in options.items()}
    params = sampling(*({"stream": stream} for stream in range(streams)))
    positions = torch.zeros_like(tokens)
    return getattr(ops, f"verify_{rule}")(logits, tokens, parents, params, positions, positions[:, 0], **options)


def log(rows):
    return floats(rows).log().tolist()


def test_shared_cases(ops, backend):
    streams = 100 if backend == "torch" else 1
    for case in shared_cases("rejection"):
        # The logarithm can move a ratio that equals its uniform by a rounding step.
        uniforms = [u * (1 + 1e-15) for u in (0, *case["uniforms"])]
        options = {"draft_logits": log([*case["q"], case["p"][0]]), "uniforms": uniforms}
        _, emitted, count = run(
            ops, "rejection", log(case["p"]), case["tokens"], case["parents"], streams=streams, **options
        )
        assert count.tolist() == [case["accepted"] + 1] * streams, case["name"]
        noise = [[oracles.gumbel(stream, 0, v, 0, 2) for v in range(len(case["p"][0]))] for stream in range(streams)]
        bonus = (floats(case["residual"]).log() + floats(noise)).argmax(1)
        assert torch.equal(emitted[:, case["accepted"]], bonus), case["name"]


@each_rule
@pytest.mark.parametrize(("u", "count"), [(0.5, 1), (0.5 - 2**-54, 2)])
def test_the_accept_test_is_strict(ops, rule, u, count):
    assert run(ops, rule, [[0, 0]] * 2, [0, 1], [-1, 0], uniforms=[0, u])[2] == count


TARGET = floats([[0.1, 0.5, 0.4, 0.0], [0.3, 0.3, 0.2, 0.2], [0.7, 0.0, 0.1, 0.2], [0.25, 0.25, 0.25, 0.25]])
DRAFTER = floats([[0.6, 0.1, 0.1, 0.2], [0.1, 0.1, 0.7, 0.1], [0.2, 0.5, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]])


def markov_step(ops, rule, draft, parents, batch):
    """One step of a Markov target from token 0, with a fresh draft and stream in each request."""
    parents = ints(parents).expand(batch, -1)
    tokens = torch.zeros_like(parents)
    replacement = draft != "without_replacement"
    for node in range(1, parents.shape[1]):
        draw_child(tokens, parents, node, DRAFTER[tokens[:, parents[0, node]]].log(), replacement)
    params = kernels.SamplingParams(*(field.expand(batch) for field in sampling({})[:4]), torch.arange(batch))
    args = TARGET[tokens].log().float(), tokens, parents, params, kernels.tree_mask(parents)[0], tokens[:, 0]
    draft_logits = None if draft == "one_hot" else DRAFTER[tokens].log().float()
    return getattr(ops, f"verify_{rule}")(*args, draft_logits=draft_logits, replacement=replacement)


def assert_follows_the_target(emitted, length):
    """Continue each output by plain sampling to `length` tokens, and compare whole sequences with the exact law."""
    cell, previous, law = 0, torch.zeros_like(emitted[:, 0]), TARGET[0]
    for column in emitted[:, :length].T:
        previous = column.where(column >= 0, torch.multinomial(TARGET[previous], 1)[:, 0])
        cell = cell * 4 + previous
    for _ in range(length - 1):
        law = law[..., None] * TARGET
    counts, law = torch.bincount(cell, minlength=4**length), law.flatten()
    assert counts[law == 0].sum() == 0
    assert chisquare(counts[law > 0], law[law > 0] * len(emitted)).pvalue > 1e-4


@each_rule
@each_draft
def test_output_follows_the_target(rule, draft):
    assert_follows_the_target(markov_step(kernels, rule, draft, [-1, 0, 0, 1, 0, 1, 2, 3], 20_000)[1], 3)


@pytest.mark.slow
@each_rule
def test_output_follows_the_target_on_either_back_end(ops, rule):
    assert_follows_the_target(markov_step(ops, rule, "without_replacement", [-1, 0, 0], 100)[1], 1)


def test_block_accepts_more_than_rejection_and_traversal_equals_it_on_a_chain():
    verdicts = {}
    for rule in ("rejection", "block", "traversal"):
        torch.manual_seed(0)
        verdicts[rule] = markov_step(kernels, rule, "with_replacement", [-1, 0, 1, 2, 3], 20_000)
    gain = (verdicts["block"][2] - verdicts["rejection"][2]).double()
    assert gain.mean() > 4 * gain.std() / len(gain) ** 0.5
    torch.testing.assert_close(verdicts["traversal"], verdicts["block"])


@each_rule
def test_greedy_sampled_and_idle_requests_share_a_batch(ops, rule):
    # The right token is guessed twice, and only the later guess goes on.
    tokens, parents = ints([[0, 2, 2, 2]] * 3), ints([[-1, 0, 0, 2]] * 3)
    tokens[2, 0] = -1
    logits = torch.tensor([0.0, 0, 0.1, 0.1]).repeat(3, 4, 1)
    logits[2] = NAN
    params = sampling({"temperature": 0.0}, {"stream": 5}, {})

    def verify(rows):
        args = logits[rows], tokens[rows], parents[rows], params._make(field[rows] for field in params)
        return oracles.by_request(
            getattr(ops, f"verify_{rule}")(*args, parents[rows] + 9, parents[rows, 1], draft_logits=logits[rows])
        )

    assert verify([0, 1, 2]) == [([0, 2, 3, -1], [2, 2, 2, -1], 3), *verify([1]), ([-1] * 4, [-1] * 4, 0)]


@each_rule
@pytest.mark.parametrize("row", [[0, NAN, 0], [0, INF, 0], [-INF] * 3], ids=["nan", "inf", "masked"])
def test_an_invalid_row_fails_only_a_request_that_reaches_it(ops, rule, row):
    sure = [-INF, 0, -INF]
    for rows, emitted in [([row, sure, sure], [-1] * 3), ([sure, row, sure], [1, -1, -1])]:
        assert run(ops, rule, rows, [0, 1, 1], [-1, 0, 1], draft_logits=[[0, 0, 0]] * 3)[1].tolist() == [emitted]
    assert run(ops, rule, [sure, row], [0, 2], [-1, 0])[1].tolist() == [[1, -1]]


@each_rule
def test_an_impossible_token_fails_even_at_uniform_zero(ops, rule):
    args = ops, rule, [[-INF, 0], [0, 0]], [0, 0], [-1, 0]
    assert run(*args, uniforms=[0, 0])[1].tolist() == [[1, -1]]
    assert run(*args, uniforms=[0, 0], draft_logits=[[0, 0]] * 2)[1].tolist() == [[1, -1]]


@each_rule
def test_an_empty_residual_falls_back_to_p(ops, rule):
    """In float64, p and q both give token 0 all their mass, and yet q(1) is twice p(1)."""
    p, q = [0, -100, -INF], [0, -100 + math.log(2), -INF]
    assert run(ops, rule, [p, p], [0, 1], [-1, 0], draft_logits=[q, q], uniforms=[0, 0.9])[1].tolist() == [[0, -1]]


def test_a_sibling_far_down_the_drafters_tail_keeps_its_true_q(ops):
    """Without token 0, q is (1/2, 1/2) although both underflow beside it. The residual is (1/4, 3/4)."""
    args = ops, "rejection", log([[0, 0.25, 0.75]] * 3), [0, 0, 1], [-1, 0, 0]
    draft = [[0, -2000, -2000]] * 3
    assert run(*args, draft_logits=draft, uniforms=[0, 0, 0.49])[0].tolist() == [[0, 2, -1]]
    assert run(*args, draft_logits=draft, uniforms=[0, 0, 0.51])[1].tolist() == [[2, -1, -1]]


@each_rule
@pytest.mark.parametrize(("token", "q"), [(1, [0, -INF]), (1, [-INF, -INF]), (1, [NAN, 0]), (2, [0, 0])])
def test_a_child_that_q_could_not_have_given_is_passed_over(ops, rule, token, q):
    emitted = run(ops, rule, [[-INF, 0]] * 2, [0, token], [-1, 0], draft_logits=[q, q], uniforms=[0, 0])[1]
    assert emitted.tolist() == [[1, -1]]


def test_bounds_on_the_tree_change_nothing():
    tokens, parents = ints([[0, -1, 1, -1, -1, 1]]), ints([[-1, -1, 0, -1, -1, 2]])
    args = torch.tensor([-INF, 0]).expand(1, 6, 2), tokens, parents, sampling({}), tokens, ints([0])
    assert kernels.verify_rejection(*args, depth=2, width=1)[0].tolist() == [[0, 2, 5, -1, -1, -1]]
