"""What a client reads of an answer: its reasoning, content and tool calls, and its logprobs."""

import json
import random

import pytest

from specloop import Sampling
from specloop.engine import Delta, Output, Request
from specloop.serve.protocol import Chat, Completion
from specloop.serve.replies import Reply
from specloop.target.tiny import tiny_tokenizer

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"$ref": "#/$defs/days"}}}
PARAMETERS["$defs"] = {"days": {"enum": [1, 2]}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALL = ("weather", {"city": "Köln", "days": 2})
ARGUMENTS = '{"city": "Köln", "days": 2}'
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
GLM = "<tool_call>weather\n<arg_key>city</arg_key><arg_value>Köln</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"  # noqa: E501
ANALYSIS = "<|channel|>analysis<|message|>Maybe 41. No.<|end|><|start|>assistant"
SPECIAL = "<|channel|> <|message|> <|constrain|> <|call|> <|return|> <|python_tag|> [TOOL_CALLS] [ARGS]".split()  # noqa: SIM905

# The marks in the chat template, the prompt's end and the answer; then its reasoning, content and calls.
CASES = {
    "channels": ("<|channel|>", "", f"{ANALYSIS}<|channel|>final<|message|>42!<|return|>", "Maybe 41. No.", "42!", []),
    "a call in a channel": (
        *("<|channel|>", "", f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"),  # noqa: E501
        *("Maybe 41. No.", "", [CALL]),
    ),
    "a recipient before the channel": (
        *("<|channel|>", "", f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"),
        *("", "", [CALL]),
    ),
    "tags": ("</think>", "", "<think>\nHm, 緑茶.\n</think>\n\n1 < 2\n<|end|>", "Hm, 緑茶.", "1 < 2\n", []),
    "a tag as text": ("<think>", "", "<think>Hm.</think>Use <think>.<|end|>", "Hm.", "Use <think>.", []),
    "a tag in JSON": ("<think>", "", '{"tag": "<think>"}<|end|>', "", '{"tag": "<think>"}', []),
    "opened by the prompt": ("<think>", "<think>\n", "Hm.\n</think>\n\nYes<|end|>", "Hm.", "Yes", []),
    "closed by the prompt": ("<think>", "<think>\n\n</think>\n\n", " Yes <|end|>", "", " Yes ", []),
    "two calls": ("<tool_call>", "", f"On it.\n{HERMES}\n{HERMES}<|end|>", "", "On it.", [CALL, CALL]),
    "XML": ("<think><tool_call><function=", "", f"<think>Hm.</think>{XML}<|end|>", "Hm.", "", [CALL]),
    "keys and values": ("<tool_call><arg_key>", "", f"{GLM}<|end|>", "", "", [CALL]),
    "bare JSON": ("", "", f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}<|end|>', "", "", [CALL]),
    "other JSON": ("", "", '{"name": "Ann", "age": 3}<|end|>', "", '{"name": "Ann", "age": 3}', []),
    "a list": ("[TOOL_CALLS]", "", f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}}}]<|end|>', "", "", [CALL]),  # noqa: E501
    "named": ("[TOOL_CALLS][ARGS]", "", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}" * 2 + "<|end|>", "", "", [CALL, CALL]),
    "a broken call": ("<tool_call>", "", "So <tool_call>{oh</tool_call> no<|end|>", "", "So <tool_call>{oh</tool_call> no", []),  # noqa: E501
    "a cut call": ("<tool_call><function=", "", XML[:70], "", XML[:70], []),
}  # fmt: skip


def tokenizer_with(marks):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template += f"{{# {marks} #}}"
    return tokenizer


def replies(body, tokenizer, prompt, answer, *, stop=(), finish=None, **fields):
    """The whole reply's choice, and the chunks of the same tokens in random groups."""
    prompt_ids, tokens = tokenizer.encode(prompt), tokenizer.encode(answer)
    request = Request(id=0, category="", prompt_ids=prompt_ids, limit=999, sampling=Sampling(stop=stop), stream=0)
    output = Output(id=0, category="", prompt_ids=prompt_ids, token_ids=tokens, text=answer, **fields)
    output.finish_reason = finish or ("stop" if answer.endswith("|>") else "length")
    stream, chunks, rng, sent = Reply(body, [request], [output], tokenizer, "m"), [], random.Random(0), 0
    while sent < len(tokens):
        group = tokens[sent : sent + rng.randint(1, 5)]
        sent += len(group)
        chunks.append(
            stream.chunk(Delta(index=0, token_ids=group, text="", output=output if sent == len(tokens) else None))
        )
    return Reply(body, [request], [output], tokenizer, "m").whole()["choices"][0], chunks


def parts_of(messages):
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    texts = ["".join(message.get(key) or "" for message in messages) for key in ("reasoning_content", "content")]
    return *texts, [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize("case", CASES)
def test_reasoning_content_and_calls_come_apart_whole_and_streamed(case):
    marks, opening, answer, *expected = CASES[case]
    body = Chat(messages=[{}], tools=TOOLS)
    whole, chunks = replies(body, tokenizer_with(marks), f"<|start|>assistant\n{opening}", answer)
    streamed = [chunk["choices"][0] for chunk in chunks]
    assert parts_of([whole["message"]]) == parts_of([each["delta"] for each in streamed]) == tuple(expected)
    assert whole["finish_reason"] == streamed[-1]["finish_reason"]
    assert (whole["finish_reason"] == "tool_calls") == bool(expected[2])


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = tokenizer_with("<think>")
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    whole, _ = replies(Chat(messages=[{}]), tokenizer, "(( user )) assistant\n((", "Hm.)) Yes<|end|>")
    assert parts_of([whole["message"]]) == ("Hm.", "Yes", [])


def test_a_stop_string_cuts_a_parted_answer():
    answer = "<think>Hm.</think>Yes. STOP"
    whole, _ = replies(Chat(messages=[{}]), tokenizer_with("<think>"), "a", answer, stop=["STOP"], finish="stop")
    assert parts_of([whole["message"]]) == ("Hm.", "Yes. ", [])


def test_parallel_calls_can_be_turned_off():
    body = Chat(messages=[{}], tools=TOOLS, parallel_tool_calls=False)
    whole, _ = replies(body, tokenizer_with("<tool_call>"), "a", f"{HERMES}{HERMES}<|end|>")
    assert parts_of([whole["message"]]) == ("", "", [CALL]) and whole["message"]["content"] is None


def scores_of(tokenizer, text):
    """Each token is second to two others, which are parts of characters."""
    count, (first, second, _) = len(tokenizer.encode(text)), tokenizer.encode("あ")
    return [-3.0] * count, [{first: -1.0, second: -2.0}] * count


def test_a_chats_logprobs_spell_characters_that_span_tokens():
    tokenizer = tiny_tokenizer()
    logprobs, tops = scores_of(tokenizer, "緑茶!")
    whole, _ = replies(
        Chat(messages=[{}], logprobs=True), tokenizer, "a", "緑茶!", logprobs=logprobs, top_logprobs=tops
    )
    content = whole["logprobs"]["content"]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == "緑茶!"
    assert [(each["token"], each["bytes"]) for each in content[0]["top_logprobs"]] == [
        ("\\xe3", [0xE3]),
        ("\\x81", [0x81]),
    ]


def test_a_completions_logprobs_keep_each_alternative_the_chosen_token_and_the_prompt():
    tokenizer = tiny_tokenizer()
    (logprobs, tops), (before, tops_before) = scores_of(tokenizer, "緑!"), scores_of(tokenizer, "é ")
    scores = dict(prompt_logprobs=[None, *before[1:]], prompt_top_logprobs=[None, *tops_before[1:]])
    body = Completion(prompt="é ", echo=True, logprobs=2, stream_options={"continuous_usage_stats": True})
    whole, chunks = replies(body, tokenizer, "é ", "緑!", logprobs=logprobs, top_logprobs=tops, **scores)
    table = whole["logprobs"]
    assert whole["text"] == "é 緑!" and table["text_offset"] == [0, 0, 1, 2, 2, 2, 3]
    assert table["token_logprobs"] == [None, *[-3.0] * 6] and table["top_logprobs"][0] is None
    assert table["top_logprobs"][3] == {"bytes:\\xe3": -1.0, "bytes:\\x81": -2.0, "bytes:\\xe7": -3.0}
    streamed = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert {key: [value for each in streamed for value in each[key]] for key in table} == table
    assert chunks[-1]["usage"] == {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}
