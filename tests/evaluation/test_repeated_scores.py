"""A prompt that is listed again is no new evidence."""

import pytest

from specloop.engine import Output
from specloop.evaluation.rounds import Turn
from specloop.evaluation.tasks import task_figures


@pytest.mark.parametrize("scores", [[1, 0, 1, 1, 0, 1], [0.5, 0, 2, 1, 0.25, 1]])
def test_repeats_narrow_no_interval_of_a_task_metric(scores):
    turns = []
    for index, score in enumerate(scores):
        output = Output(id=index, category="", prompt_ids=[index])
        findings = {"scores": {"m": score}, "baseline_scores": {"m": scores[index - 1]}}
        turns.append(Turn(index, 0, output, output, "lossy", findings=findings))
    once, repeated = task_figures(turns)[1], task_figures(turns * 4)[1]
    assert len(once) == 3 and all(repeated[key] == pytest.approx(interval) for key, interval in once.items())
