"""The bundled prompts, and the public benchmarks where a copy lies beside the repository."""

import gzip
import json
from collections import Counter
from pathlib import Path

import pytest

from specloop.data import load_prompts

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_benchmarks = pytest.mark.skipif(not SHARED.is_dir(), reason="no ../shared/data")


def test_bundled_prompts():
    prompts = load_prompts()
    categories = ("chat", "code", "code_editing", "maths", "summarising", "passage_qa")
    assert Counter(p.category for p in prompts) == dict.fromkeys(categories, 10)
    assert len({p.id for p in prompts}) == len({p.turns for p in prompts}) == 60
    assert [(p.category, len(p.turns)) for p in prompts if len(p.turns) > 1] == [("chat", 2)] * 3
    assert all(p.chat and not p.context for p in prompts)


def instruction(row):
    extra = row["instances"][0]["input"]
    return [row["instruction"] + ("\n\n" + extra if extra else "")]


@needs_benchmarks
@pytest.mark.parametrize(
    ("name", "count", "id_field", "turns"),
    [
        ("spec_bench.jsonl", 480, "question_id", lambda row: row["turns"]),
        ("gsm8k_test.jsonl", 1319, None, lambda row: [row["question"]]),
        ("gsm8k_train.jsonl", 7473, None, lambda row: [row["question"]]),
        ("HumanEval.jsonl.gz", 164, "task_id", lambda row: [row["prompt"]]),
        ("seed_tasks.jsonl", 175, "id", instruction),
        ("user_oriented_instructions.jsonl", 252, "id", instruction),
        ("arena_hard.jsonl", 500, "uid", lambda row: [row["prompt"]]),
    ],
)
def test_benchmarks_are_read_as_published(name, count, id_field, turns):
    with (gzip.open if name.endswith(".gz") else open)(SHARED / name, "rb") as file:
        rows = [json.loads(line) for line in file]
    prompts = load_prompts(SHARED / name)
    assert len(prompts) == count
    for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
        assert (prompt.id, prompt.category) == (row.get(id_field, index), row.get("category", "all"))
        assert (list(prompt.turns), prompt.context, prompt.chat) == (turns(row), (), "HumanEval" not in name)


@needs_benchmarks
def test_spec_bench_is_sampled_by_category():
    counts = Counter(p.category for p in load_prompts(SHARED / "spec_bench.jsonl", limit=26))
    assert list(counts.values()) == [2] * 13
