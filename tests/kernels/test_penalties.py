import pytest
import torch

from tests.kernels import oracles
from tests.kernels.inputs import INF, NAN, each_dtype, floats, ints, random_trees, strided


def assert_matches_oracle(ops, logits, tokens, parents):
    vocab = logits.shape[2]
    lengths, prompt_lengths = [40, 9, 1], [11, 9, 0]
    settings = [(1.3, 0.4, 0.25), (0.8, -0.5, 0.1), (1.0, 0.0, 0.7)]
    history = torch.randint(vocab, (3, 40))
    history[range(3), ints(lengths) - 1] = tokens[:, 0]
    before = logits.clone()
    text = strided(history, 0), ints(lengths), ints(prompt_lengths)
    result = ops.apply_penalties(logits, *text, tokens, parents, *floats(settings).unbind(1))

    expected = torch.zeros(logits.shape, dtype=torch.float64)
    for b, n in (tokens >= 0).nonzero().tolist():
        drafted = tokens[b, oracles.path_to(n, parents[b].tolist())[1:]].tolist()
        prompt, output = history[b, : prompt_lengths[b]].tolist(), history[b, prompt_lengths[b] : lengths[b]].tolist()
        expected[b, n] = oracles.penalised(logits[b, n], prompt, output + drafted, *settings[b])
    tolerance = 1e-13 if logits.dtype == torch.float64 else 2e-6
    expected = expected.to(torch.promote_types(logits.dtype, torch.float32))
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.usefixtures("small_blocks")
def test_matches_oracle(ops, dtype):
    tokens, parents = random_trees(3, 6, 21)
    logits = torch.randn(3, 6, 21).to(dtype)
    logits[:, :, 2], logits[tokens < 0] = -INF, NAN
    assert_matches_oracle(ops, strided(logits, NAN), tokens, parents)


@pytest.mark.parametrize("nodes", [1, 33, *(pytest.param(nodes, marks=pytest.mark.slow) for nodes in (65, 256))])
def test_tree_sizes(ops, nodes):
    assert_matches_oracle(ops, torch.randn(3, nodes, 9), *random_trees(3, nodes, 9))


def test_siblings_stray_ids_and_idle_requests(ops):
    history, lengths, prompt_lengths = ints([[-1, 99, 0, 3]] * 2), ints([3, 3]), ints([0, 0])
    tokens, parents = ints([[0, 1, 2, 1, 4], [-1, 1, 2, 1, 4]]), ints([[-1, 0, 0, 1, 0]] * 2)
    penalties = floats([[1, 1], [0, 0], [1, 1]])
    result = ops.apply_penalties(torch.ones(2, 5, 4), history, lengths, prompt_lengths, tokens, parents, *penalties)
    assert (1 - result[0]).tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 2, 0, 0], [1, 0, 0, 0]]
    assert not result[1].any()
