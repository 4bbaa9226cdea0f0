import pytest
import torch

import specloop_kernels as kernels
from tests.kernels import oracles
from tests.kernels.inputs import INF, NAN, each_dtype, floats, ints, random_trees, sampling, shared_cases, strided

OPTIONS = {"typical": {"epsilon": 0.09, "delta": 0.5}, "relaxed": {"top_k": 4, "delta": 0.25}}
each_rule = pytest.mark.parametrize("rule", OPTIONS)


def assert_matches_oracle(ops, rule, batch, nodes, dtype):
    vocab = 21
    logits = (torch.randn(batch, nodes, vocab) * 1.3).to(dtype)
    tokens, parents = random_trees(batch, nodes, vocab)
    ranked = logits.argsort(dim=2, descending=True)
    guesses = ranked[torch.arange(batch)[:, None], parents, torch.randint(6, parents.shape)]
    tokens = guesses.where(parents >= 0, tokens)
    settings = [{"temperature": 1.4}, {"temperature": 0.0}, {"top_k": 3}, {"temperature": 0.7, "top_p": 0.9}]
    params = sampling(*(settings[b % 4] | {"stream": b} for b in range(batch)))
    positions = kernels.tree_mask(parents)[0] + 7
    thresholds = kernels.truncation_threshold(logits, params)

    expected = []
    for b, choices in enumerate(oracles.choices(logits, params, positions, thresholds)):
        tree, temperature = (tokens[b].tolist(), parents[b].tolist()), params.temperature[b].item()
        depths = {0: 0}
        for node, (token, parent) in enumerate(zip(*tree, strict=True)):
            if parent in depths:
                p = oracles.softmax(logits[b, parent].tolist(), temperature or 1, thresholds[b, parent].item())
                applies = temperature > 0 or rule == "relaxed"
                if token == choices[parent] or (applies and getattr(oracles, rule)(p, token, **OPTIONS[rule])):
                    depths[node] = depths[parent] + 1
        last = max(depths, key=depths.get)
        expected.append(oracles.verdict(last, choices[last], *tree))

    logits[tokens < 0] = NAN
    args = strided(logits, NAN), strided(tokens, 0), strided(parents, 0), params, positions
    assert oracles.by_request(getattr(ops, f"verify_{rule}")(*args, thresholds=thresholds, **OPTIONS[rule])) == expected


@each_rule
@pytest.mark.usefixtures("small_blocks")
def test_matches_oracle(ops, backend, rule):
    assert_matches_oracle(ops, rule, 80 if backend == "torch" else 8, 5, torch.float32)


@pytest.mark.slow
@each_rule
@each_dtype
def test_matches_oracle_on_large_trees(ops, rule, dtype):
    assert_matches_oracle(ops, rule, 4, 33, dtype)


def test_shared_cases(ops):
    for case in shared_cases("relaxed"):
        tokens, parents = ints([case["tokens"]]), ints([case["parents"]])
        # The logarithm can move a probability that lies exactly on the threshold by a rounding step.
        options = {"top_k": case["top_k"], "delta": min(case["delta"] + 1e-15, 1)}
        args = floats([case["probs"]]).log(), tokens, parents, sampling({"temperature": 0.0}), parents + 1
        path, emitted, count = ops.verify_relaxed(*args, **options)
        found = path[0, :count].tolist(), emitted[0, :count].tolist()
        assert found == (case["path"], case["emitted"]), case["name"]


@pytest.mark.parametrize(
    ("epsilon", "delta", "count"), [(0.124, 1, 2), (0.126, 1, 1), (1, 0.42, 2), (1, 0.43, 1), (0, 0, 2)]
)
def test_typical_takes_the_lower_of_its_two_bars(ops, epsilon, delta, count):
    """exp(-entropy) is 2^-1.75, so the guess's p = 1/8 clears delta up to 0.4204."""
    logits = floats([0.125, 0.125, 0.25, 0.5, 0]).log().expand(1, 2, 5)
    args = logits, ints([[0, 1]]), ints([[-1, 0]]), sampling({}), ints([[0, 1]])
    assert kernels.verify_match(*args)[2] == 1
    assert ops.verify_typical(*args, epsilon=epsilon, delta=delta)[2] == count


def test_a_request_that_is_not_enabled_is_matched(ops):
    tokens, parents = ints([[0, 1, 2]] * 2), ints([[-1, 0, 1]] * 2)
    args = torch.zeros(2, 3, 9), tokens, parents, sampling({}, {}), tokens
    verdict = oracles.by_request(ops.verify_relaxed(*args, top_k=1, delta=0, enabled=torch.tensor([True, False])))
    assert verdict[0][2] == 3
    assert verdict[1] == oracles.by_request(kernels.verify_match(*args))[1] != verdict[0]


@pytest.mark.parametrize(
    ("rule", "options"), [("typical", {"epsilon": 0, "delta": 0}), ("relaxed", {"top_k": 2**40, "delta": 1})]
)
def test_the_laxest_settings_accept_no_impossible_token_and_no_invalid_row(ops, rule, options):
    rows = [[9, -INF], [9, 8], [0, NAN], [0, INF], [-INF, -INF], [0, -INF], [0, 0]]
    tokens, parents = ints([[0, 1]] * 5 + [[0, 2], [-1, -1]]), ints([[-1, 0]] * 6 + [[-1, -1]])
    logits = torch.tensor(rows)[:, None].expand(-1, 2, -1)
    params = sampling(*[{"top_k": 1}] * 7)
    thresholds = kernels.truncation_threshold(logits, params)
    verify = getattr(ops, f"verify_{rule}")
    _, emitted, count = verify(logits, tokens, parents, params, tokens, thresholds=thresholds, **options)
    assert emitted[:, 0].tolist() == [0, 0, -1, -1, -1, 0, -1]
    assert count.tolist() == [1] * 6 + [0]
