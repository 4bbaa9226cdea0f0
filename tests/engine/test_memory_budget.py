"""Both sides of a comparison, and the lossless check, draw on one budget."""

import pytest
import torch

import specloop
from specloop import Engine, Sampling
from specloop.data import Prompt
from specloop.evaluation.live import LiveEvaluation
from tests.models import VOCAB, random_prompts, tiny_model, tokens_of

BATCH, PROMPT, LIMIT = 4, 6, 8000
PROMPTS = random_prompts([PROMPT] * 2 * BATCH)


class DraftsNothing(specloop.Drafter):
    capturable = True

    def propose(self, sequences, budget):
        return specloop.DraftTree.from_roots(sequences.roots)


def small_model():
    """Each request reserves its long limit, and soon meets an EOS. So the KV pool dwarfs all else on the device."""
    eos = list(range(0, VOCAB, 6))
    return tiny_model(dtype=torch.float32, head_dim=64, max_position_embeddings=LIMIT, eos_token_id=eos).cuda()


def engine_with_room(gpu, batches, model, drafter):
    engine = Engine(specloop.Target(model), drafter=drafter, batch_size=BATCH)
    gpu.memory.total = gpu.memory.used + int(batches * BATCH * LIMIT * engine.target.kv_bytes_per_token)
    return engine


@pytest.mark.parametrize(("batches", "concurrency"), [(1.3, BATCH), pytest.param(0.7, 2, marks=pytest.mark.slow)])
def test_a_drafter_that_drafts_nothing_takes_the_baselines_steps(simulated_gpu, batches, concurrency):
    engine = engine_with_room(simulated_gpu, batches, small_model(), DraftsNothing())
    rows = [Prompt(id=index, category="", turns=("",), input_ids=tuple(ids)) for index, ids in enumerate(PROMPTS)]
    rounds = list(LiveEvaluation(engine, rows, max_new_tokens=LIMIT - PROMPT, sampling=Sampling()))
    assert rounds
    for round in rounds:
        ours, plain = round.speculative, round.baseline
        assert ours.steps == plain.steps > 0
        assert ours.treatment == plain.treatment
        assert ours.treatment.peak_concurrency == concurrency
        assert ours.treatment.waited_for_memory == (concurrency < BATCH)
        assert not any(turn.check and turn.check.failed for turn in round.turns)


def test_a_drafters_own_cache_comes_out_of_the_same_bytes(simulated_gpu):
    model = small_model()
    engine = engine_with_room(simulated_gpu, 1.3, model, specloop.DraftModel(specloop.Target(model)))
    plain = engine.variant(drafter=None)
    requests = engine.make_requests(PROMPTS[:BATCH], max_new_tokens=LIMIT - PROMPT)
    runs = [side.run(requests) for side in (engine, plain, engine)]
    assert [run.treatment.peak_concurrency for run in runs] == [2, BATCH, 2]
    assert len({run.treatment.kv_budget for run in runs}) == 1
    assert tokens_of(runs[0].outputs) == tokens_of(runs[1].outputs) == tokens_of(runs[2].outputs)


def test_with_room_to_spare_both_sides_keep_their_graphs(simulated_gpu):
    engine = engine_with_room(simulated_gpu, 8, small_model(), DraftsNothing())
    sides = [engine, engine.variant(drafter=None)]
    requests = engine.make_requests(PROMPTS[:BATCH], max_new_tokens=LIMIT - PROMPT)
    for side in sides:
        side.run(requests)
    counts = simulated_gpu.reset_counts()
    for side in sides:
        side.run(requests)
    assert counts.replays and not counts.captures


def test_an_engine_with_requests_in_flight_keeps_its_pool(simulated_gpu):
    engine = engine_with_room(simulated_gpu, 1.4, small_model(), DraftsNothing())
    other = engine.variant(drafter=None)
    expected = tokens_of(other.generate(PROMPTS[:BATCH], max_new_tokens=LIMIT - PROMPT))
    with engine.stream(PROMPTS[:BATCH], max_new_tokens=LIMIT - PROMPT) as stream:
        next(stream)
        run = other.run(other.make_requests(PROMPTS[:BATCH], max_new_tokens=LIMIT - PROMPT))
        list(stream)
    assert tokens_of(stream.outputs) == tokens_of(run.outputs) == expected
    assert run.treatment.peak_concurrency == 1 and run.treatment.waited_for_memory
    assert (
        engine.run(engine.make_requests(PROMPTS[:BATCH], max_new_tokens=LIMIT - PROMPT)).treatment.peak_concurrency
        == BATCH
    )


def reserved(gpu, **settings):
    engine = Engine(specloop.Target(small_model()), batch_size=3, max_length=LIMIT, max_num_tokens=16, **settings)
    gpu.memory.total = gpu.memory.used + int(1.6 * LIMIT * engine.target.kv_bytes_per_token)
    engine.reserve()
    return engine


def finish(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {delta.index: delta.output for delta in engine.step() if delta.output}
    return outputs


@pytest.mark.slow
def test_a_reserved_pool_that_fills_the_device_is_compacted_in_place(simulated_gpu):
    engine = reserved(simulated_gpu)
    twin, room = engine.variant(), engine.treatment.kv_tokens
    expected = tokens_of(engine.generate(PROMPTS[1:3], max_new_tokens=200))
    counts = simulated_gpu.reset_counts()
    first = engine.add_request(PROMPTS[0], max_new_tokens=room // 5)
    second = engine.add_request(PROMPTS[1], max_new_tokens=room // 2)
    engine.step()
    engine.abort(first)
    third = engine.add_request(PROMPTS[2], max_new_tokens=2 * room // 5)
    outputs = finish(engine)
    assert [outputs[second].token_ids, outputs[third].token_ids] == expected
    assert not counts.captures and not twin.has_unfinished_requests()


@pytest.mark.slow
def test_a_reserved_pool_takes_a_draft_that_is_wider_than_its_shape(simulated_gpu):
    def propose(history, max_tokens):
        return [[token] * max_tokens for token in range(1 if len(history) < PROMPT else 3)]

    engine = reserved(simulated_gpu, drafter=propose, tree=specloop.Chain(depth=2))
    (output,) = engine.generate(PROMPTS[1:2], max_new_tokens=6, sampling=Sampling(ignore_eos=True))
    assert len(output.token_ids) == 6 and output.proposed_per_step[0] == 6


@pytest.mark.slow
def test_a_long_prompt_holds_up_no_stream_of_a_reserved_engine(simulated_gpu):
    engine = reserved(simulated_gpu, drafter=specloop.NGram(), tree=specloop.Chain(depth=4))
    running = engine.add_request(PROMPTS[0], max_new_tokens=100, sampling=Sampling(ignore_eos=True))
    for _ in range(3):
        engine.step()
    engine.add_request(random_prompts([160])[0], max_new_tokens=1)
    advanced = [any(delta.index == running for delta in engine.step()) for _ in range(8)]
    assert sum(advanced) >= 4
