"""Each limit is exact, and what is past one is refused before it fills memory."""

import gzip
import tracemalloc
from contextlib import contextmanager

import pytest

from specloop.data import limits, load, load_prompts, template
from specloop.errors import SpecloopError
from tests.data.templates import PLAIN, tokenizer_with

TEXT = "x" * 99


@contextmanager
def peak_memory():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("limit", "size", "name", "content"),
    [
        ("MAX_BYTES", 200, "p.txt", f"{TEXT}\n" * 2),
        ("MAX_BYTES", 200, "p.txt.gz", gzip.compress(f"{TEXT}\n".encode() * 2, mtime=0)),
        ("MAX_ROWS", 2, "p.txt", "a\n\n\nb\n"),
        ("MAX_ROWS", 2, "p.csv", "prompt\na\nb\n"),
        ("MAX_ROWS", 2, "p.jsonl", '\n{"prompt": "a"}' * 2),
        ("MAX_PROMPT_CHARACTERS", 99, "p.txt", f"a\n{TEXT}"),
        ("MAX_LINE_CHARACTERS", 99, "p.txt", f"{TEXT}\na"),
        ("MAX_LINE_CHARACTERS", 101, "p.csv", f"id,prompt\n1,a\n2,{TEXT}"),
        ("MAX_NESTING", 4, "p.jsonl", '"[[[[[[["\n{"prompt": "a", "more": [{"b": []}, []]}'),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith(("MAX", "p.")) else "",
)
def test_limits_are_exact(write, monkeypatch, limit, size, name, content):
    path = write(name, content)
    monkeypatch.setattr(limits, limit, size)
    assert len(load_prompts(path)) == 2
    monkeypatch.setattr(limits, limit, size - 1)
    with pytest.raises(SpecloopError, match=f"over the limit of {size - 1} "):
        load_prompts(path)


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deep_nesting(write, opening):
    with pytest.raises(SpecloopError, match=r"p\.jsonl:2: nested over the limit of 100 levels"):
        load_prompts(write("p.jsonl", '"one"\n' + opening * 200_000))


def test_a_large_file_is_refused_unread(write, monkeypatch):
    path = write("p.txt", b"x" * 2**22)
    monkeypatch.setattr(limits, "MAX_BYTES", 2**21)
    with peak_memory() as peak:
        with pytest.raises(SpecloopError, match="over the limit"):
            load_prompts(path)
        assert peak() < 2**19


def test_a_gzip_bomb_is_refused_early(write):
    path = write("p.txt.gz", gzip.compress(b"a\n" * 2**19) * 2000)
    with peak_memory() as peak:
        with pytest.raises(SpecloopError, match="200 times its size"):
            load_prompts(path)
        assert peak() < 100 * 2**20


@pytest.mark.parametrize(("name", "row"), [("p.txt", "a\n"), ("p.jsonl", '{"prompt": "a"}\n')])
def test_too_many_lines_are_refused_before_any_is_parsed(write, monkeypatch, name, row):
    monkeypatch.setattr(limits, "MAX_ROWS", 10)
    monkeypatch.setattr(load, "to_prompt", None)
    with pytest.raises(SpecloopError, match="10 rows"):
        load_prompts(write(name, row * 20))


def test_parquet_counts_a_repeated_value_each_time(tmp_path, monkeypatch):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"prompt": [TEXT] * 1000}), path := tmp_path / "p.parquet")
    monkeypatch.setattr(limits, "MAX_BYTES", 50_000)
    with pytest.raises(SpecloopError, match="50,000 bytes"):
        load_prompts(path)


@pytest.mark.parametrize(("name", "header", "row"), [("p.jsonl", "", '{"text": "%s"}\n'), ("p.csv", "text\n", "%s\n")])
def test_memory_grows_in_step_with_rows_and_their_length(write, name, header, row):
    def peak_for(rows, length):
        path = write(name, header + row % ("x" * length) * rows)
        with peak_memory() as peak:
            assert len(load_prompts(path)) == rows
            return peak()

    usual = peak_for(100, 4000)
    assert peak_for(1000, 4000) < 12 * usual
    assert peak_for(100, 40_000) < 12 * usual


def test_the_markup_cache_is_bounded_in_bytes():
    tokenizer = tokenizer_with("{{ greeting }}" + PLAIN)
    for index in range(30):
        greeting = f"{index}" * 100_000
        assert template.ChatTemplate(tokenizer, {"greeting": greeting}).markup.opening.startswith(greeting)
    assert 0 < sum(len(markup.opening) for markup in template._markups[tokenizer].values()) <= 2**20
