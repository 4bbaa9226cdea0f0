"""The verdict says what the lossless check showed, and what it did not."""

import pytest

from specloop.reporting.stored import read_run
from specloop.reporting.terminal import print_results
from specloop.reporting.verdicts import lossless
from tests.reporting.folders import write_run

RELEASED = {"turns": 6, "tokens": 40, "largest_error": 0.5, "rounding": 0.8, "faults": []}
IN_BF16 = RELEASED | dict(tolerance=2.4, witnessed_turns=6, attention_calls=1200, largest_op_ulps=0.37)
ON_A_GPU = IN_BF16 | dict(graph_turns=6, overlap_turns=6)
TIE = dict(id=0, turn=0, position=1, token=1, baseline_token=2, margin=0.1, tolerance=0.8, kind="near_tie")
FAULT = dict(id=3, turn=0, position=7, part="ops", cause="cache")


@pytest.mark.parametrize(
    ("check", "word", "said", "unsaid"),
    [
        (RELEASED, "Yes, up to rounding", "measured rounding 0.8): held", "Each node"),
        (IN_BF16, "Yes, up to rounding", "1,200 attention calls", "bit for bit"),
        (ON_A_GPU, "Yes, up to rounding", "CUDA graphs and with overlap gives the same logits", "Not shown"),
        (IN_BF16 | dict(graph_turns=2), "Yes, up to rounding", "CUDA graphs (in 2 outputs) gives", "overlap"),
        (IN_BF16 | dict(attention_calls=0), "Partly shown", "Not shown: no attention", "twins"),
        (IN_BF16 | dict(attention_calls=0, largest_error=0.0), "Yes, up to rounding", "largest error 0,", "Not shown"),
        (IN_BF16 | dict(unsteady_turns=6), "Partly shown", "Not shown: the graphs and overlap", "bit for bit"),
        (ON_A_GPU | dict(unrepeated_turns=1), "Partly shown", "timed steps of 1 output that", "FAILED"),
        (ON_A_GPU | dict(unrepeated_turns=1, tolerance=1e-4), "Yes, up to rounding", "0.0001): held", "Not shown"),
        (ON_A_GPU | dict(faults=[FAULT]), "No", "prompt 3 at new token 7, where the cache is not", "Not shown"),
        (ON_A_GPU | dict(faults=[FAULT | dict(part="rerun", cause=None)]), "No", "bit for bit: FAILED in 1", "where"),
    ],
)
def test_the_report_and_the_terminal_say_the_same(tmp_path, job, capsys, check, word, said, unsaid):
    answer = lossless(read_run(write_run(tmp_path, check=check, divergences=[TIE])).results)
    assert answer.word == word and said in answer.reason and unsaid not in answer.reason
    print_results({**job()[0], "check": check, "divergences": [TIE]})
    printed = " ".join(capsys.readouterr().out.split())
    assert f"Lossless: {word.lower()}. " in printed
    assert (said in printed) == (answer.tone != "good")  # the parts that held are left to the report
