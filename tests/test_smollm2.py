"""Greedy output equals `model.generate` on a real model."""

import pytest

from examples.successors import propose
from specloop import Chain, DraftModel, Engine, NGram, StaticTree, Target
from specloop.errors import SpecloopError
from tests.models import reference, tokens_of

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12
PROMPTS = [
    "red, green, blue, red, green, blue, red,",
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}],
    "def add(a, b):\n    return a + b\n\ndef subtract(a,",
    "Once",
    "Monday 1, Tuesday 2, Wednesday 3,",
]


@pytest.fixture(scope="module")
def target():
    try:
        return Target.from_pretrained(NAME, dtype="float32")
    except SpecloopError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"{NAME} cannot be downloaded")


@pytest.fixture(scope="module")
def expected(target):
    """transformers' answer to a prompt, tokenised by transformers too."""
    answers = {}

    def answer(index):
        if index not in answers:
            prompt, tokenizer = PROMPTS[index], target.tokenizer
            is_text = isinstance(prompt, str)
            encoded = (
                tokenizer(prompt) if is_text else tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
            )
            answers[index] = reference(target.model, encoded["input_ids"], NEW_TOKENS)
        return answers[index]

    return answer


def check(engine, expected, count=None):
    prompts = PROMPTS[:count]
    outputs = engine.generate(prompts, max_new_tokens=NEW_TOKENS)
    assert tokens_of(outputs) == [expected(index) for index in range(len(prompts))]
    assert sum(outputs[0].accepted_per_step) >= 6  # a broken drafter would still give the right tokens
    return outputs


def test_ngram_on_text_and_chat(target, expected):
    outputs = check(Engine(target, drafter=NGram(), batch_size=2), expected, count=2)
    assert [output.finish_reason for output in outputs] == ["length", "stop"]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    ("drafter", "tree"),
    [("ngram", Chain(4)), ("ngram", StaticTree()), ("function", Chain(4)), ("draft_model", Chain(3))],
    ids=["ngram-chain", "ngram-tree", "function", "draft_model"],
)
def test_every_drafter(target, expected, drafter, tree, batch_size):
    drafter = {"ngram": NGram(), "function": propose, "draft_model": DraftModel(target)}[drafter]
    check(Engine(target, drafter=drafter, tree=tree, batch_size=batch_size), expected)


@pytest.mark.slow
def test_the_triton_back_end(target, expected):
    pytest.importorskip("triton")
    check(Engine(target, drafter=NGram(), tree=StaticTree(), batch_size=2, backend="triton"), expected, count=2)
