"""Prompts, later turns and loss masks are the template's own, from a file and from Python alike."""

import json
import random

import pytest
from tokenizers.processors import TemplateProcessing

from specloop.data import Prompt, load_prompts
from specloop.data.conversation import Conversation, count_remarks
from specloop.errors import SpecloopError
from tests.data.templates import (
    CHANNELS,
    CUTTING,
    DATED,
    MOVING,
    PARTS_ONLY,
    PLAIN,
    PREFILLING,
    RESULT,
    SYSTEM,
    TEXT_ARGUMENTS,
    THINKING,
    TOOLS,
    assistant,
    calling,
    target_with,
    user,
)

ASKED = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"


def oracle(target, messages, **kwargs):
    return target.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **kwargs)


def asked(target, prompt, **options):
    return target.tokenizer.decode(Conversation(target, prompt, **options).prompt_ids())


def learned(conversation, tokenizer):
    """Each reply's tokens, in order, with the tokens before it."""
    found = []
    for ids, mask in reversed(conversation.examples()):
        for start in (index for index in range(1, len(ids)) if mask[index] and not mask[index - 1]):
            found.append((ids[:start], tokenizer.decode(ids[start : [*mask, False].index(False, start)])))
    return found


def replies(template, chat, **options):
    target = target_with(template)
    conversation = Conversation(target, chat, has_reply=True, **options)
    return [reply for _, reply in learned(conversation, target.tokenizer)], list(conversation.remarks)


@pytest.fixture
def read(write):
    return lambda row, **options: load_prompts(write("p.jsonl", "\n" + json.dumps(row)), **options)[0]


PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
ADD = {"name": "add", "arguments": {"a": 1}}
CALL = calling({"a": 1}) | {"content": ""}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([user(PARTS)], [user("a\nb")]),
        ([user([{"type": "text", "value": "a"}, {"type": "input_text", "text": "b"}])], [user("a\nb")]),
        (
            [
                user([{"type": "text", "value": "Hi"}]),
                assistant([{"type": "reasoning", "value": "Hm"}, {"type": "tool_call", "value": json.dumps(ADD)}]),
                RESULT | {"content": [{"type": "text", "value": "3"}]},
            ],
            [user("Hi"), CALL | {"reasoning_content": "Hm"}, RESULT],
        ),
        ([user("Hi"), calling('{"a": 1}'), RESULT], [user("Hi"), CALL, RESULT]),
        (
            [user("Hi"), assistant(None, function_call={"name": "add", "arguments": '{"a": 1}'}), RESULT],
            [user("Hi"), CALL, RESULT],
        ),
        (
            [
                {"from": "human", "value": "Hi"},
                {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
                {"from": "observation", "value": "3"},
            ],
            [user("Hi"), CALL, RESULT],
        ),
        (
            [user("Hi"), calling({"a": 1}) | {"reasoning": "Hm"}, RESULT | {"content": PARTS, "tool_calls": None}],
            [user("Hi"), CALL | {"reasoning_content": "Hm"}, RESULT | {"content": "a\nb"}],
        ),
        ([{**SYSTEM, "role": "developer"}, user("Hi")], [SYSTEM, user("Hi")]),
    ],
)
def test_a_file_and_python_give_the_templates_tokens(read, given, meant):
    target, kwargs = target_with(THINKING), {"tools": TOOLS, "enable_thinking": False}
    row = {"messages": given, "tools": json.dumps(TOOLS), "chat_template_kwargs": {"enable_thinking": False}}
    conversations = [
        Conversation(target, given, template_kwargs=kwargs),
        *(Conversation(target, each) for each in (row, read(row))),
    ]
    assert [each.prompt_ids() for each in conversations] == [oracle(target, meant, **kwargs)] * 3
    assert count_remarks(conversations) == []


def test_a_rows_own_settings_override_the_runs(read):
    target, run = target_with(THINKING), dict(system="Be kind.", template_kwargs={"enable_thinking": False})
    kind = [SYSTEM | {"content": "Be kind."}, user("Hi")]
    assert Conversation(target, read("Hi", **run)).prompt_ids() == oracle(target, kind, enable_thinking=False)
    own = read({"prompt": "Hi", "system": "Be brief.", "enable_thinking": True}, **run)
    assert Conversation(target, own).prompt_ids() == oracle(target, [SYSTEM, user("Hi")], enable_thinking=True)


def test_arrows_null_fields_do_not_reach_the_template(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    chats = [[user("Hi"), calling(arguments) | {"content": ""}, RESULT] for arguments in ({"a": 1}, {"b": 2})]
    pq.write_table(pa.Table.from_pylist([{"messages": chat} for chat in chats]), path := tmp_path / "p.parquet")
    target = target_with(THINKING)
    assert [Conversation(target, row).prompt_ids() for row in load_prompts(path)] == [oracle(target, c) for c in chats]


def test_a_template_gets_content_and_arguments_in_the_form_that_it_reads():
    assert asked(target_with(PARTS_ONLY), [user("Hi")]) == ASKED
    assert 'f{"a": 1}<|end|>' in asked(target_with(TEXT_ARGUMENTS), [user("Hi"), calling({"a": 1}), RESULT])


def test_the_clock_and_the_dice_are_pinned():
    target = target_with(DATED)
    assert asked(target, [user("Hi")]) == f"26 July 2024 {ASKED}"
    assert asked(target, [user("Hi")], template_kwargs={"strftime_now": "2031-03-04"}) == f"4 March 2031 {ASKED}"
    with pytest.raises(SpecloopError, match="strftime_now must be a date"):
        asked(target, [user("Hi")], template_kwargs={"strftime_now": "soon"})
    assert asked(target_with("{{ range(999) | random }}" + PLAIN), [user("Hi")]) == f"0{ASKED}"


@pytest.mark.parametrize("name", ["tokenize", "add_generation_prompt", "chat_template", "messages"])
def test_the_librarys_own_arguments_are_no_variables(name):
    with pytest.raises(SpecloopError, match=f"template_kwargs holds {name}"):
        asked(target_with(PLAIN), [user("Hi")], template_kwargs={name: False})


def test_a_tokenizer_that_sanitizes_control_tokens_does_so_in_training_too():
    target, chat = target_with(PLAIN), [user("Say <|end|>"), assistant("No")]
    target.tokenizer.sanitize_control_tokens = True
    conversation = Conversation(target, chat, has_reply=True)
    assert conversation.prompt_ids() == oracle(target, chat[:1])
    assert learned(conversation, target.tokenizer) == [(oracle(target, chat[:1]), "No<|end|>")]


@pytest.mark.parametrize(
    ("template", "row", "remarks"),
    [
        (THINKING, {"messages": [user("a"), assistant("b", thinking="c"), user("d")]}, []),
        (CUTTING, {"messages": [user("a"), assistant("b</think>c"), user("d")]}, []),
        (CUTTING, {"prompt": "What is </think> for?"}, ["out text of user messages"]),
        (PLAIN, {"prompt": "Hi", "entry_point": "f", "enable_thinking": True}, ["enable_thinking had no effect"]),
        (PLAIN, {"prompt": "Hi", "enable_thinking": False}, []),
        (PLAIN, {"messages": [user("a"), user("b")]}, ["asked together"]),
        (DATED, {"prompt": "Hi"}, []),
    ],
)
def test_what_does_not_reach_the_model_is_counted(read, template, row, remarks):
    target = target_with(template)
    conversations = [Conversation(target, read(row)), Conversation(target, [5])]
    for conversation in conversations:
        conversation.prompt_ids()
    notes = [finding.message for finding in count_remarks(conversations)]
    assert len(notes) == len(remarks)
    for note, remark in zip(notes, remarks, strict=True):
        assert note.startswith("In 1 of 2 prompts") and remark in note and "p.jsonl:2" in note


@pytest.mark.parametrize("template", [PLAIN, "{{ bos_token }}" + PLAIN], ids=["without", "with"])
def test_rendered_text_has_the_templates_bos_and_no_other(read, template):
    target, bos = target_with(template), "<|text|>"
    tokenizer = target.tokenizer
    tokenizer.bos_token = bos
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)]
    )
    expected = oracle(target, [user("Hi")])
    text = tokenizer.decode(expected)
    for prompt in text, ASKED, read(text), read(text, chat=False), read({"text": f"{text}Yes<|end|>\n"}):
        assert Conversation(target, prompt).prompt_ids() == expected
    assert asked(target, "Hi") == asked(target, f"{bos}Hi") == f"{bos}Hi"
    assert Conversation(target, read(text, chat=True)).prompt_ids() == oracle(target, [user(text)])


def test_a_rendered_chat_and_a_completion_are_learned(read):
    text = f"{ASKED}A<|end|>\n{ASKED}"
    assert replies(PLAIN, read({"text": f"{text}B<|end|>\n"}))[0] == ["A<|end|>", "B<|end|>"]
    assert replies(PLAIN, read({"prompt": text, "completion": "B"}))[0] == ["A<|end|>", "B<|end|>"]
    assert replies(PLAIN, read({"prompt": "1 +", "completion": " 1"}, chat=False))[0] == [" 1<|eos|>"]


@pytest.mark.parametrize(
    "fields",
    [
        {"input_ids": [5, 6, 7, 8, 9], "loss_mask": [0, 1, 0, 1, 1]},
        {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, 8, 9], "prompt": "Hi"},
        {"input_ids": "[0, 5, 6, 7, 8, 9]", "loss_mask": "[0, 0, 1, 0, 1, 1]", "attention_mask": "[0, 1, 1, 1, 1, 1]"},
    ],
)
def test_a_tokenised_row_keeps_its_ids_and_mask(read, fields):
    conversation = Conversation(target_with(PLAIN), read(fields))
    assert conversation.prompt_ids() == [5, 6, 7]
    assert conversation.examples() == [([5, 6, 7, 8, 9], [False, True, False, True, True])]


@pytest.mark.parametrize(
    ("template", "tokens"),
    [
        (PLAIN, ["<|end|>"]),
        (CHANNELS, ["<|stop|>"]),
        (PLAIN.replace("<|end|>", "<|text|><|end|>"), ["<|end|>"]),
        (PLAIN + "{% if not add_generation_prompt %}<|eos|>{% endif %}", ["<|end|>"]),
        (PLAIN.replace("if add_generation_prompt", "if true"), ["<|end|>"]),
        (
            PLAIN.replace("<|end|>\n", "").replace("<|start|>{{ m.role }}\n", "{{ '<|text|>' * (m.role == 'user') }}"),
            ["<|text|>"],
        ),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", []),
        ("{{ raise_exception('no') }}", []),
    ],
)
def test_the_end_of_a_turn_comes_from_the_template(template, tokens):
    target = target_with(template)
    assert target.tokenizer.convert_ids_to_tokens(target.eos_ids) == ["<|eos|>", *tokens]


@pytest.mark.parametrize(
    ("template", "written", "content", "unclosed"),
    [
        (PLAIN, " So<|start|>.<|end|>", " So.", False),
        (THINKING, "<think>Hm</think>So.<|end|>", "So.", False),
        (THINKING, "So.<|end|>", "So.", False),
        (THINKING, "<think>Hm", "", True),
        (CUTTING, "Hm</think>So.<|end|>", "So.", False),
        (CUTTING, "Hm", "", True),
        (CHANNELS, "<|channel|>plan<|text|>Hm<|end|><|start|>assistant<|channel|>say<|text|>So.<|stop|>", "So.", False),
        (CHANNELS, "<|channel|>say<|text|>So.<|stop|>", "So.", False),
        (CHANNELS, "<|channel|>plan<|text|>Hm", "", True),
    ],
)
def test_a_later_turn_holds_the_answer_without_its_reasoning(template, written, content, unclosed):
    target = target_with(template)
    conversation, ids = Conversation(target, Prompt(0, "all", ("Hi", "Why?"))), target.tokenizer.encode(written)
    conversation.answer(ids, target.tokenizer.decode(ids, skip_special_tokens=True))
    assert conversation.prompt_ids() == oracle(target, [user("Hi"), assistant(content), user("Why?")])
    assert len(conversation.remarks) == unclosed


def test_a_template_that_keeps_reasoning_gets_it_back_and_a_stop_string_cuts_the_answer():
    target = target_with(THINKING.replace("'user' not in", "'nobody' not in"))
    conversation = Conversation(target, Prompt(0, "all", ("Hi", "Why?")))
    conversation.answer(target.tokenizer.encode("<think>Hm</think>So. END"), "<think>Hm</think>So.", stop=[" END"])
    chat = [user("Hi"), assistant("So.", reasoning_content="Hm"), user("Why?")]
    assert conversation.prompt_ids() == oracle(target, chat)


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (THINKING, "<think>{0}</think>{1}<|end|>"),
        (CUTTING, "{0}\n</think>\n\n{1}<|end|>"),
        (CHANNELS, "<|channel|>plan<|text|>{0}<|end|><|start|>assistant<|channel|>say<|text|>{1}<|stop|>"),
        (MOVING, "{1}<|end|>"),
        (PREFILLING, "{1}<|end|>"),
    ],
    ids=["thinking", "cutting", "channels", "moving", "prefilling"],
)
def test_each_reply_is_learned_after_the_prompt_that_asks_for_it(template, written):
    target, rng = target_with(template), random.Random(0)

    def words():
        return " ".join(rng.choices(["assistant", "user", "é", "a\nb", "So.", "<b>"], k=rng.randint(1, 3)))

    for _ in range(8):
        chat, expected = [SYSTEM] * rng.randrange(2), []
        for _ in range(rng.randint(1, 3)):
            chat.append(user(words()))
            thought, answer = words() + "?", words()
            expected.append((oracle(target, chat), written.format(thought, answer)))
            chat.append(assistant(answer, **({"reasoning_content": thought} if "{0}" in written else {})))
        conversation = Conversation(target, chat, has_reply=True)
        assert learned(conversation, target.tokenizer) == expected and not conversation.remarks


def test_calls_are_learned_and_results_are_not(read):
    chat, call = (
        [user("Hi"), calling('{"a": 1}'), RESULT, assistant("3"), user("More"), calling({"a": 2})],
        '<call>add{"a": %d}',
    )
    expected = [f"<think></think>{text}<|end|>" for text in (call % 1, "3", call % 2)]
    assert replies(THINKING, chat) == replies(THINKING, read({"messages": chat, "tools": TOOLS})) == (expected, [])


@pytest.mark.parametrize(
    ("template", "reply", "expected", "remark"),
    [
        (CUTTING, assistant("<think>\nHm</think>So."), ["Hm</think>So.<|end|>"], ""),
        (CUTTING, assistant("So."), ["So.<|end|>"], "not in the reasoning mode"),
        (THINKING, assistant([{"type": "thinking", "thinking": "Hm"}, "So."]), ["<think>Hm</think>So.<|end|>"], ""),
        (PLAIN, assistant("So.", reasoning_content="Hm"), ["So.<|end|>"], "leaves out a reply's reasoning"),
        (PLAIN, calling({}), [], "leaves out tool calls"),
        (PLAIN, assistant("So.", weight=0), [], ""),
        (PLAIN, assistant("So.", loss_weight=0.0), [], ""),
        (PLAIN, assistant("So.<|end|>More"), ["So.<|end|>"], "holds an end-of-turn token"),
    ],
)
def test_what_does_not_reach_the_loss_is_remarked(template, reply, expected, remark):
    found, remarks = replies(template, [user("Hi"), reply])
    assert found == expected and [remark in each for each in remarks] == [True] * bool(remark)


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (PLAIN, {"messages": [user("Hi"), calling({}), RESULT], "tools": TOOLS}, "ignores tool calls and the tools"),
        (PLAIN, {"prompt": "Hi", "functions": [{"name": "add"}]}, "ignores the tools"),
        (PLAIN.replace("messages", "messages[1:]"), {"prompt": "Hi", "system": "Hi"}, "ignores the system message"),
        (THINKING, {"prompt": "Hi", "template_kwargs": {"enable_thinkng": False}}, "ignores enable_thinkng"),
        (PLAIN, {"prompt": "Hi", "reasoning_effort": "low"}, "ignores reasoning_effort"),
        (CUTTING, {"prompt": "Hi", "enable_thinking": False}, "ignores enable_thinking"),
        (PLAIN, {"input_ids": [1, 2, 3], "text": "other words"}, "another tokenizer's"),
        (PLAIN, {"messages": [user([{"type": "image_url", "value": "a.png"}])]}, "not a part of type 'image_url'"),
    ],
)
def test_what_the_model_would_not_see_is_refused(template, row, cause):
    with pytest.raises(SpecloopError, match=cause):
        Conversation(target_with(template), row).prompt_ids()
