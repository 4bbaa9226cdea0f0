"""`--mean-over` pools runs that differ in those settings alone, and a run's findings travel with its figures."""

import csv
import io
import re

import pytest

from specloop.compare import paper, tables
from specloop.compare.comparison import compare
from specloop.compare.pivot import pivot
from tests.reporting.folders import PROMPTS, row, write_run

MACHINE = {"target": "tiny", "device": "a CPU", "graphs": False}
TRAINED = {"code": "trained_on_prompts", "message": "It saw them.", "invalidates": None}


def seeded(folder, seed, *, config=(), **run):
    return write_run(folder / str(seed), config={"sampling": {"temperature": 1.0, "seed": seed}, **dict(config)}, **run)


def lines(folder, *keys):
    return [(line.method, line.runs) for line in pivot([folder], mean_over=["sampling.seed", *keys]).lines]


@pytest.mark.parametrize(
    ("other", "name"),
    [
        ({"rows": PROMPTS[:5]}, "prompts"),
        ({"rows": [row(number + 1, emitted) for number, emitted in enumerate(PROMPTS)]}, "prompts"),
        ({"rows": [row(number, emitted, reference="7") for number, emitted in enumerate(PROMPTS)]}, "prompts"),
        ({"prompts_fingerprint": "a row has another limit"}, "prompts"),
        ({"digests": {"drafter.fn contents": "edited"}}, "drafter.fn contents"),
        ({"digests": {"drafter weights": "retrained"}}, "drafter weights"),
        ({"environment": MACHINE | {"target_commit": "later"}}, "environment.target_commit"),
        ({"environment": MACHINE | {"device": "a GPU"}}, "environment.device"),
        ({"environment": MACHINE | {"dtype": "bfloat16"}}, "environment.dtype"),
        ({"environment": MACHINE | {"versions": {"torch": "9"}}}, "environment.versions.torch"),
    ],
)
def test_a_difference_outside_the_config_gives_a_line_of_its_own(tmp_path, other, name):
    seeded(tmp_path, 0), seeded(tmp_path, 1), seeded(tmp_path, 2, **other)
    found = lines(tmp_path)
    assert [runs for _, runs in found] == [2, 1] and all(method.startswith(f"NGram {name}=") for method, _ in found)


def test_a_difference_that_follows_from_the_pooled_setting_is_pooled(tmp_path):
    def head(seed, path, weights):
        config = {"drafter": {"_target_": "specloop.Eagle3", "checkpoint": path}}
        seeded(tmp_path, seed, config=config, digests={"drafter.checkpoint contents": weights})

    head(0, "a", "1"), head(1, "b", "2")
    assert lines(tmp_path, "drafter.checkpoint") == [("Eagle3", 2)]
    head(2, "b", "3")
    assert [runs for _, runs in lines(tmp_path, "drafter.checkpoint")] == [1, 1, 1]
    (warning,) = [each for each in compare([tmp_path], reference="1").warnings if "contents" in each]
    assert warning.startswith("Run 2 (eagle3): other drafter.checkpoint contents")


def test_settings_that_differ_in_a_late_digit_are_not_pooled(tmp_path):
    for seed, delta in enumerate([0.1234567, 0.1234568]):
        seeded(tmp_path, seed, config={"verifier": {"delta": delta}})
    assert [runs for _, runs in lines(tmp_path)] == [1, 1]


def test_a_pooled_interval_stays_within_what_is_possible(tmp_path):
    for seed in range(2):
        seeded(tmp_path, seed, rows=[[4] * 20, [1], [4] * (9 + seed), [1, 1], [4]])
    (line,) = pivot([tmp_path], columns="category", mean_over=["sampling.seed"]).lines
    cells = line.cells["acceptance_length"]
    assert 1 <= cells["all"].low < cells["all"].value < cells["all"].high == 4
    assert cells["a"] == (4, None, None)  # of three prompts


def test_a_flattered_run_is_marked_in_every_table_and_is_never_the_best(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", config={"drafter": {"_target_": "specloop.Suffix"}})
    write_run(tmp_path / "c", [[4]] * 6, config={"drafter": {"_target_": "specloop.Eagle3"}}, findings=[TRAINED])
    listed, table = compare([tmp_path]), pivot([tmp_path])
    for writers, shown in ((tables, listed), (paper, table)):
        assert shown.warnings == ["Run c: It saw them."]
        for write in (writers.as_text, writers.as_markdown, writers.as_latex):
            assert "eagle3 [trained on prompts]" in re.sub(r"[{}\\]", "", write(shown))
        assert {row["findings"] for row in csv.DictReader(io.StringIO(writers.as_csv(shown)))} == {"", TRAINED["code"]}
    assert [table.is_best(line, "acceptance_length", "all") for line in table.lines] == [True, True, False]


def test_the_notes_of_an_earlier_release_are_carried(tmp_path):
    write_run(tmp_path / "old", notes=["3 of 6 evaluation prompts are also training prompts."], looping_turns=2)
    overlap, loops = compare([tmp_path]).warnings
    assert overlap == "Run old: 3 of 6 evaluation prompts are also training prompts." and "2 of 6 turns end" in loops
    assert [entry.flattered for entry in compare([tmp_path]).entries] == ["trained on prompts"]
