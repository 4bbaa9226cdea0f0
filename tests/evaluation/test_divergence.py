"""Near-ties, truncation ties and faults, on a model whose logits are given."""

import pytest
import torch

import specloop_kernels
from specloop import Sampling, Target
from specloop.core.sampling import Streams
from specloop.engine.prompts import make_requests
from specloop.evaluation.divergence import find_divergence
from tests.guided.setting import TOKENIZER, ids
from tests.models import tiny_model

HAIR = 1e-9
PROMPT = ids("p")


def request_for(logits, **settings):
    """Every position has these logits, and -20 for all other characters."""
    model = tiny_model(vocab_size=258, eos_token_id=257, num_hidden_layers=1)
    bias = torch.full((258,), -20.0, dtype=torch.float64)
    bias[ids("".join(logits))] = torch.tensor(list(logits.values()), dtype=torch.float64)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias = torch.nn.Parameter(bias)
    target = Target(model, tokenizer=TOKENIZER)
    (request,), _ = make_requests(target, [PROMPT], 8, Sampling(**settings))
    return target, request


def noise_of(seed):
    stream = torch.tensor([Streams().next(seed, PROMPT)])
    return specloop_kernels.gumbel_noise(stream, torch.tensor([len(PROMPT)]), 258)[0].double()[ids("abc")].tolist()


@pytest.mark.parametrize(
    ("logits", "settings", "ours", "theirs", "kind"),
    [
        (dict(a=2, b=2 + HAIR), {}, "aa", "ab", "near_tie"),
        (dict(a=2, b=2.01), {}, "a", "b", "fault"),
        (dict(a=2, b=2, c=3), {}, "a", "b", "fault"),  # they tie, but neither could have won
        (dict(a=2, b=2), {}, "a", "ab", "fault"),  # one just ends
        (dict(p=4, b=2), dict(repetition_penalty=2), "p", "b", "near_tie"),
        (dict(p=2, b=2), dict(repetition_penalty=2), "p", "b", "fault"),
        (dict(p=-0.1, b=-10.0001), dict(repetition_penalty=100), "p", "b", "near_tie"),  # rounding grows with it
        (dict(a=4, b=2), dict(presence_penalty=1, frequency_penalty=0.5), "aaa", "aab", "near_tie"),
        (dict(p=3, b=2), dict(presence_penalty=1), "p", "b", "fault"),  # the prompt does not count
        (dict(a=2, b=2, c=3), dict(regex="c[ab]"), "ca", "cb", "near_tie"),
        (dict(a=2, b=2, c=3), dict(regex="c[ad]"), "ca", "cb", "fault"),
        (dict(a=2, b=2), dict(regex="c[ab]"), "aa", "ab", "fault"),
    ],
)
def test_greedy_divergences(logits, settings, ours, theirs, kind):
    found = find_divergence(*request_for(logits, **settings), ids(ours), ids(theirs))
    assert (found.kind, found.position) == (kind, len(theirs) - 1)


def test_equal_outputs_do_not_diverge():
    assert find_divergence(*request_for(dict(a=2)), ids("aa"), ids("aa")) is None


def test_a_sampled_tie_is_one_of_noised_scores():
    a, b, _ = noise_of(0)
    tied = request_for(dict(a=5 - 0.7 * a, b=5 - 0.7 * b), temperature=0.7)
    assert find_divergence(*tied, ids("a"), ids("b")).kind == "near_tie"
    found = find_divergence(*request_for(dict(a=5, b=5), temperature=0.7), ids("a"), ids("b"))
    assert (found.kind, found.margin) == ("fault", pytest.approx(0.7 * abs(a - b)))


@pytest.mark.parametrize(("gap", "kind"), [(HAIR, "truncation_tie"), (0.01, "fault")])
def test_a_token_at_the_edge_of_top_k(gap, kind):
    seed = next(seed for seed in range(99) if (noise := noise_of(seed))[2] - 1.5 > noise[0] > noise[1])
    setting = request_for(dict(a=3, b=2, c=2 - gap), temperature=1.0, top_k=2, seed=seed)
    assert find_divergence(*setting, ids("c"), ids("a")).kind == kind
