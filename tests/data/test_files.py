"""One set of prompts in every form that a file takes, and the files that are refused."""

import bz2
import csv
import gzip
import io
import json
import re
import sys

import pytest

from specloop.data import Prompt, load_prompts
from specloop.errors import SpecloopError

EXPECTED = [Prompt("a", "chat", ("Café, or\u2028tea; which?",)), Prompt("b", "code", (' say "hi"\n\n\tnow ',))]
ROWS = [{"id": p.id, "category": p.category, "prompt": p.turns[0]} for p in EXPECTED]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


FORMS = {
    "lines.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "lines.txt": jsonl(ROWS),
    "joined.jsonl": jsonl(ROWS[:1]) + "\n \n\ufeff" + jsonl(ROWS[1:]),
    "indented.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"tags": ["x"], "data": ROWS}),
    "comma.csv": table(ROWS),
    "semicolon.csv": table(ROWS, ";"),
    "pipe.csv": table(ROWS, "|"),
    "tab.tsv": table(ROWS, "\t"),
    "tab.txt": table(ROWS, "\t"),
    "title.csv": "My prompts,,\n\n" + table(ROWS) + ",,\n\n",
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "CAPITALS.CSV": table([{key.upper(): value for key, value in row.items()} for row in ROWS]),
    "joined with marks.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]).replace("prompt", "Prompt"),
    "joined.json": json.dumps(ROWS[:1]) + json.dumps(ROWS[1:]),
    "trailing comma.json": json.dumps(ROWS)[:-1] + ",]",
    "fenced.jsonl": f"```jsonl\n{jsonl(ROWS)}```\n",
    "fenced.csv": f"\n```\n{table(ROWS)}```",
    "comma.txt": table(ROWS),
    "title.txt": "My prompts\n\n" + table(ROWS, "\t"),
    "dated.csv": "Exported,2025-01-01,v2\n" + table(ROWS),
    "excel.csv": "sep=;\n" + table(ROWS, ";"),
    "index.csv": table([{"": index, **row} for index, row in enumerate(ROWS)]),
}
SAVES = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_prompts(write, name):
    for how, save in SAVES.items():
        assert load_prompts(write(name + ".gz" * (how == "gzip"), save(FORMS[name]))) == EXPECTED, how


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.txt", "one, two\n\n  three\u2028four\n", [(1, "one, two"), (3, "  three\u2028four")]),
        ("p.jsonl", '\n"one"\n\n{"prompt": "two"}', [(2, "one"), (4, "two")]),
        ("p.json", '[\n"one",\n\n{"prompt":\n"two"}]', [(2, "one"), (4, "two")]),
        ("p.json", '{"note": "]",\n"prompts": [\n"one",\n"two"]}', [(3, "one"), (4, "two")]),
        ("p.json", '{"prompt": "one", "examples": ["x", "y"]}', [(1, "one")]),
        ("p.csv", 'Title\nid,prompt\n1,"one\ntwo"\n\n2,three', [(3, "one\ntwo"), (6, "three")]),
        ("p.csv", 'id, prompt\n1, "one, two"', [(2, "one, two")]),
        ("p.tsv", "prompt\none, two", [(2, "one, two")]),
        ("p.csv", 'prompt\none, two,\n"three, ""4"""', [(2, "one, two,"), (3, 'three, "4"')]),
        ("p.csv", "```csv\nprompt\none\n```\n", [(3, "one")]),
        ("p.csv", 'prompt\n"```py\nx\n```"\n', [(2, "```py\nx\n```")]),
        ("p.csv", "Monday, 3 March\nnr,prompt\n1,one", [(3, "one")]),
        ("p.txt", "\n```\none\n```\n", [(3, "one")]),
        ("p.txt", "Prompt\none\ntext\n\ufefftwo", [(2, "one"), (3, "text"), (4, "two")]),
        ("p.txt", "Define query, question, problem", [(1, "Define query, question, problem")]),
        ("p.txt", '[\n"one",\n"two"\n]', [(2, "one"), (3, "two")]),
        ("p.json", '[{"from": "human", "value": "one"}]', [(1, "one")]),
        ("p.json", '[\n[{"role": "user", "content": "one"}]]', [(2, "one")]),
        ("p.json", '[{"role": "chef", "content": "x", "prompt": "one"}]', [(1, "one")]),
        ("p.jsonl", '["one"]\n["two"]', [(1, "one"), (2, "two")]),
        ("p.jsonl", '{"instruction": "one", "input": NaN, "id": NaN}', [(1, "one")]),
        pytest.param("p.csv", "prompt\n" + "x" * 200_000, [(2, "x" * 200_000)], id="long cell"),
    ],
)
def test_rows_know_their_lines(write, name, content, expected):
    path = write(name, content)
    assert [(p.source, *p.turns) for p in load_prompts(path)] == [(f"{path}:{line}", text) for line, text in expected]


def test_lines_left_out_of_a_table_are_reported(write, caplog):
    path = write("p.csv", "Title\nid,prompt\n1,one\nid,prompt\n2,two\n")
    assert [p.id for p in load_prompts(path)] == ["1", "2"]
    assert [message.split(": ")[0] for message in caplog.messages] == [f"{path}:2", f"{path}:4"]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [("p.txt", "prompt\none", ":1: taking this line as a header"), ("p.json", '{"data": ["a"], "b": ["c"]}', "['b']")],
)
def test_whatever_else_is_left_out_is_reported(write, caplog, name, content, warning):
    assert len(load_prompts(write(name, content))) == 1
    assert warning in caplog.text


def test_column_finds_a_tables_header(write):
    path = write("p.csv", "Title\nNr;My Request\n1;one\n")
    assert load_prompts(path, column="my request") == [Prompt(0, "all", ("one",))]
    with pytest.raises(SpecloopError, match=r"p.csv:2: .*\(ask\).*\['Nr', 'My Request'\]"):
        load_prompts(path, column="ask")


REFUSALS = [
    ("p.jsonl", "", ": the file is empty"),
    ("p.txt", " \n\n", ": the file is empty"),
    ("p.json", "[]", ": the file is empty"),
    ("p.csv", "id,prompt\n", ": the file is empty"),
    ("p.yaml", "- one", ": unknown file type .yaml"),
    ("p.xlsx", b"PK\x03\x04", ": this is a workbook"),
    ("p.txt", "one\ncafé\n".encode("cp1252"), ":2: not valid utf-8"),
    ("p.txt", "first\nsecond\0", ":2: a NUL byte"),
    ("p.txt.gz", gzip.compress(b"one\n")[:-6], ": damaged gzip"),
    ("p.jsonl", '"one"\n{"prompt": "two"\n"three"\n', ":2: invalid JSON"),
    ("p.jsonl", '"one"\n{"prompt": "a", "prompt": "b"}', ":2: invalid JSON: the key 'prompt' appears twice"),
    ("p.json", '[\n{"prompt": "a"},\n{"prompt": b}]', ":3: invalid JSON"),
    ("p.json", '[\n{"prompt": "a"},\n{"prompt": "b"}', ":3: invalid JSON: neither ',' nor ']' follows"),
    ("p.json", '[\n{"prompt": "a"},\n', ":3: invalid JSON"),
    ("p.json", '{"prompt": ["a", "b"]}', ":1: 'prompt' could hold several prompts, or the turns of one"),
    ("p.json", '{"columns": ["id", "prompt"], "data": [["a", "b"]]}', ":1: rows are apart from their column names"),
    ("p.txt", "version https://git-lfs.github.com/spec/v1\n", ": this is a Git LFS pointer"),
    ("p.jsonl.bz2", bz2.compress(b'"one"'), ": this is compressed, but not with gzip"),
    ("p.txt", "Fix this:\n```py\nx = \n```\n", ":2: a Markdown fence"),
    ("p.csv", "Here you are:\n```\nprompt\none\n```\nEnjoy", ":5: a Markdown fence"),
    ("p.csv", "Prompt\n\nid,prompt\n1,one\n", ":1: this line could be the header, or line 3"),
    ("p.csv", "nr,kind,ask\n1,question,one\n2,code,two\n", ":2: this line could be the header, or line 1"),
    ("p.csv", 'prompt\n"Emma" is by whom?\n', ":2: bad quoting"),
    ("p.csv", "one\ntwo\n", ":1: no header names a prompt column"),
    ("p.csv", "prompt,prompt\na,b\n", ":1: the column 'prompt' appears twice"),
    ("p.csv", "id,prompt\n1,one, two\n", ":2: 3 cells where the header has 2"),
    ("p.csv", "id,prompt,\n1,one, two\n", ":2: 3 cells where the header has 2"),
    ("p.csv", "prompt,id\none\ntwo,1\n", ":2: 1 cells where the header has 2"),
    ("p.csv", 'id,prompt\n1,"one\n2,two\n', ":2: bad quoting"),
    ("p.csv", "prompt\nWho?,Ann\nWhen?,Now\n", ":1: the header has one column, but the rows seem to have 2"),
    ("p.csv", "id,prompt\n1,one\n2,\n", ":3: empty prompt"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals_name_file_line_and_cause(write, name, content, message):
    path = write(name, content)
    with pytest.raises(SpecloopError, match=re.escape(f"{path}{message}")):
        load_prompts(path)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(SpecloopError, match=r"absent\.jsonl: no such file"):
        load_prompts(tmp_path / "absent.jsonl")
    with pytest.raises(SpecloopError, match="this is a folder"):
        load_prompts(tmp_path)
    with pytest.raises(SpecloopError, match="only hf:// addresses"):
        load_prompts("file:///p.jsonl")


def test_parquet(write):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{**row, "messages": None} for row in ROWS] + [{"messages": [{"role": "user", "content": "Hi"}]}]
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    data = buffer.getvalue()
    for path in write("p.parquet", data), write("p.parquet.gz", gzip.compress(data)):
        prompts = load_prompts(path)
        assert prompts == [*EXPECTED, Prompt(2, "all", ("Hi",))]
        assert prompts[2].source == f"{path}:3"
    with pytest.raises(SpecloopError, match="damaged Parquet"):
        load_prompts(write("cut.parquet", data[:-20]))
    pq.write_table(pa.table([["a"], ["b"]], names=["prompt", "prompt"]), path)
    with pytest.raises(SpecloopError, match="the column 'prompt' appears twice"):
        load_prompts(path)


def test_parquet_without_pyarrow(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SpecloopError, match="pip install pyarrow"):
        load_prompts(write("p.parquet", b"PAR1PAR1"))
