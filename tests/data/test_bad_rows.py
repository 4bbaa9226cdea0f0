"""A bad row is refused with the key that skips it, or skipped and recorded."""

import json
import re

import pytest

from specloop.data import load_prompts
from specloop.errors import SpecloopError

IMAGE = json.dumps({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("p.jsonl", '"a"\n{"conversations": []}\n"b"', [2]),
        ("p.jsonl", f'{IMAGE}\n"a"\nnull\n"b"', [1, 3]),
        ("p.jsonl", '{"prompt": "cut\n"a"\n{"prompt":\n"b"\n"c" and more\n""', [1, 3, 5, 6]),
        ("p.jsonl", '"a"\n{"prompt": "c", "prompt": "d"}\n{"prompt": "b"}', [2]),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": ""},\n{"prompt": "b"}\n]', [3]),
        ("p.csv", "id,prompt\n1,a\n2,\n3,c,d\n4,b\n", [3, 4]),
    ],
)
def test_bad_rows_are_refused_or_recorded(write, caplog, name, content, lines):
    path = write(name, content)
    with pytest.raises(SpecloopError, match=re.escape(f"{path}:{lines[0]}: ") + r".*data\.bad_rows=skip"):
        load_prompts(path)
    prompts = load_prompts(path, bad_rows="skip")
    assert [prompt.turns for prompt in prompts] == [("a",), ("b",)]
    assert [row["source"] for row in prompts.skipped_rows] == [f"{path}:{line}" for line in lines]
    assert f"{len(lines)} bad row" in caplog.text


def test_skipping_does_not_move_a_rows_id(write):
    assert [prompt.id for prompt in load_prompts(write("p.jsonl", '"a"\n""\n{\n"b"'), bad_rows="skip")] == [0, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '""\n""', "no row is left. 2 bad rows"),
        ("p.json", '{\n  "id": 1,\n  "prompt": a,\n  "category": "b"\n}', "invalid JSON"),
        ("p.json", '[\n{"prompt": a},\n{"prompt": "b"},\n{"prompt": "c"}\n]', "invalid JSON"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "bad quoting"),
    ],
)
def test_what_skipping_cannot_mend_is_refused(write, name, content, message):
    with pytest.raises(SpecloopError, match=message):
        load_prompts(write(name, content), bad_rows="skip")
