"""The server on a thread of this process, where a test can choose its model and hold one of its parts still."""

import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date

import httpx
import pytest
import torch
import uvicorn
from transformers import LlamaForCausalLM

import specloop
from specloop import Sampling, SpecloopError
from specloop.data import load_prompts
from specloop.serve import __main__ as command
from specloop.serve.app import make_app
from specloop.serve.intake import Intake
from specloop.serve.job import Job
from specloop.serve.protocol import Chat, Completion, Refusal
from specloop.serve.record import Record
from specloop.serve.room import Room
from specloop.serve.scoring import score_prompts
from specloop.serve.worker import Worker
from specloop.target.kv_cache import KVCache
from specloop.target.tiny import tiny_config, tiny_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]
SYSTEM = {"role": "system", "content": "Brief."}
TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>assistant\n"
ONLY_USERS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
ENDLESS = {"prompt": "a", "ignore_eos": True, "stream": True}


def new_target(**generation):
    torch.manual_seed(0)
    model = LlamaForCausalLM(tiny_config()).eval()
    for key, value in generation.items():
        setattr(model.generation_config, key, value)
    return specloop.Target(model, tokenizer=tiny_tokenizer()), model


@pytest.fixture(scope="module")
def target():
    return new_target()[0]


@pytest.fixture
def intake_with(target, monkeypatch):
    def make(template, **defaults):
        monkeypatch.setattr(target.tokenizer, "chat_template", template)
        return Intake(specloop.Engine(target), **defaults)

    return make


@contextmanager
def serving(engine, *, max_requests=1000, record=None, sampling=None, **options):
    worker = Worker(engine, sampling=sampling, max_requests=max_requests, record=record)
    app = make_app(worker, name="tiny", api_key=None, max_bytes=10**6, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that an unread stream soon fills it
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60, verify=False) as client:
                yield client, worker
        finally:
            server.should_exit = True
            thread.join()


def complete(client, **body):
    return client.post("/v1/completions", json={"prompt": "a", "max_tokens": 3, "ignore_eos": True} | body)


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def prompt_of(intake, target, **body):
    return target.tokenizer.decode(intake.requests(Chat(**{"messages": CHAT} | body))[0].prompt_ids)


def test_the_servers_system_message_and_variables_apply_unless_the_request_has_its_own(intake_with, target):
    intake = intake_with("{{ thinking }}" + TURNS, system="Brief.", template_kwargs={"thinking": "off"})
    rest = "<|end|><|start|>user\nHi<|end|><|start|>assistant"
    assert prompt_of(intake, target) == "off<|start|>system\nBrief." + rest
    own = {"messages": [SYSTEM | {"content": "Long."}, *CHAT], "chat_template_kwargs": {"thinking": "on"}}
    assert prompt_of(intake, target, **own) == "on<|start|>system\nLong." + rest
    assert intake.requests(Completion(prompt="a"))[0].prompt_ids == target.tokenizer.encode("a")


@pytest.mark.parametrize(
    ("template", "defaults", "words"),
    [
        (ONLY_USERS, {"system": "Brief."}, "ignores the system message"),
        (TURNS, {"template_kwargs": {"enable_thinking": False}}, "ignores enable_thinking"),
        ("{{ raise_exception('no system') }}", {"system": "Brief."}, "no system"),
        (None, {"system": "Brief."}, "no chat template"),
        (TURNS, {"sampling": {"logprobs": 2}}, "sampling.logprobs"),
        (TURNS, {"sampling": {"regex": "("}}, "sampling.regex"),
    ],
)
def test_a_default_that_cannot_apply_is_refused_at_the_start(intake_with, template, defaults, words):
    with pytest.raises(SpecloopError, match=words):
        intake_with(template, **defaults)


@pytest.mark.parametrize(
    ("template", "body"),
    [
        (ONLY_USERS, {"messages": [SYSTEM, *CHAT]}),
        (ONLY_USERS, {"messages": [SYSTEM | {"role": "developer"}, *CHAT]}),
        (ONLY_USERS, {"messages": [*CHAT, {"role": "assistant", "content": "a"}, {"role": "tool", "content": "5"}]}),
        ("{# tools #}" + TURNS, {"tools": [{"type": "function", "function": {"name": "add"}}]}),
        ("{# tools #}" + TURNS, {"tools": [{"type": "web_search"}]}),
        ("{% set reasoning_effort = 'low' %}{{ reasoning_effort }}" + TURNS, {"reasoning_effort": "high"}),
        (TURNS, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}),
    ],
)
def test_what_the_template_ignores_is_refused(intake_with, target, template, body):
    with pytest.raises(Refusal) as refused:
        prompt_of(intake_with(template), target, **body)
    assert refused.value.status == 400 and "ignores" in refused.value.body["error"]["message"]


def test_what_the_template_reads_is_taken_even_at_its_default(intake_with, target):
    intake = intake_with("{{ reasoning_effort | default('medium') }}{{ tools[0].function.name }}" + TURNS)
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert prompt_of(intake, target, reasoning_effort="medium", tools=tools).startswith("mediumadd")


def test_the_template_gets_todays_date_and_the_record_keeps_it(intake_with, target):
    intake, before = intake_with("{{ strftime_now('%Y-%m-%d') }}" + TURNS), date.today().isoformat()
    today = prompt_of(intake, target)[:10]
    (row,) = intake.rows(chat := Chat(messages=CHAT), intake.requests(chat))
    assert before <= today <= row["template_kwargs"]["strftime_now"] <= date.today().isoformat()


def test_a_request_outranks_the_server_which_outranks_the_models_own_sampling():
    target, _ = new_target(do_sample=True, temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1)
    intake = Intake(specloop.Engine(target), sampling={"top_k": 0, "seed": 5, "stop": ("\n",)})
    (request,) = intake.requests(Chat(messages=CHAT, top_p=0.5))
    assert request.sampling == Sampling(temperature=0.6, top_p=0.5, repetition_penalty=1.1, seed=5, stop=["\n"])
    assert request.limit == target.context_limit == 16384
    target.held_model.generation_config.max_new_tokens = 7
    assert Intake(specloop.Engine(target)).requests(Completion(prompt="ab"))[0].limit == 9


@pytest.mark.parametrize(("tokens_free", "length"), [(10**9, 16384), (40_000, 8192), (3000, 1024)])
def test_the_default_context_is_the_targets_where_memory_holds_it(target, monkeypatch, tokens_free, length):
    monkeypatch.setattr("specloop.core.memory.free_memory", lambda _: tokens_free * target.kv_bytes_per_token)
    assert command.default_length(target, 16) == length


def test_only_loopback_is_served_without_a_key_unless_that_is_asked_for(monkeypatch):
    monkeypatch.delenv("SPECLOOP_API_KEY", raising=False)
    assert (command._api_key(None, "127.0.0.1"), command._api_key("", "0.0.0.0")) == (None, "")
    with pytest.raises(SpecloopError, match="SPECLOOP_API_KEY"):
        command._api_key(None, "0.0.0.0")


def test_prompt_scores_are_transformers_and_come_in_bounded_chunks():
    target, model = new_target()
    prompts = [torch.randint(256, (length,)).tolist() for length in (150, 1, 2)]
    body = Completion(prompt=prompts, echo=True, logprobs=3, max_tokens=0, n=2)
    job = Job(body, Intake(specloop.Engine(target)).requests(body), print)
    assert list(score_prompts(target, job)) == [False, False, False, True, True, False, True]
    for output in job.outputs:
        ids = torch.tensor(output.prompt_ids)
        expected = model(ids[None]).logits[0, :-1].log_softmax(1).detach()
        own, best = expected.gather(1, ids[1:, None])[:, 0].tolist(), expected.topk(3).indices.tolist()
        assert output.prompt_logprobs[0] is None and output.prompt_logprobs[1:] == pytest.approx(own, abs=1e-4)
        assert [top and list(top) for top in output.prompt_top_logprobs] == [None, *best]


def test_metrics_count_what_the_engines_outputs_hold(target):
    engine = specloop.Engine(target, drafter=specloop.NGram(), batch_size=2)
    prompts = ["ab ab ab", "one, two, one,", "x"]
    outputs = engine.generate(prompts, max_new_tokens=60, sampling=Sampling(ignore_eos=True))
    with serving(engine) as (client, _):
        assert complete(client, prompt=prompts, max_tokens=60, temperature=0).status_code == 200
        lines = [line.split() for line in client.get("/metrics").text.splitlines() if not line.startswith("#")]
    found = {name.replace('model_name="tiny"', "").replace("{}", ""): int(value) for name, value in lines}
    proposed = [count for output in outputs for count in output.proposed_per_step]
    accepted = [count for output in outputs for count in output.accepted_per_step]
    assert sum(accepted) and 0 in proposed
    assert found == {
        "vllm:num_requests_running": 0,
        "vllm:num_requests_waiting": 0,
        "vllm:request_success_total": 3,
        "vllm:prompt_tokens_total": sum(map(len, prompts)),
        "vllm:generation_tokens_total": 180,
        "specloop:steps_total": len(proposed),
        "vllm:spec_decode_num_drafts_total": len(proposed) - proposed.count(0),
        "vllm:spec_decode_num_draft_tokens_total": sum(proposed),
        "vllm:spec_decode_num_accepted_tokens_total": sum(accepted),
        **{
            f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{,position="{at}"}}': sum(n > at for n in accepted)
            for at in range(4)
        },
    }


@pytest.mark.parametrize("kind", [ValueError, SpecloopError, SystemExit])
def test_a_drafters_error_goes_to_the_log_and_a_waiting_request_is_still_answered(target, caplog, kind):
    drafting = threading.Event()

    def propose(history, max_tokens):
        if len(history) > 20:
            drafting.set()
            wait_until(lambda: worker._commands.qsize())  # the other request has come
            raise kind(f"/home/secret {history}")
        return []

    with serving(specloop.Engine(target, drafter=propose)) as (client, worker), ThreadPoolExecutor(1) as pool:
        failing = pool.submit(complete, client, prompt="a" * 20, max_tokens=9)
        assert drafting.wait(60)
        assert complete(client).status_code == 200
        assert failing.result().status_code == 500
        assert failing.result().json()["error"]["message"] == "decoding failed; the server's log has the cause"
    assert "/home/secret" in caplog.text


def test_a_full_queue_refuses_and_a_dropped_connection_frees_it(target):
    with serving(specloop.Engine(target, batch_size=2), max_requests=40) as (client, worker):
        assert "holds 40" in complete(client, n=41).text
        with client.stream("POST", "/v1/completions", json=ENDLESS | {"n": 40}):
            assert complete(client).status_code == 429
            wait_until(lambda: worker.in_flight)
        wait_until(lambda: not worker.in_flight)
        assert len(complete(client, n=40, max_tokens=1).json()["choices"]) == 40


def test_a_request_with_many_choices_takes_turns_with_the_others(target):
    many = ENDLESS | {"n": 128, "max_tokens": 50}
    with serving(specloop.Engine(target)) as (client, worker), client.stream("POST", "/v1/completions", json=many):
        assert complete(client).status_code == 200
        assert worker.in_flight


@pytest.mark.parametrize("slow", [{"prompt": [[1] * 400] * 20}, {"response_format": {"type": "json_object"}}])
def test_requests_that_are_slow_to_prepare_hold_up_no_stream_and_no_new_request(target, monkeypatch, slow):
    entered, release, requests = threading.Event(), threading.Event(), Intake.requests

    def held(intake, body):
        if body.seed == 1:
            entered.set()
            release.wait(60)
        return requests(intake, body)

    monkeypatch.setattr(Intake, "requests", held)
    with serving(specloop.Engine(target, batch_size=4)) as (client, _), ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(complete, client, **slow, seed=1, ignore_eos=False, max_tokens=1) for _ in range(3)]
        assert entered.wait(60)
        assert complete(client, stream=True).text.endswith("[DONE]\n\n")
        assert not any(each.done() for each in waiting)
        release.set()
        assert [each.result().status_code for each in waiting] == [200] * 3


def test_a_stream_goes_on_while_a_long_prompt_is_scored(target, monkeypatch):
    calls, engine = [], specloop.Engine(target)
    step, forward = engine.step, target.forward
    monkeypatch.setattr(engine, "step", lambda: calls.append("step") or step())
    monkeypatch.setattr(target, "forward", lambda *a, **k: calls.append("forward") or forward(*a, **k))
    with serving(engine) as (client, worker), client.stream("POST", "/v1/completions", json=ENDLESS):
        wait_until(lambda: worker.running)
        reply = complete(client, prompt="a" * 600, echo=True, logprobs=1, max_tokens=0).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("a" * 600, 0)
    between_steps = [part.count("forward") for part in " ".join(calls).split("step")]
    assert max(between_steps) == 2 and between_steps.count(2) >= 9


def test_a_new_request_does_not_copy_the_kv_cache_under_a_stream(target, monkeypatch):
    engine, open_rows, resize = specloop.Engine(target, batch_size=3, max_length=4000), [], KVCache.resize
    engine.reserve()
    monkeypatch.setattr(KVCache, "resize", lambda pool, size: open_rows.append(len(pool.runs)) or resize(pool, size))
    with serving(engine) as (client, worker), client.stream("POST", "/v1/completions", json=ENDLESS):
        wait_until(lambda: worker.running)
        assert complete(client).status_code == 200
    assert set(open_rows) == {0}


def test_a_client_that_stops_writing_or_reading_is_dropped(target):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    body = json.dumps(ENDLESS | {"n": 128, "logprobs": 20, "max_tokens": 300}).encode()
    with (
        serving(specloop.Engine(target, batch_size=8), patience=0.3) as (client, worker),
        socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as mute,
        socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as deaf,
    ):
        mute.sendall(head % 100 + b"{")
        deaf.sendall(head % len(body) + body)
        wait_until(lambda: 'generation_tokens_total{model_name="tiny"} 0' not in client.get("/metrics").text)
        assert mute.recv(12) == b"HTTP/1.1 408"
        wait_until(lambda: not worker.in_flight)
        assert 'request_success_total{model_name="tiny"} 128' not in client.get("/metrics").text


def test_an_answer_that_outgrows_the_servers_memory_is_ended_and_gives_it_back(target):
    with serving(specloop.Engine(target, batch_size=4), max_memory=300_000) as (client, _):
        assert complete(client, max_tokens=1000, logprobs=20).json()["error"]["code"] == "queue_full"
        assert complete(client, prompt="a" * 10_000).status_code == 413
        assert complete(client, prompt="a" * 100).status_code == 200


def test_a_full_room_refuses_newcomers_and_its_largest_holder_but_not_a_small_one():
    room = Room(max_answers=10, max_bytes=10**6)
    with room.place_for("large"), room.place_for("small"):
        room.take("large", 900_000)
        room.grow("small", 50_000)
        with pytest.raises(Refusal), room.place_for("new"):
            pass
        with pytest.raises(Refusal):
            room.grow("large", 1)
    with room.place_for("new"):
        room.take("new", 900_000, answers=10)


ROW = b'{"prompt": "first"}'


@pytest.mark.parametrize(
    "left",
    [ROW, ROW + b'\n{"prompt": "to', ROW + b'\n{"a": "' + b"\xe7" * 10**5, ROW + b"\n\0\0"],
    ids=["no line break", "torn", "long and torn", "zeros"],
)
@pytest.mark.parametrize("while_serving", [False, True])
def test_an_interrupted_write_spoils_no_later_row(tmp_path, left, while_serving):
    record = Record(str(path := tmp_path / "served.jsonl"))
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(left)
    (record if while_serving else Record(str(path))).add([{"prompt": "next"}])
    assert [prompt.turns[0] for prompt in load_prompts(path)] == ["first", "next"]


def test_a_failed_write_leaves_nothing_and_recording_goes_on(tmp_path, monkeypatch, caplog):
    record, write = Record(str(path := tmp_path / "served.jsonl")), os.write
    record.add([{"prompt": "first"}])

    def fills_the_disk(file, data):
        if path.stat().st_size > 40:
            raise OSError(28, "No space left on device")
        return write(file, data[:25])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fills_the_disk)
        record.add([{"prompt": "lost"}] * 3)
    record.add([{"prompt": "next"}])
    assert [prompt.turns[0] for prompt in load_prompts(path)] == ["first", "next"] and "No space" in caplog.text


def test_clients_share_cached_prefixes_only_under_one_salt(target):
    prompt = list(range(10, 40))
    with serving(specloop.Engine(target, batch_size=2)) as (client, worker):
        bodies = [{}, {}, {"n": 2}, {"n": 2}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a", "n": 2}]
        usages = [complete(client, prompt=prompt, **body).json()["usage"] for body in bodies]
        assert complete(client, cache_salt="").status_code == 400
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 0, 0, 0, 0, 29]
    choices = worker.engine.run(worker.intake.requests(Completion(prompt=prompt, n=2, max_tokens=1))).outputs
    assert [choice.cached_tokens for choice in choices] == [0, 29]

    sharing = Intake(worker.engine, share_prefix_cache=True)
    runs = [worker.engine.run(sharing.requests(Completion(prompt=prompt, max_tokens=1))) for _ in range(2)]
    assert [run.outputs[0].cached_tokens for run in runs] == [0, 29]
