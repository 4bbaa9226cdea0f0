import pytest
import torch

from tests.kernels import oracles
from tests.kernels.inputs import INF, NAN, floats, ints, sampling

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
given = hypothesis.given
quick = hypothesis.settings(max_examples=30, derandomize=True, deadline=None, database=None)

TOKENS = st.integers(0, 2)
STREAMS = st.integers(-(2**63), 2**63 - 1)


@st.composite
def trees(draw):
    tokens, parents = [draw(TOKENS)], [-1]
    for _ in range(draw(st.integers(0, 11))):
        parents.append(draw(st.sampled_from([node for node, token in enumerate(tokens) if token >= 0] + [-1])))
        tokens.append(draw(TOKENS) if parents[-1] >= 0 else -1)
    return ints([tokens]), ints([parents])


@quick
@given(trees(), st.lists(st.integers(-1, 2), min_size=12, max_size=12))
def test_walk(ops, tree, choices):
    choices = [choices[: tree[0].shape[1]]]
    oracles.assert_verdict(ops.walk_tree(ints(choices), *tree), choices, *tree)


@quick
@given(st.lists(st.floats(width=32) | st.sampled_from([0.0, -0.0, 1.0, -INF, NAN]), min_size=1, max_size=20))
def test_argmax_of_any_floats(ops, row):
    assert ops.choose_tokens(floats([[row]]).float()).item() == oracles.choose(row)


@quick
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=2, max_size=20), st.data())
def test_top_k_of_any_floats(ops, row, data):
    k = data.draw(st.integers(1, len(row) - 1))
    assert ops.truncation_threshold(floats([[row]]).float(), sampling({"top_k": k})).item() == sorted(row)[-k]


@quick
@given(trees(), STREAMS, st.sampled_from([0.0, 0.5, 2.0]))
def test_match_emits_what_plain_sampling_would(ops, tree, stream, temperature):
    tokens, parents = tree
    table = floats([[0.1, 0.9, 0.3], [1.0, -1.0, 0.5], [0.0, 0.2, 0.4]])  # a Markov target
    positions = ints([oracles.ancestry(parents[0].tolist())[0]]) + 7
    params = sampling({"temperature": temperature, "stream": stream})
    _, emitted, count = ops.verify_match(table[tokens], tokens, parents, params, positions)
    plain = [tokens[0, 0].item()]
    for position in range(7, 7 + count.item()):
        plain.append(oracles.choose(table[plain[-1]].tolist(), temperature, stream, position))
    assert emitted[0, :count].tolist() == plain[1:]


@quick
@given(st.lists(TOKENS, max_size=30), st.integers(1, 3), st.integers(0, 3), st.integers(1, 5), st.booleans())
def test_ngram(ops, history, min_ngram, extra, matches, latest):
    options = {"min_ngram": min_ngram, "max_ngram": min_ngram + extra, "depth": 4, "matches": matches}
    options["pick"] = "latest" if latest else "earliest"
    buffer = torch.cat([ints(history), ints([0, 1, 2])])[None]
    assert ops.ngram_search(buffer, ints([len(history)]), **options)[0].tolist() == oracles.ngram(history, **options)
