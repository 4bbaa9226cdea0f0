"""Greedy output against `model.generate`, for every family, drafter, shape and batch size."""

from functools import cache
from itertools import product

import pytest

import specloop
from tests.models import (
    FAMILIES,
    last_sibling_is_right,
    perturbed,
    random_prompts,
    reference,
    scripted,
    static,
    tiny_target,
    tokens_of,
)

NEW_TOKENS = 20
PROMPTS = [*random_prompts([1, 6, 17]), [3, 4, 5, 3, 4, 6, 3, 4, 7, 3, 4]]
# The chain is deeper than the sliding window.
SHAPES = {"chain": specloop.Chain(depth=6), "static": specloop.StaticTree()}
GRID = [("none", "chain", 1), ("none", "chain", 3), *product(["ngram", "user", "draft_model"], SHAPES, [1, 3])]
ALWAYS = [("user", "chain", 3), ("draft_model", "static", 3)]


@cache
def expected(family):
    return [reference(tiny_target(family).model, prompt, NEW_TOKENS) for prompt in PROMPTS]


def engine_for(family, drafter, shape, batch_size):
    target = tiny_target(family)
    make = {
        "none": lambda: None,
        "ngram": specloop.NGram,
        "user": lambda: scripted(PROMPTS, expected(family), last_sibling_is_right),
        "draft_model": lambda: specloop.DraftModel(perturbed(target.model)),
    }
    return specloop.Engine(target, drafter=make[drafter](), tree=SHAPES[shape], batch_size=batch_size, max_num_tokens=7)


@pytest.mark.parametrize(
    ("family", "drafter", "shape", "batch_size"),
    [
        pytest.param(family, *case, marks=[] if case in ALWAYS or family == "mistral" else [pytest.mark.slow])
        for family in FAMILIES
        for case in GRID
    ],
)
def test_greedy_equals_generate(family, drafter, shape, batch_size):
    outputs = engine_for(family, drafter, shape, batch_size).generate(PROMPTS, max_new_tokens=NEW_TOKENS)
    assert tokens_of(outputs) == expected(family)
    assert len({token for tokens in expected(family) for token in tokens}) > 8, "too dull to show a wrong mask"
    if drafter in ("user", "draft_model"):
        assert sum(sum(output.accepted_per_step) for output in outputs) >= 10


@pytest.mark.parametrize("family", FAMILIES)
def test_static_shapes_equal_generate(family):
    engine = static(engine_for(family, "user", "chain", 3))
    assert tokens_of(engine.generate(PROMPTS, max_new_tokens=NEW_TOKENS)) == expected(family)
