"""The server, as a process on loopback, through OpenAI's own client."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import openai
import pytest

import specloop
from specloop import Sampling
from specloop.data import load_prompts

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's, of completions
CHAT = [{"role": "user", "content": "one, two, one, two,"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    options = "target=tiny serve.port=0 serve.record=served.jsonl serve.max_requests=40 engine.max_length=400"
    command = [sys.executable, "-m", "specloop.serve", *options.split(), "engine.batch_size=8", "serve.max_bytes=9000"]
    settings = os.environ | {"SPECLOOP_API_KEY": "key", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=direct, timeout=60)
            yield SimpleNamespace(client=client, url=url, folder=folder)
        finally:
            process.terminate()
    assert [path.name for path in folder.iterdir()] == ["served.jsonl"]


@pytest.fixture(scope="module")
def engine():
    return specloop.build_engine("target=tiny")


def send(server, route, data=None, **headers):
    headers = {"Authorization": "Bearer key", "Content-Type": "application/json"} | headers
    try:
        response = build_opener(ProxyHandler({})).open(Request(server.url[:-3] + route, data, headers))
    except HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def test_a_chat_equals_generate_whole_and_streamed(server, engine):
    sampling = Sampling(temperature=0.1, seed=3, logprobs=2)
    outputs = engine.generate([CHAT] * 2, max_new_tokens=30, sampling=sampling)
    (model,) = server.client.models.list()
    asked = dict(model=model.id, messages=CHAT, max_tokens=30, temperature=0.1, seed=3, n=2)
    reply = server.client.chat.completions.create(**asked, logprobs=True, top_logprobs=2)
    *chunks, last = server.client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    for choice, output in zip(reply.choices, outputs, strict=True):
        streamed = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert choice.message.content == "".join(each.delta.content for each in streamed) == output.text
        assert choice.finish_reason == streamed[-1].finish_reason == output.finish_reason
        assert [each.logprob for each in choice.logprobs.content] == pytest.approx(output.logprobs, abs=1e-5)
        assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
    accepted, proposed = (sum(sum(getattr(o, f"{key}_per_step")) for o in outputs) for key in ("accepted", "proposed"))
    details = reply.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (accepted, proposed - accepted)
    assert last.usage == reply.usage and reply.usage.prompt_tokens == len(outputs[0].prompt_ids)
    recorded = engine.generate(load_prompts(server.folder / "served.jsonl")[-1:], sampling=sampling)
    assert recorded[0].token_ids == outputs[0].token_ids


def test_completions_with_stops_ids_schemas_and_fresh_seeds(server, engine):
    create = server.client.completions.create
    (whole,) = engine.generate(["to be"], max_new_tokens=20)
    reply = create(model="tiny", prompt=[whole.prompt_ids] * 2, max_tokens=20, temperature=0, stop=[whole.text[3:5]])
    assert {(c.text, c.finish_reason) for c in reply.choices} == {(whole.text.split(whole.text[3:5])[0], "stop")}
    assert create(model="tiny", prompt="to be", max_tokens=20, temperature=0, echo=True).choices[0].text == (
        "to be" + whole.text
    )
    assert len({create(model="tiny", prompt="a", max_tokens=20).choices[0].text for _ in range(2)}) == 2
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes", "no"]}}}
    reply = server.client.chat.completions.create(model="tiny", messages=CHAT, response_format=form, max_tokens=99)
    assert json.loads(reply.choices[0].message.content) in ("yes", "no")


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "other"}, 404, "tiny"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 399}, 400, "limit of 400"),
        ({"add_generation_prompt": False}, 400, "add_generation_prompt"),
        ({"n": 41}, 400, "holds 40"),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias is not supported"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, 413, "9000 bytes"),
        ({"messages": [{"content": 5}]}, 400, ""),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": "served.json"}}},
            400,
            "response_format",
        ),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "json_schema"),
    ],
)
def test_a_bad_request_gets_the_protocols_error(server, change, status, words):
    found, body = send(server, "/v1/chat/completions", json.dumps({"messages": CHAT} | change).encode())
    assert found == status and words in body["error"]["message"]


def test_keys_types_and_routes(server):
    assert send(server, "/v1/models", Authorization="Bearer other")[1]["error"]["code"] == "invalid_api_key"
    assert send(server, "/v1/completions", b"{")[0] == 400
    assert send(server, "/v1/completions", b"{}", **{"Content-Type": "text/plain"})[0] == 415
    assert send(server, "/v1/embeddings", b"{}")[1]["error"]["message"] == "Not Found"


def test_a_full_queue_refuses_and_a_dropped_connection_frees_it(server):
    asked = dict(model="tiny", prompt="a", max_tokens=390, extra_body={"ignore_eos": True})
    with server.client.completions.create(**asked, n=40, stream=True), pytest.raises(openai.RateLimitError):
        server.client.completions.create(**asked, n=20)
    counts = []
    while not counts or counts[-1]:
        counts.append(send(server, "/health")[1]["requests"])
        time.sleep(0.01)
    assert not [count for count in counts if 0 < count <= 32]  # left to run, they would end eight at a time


def test_many_clients_each_get_their_solo_answer_while_others_drop_or_fail(server, engine):
    def ask(number):
        asked = dict(model="tiny", prompt=f"{number}, ", max_tokens=20 + number, seed=number, temperature=0.5)
        if number % 8 == 1:
            return send(server, "/v1/completions", b'{"prompt": [99999]}')[0]
        with server.client.completions.create(**asked, stream=True) as stream:
            return next(stream) and None if number % 4 == 0 else "".join(chunk.choices[0].text for chunk in stream)

    with ThreadPoolExecutor(32) as pool:
        for number, text in enumerate(pool.map(ask, range(32))):
            sampling = Sampling(temperature=0.5, seed=number)
            (solo,) = engine.generate([f"{number}, "], max_new_tokens=20 + number, sampling=sampling)
            assert text == (400 if number % 8 == 1 else None if number % 4 == 0 else solo.text)
