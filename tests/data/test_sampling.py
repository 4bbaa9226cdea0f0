"""A limit samples evenly, reproducibly and in input order."""

from collections import Counter

from specloop.data import Prompt, load_prompts
from specloop.data.load import sample_evenly

PROMPTS = [Prompt(index, category, ("Hi",)) for index, category in enumerate("a" * 20 + "b" * 6 + "c" * 2)]


def test_categories_share_equally_until_they_run_out():
    for limit, counts in {6: (2, 2, 2), 12: (5, 5, 2), 20: (12, 6, 2), 99: (20, 6, 2)}.items():
        assert tuple(Counter(p.category for p in sample_evenly(PROMPTS, limit, 0)).values()) == counts


def test_a_larger_limit_extends_a_smaller_in_input_order():
    previous = []
    for limit in range(1, len(PROMPTS) + 1):
        ids = [p.id for p in sample_evenly(PROMPTS, limit, 3)]
        assert len(ids) == limit and ids == sorted(set(ids)) and set(previous) < set(ids)
        previous = ids


def test_neither_size_nor_position_favours_a_category():
    chosen = [sample_evenly(PROMPTS, 1, seed)[0] for seed in range(900)]
    assert set(chosen) == set(PROMPTS)
    # 300 each, with a standard deviation of 14.
    assert all(250 < count < 350 for count in Counter(p.category for p in chosen).values())


def test_the_sample_is_pinned():
    # Published numbers depend on this choice. The answers come from `sha256sum`, not from the code under test.
    assert [p.id for p in load_prompts(limit=6)] == [
        "chat-10",
        "code-03",
        "code_editing-06",
        "maths-08",
        "summarising-04",
        "passage_qa-05",
    ]
    assert [p.id for p in load_prompts(limit=2, seed=1)] == ["summarising-10", "passage_qa-04"]
