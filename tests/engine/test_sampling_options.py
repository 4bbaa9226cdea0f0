"""logprobs, ignore_eos and seed=None."""

from dataclasses import replace

import pytest
import torch

import specloop
from specloop import Engine, Sampling, SpecloopError, Target
from specloop.evaluation import Rollout
from tests.models import (
    MODES,
    device_for,
    in_mode,
    perturbed,
    random_prompts,
    reference,
    tiny_model,
    tiny_target,
    tokens_of,
)

PROMPTS = random_prompts([3, 9, 1, 6])
each_mode = pytest.mark.parametrize("mode", MODES)


def speculative(target, **options):
    return Engine(target, drafter=specloop.DraftModel(perturbed(target.model)), tree=specloop.StaticTree(), **options)


@each_mode
@pytest.mark.parametrize("make", [Engine, speculative])
def test_logprobs_are_those_of_transformers(make, mode):
    target = tiny_target(device=device_for(mode))
    warm = Sampling(temperature=0.6, top_k=9, repetition_penalty=1.4, logprobs=3)
    samplings = [Sampling(logprobs=5), warm, Sampling(), Sampling(logprobs=0)]
    engine = in_mode(mode, make(target, batch_size=3, max_num_tokens=20))
    outputs = engine.generate(PROMPTS, max_new_tokens=11, sampling=samplings)
    assert outputs.pop(2).logprobs is None
    for output, count in zip(outputs, (5, 3, 0), strict=True):
        logits = tiny_target().model(torch.tensor([output.prompt_ids + output.token_ids])).logits
        expected = logits[0, len(output.prompt_ids) - 1 : -1].detach().log_softmax(1)
        assert output.logprobs == pytest.approx(expected[range(11), output.token_ids].tolist(), abs=1e-5)
        for top, values, ids in zip(output.top_logprobs, *expected.topk(count), strict=True):
            assert list(top) == ids.tolist() and list(top.values()) == pytest.approx(values.tolist(), abs=1e-5)


@each_mode
def test_one_request_ignores_the_eos_at_which_its_neighbour_stops(mode, tmp_path):
    whole = reference(model := tiny_model(), PROMPTS[1], 14)
    model.generation_config.eos_token_id = eos = whole[4]
    target, samplings = Target(model.to(device_for(mode))), [Sampling(ignore_eos=True), Sampling(logprobs=1)]
    engine = in_mode(mode, speculative(target, batch_size=2))
    outputs = engine.generate([PROMPTS[1]] * 2, max_new_tokens=14, sampling=samplings)
    assert tokens_of(outputs) == [whole, whole[: whole.index(eos) + 1]]
    assert [output.finish_reason for output in outputs] == ["length", "stop"]
    assert len(outputs[1].logprobs) == len(outputs[1].token_ids)
    for sampling, output in zip((samplings[0], Sampling()), outputs, strict=True):
        rollout = Rollout(target, PROMPTS[1:2], max_new_tokens=14, sampling=sampling, cache_dir=tmp_path)
        assert rollout.replay(speculative(target))[0].token_ids == output.token_ids


def test_a_drawn_seed_is_fresh_and_repeats_the_output():
    engine, sampling = Engine(tiny_target()), Sampling(temperature=2, seed=None)
    first, second = (engine.generate(PROMPTS[:1], max_new_tokens=20, sampling=sampling)[0] for _ in range(2))
    (again,) = engine.generate(PROMPTS[:1], max_new_tokens=20, sampling=replace(sampling, seed=first.seed))
    assert again.token_ids == first.token_ids != second.token_ids and again.seed is None


@pytest.mark.parametrize("options", [dict(logprobs=21), dict(logprobs=True), dict(ignore_eos=True, regex="a")])
def test_refusals(options):
    with pytest.raises(SpecloopError, match=f"sampling.{next(iter(options))}"):
        Sampling(**options)
