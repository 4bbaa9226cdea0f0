"""The server, as a process on loopback, through OpenAI's own client."""

import asyncio
import json
import os
import random
import resource
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

import specloop
from specloop import Sampling
from specloop.data import load_prompts

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's, of completions
CHAT = [{"role": "user", "content": "one, two, one, two,"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    options = "target=tiny serve.port=0 serve.record=served.jsonl engine.max_length=400"
    command = [sys.executable, "-m", "specloop.serve", *options.split()]
    settings = os.environ | {"SPECLOOP_API_KEY": "key", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=direct, timeout=60)
            yield SimpleNamespace(client=client, url=url, folder=folder, pid=process.pid)
        finally:
            process.terminate()
    assert [path.name for path in folder.iterdir()] == ["served.jsonl"]


@pytest.fixture(scope="module")
def engine():
    return specloop.build_engine("target=tiny")


def send(server, route, data=None, **headers):
    headers = {"Authorization": "Bearer key", "Content-Type": "application/json"} | headers
    with closing(HTTPConnection("127.0.0.1", urlsplit(server.url).port, timeout=60)) as connection:
        connection.request("GET" if data is None else "POST", route, data, headers)
        response = connection.getresponse()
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
        ({"logit_bias": {"1": 5}}, 400, "logit_bias is not supported"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, 413, "1000000 bytes"),
        ({"messages": [{"content": 5}]}, 400, ""),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": "served.json"}}},
            400,
            "response_format",
        ),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "json_schema"),
        ({"frequency_penalty": 1e39}, 400, "frequency_penalty"),
        ({"max_tokens": 0}, 400, "except with echo"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "add"}}]}, 400, "ignores the tools"),
        ({"reasoning_effort": "low"}, 400, "ignores reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 400, "ignores enable_thinking"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_the_protocols_error(server, change, status, words):
    found, body = send(server, "/v1/chat/completions", json.dumps({"messages": CHAT} | change).encode())
    assert found == status and words in body["error"]["message"]


def test_keys_types_and_routes(server):
    assert send(server, "/v1/models", Authorization="Bearer other")[1]["error"]["code"] == "invalid_api_key"
    assert send(server, "/v1/completions", b"{")[0] == 400
    assert send(server, "/v1/completions", b"{}", **{"Content-Type": "text/plain"})[0] == 415
    assert send(server, "/v1/embeddings", b"{}")[1]["error"]["message"] == "Not Found"


@pytest.mark.parametrize(
    "edge",
    [
        {"top_p": 0},
        {"top_p": 1e-50},
        {"temperature": 1e-9},
        {"temperature": 0, "stop": ""},
        {"temperature": 0, "stop": ["", "never"], "min_tokens": 0, "top_k": -1, "length_penalty": 1.0, "seed": -1},
    ],
)
def test_edge_values_that_clients_send_are_greedy_decoding(server, engine, edge):
    status, reply = send(server, "/v1/completions", json.dumps({"prompt": "to be", "max_tokens": 6} | edge).encode())
    assert (status, reply["choices"][0]["text"]) == (200, engine.generate(["to be"], max_new_tokens=6)[0].text)


async def post(url, body):
    """With no client library, whose own work would be most of a test of a thousand requests."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    data = json.dumps(body)
    head = f"Host: x\r\nAuthorization: Bearer key\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\n{head}\r\n\r\n{data}".encode())
    reply = await reader.read()
    writer.close()
    return json.loads(reply.partition(b"\r\n\r\n")[2])


@pytest.mark.parametrize("waves", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_thousand_requests_at_once_are_all_answered_in_flat_memory(server, engine, waves):
    prompts = [f"{number % 10}, " for number in range(1000)]
    expected = [output.text for output in engine.generate(prompts[:10], max_new_tokens=2)] * 100

    async def wave():
        bodies = ({"prompt": prompt, "max_tokens": 2, "temperature": 0} for prompt in prompts)
        return await asyncio.wait_for(asyncio.gather(*(post(server.url, body) for body in bodies)), 200)

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    process = psutil.Process(server.pid)
    sizes = [process.memory_info().rss / 1e6]
    for _ in range(waves):
        assert [reply["choices"][0]["text"] for reply in asyncio.run(wave())] == expected
        sizes.append(process.memory_info().rss / 1e6)
    print("MB before and after each wave:", sizes)
    assert sizes[1] < sizes[0] + 150 and sizes[-1] < sizes[1] + 30


def nested(depth, wrap):
    value = {}
    for _ in range(depth):
        value = wrap(value)
    return value


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def chain_of_refs(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return with_schema({"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"})


# For each limit: the least and the most of a size that passes it, and a request of that size or its change to a chat.
PAST_A_LIMIT = {
    "bytes": (10**6, 3 * 10**6, lambda n: {"user": "a" * n}),
    "depth": (100, 200_000, lambda n: b'{"messages": [{}], "metadata": %s}' % (b"[" * n + b"]" * n)),
    "digits": (5000, 500_000, lambda n: b'{"messages": [{}], "seed": %s}' % (b"9" * n)),
    "text": (400, 300_000, lambda n: {"prompt": "a" * n}),
    "tokens": (400, 300_000, lambda n: {"prompt": [1] * n}),
    "mixed prompts": (1, 200_000, lambda n: {"prompt": ["a", *[[]] * n]}),
    "prompts": (8193, 150_000, lambda n: {"prompt": ["a"] * n}),
    "answers": (65, 5000, lambda n: {"prompt": ["a"] * n, "n": 128}),
    "choices": (129, 10**30, lambda n: {"n": n}),
    "new tokens": (400, 10**30, lambda n: {"max_tokens": n}),
    "token id": (258, 10**30, lambda n: {"prompt": [n]}),
    "messages": (400, 25_000, lambda n: {"messages": [{"role": "user", "content": "a"}] * n}),
    "other things than messages": (1, 300_000, lambda n: {"messages": [1] * n}),
    "stops": (65, 100_000, lambda n: {"stop": ["a"] * n}),
    "stop characters": (1001, 400_000, lambda n: {"stop": ["a" * n, "b" * n]}),
    "tools": (257, 200_000, lambda n: {"tools": [{}] * n}),
    "variables": (65, 50_000, lambda n: {"chat_template_kwargs": dict.fromkeys(map(str, range(n)), 1)}),
    "top logprobs": (21, 10**30, lambda n: {"logprobs": True, "top_logprobs": n}),
    "logprobs": (1, 10, lambda n: {"prompt": ["a"] * n, "n": 128, "logprobs": 20, "max_tokens": 399}),
    "temperature": (101, 10**300, lambda n: {"temperature": float(n)}),
    "penalty": (3, 10**300, lambda n: {"presence_penalty": -float(n)}),
    "repetition": (101, 10**300, lambda n: {"repetition_penalty": 1 / n}),
    "unknown field": (1, 900_000, lambda n: {"x" * n: 1}),
    "schema depth": (100, 400, lambda n: with_schema(nested(n, lambda inner: {"items": inner}))),
    "schema references": (2000, 20_000, chain_of_refs),
}


@pytest.fixture
def capped(server):
    """The server dies if it takes 500 MB or 60 CPU-seconds more than it has."""
    process = psutil.Process(server.pid)
    caps = {
        resource.RLIMIT_DATA: process.memory_info().data + 500 * 10**6,
        resource.RLIMIT_CPU: int(sum(process.cpu_times()[:2])) + 60,
    }
    before = {kind: process.rlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        process.rlimit(kind, (cap, before[kind][1]))
    yield
    for kind, limits in before.items():
        process.rlimit(kind, limits)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_request_past_any_limit_is_refused_and_a_stream_beside_it_goes_on(server, engine, capped, seed):
    rng, sampling = random.Random(seed), Sampling(ignore_eos=True)
    asked = dict(model="tiny", prompt="a", max_tokens=390, temperature=0, extra_body={"ignore_eos": True})
    with server.client.completions.create(**asked, stream=True) as stream:
        for name, (least, most, make) in PAST_A_LIMIT.items():
            drawn = int(least * (most / least) ** rng.random())
            for size in (least, most if seed == 1 else drawn):
                body, route = make(size), "/v1/chat/completions"
                if isinstance(body, dict) and "prompt" in body:
                    route, body = "/v1/completions", json.dumps(body).encode()
                elif isinstance(body, dict):
                    body = json.dumps({"messages": CHAT} | body).encode()
                status, reply = send(server, route, body)
                assert status == (413 if len(body) > 10**6 else 400), (name, size)
                assert 0 < len(reply["error"]["message"]) <= 2000
        text = "".join(chunk.choices[0].text for chunk in stream)
    assert text == engine.generate(["a"], max_new_tokens=390, sampling=sampling)[0].text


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


@pytest.mark.slow
def test_the_commands_settings_are_applied_and_sigterm_gives_waiting_clients_an_error(engine, tmp_path):
    options = ["target=tiny", "serve.port=0", "data.system=Brief.", "sampling.seed=7", r"sampling.stop=['\n']"]
    command = [sys.executable, "-m", "specloop.serve", *options, "engine.batch_size=1"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            server = SimpleNamespace(url=process.stdout.readline().split()[-1])
            assert send(server, "/v1/models")[1]["data"][0]["max_model_len"] == engine.target.context_limit
            asked = {"messages": CHAT, "ignore_eos": True, "max_tokens": 2000}
            (choice,) = send(server, "/v1/chat/completions", json.dumps(asked).encode())[1]["choices"]
            chat = [{"role": "system", "content": "Brief."}, *CHAT]
            sampling = Sampling(temperature=1, seed=7, stop=["\n"], ignore_eos=True)
            (output,) = engine.generate([chat], max_new_tokens=2000, sampling=sampling)
            assert (choice["message"]["content"], choice["finish_reason"]) == (output.text, "stop")

            endless = {"prompt": "a", "n": 128, "stop": "never ever", "ignore_eos": True}
            with ThreadPoolExecutor(2) as pool:
                whole = pool.submit(send, server, "/v1/completions", json.dumps(endless).encode())
                streamed = pool.submit(
                    httpx.post,
                    f"{server.url}/completions",
                    json=endless | {"stream": True},
                    trust_env=False,
                    timeout=60,
                )
                while send(server, "/health")[1]["requests"] < 256:
                    time.sleep(0.01)
                process.terminate()
                status, reply = whole.result()
                *_, error, done = streamed.result().text.split("data: ")
            assert (status, reply["error"]["type"]) == (503, "server_error")
            assert (json.loads(error), done) == (reply, "[DONE]\n\n")
            process.wait(60)
        finally:
            process.kill()


def test_without_the_extra_it_gives_the_command_that_installs_it(tmp_path):
    hidden = ["fastapi", "starlette", "uvicorn"]
    program = f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden})); "
    program += "runpy.run_module('specloop.serve', run_name='__main__', alter_sys=True)"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert shlex.split(done.stderr.splitlines()[-1]) == [sys.executable, "-m", "pip", "install", "fastapi", "uvicorn"]
