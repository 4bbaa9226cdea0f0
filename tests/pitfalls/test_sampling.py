"""Rejection sampling from drafter to output, where p and q are given and the answers can be worked out by hand."""

import pytest
import torch
from scipy.stats import binomtest

from specloop import Chain, DraftModel, Engine, Rejection, Sampling, Target
from tests.models import tiny_model

DRAWS = 3000


def always(probabilities):
    model = tiny_model(vocab_size=len(probabilities), num_hidden_layers=1)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias = torch.nn.Parameter(torch.tensor(probabilities, dtype=torch.float64).log())
    return Target(model)


@pytest.mark.parametrize(
    ("p", "q", "top_k", "greedy", "law", "acceptance"),
    [
        # The draft comes from (0.6, 0.4, 0). Dividing by the raw q would put token 0 at 0.33.
        pytest.param((0.22, 0.66, 0.12), (0.45, 0.3, 0.25), 2, False, (0.25, 0.75, 0), 0.65, id="truncated q"),
        # Dividing by 0.5 rather than by 1 would put token 0 at 0.8.
        pytest.param((0.4, 0.35, 0.25), (0.5, 0.3, 0.2), 0, True, (0.4, 0.35, 0.25), 0.4, id="a certain guess"),
        # Most drafts are replaced, by two tokens that noise shared with the draft would tilt.
        pytest.param((0.1, 0.55, 0.35), (0.55, 0.4, 0.05), 0, False, (0.1, 0.55, 0.35), 0.55, id="separate noise"),
        pytest.param((0.3, 0.3, 0.4), (0.3, 0.3, 0.4), 0, False, (0.3, 0.3, 0.4), 1, id="no residual"),
    ],
)
def test_the_verified_token_follows_p_and_is_accepted_as_often_as_p_and_q_overlap(p, q, top_k, greedy, law, acceptance):
    drafter = DraftModel(always(q), greedy=greedy)
    engine = Engine(always(p), drafter=drafter, tree=Chain(1), verifier=Rejection(), batch_size=1000)
    outputs = engine.generate([[0]] * DRAWS, max_new_tokens=3, sampling=Sampling(temperature=1, top_k=top_k))
    counts = [sum(output.token_ids[1] == token for output in outputs) for token in range(3)]
    accepted = sum(output.accepted_per_step[0] for output in outputs)
    for count, chance in zip([*counts, accepted], [*law, acceptance], strict=True):
        assert binomtest(count, DRAWS, chance).pvalue > 1e-4, (count / DRAWS, chance)
