"""The server on the simulated device: all that is slow the first time is done before it listens."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

import specloop
from specloop.serve.app import make_app
from specloop.serve.scoring import warm_up_scoring
from specloop.serve.worker import Worker

SETTINGS = [
    {"temperature": 0},
    {},
    {"top_p": 0.8},
    {"top_k": 5, "min_p": 0.1},
    {"temperature": 0, "frequency_penalty": 0.5},
    {"logprobs": 2},
    {"temperature": 0, "ignore_eos": True},
    {"n": 2},
    {"response_format": {"type": "json_object"}},
]


def mixed_requests(count):
    rng = random.Random(0)
    prompts = ["".join(rng.choices("ab c", k=rng.choice([1, 2, 7, 16, 33, 90]))) for _ in range(count)]
    return [
        {"prompt": prompt, "max_tokens": rng.randint(1, 4), "seed": 1, **rng.choice(SETTINGS)} for prompt in prompts
    ]


def replies_of(engine, requests):
    worker = Worker(engine, sampling={"temperature": 1.0}, max_new_tokens=8, max_requests=100)
    with (
        TestClient(make_app(worker, name="tiny", api_key=None, max_bytes=9000)) as client,
        ThreadPoolExecutor(5) as pool,
    ):
        responses = list(pool.map(lambda body: client.post("/v1/completions", json=body), requests))
    assert [response.text for response in responses if response.status_code != 200] == []
    return [response.json() for response in responses]


def answers_of(engine, requests):
    return [[choice["text"] for choice in reply["choices"]] for reply in replies_of(engine, requests)]


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ("drafter=ngram engine.batch_size=2", 24),
        pytest.param("drafter=eagle3 drafter.load_format=dummy engine.batch_size=4", 100, marks=pytest.mark.slow),
        pytest.param("drafter=suffix engine.batch_size=3", 40, marks=pytest.mark.slow),
        pytest.param(
            "drafter=draft_model drafter.name=tiny engine.max_concurrency=1 engine.batch_size=2",
            40,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_requests_cause_no_capture_no_compilation_and_no_new_pool(simulated_gpu, overrides, count):
    common = [
        "target=tiny",
        "target.dtype=float32",
        "tree.depth=2",
        "engine.max_length=128",
        "engine.max_num_tokens=72",
    ]
    engine = specloop.build_engine(*common, *overrides.split())
    engine.reserve()
    assert engine.target.device.type == "cuda" and not any("captured" in note for note in engine.notes)
    counts, held = simulated_gpu.reset_counts(), simulated_gpu.memory.used
    answers = answers_of(engine, requests := mixed_requests(count))
    assert counts.replays and (counts.captures, dict(counts.variants_by_kernel)) == (0, {})
    engine.clear_prefix_cache()
    assert simulated_gpu.memory.used < 1.01 * held
    assert answers == answers_of(specloop.build_engine(*common, "drafter=none", "target.device=cpu"), requests)


def test_reserve_needs_a_length():
    with pytest.raises(specloop.SpecloopError, match=r"engine\.max_length"):
        specloop.build_engine("target=tiny").reserve()


@pytest.mark.slow
def test_prompts_are_scored_between_steps_as_on_a_cpu(simulated_gpu):
    common = ["target=tiny", "target.dtype=float32", "engine.max_length=64", "engine.max_num_tokens=16", "tree.depth=1"]
    bodies = [{"prompt": "ab c" * n, "max_tokens": 4, "temperature": 0, "logprobs": 1, "echo": True} for n in (1, 3, 9)]
    found = []
    for device in ("cuda", "cpu"):
        engine = specloop.build_engine(*common, f"target.device={device}")
        engine.reserve()
        warm_up_scoring(engine.target, 64)
        choices = [reply["choices"][0] for reply in replies_of(engine, bodies)]
        found.append([value for choice in choices for value in choice["logprobs"]["token_logprobs"][1:]])
    assert len(found[0]) == 4 * 13 + 3 * 3 and found[0] == pytest.approx(found[1], abs=1e-3)
