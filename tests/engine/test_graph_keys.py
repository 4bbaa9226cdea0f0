"""A graph that was recorded for one kind of step is never replayed for another."""

from dataclasses import replace

import pytest

from specloop import Chain, DraftModel, Engine, NGram, Relaxed, Sampling
from tests.models import random_prompts, reference, tiny_target, tokens_of

pytestmark = pytest.mark.simulated_gpu
PROMPTS = random_prompts([3, 4])
TRUNCATED = Sampling(temperature=2, min_p=0.001)


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (Sampling(), dict(temperature=2)),
        (Sampling(temperature=2), dict(min_p=0.9)),
        (TRUNCATED, dict(top_k=2)),
        (TRUNCATED, dict(top_p=0.2)),
        (Sampling(), dict(presence_penalty=-9)),
    ],
    ids=["temperature", "min_p", "top_k", "top_p", "penalty"],
)
def test_a_setting_that_earlier_calls_lacked_takes_effect(before, change):
    eager, engine = Engine(tiny_target()), Engine(tiny_target(device="cuda"))
    for sampling in (before, replace(before, **change)):
        call = dict(max_new_tokens=6, sampling=sampling)
        assert engine.generate(PROMPTS[:1], **call) == eager.generate(PROMPTS[:1], **call)


def test_more_rows_than_before_get_a_new_graph():
    engine = Engine(tiny_target(device="cuda"), batch_size=2)
    engine.generate(PROMPTS, max_new_tokens=1)  # buffers for two, and no step
    for prompts in (PROMPTS[:1], PROMPTS):
        expected = [reference(tiny_target().model, prompt, 4) for prompt in prompts]
        assert tokens_of(engine.generate(prompts, max_new_tokens=4)) == expected


def test_the_context_bucket_allows_for_all_that_the_step_in_flight_may_add():
    """Only the torch back end has context buckets."""
    target, prompts = tiny_target(max_position_embeddings=256, device="cuda"), random_prompts([117])
    engine = Engine(target, drafter=DraftModel(target), tree=Chain(depth=8), backend="torch")
    (output,) = engine.generate(prompts, max_new_tokens=28)
    assert output.token_ids == reference(target.model, prompts[0], 28)
    assert output.emitted_per_step == [9, 9, 9]


def test_a_variant_replays_no_graph_of_the_engine_that_it_came_from():
    eager, engine = Engine(tiny_target(), drafter=NGram()), Engine(tiny_target(device="cuda"), drafter=NGram())
    prompts, outputs = [PROMPTS[1] * 3], []
    for each in (eager, engine):
        before = each.generate(prompts, max_new_tokens=8)
        relaxed = each.variant(verifier=Relaxed(top_k=tiny_target().vocab_size, delta=1.0))
        outputs.append(relaxed.generate(prompts, max_new_tokens=8))
    assert before != outputs[0] == outputs[1]
