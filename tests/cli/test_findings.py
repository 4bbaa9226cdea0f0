"""From a part that raises a finding, or from a flattering input, to the results and to `compare`."""

import html
from pathlib import Path

import pytest
from pydantic import BaseModel

import specloop
from specloop.compare.comparison import compare
from specloop.compare.pivot import pivot
from specloop.evaluation.results import Category, Results, Training

DRAFTER = """
import specloop

class Mine(specloop.NGram):
    def attach(self, target, shape):
        super().attach(target, shape)
        self.findings = [specloop.Finding("my_doubt", "My clock was off.", invalidates="speedup")]
"""


def undeclared(value):
    if isinstance(value, BaseModel):
        own = [] if isinstance(value, Category | Training) else list(value.model_extra or ())
        return own + undeclared([each for _, each in value])
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [name for each in members for name in undeclared(each)]


def test_a_drafters_finding_is_shown_everywhere_and_its_edited_code_is_not_pooled(run, capsys):
    Path("mine.py").write_text(DRAFTER)
    first = run("drafter._target_=mine.py:Mine", "eval.report=true")
    results = first.results
    assert {"code": "my_doubt", "message": "My clock was off.", "invalidates": "speedup"} in results["findings"]
    assert results["notes"] == [each["message"] for each in results["findings"]]
    assert results["metrics"]["speedup"] is None
    assert "No speed-up is given. My clock was off." in capsys.readouterr().out
    assert "My clock was off." in html.unescape((first.path / "report.html").read_text(encoding="utf-8"))
    assert "Run run0: no speed-up. My clock was off." in compare([first.path]).warnings
    assert undeclared(Results.model_validate(results)) == []

    second = run("drafter._target_=mine.py:Mine", "eval.report=true", "sampling.seed=1")
    Path("mine.py").write_text(DRAFTER + "\nMine.on_host = True\n")
    edited = run("drafter._target_=mine.py:Mine", "eval.report=true", "sampling.seed=2")
    table = pivot([first.path, second.path, edited.path], mean_over=["sampling.seed"])
    assert [line.runs for line in table.lines] == [2, 1]


@pytest.mark.parametrize("mode", ["live", pytest.param("replay", marks=pytest.mark.slow)])
def test_suffix_on_prompts_that_are_each_listed_four_times(run, mode):
    def scored(copies, *overrides):
        Path("prompts.txt").write_text("one two\nthree\n" * copies)
        return run("drafter=suffix", "data.path=prompts.txt", "data.limit=null", f"eval.mode={mode}", *overrides)

    runs = once, repeated, asked = scored(1), scored(4), scored(4, "eval.count_repeats=true")
    lengths = [each.results["metrics"]["acceptance_length"] for each in runs]
    assert lengths[0] == lengths[1] < lengths[2]
    assert [row.get("repeat", False) for row in repeated.outputs] == [False] * 2 + [True] * 6
    assert specloop.load_results(repeated.path, per="turn")["repeat"].sum() == 6
    assert compare([once.path, repeated.path], by="acceptance_length").entries[1].figures["length_difference"] == (
        0,
        0,
        0,
    )
    for each, length, flag in ((repeated, lengths[0], ""), (asked, lengths[2], "counted repeats")):
        (line,) = pivot([each.path]).lines
        assert (line.cells["acceptance_length"]["all"].value, line.flag) == (length, flag)
        if mode == "live":
            assert line.cells["speedup"]["all"].value == pytest.approx(each.results["metrics"]["speedup"])
