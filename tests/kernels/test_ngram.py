import pytest
import torch

from tests.kernels import oracles
from tests.kernels.inputs import ints, shared_cases, strided


def assert_matches_oracle(ops, history, lengths, **options):
    expected = [oracles.ngram(row[:length], **options) for row, length in zip(history.tolist(), lengths, strict=True)]
    assert ops.ngram_search(history, ints(lengths), **options).tolist() == expected


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("pick", ["earliest", "latest"])
@pytest.mark.parametrize(("min_ngram", "max_ngram", "depth", "matches"), [(1, 1, 1, 1), (2, 4, 5, 3), (1, 99, 40, 64)])
def test_matches_oracle(ops, pick, min_ngram, max_ngram, depth, matches):
    history = torch.randint(3, (5, 50))
    history[1] = 0  # overlapping matches, of the id that padding might be taken for
    options = {"min_ngram": min_ngram, "max_ngram": max_ngram, "depth": depth, "matches": matches, "pick": pick}
    assert_matches_oracle(ops, strided(history, 0), [50, 19, 33, 1, 0], **options)


@pytest.mark.parametrize(("capacity", "depth"), [(0, 2), (1, 2), (2, 2), (4, 0)])
def test_degenerate_sizes(ops, capacity, depth):
    history = torch.zeros(1, capacity, dtype=torch.int64)
    assert_matches_oracle(ops, history, [capacity], min_ngram=1, max_ngram=3, depth=depth, matches=3)


@pytest.mark.parametrize("pick", ["earliest", "latest"])
def test_long_history(ops, pick):
    history = torch.randint(40, (1, 131_072))
    assert_matches_oracle(ops, history, [131_000], min_ngram=2, max_ngram=4, depth=3, matches=64, pick=pick)


def test_shared_cases(ops):
    for case in shared_cases("ngram"):
        options = {key: case[key] for key in ("min_ngram", "max_ngram", "pick")}
        history, depth = case["history"], case["draft_len"]
        guesses = ops.ngram_search(ints([history * 2]), ints([len(history)]), depth=depth, **options)
        assert guesses[0, 0].tolist() == oracles.padded(case["draft"], depth), case["name"]
