"""A damaged or newer file is named, never half-read."""

import pytest

from specloop import SpecloopError
from specloop.reporting.stored import read_run
from tests.reporting.folders import row, write_run


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("results.json", lambda text: text[:-9], "results.json is damaged"),
        ("results.json", lambda text: "", "results.json is damaged"),
        ("results.json", lambda text: "[1]", "results.json has no format"),
        ("results.json", lambda text: text.replace('"format": 1', '"format": 2'), "has format 2.*reads format 1"),
        ("results.json", lambda text: text.replace('"counts"', '"c"'), "damaged: counts: Field required"),
        ("results.json", lambda text: text.replace('"speedup": null', '"speedup": "1,5"'), "metrics.speedup"),
        ("results.json", lambda text: text.replace('h": null', 'h": [1]'), "intervals.acceptance_length"),
        ("outputs.jsonl", lambda text: text[:-9], "outputs.jsonl, line 6, is damaged"),
        ("outputs.jsonl", lambda text: text.split("\n", 1)[1], "cut short.* 5 turns, and results.json 6"),
        ("outputs.jsonl", lambda text: text.replace('"format": 1', '"format": 2'), "line 1, has format 2"),
        ("outputs.jsonl", lambda text: text.replace("[2, 1, 3]", "[2, 1, 4]"), "line 1.*do not add up"),
        ("outputs.jsonl", lambda text: text.replace("[1, 0, 2]", "[1, 0, 3]"), "another run.*accepted"),
        ("outputs.jsonl", lambda text: text.replace("[1, 0, 2]", "[1, 2]"), "differ in length"),
    ],
)
def test_damage_is_named(tmp_path, name, change, message):
    file = write_run(tmp_path) / name
    file.write_text(change(file.read_text()))
    with pytest.raises(SpecloopError, match=message):
        read_run(tmp_path)


@pytest.mark.parametrize(("parents", "path"), [([-1, 1], [0]), ([-1], [0]), ([-1, 0], [0, 2])])
def test_a_tree_must_be_one(tmp_path, parents, path):
    write_run(tmp_path, [row(0, [1], trees=[{"tokens": [1, 2], "parents": parents, "path": path}])])
    with pytest.raises(SpecloopError, match="do not make a tree"):
        read_run(tmp_path)


def test_a_missing_file_and_another_encoding_are_named(tmp_path):
    outputs = write_run(tmp_path) / "outputs.jsonl"
    outputs.write_text(outputs.read_text(), encoding="utf-16")
    with pytest.raises(SpecloopError, match=r"outputs\.jsonl is not UTF-8"):
        read_run(tmp_path)
    outputs.unlink()
    with pytest.raises(SpecloopError, match=r"cannot read .*outputs\.jsonl"):
        read_run(tmp_path)


def test_files_saved_again_on_windows_read_the_same(tmp_path):
    before = read_run(write_run(tmp_path, [row(0, [2], text="é\u2028")]))
    for file in tmp_path.iterdir():
        text = file.read_text().replace("\\u00e9\\u2028", "é\u2028")
        file.write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    assert read_run(tmp_path) == before
