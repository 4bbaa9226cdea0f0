"""Each figure and interval is made of the right counts. Units that are all alike give an interval of no width."""

from dataclasses import replace

import pytest

from specloop.engine.engine import Run
from specloop.evaluation.metrics import summarise
from specloop.evaluation.rounds import Round, Turn
from tests.evaluation.test_metrics import made_up


def alike_rounds():
    """Two requests a round. Each takes 2 steps to emit 5 tokens, and accepts 3 of 6 drafts."""
    ours, plain = made_up([4, 1]), made_up([1] * 5)
    return [
        Round(
            [Turn(2 * index + row, 0, replace(ours, prompt_ids=[index, row]), plain) for row in range(2)],
            Run([ours] * 2, {"prompt": 1.0, "verify": 2.0}, 2, 10),
            Run([plain] * 2, {"prompt": 1.0, "verify": 5.0}, 5, 10),
        )
        for index in range(3)
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("acceptance_length", 2.5),
        ("acceptance_rate", 0.5),
        ("tokens_per_second", 4),
        ("baseline_tokens_per_second", 2),
        ("speedup", 2),
        ("decode_speedup", 2.5),
    ],
)
def test_an_interval_surrounds_its_own_figure(name, value):
    results = summarise(alike_rounds())
    assert [results["metrics"][name], *results["intervals"][name]] == pytest.approx([value] * 3)


def test_the_mean_batch_size_counts_requests():
    assert summarise(alike_rounds())["metrics"]["mean_batch_size"] == 2


def test_two_equal_failures_are_not_identical_outputs():
    rounds = alike_rounds()
    failed = replace(made_up([1]), finish_reason="error")
    rounds[0].turns[0] = Turn(0, 0, failed, failed)
    assert summarise(rounds)["metrics"]["identical_fraction"] == 5 / 6
