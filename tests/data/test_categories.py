import json
from collections import Counter

import pytest

from specloop.data import load_prompts
from specloop.errors import SpecloopError


def test_the_filter_comes_before_the_limit_and_keeps_input_order():
    kept = load_prompts(categories=["maths", "code"])
    assert kept == [prompt for prompt in load_prompts() if prompt.category in ("code", "maths")]
    assert Counter(p.category for p in load_prompts(categories=["maths", "code"], limit=6)) == {"code": 3, "maths": 3}


@pytest.mark.parametrize(("categories", "ids"), [("CODE", [0, 2]), ([2024], [1]), (("code", "Code"), [0, 2])])
def test_names_as_a_command_line_gives_them(write, categories, ids):
    rows = [{"prompt": "a", "category": name} for name in ("Code", "2024", "code")]
    path = write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    assert [prompt.id for prompt in load_prompts(path, categories=categories)] == ids


def test_an_unknown_name_is_refused_with_the_valid_ones():
    with pytest.raises(SpecloopError, match=r"data\.categories must be one of .*summarising.*got 'poems'"):
        load_prompts(categories=["code", "poems"])


@pytest.mark.parametrize("categories", [[], [None], [["code"]], {"code": 1}, True])
def test_what_is_not_a_list_of_names_is_refused(categories):
    with pytest.raises(SpecloopError, match="list of one or more names"):
        load_prompts(categories=categories)
