"""The timed run is held to its reruns, which have its shapes."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import specloop
from experiments.lossless_check import lowering_for_a_gpu, missing_every_32nd_entry
from specloop import Engine, Sampling, Target
from specloop.evaluation.lossless import LosslessCheck
from specloop.evaluation.redecoding import Redecoder
from tests.hybrids import hybrid_target
from tests.models import perturbed, random_prompts, tiny_model

SETTINGS = dict(max_new_tokens=16, sampling=Sampling(temperature=0.8, seed=2), trace=True)


def test_a_fault_of_the_timed_run_alone_is_caught_in_bf16():
    model = tiny_model(dtype=torch.bfloat16)
    with lowering_for_a_gpu():
        target, draft = Target(model), Target(perturbed(model, 0.01))
    engine = Engine(target, drafter=specloop.DraftModel(draft), batch_size=2, backend="torch")
    requests = engine.make_requests(random_prompts([33, 40, 36, 35]), **SETTINGS)
    with missing_every_32nd_entry():
        outputs = engine.run(requests).outputs
    assert "timed" in {check.op_cause for check, _ in LosslessCheck(engine)(requests, outputs, outputs)}


def later_turns(engine):
    """They hit an earlier call's prompt and answer, and each other."""
    system, other, question = random_prompts([33, 20, 3])
    (first,) = engine.generate([system], max_new_tokens=4)
    prompts = [system + first.token_ids + question, system[:20] + other, system[:20] + other + question, system]
    return engine.make_requests(prompts, **SETTINGS)


@pytest.mark.parametrize("faulty", [False, True])
def test_the_timed_run_is_held_to_its_reruns_after_cache_hits(faulty):
    model = tiny_model(dtype=torch.bfloat16)
    with lowering_for_a_gpu():
        target, draft = Target(model), Target(perturbed(model, 0.01))
    engine = Engine(target, drafter=specloop.DraftModel(draft), batch_size=2, backend="torch")
    requests = later_turns(engine)
    with missing_every_32nd_entry() if faulty else nullcontext():
        outputs = engine.run(requests).outputs
    assert all(output.cached_tokens for output in outputs)
    checks = [check for check, _ in LosslessCheck(engine)(requests, outputs, outputs)]
    assert any(check.op_cause == "timed" for check in checks) == faulty
    assert all(check.repeated and not check.failed for check in checks) != faulty


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.simulated_gpu, pytest.mark.slow])])
def test_a_hybrids_reruns_have_its_timed_hits_and_snapshots(device):
    engine = Engine(hybrid_target(device=device), drafter=specloop.Eagle3(load_format="dummy"), batch_size=2)
    requests = [replace(each, limit=len(each.prompt_ids) + 3) for each in later_turns(engine)]
    outputs = engine.run(requests).outputs
    redecoder = Redecoder(engine, requests, outputs, 0)
    witnessed, (as_timed, _) = redecoder.witnessed(), redecoder.as_timed()
    assert sum(output.cached_tokens > 0 for output in outputs) >= 3
    for request, timed in zip(requests, outputs, strict=True):
        for again in (witnessed[request.stream].output, as_timed[request.stream]):
            assert (again.token_ids, again.cached_tokens) == (timed.token_ids, timed.cached_tokens)
            assert [tree.history for tree in again.trees] == [tree.history for tree in timed.trees]


@pytest.mark.simulated_gpu
@pytest.mark.sample(1)
@pytest.mark.parametrize("drafter", [specloop.NGram, specloop.SuffixDecoding])
def test_the_reruns_of_a_short_round_have_its_timed_steps(drafter):
    engine = Engine(Target(tiny_model(dtype=torch.float32).cuda()), drafter=drafter(), batch_size=4)
    engine.generate(random_prompts([3] * 4), max_new_tokens=2)
    requests = engine.make_requests(
        [prompt * 3 for prompt in random_prompts([2, 5, 3])], **SETTINGS | {"max_new_tokens": 6}
    )
    run = engine.run(requests)
    redecoder = Redecoder(engine, requests, run.outputs, run.treatment.kv_tokens)
    for rerun in (redecoder.as_timed()[0].values(), [each.output for each in redecoder.witnessed().values()]):
        for again, timed in zip(rerun, run.outputs, strict=True):
            assert [tree.history for tree in again.trees] == [tree.history for tree in timed.trees] != []
