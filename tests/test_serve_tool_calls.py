"""Reasoning and tool calls through OpenAI's own client. A regex makes the tiny model give a known answer."""

import json
import re

import openai

import specloop
from specloop.serve.intake import Intake
from specloop.serve.protocol import Chat
from tests.test_serve_in_process import new_target, serving
from tests.test_serve_replies import CALL, HERMES, TOOLS

TEMPLATE = (
    "{# <think> #}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def test_a_call_is_streamed_and_its_result_goes_back():
    target, _ = new_target()
    target.tokenizer.chat_template = TEMPLATE
    engine = specloop.Engine(target, drafter=specloop.NGram())
    answer = f"<think>Ask.</think>{HERMES}"
    sampling = {"regex": re.sub(r"([{}.])", r"\\\1", answer), "temperature": 0}
    asked = dict(model="tiny", messages=[{"role": "user", "content": "Rain?"}], tools=TOOLS, max_tokens=200)
    with serving(engine, sampling=sampling) as (plain, _):
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{plain.base_url}/v1", api_key="none", max_retries=0, http_client=direct)
        whole = client.chat.completions.create(**asked).choices[0]
        deltas = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
        (call,), (streamed,) = (
            whole.message.tool_calls,
            [call for each in deltas for call in each.delta.tool_calls or ()],
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "dry"}
        asked["messages"] += [whole.message.model_dump(exclude_none=True), result]
        assert client.chat.completions.create(**asked).usage.prompt_tokens > len(answer)
    for each in (call, streamed):
        assert (each.function.name, json.loads(each.function.arguments)) == CALL
    assert whole.finish_reason == deltas[-1].finish_reason == "tool_calls" and whole.message.content is None
    reasoning = "".join(getattr(each.delta, "reasoning_content", "") for each in deltas)
    assert whole.message.reasoning_content == reasoning == "Ask."


def test_logprobs_with_no_length_limit_get_a_default_that_fits(monkeypatch):
    monkeypatch.setattr("specloop.serve.intake.MAX_LOGPROBS", 110)
    body = Chat(messages=[{"role": "user", "content": "Hi"}], logprobs=True, top_logprobs=10, n=2)
    requests = Intake(specloop.Engine(new_target()[0])).requests(body)
    assert [request.limit - len(request.prompt_ids) for request in requests] == [5, 5]
