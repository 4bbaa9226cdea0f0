"""Each row layout gives the right prompt, or a refusal that names the cause."""

import json
import re

import pytest

from specloop.data import Prompt, load_prompts
from specloop.errors import SpecloopError


def say(role, content):
    return {"role": role, "content": content}


SYSTEM, ASK, REPLY, AGAIN = say("system", "Be brief"), say("user", "Hi"), say("assistant", "Hello"), say("user", "Why?")
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "GPT", "value": "Hello"}, {"from": "human", "value": "Why?"}]
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING SPECDEC_BENCH"
CODE = {"task_id": "t/0", "prompt": "\n\ndef f():\n    ", "entry_point": "f"}


@pytest.fixture
def read(write):
    def read_row(row, **options):
        (prompt,) = load_prompts(write("p.jsonl", "\n" + json.dumps(row)), **options)
        return prompt

    return read_row


@pytest.mark.parametrize(
    ("row", "turns", "context"),
    [
        ({"question": "Hi", "answer": "Hello"}, ["Hi"], []),
        ({"Text": " Hi "}, [" Hi "], []),
        ({"turns": ["Hi", "Why?"], "reference": [["x"]]}, ["Hi", "Why?"], []),
        ({"turns": '["Hi", "Why?"]'}, ["Hi", "Why?"], []),
        ({"turns": "", "prompt": "Hi"}, ["Hi"], []),
        ({"instruction": "Add", "input": "1 2", "output": "3", "text": "Add 1 2 3"}, ["Add\n\n1 2"], []),
        ({"instruction": "Add", "context": "1 2"}, ["Add\n\n1 2"], []),
        ({"instruction": "Add", "instances": [{"input": "1 2", "output": "3"}]}, ["Add\n\n1 2"], []),
        ({"instruction": "Add", "instances": [{"input": "", "output": "0"}]}, ["Add"], []),
        ({"instruction": "Why?", "system": "Be brief", "history": [["Hi", "Hello"]]}, ["Why?"], [SYSTEM, ASK, REPLY]),
        ({"messages": [SYSTEM, ASK, REPLY, AGAIN]}, ["Why?"], [SYSTEM, ASK, REPLY]),
        ({"messages": [ASK, REPLY, AGAIN, REPLY], "prompt": "Hi"}, ["Why?"], [ASK, REPLY]),
        ({"messages": [say("developer", "Be brief"), ASK, say("assistant", None)]}, ["Hi"], [SYSTEM]),
        ({"messages": [say("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])]}, ["a\nb"], []),
        ({"messages": [ASK, say("assistant", [{"type": "image"}])]}, ["Hi"], []),
        ({"conversations": SHAREGPT}, ["Why?"], [ASK, REPLY]),
        ({"prompt": [SYSTEM, ASK]}, ["Hi"], [SYSTEM]),
        ([SYSTEM, ASK], ["Hi"], [SYSTEM]),
        ({"prompt": json.dumps([SYSTEM, ASK])}, ["Hi"], [SYSTEM]),
        ({"messages": [SYSTEM, ASK], "system": "Be brief"}, ["Hi"], [SYSTEM]),
        ({"messages": [SYSTEM, ASK, AGAIN], "multiturn": True}, ["Hi", "Why?"], [SYSTEM]),
        ({"messages": [ASK, AGAIN], "question_id": 0}, ["Hi", "Why?"], []),
        ({"messages": [ASK, AGAIN]}, ["Why?"], [ASK]),
    ],
)
def test_layouts(read, row, turns, context):
    assert read(row) == Prompt(0, "all", tuple(turns), tuple(context), chat=True)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"id": 0}, 0), ({"Question ID": 81}, 81), ({"uid": "007"}, "007"), ({"id": 7.0}, 7), ({"id": None}, 1)],
)
def test_ids(write, fields, expected):
    row_id = load_prompts(write("p.json", json.dumps(["first", {"prompt": "Hi", **fields}])))[1].id
    assert (row_id, type(row_id)) == (expected, type(expected))


def test_a_category_takes_its_first_spelling(write):
    path = write("p.csv", "category,prompt\nCafé,a\n cafe\u0301 ,b\n,c\n")
    assert [prompt.category for prompt in load_prompts(path)] == ["Café", "Café", "all"]


def test_chat_default_and_override(read):
    assert read(CODE) == Prompt("t/0", "all", ("\n\ndef f():\n    ",), chat=False)
    assert read(CODE, chat=True).chat is True
    assert read({"prompt": "Hi"}, chat=False).chat is False
    with pytest.raises(SpecloopError, match="need the chat template"):
        read({"messages": [SYSTEM, ASK]}, chat=False)


def test_column(read):
    row = {"prompt": "a", "question": "b", "Dialogue": [SYSTEM, ASK], "instruction": "c", "input": "d"}
    assert read(row, column="question").turns == ("b",)
    assert read(row, column="instruction").turns == ("c\n\nd",)
    assert read(row, column="dialogue") == Prompt(0, "all", ("Hi",), (SYSTEM,))
    with pytest.raises(SpecloopError, match=r"no column 'ask'; the columns are \['prompt', 'question'"):
        read(row, column="ask")


def test_prompts_hash_and_compare_without_their_source():
    assert len({Prompt(0, "all", ("Hi",), (SYSTEM,), source=source) for source in ("a:1", "b:2")}) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (7, "a row must be an object, not 7"),
        ({"input": "1 2", "output": "3"}, "no prompt field among ['input', 'output']"),
        ({"prompt": "a", "question": "b"}, "the prompt could be in any of ['prompt', 'question']"),
        ({"question": "a", "context": "b"}, "the prompt could be in any of ['question', 'context']"),
        ({"instruction": "a", "choices": ["b"]}, "the prompt could be in any of ['instruction', 'choices']"),
        ({"prompt": "a", "Prompt": "b"}, "two of the fields"),
        ({"text": " \n"}, "empty prompt in 'text'"),
        ({"instruction": None, "input": "a", "text": "b"}, "empty prompt in 'instruction'"),
        ({"turns": []}, "empty prompt in 'turns'"),
        ({"turns": ["a", ""]}, "turn 2 is empty"),
        ({"turns": "['a' 'b']"}, "turns must be a JSON list"),
        ({"prompt": 7}, "prompt must be text, not 7"),
        ({"prompt": "a\ud83d"}, "prompt holds half of a surrogate pair"),
        ({"prompt": "a", "id": True}, "id must be text, not True"),
        ({"prompt": "a", "category": ["x"]}, "category must be text"),
        ({"prompt": "a", "history": ["x"]}, "history must be a list of [request, reply] pairs"),
        ({"instruction": "a", "instances": [{}, {}]}, "2 instances in one row"),
        ({"messages": [SYSTEM, REPLY]}, "no user message"),
        ({"messages": [say("user", "")]}, "the last user message is empty"),
        ({"messages": [ASK, SYSTEM]}, "a system message follows the last user message"),
        ({"messages": [say("critic", "3"), ASK]}, "a message's role must be system, user, assistant or tool, not 'cr"),
        ({"messages": [ASK], "tools": "add"}, "tools must be a JSON list"),
        ({"messages": [ASK, {**REPLY, "tool_calls": [{}]}, AGAIN]}, "a tool call's name must be text"),
        ({"prompt": "a", "chat_template_kwargs": [1]}, "chat_template_kwargs must be a JSON object"),
        ({"prompt": "a", "enable_thinking": "no"}, "enable_thinking must be true or false"),
        ({"prompt": "a", "max_new_tokens": 0}, "max_new_tokens must be an integer of at least 1"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "loss_mask has 1 entries for 2 tokens"),
        ({"input_ids": [1, 2], "loss_mask": [0, 2]}, "loss_mask must hold only 0 and 1"),
        ({"input_ids": [[1, 2]]}, "input_ids must be a list of integers"),
        ({"input_ids": []}, "empty prompt in 'input_ids'"),
        ({"turns": ["a", PLACEHOLDER]}, "it holds SPEED-Bench's placeholder"),
        ({"question_id": "q", "messages": [say("user", PLACEHOLDER)]}, "it holds SPEED-Bench's placeholder"),
        ({"messages": [say("user", [{"type": "image_url"}])]}, "only text content is supported"),
    ],
)
def test_refusals_name_file_line_and_cause(read, row, message):
    with pytest.raises(SpecloopError, match=re.escape(f"p.jsonl:2: {message}")):
        read(row)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("limit", 0), ("limit", True), ("column", 1), ("chat", "no"), ("seed", 0.5), ("path", ["a"])],
        *[("system", ["a"]), ("template_kwargs", "enable_thinking=false"), ("bad_rows", "drop")],
    ],
)
def test_bad_options_are_named(key, value):
    with pytest.raises(SpecloopError, match=f"data.{key} must"):
        load_prompts(**{key: value})
