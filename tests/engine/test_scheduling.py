"""Overlap, mixed passes and arrivals change when the work is done, and never what comes of it."""

import random
from dataclasses import replace

import pytest
import torch

from specloop import Chain, DraftModel, Engine, NGram, Sampling, StaticTree, Target
from specloop.engine.prefill import Prefill
from specloop.engine.scheduler import Scheduler
from specloop.engine.step import Stepper
from tests.engine.parts import DRAFTERS, prompts, target
from tests.models import reference, static, tiny_model, tokens_of

SAMPLED = Sampling(temperature=1.5, seed=1)


@pytest.mark.parametrize("name", DRAFTERS)
def test_any_schedule_gives_each_request_the_trees_of_its_solo_run(name):
    drafter, tree, rng = DRAFTERS[name](), StaticTree(depth=3), random.Random(name)
    solo = Engine(target(), drafter=drafter, tree=tree)
    requests = [
        replace(request, trace=True) for request in solo.make_requests(prompts(), max_new_tokens=8, sampling=SAMPLED)
    ]
    expected = solo.run(requests).outputs
    for padded, overlap, budget in [(False, True, 3), (True, False, 17), (True, True, 20)]:
        options = dict(batch_size=rng.choice([2, 3]), max_num_tokens=budget, overlap=overlap)
        engine, order = Engine(target(), drafter=drafter, tree=tree, **options), rng.sample(range(5), 5)
        outputs = (static(engine) if padded else engine).run([requests[index] for index in order]).outputs
        assert outputs == [expected[index] for index in order]


def test_prompt_chunks_share_a_forward_with_trees_under_the_budget(monkeypatch):
    passes, forward = [], Target.forward

    def counted(self, cache, blocks, taps=()):
        passes.append([(block.scored is None, int((block.tokens >= 0).sum())) for block in blocks])
        return forward(self, cache, blocks, taps)

    engine = Engine(target(), drafter=NGram(), tree=Chain(depth=3), batch_size=2, max_num_tokens=12)
    monkeypatch.setattr(Target, "forward", counted)
    text = prompts([3, 40])
    run = engine.run(engine.make_requests(text, max_new_tokens=24))
    assert tokens_of(run.outputs) == [reference(target().model, prompt, 24) for prompt in text]
    assert max(sum(count for _, count in blocks) for blocks in passes) == 12
    mixed = [blocks for blocks in passes if len(blocks) == 2 and blocks[0][0]]
    assert [blocks[1][1] for blocks in mixed] == [8, 8, 8, 7]
    assert run.decode_tokens == 2 * 23 - sum(run.outputs[0].emitted_per_step[:4])


def test_prefill_chunks():
    unread = {0: range(2, 4), 1: range(2, 4), 3: range(9), 4: range(1)}
    chunks = [(each.rows, each.span, each.ends_prompt) for each in Prefill.take(unread, 7).chunks(torch.zeros(5, 9))]
    assert chunks == [(slice(0, 2), slice(2, 4), True), (slice(3, 4), slice(0, 3), False)]


@pytest.fixture
def events(monkeypatch):
    seen = []

    def log(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (seen.append(name), method(*a, **k))[1])

    log(Stepper, "step")
    log(Scheduler, "_read")
    return seen


def test_the_surplus_step_after_an_eos_is_neither_emitted_nor_counted(events):
    (prompt,), model = prompts([4]), tiny_model()
    plain = reference(model, prompt, 9)
    model.generation_config.eos_token_id = plain[3]
    engine = static(Engine(Target(model), overlap=True))
    run = engine.run(engine.make_requests([prompt], max_new_tokens=9))
    assert run.outputs[0].token_ids == plain[:4] and (run.steps, run.decode_tokens) == (3, 3)
    assert events == [
        "step",
        *["step", "_read"] * 4,
    ]  # the prefill; then each launch precedes a read of the step before


def test_no_step_is_launched_past_the_length_limit(events):
    static(Engine(target(), overlap=True)).generate(prompts([4]), max_new_tokens=4)
    assert events.count("step") == 1 + 3  # the prefill gives the first token


def test_a_stop_string_under_overlap_leaves_the_slot_clean_for_the_next_request():
    tiny, text = Target.from_pretrained("tiny", dtype="float64"), ["one two", "three", "four five six"]
    plain = Engine(tiny).generate(text, max_new_tokens=12)
    samplings = [Sampling(stop=next(char for char in output.text[2:] if char.isascii())) for output in plain]
    parts = dict(drafter=DraftModel(tiny), tree=Chain(depth=2))
    runs = []
    for overlap in (False, True):
        engine = static(Engine(tiny, overlap=overlap, **parts))
        runs.append(engine.run(engine.make_requests(text, max_new_tokens=12, sampling=samplings)))
    assert runs[0].outputs == runs[1].outputs and runs[0].steps == runs[1].steps
    assert {output.finish_reason for output in runs[0].outputs} == {"stop"}


def test_latency_runs_from_arrival(monkeypatch):
    """On a clock that moves by one second for each forward pass, and otherwise only in sleep."""
    clock, forward = [0.0], Target.forward
    engine = Engine(target())
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr("time.sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    monkeypatch.setattr(Target, "forward", lambda *a, **k: (clock.__setitem__(0, clock[0] + 1), forward(*a, **k))[1])
    requests = engine.make_requests(prompts([2, 3, 4]), max_new_tokens=3)
    run = engine.run([replace(each, arrival=at) for each, at in zip(requests, [10.0, 0.0, 0.5], strict=True)])
    assert [(each.time_to_first_token, each.time_per_token) for each in run.outputs] == [(1, 1), (1, 1), (3.5, 1)]
    assert (run.seconds["idle"], run.seconds["prompt"], sum(run.seconds.values())) == (4, 3, 13)
    assert [each.time_to_first_token for each in engine.run(requests).outputs] == [1, 1, 1]
