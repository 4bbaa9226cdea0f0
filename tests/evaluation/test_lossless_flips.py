"""Where rounding can flip a route or a quantised activation, the lossless check excuses only the flips that it sees."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import specloop
from specloop import Engine, Sampling, SpecloopError, Target
from specloop.evaluation import flips
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.lossless import LosslessCheck
from tests.models import perturbed, random_prompts, static, tiny_model

SAMPLED = Sampling(temperature=0.73, seed=1)


def decoded(engine, lengths=(5, 9), tokens=16):
    requests = engine.make_requests(random_prompts(lengths), max_new_tokens=tokens, sampling=SAMPLED, trace=True)
    baseline = engine.variant(drafter=None)
    return requests, engine.run(requests).outputs, baseline.run(requests).outputs


def engine_for(target):
    return Engine(target, drafter=specloop.TokenRecycling(), tree=specloop.StaticTree(), batch_size=2)


@pytest.fixture(scope="module")
def mixtral():
    return Target(tiny_model("mixtral", dtype=torch.float32))


@pytest.fixture(scope="module")
def w8a8(tmp_path_factory):
    pytest.importorskip("torchao")
    folder = tmp_path_factory.mktemp("model")
    tiny_model(dtype=torch.float32).save_pretrained(folder)
    return Target.from_pretrained(folder, quantization="w8a8")


def test_a_drafter_that_lowers_the_temperature_of_a_mixtral_is_refused(mixtral):
    class Cooling(specloop.NGram):
        def propose(self, sequences, budget):
            sequences.params.temperature.clamp_(max=0.7)
            return super().propose(sequences, budget)

    engine = Engine(mixtral, drafter=Cooling())
    with pytest.raises(SpecloopError, match="changed a request's `temperature`"):
        list(LiveEvaluation(engine, random_prompts([5]), max_new_tokens=8, sampling=SAMPLED))


def test_tokens_of_another_temperature_are_not_put_down_to_experts(mixtral):
    engine = engine_for(mixtral)
    requests, sound, _ = decoded(engine, tokens=40)
    cooled = engine.run([replace(each, sampling=replace(SAMPLED, temperature=0.6)) for each in requests]).outputs
    differing = [ours.token_ids != theirs.token_ids for ours, theirs in zip(cooled, sound, strict=True)]
    assert any(differing)
    for outputs, baselines in ((cooled, sound), (sound, cooled)):
        found = LosslessCheck(engine)(requests, outputs, baselines)
        assert [parts is not None and parts.kind == "fault" for _, parts in found] == differing


@pytest.mark.parametrize("name", ["mixtral", "w8a8"])
def test_wrong_logits_at_one_position_are_a_fault_where_nothing_flipped(name, request):
    target = request.getfixturevalue(name)
    engine, forward = engine_for(target), target.forward

    def spoilt(cache, blocks, *others, **options):
        outputs = forward(cache, blocks, *others, **options)
        if not blocks[0].is_text:
            wrong = blocks[0].starts[:, None] + blocks[0].depths == 12
            outputs[0].logits[wrong] *= 1.5
        return outputs

    assert not any(check.failed for check, _ in LosslessCheck(engine)(*decoded(engine)))
    with mock.patch.object(target, "forward", spoilt):
        found = LosslessCheck(engine)(*decoded(engine))
    assert [check.faults for check, _ in found] == [{"target": 13 - 5}, {"target": 13 - 9}]


def test_an_honest_run_passes_in_fp32_however_many_routes_flip():
    """Two experts have almost the same row in each router, so rounding chooses between them."""
    model = tiny_model("mixtral", dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("gate.weight"):
            weight.data[1] = weight.data[0] * (1 + 2e-7 * torch.randn(weight.shape[1], generator=torch.manual_seed(0)))
    engine = static(engine_for(Target(model, matmul="torch")))
    with (
        mock.patch("specloop.evaluation.lossless.measure_rounding", return_value=1e-5),  # which flips would widen
        mock.patch.object(flips.Follower, "forward", autospec=True, side_effect=flips.Follower.forward) as passes,
    ):
        found = LosslessCheck(engine)(*decoded(engine, lengths=(20, 9), tokens=30))
    assert any(call.args[0].rerouted for call in passes.call_args_list)
    assert not any(check.failed or check.unseen_flips for check, _ in found)
    assert {parts.kind for _, parts in found if parts} == {"near_tie"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss", "llama4_text"])
def test_an_honest_run_passes_in_16_bits_with_nothing_excused(family, dtype):
    model = tiny_model(family, dtype=dtype)
    drafter = specloop.DraftModel(Target(perturbed(model, 0.01), matmul="torch"))
    engine = Engine(Target(model, matmul="torch"), drafter=drafter, batch_size=3)
    found = LosslessCheck(engine)(*decoded(engine, lengths=(5, 9, 14), tokens=24))
    assert not any(check.failed or check.unseen_flips or (parts and parts.kind == "fault") for check, parts in found)


def test_a_quantised_code_that_flips_is_seen_at_its_position(w8a8):
    witness = flips.ChoiceWitness(w8a8, w8a8)
    engine = Engine(w8a8).variant(scorer=witness)
    (request,) = engine.make_requests([[1, 2, 3]], max_new_tokens=4)
    text = torch.tensor([request.prompt_ids + engine.run([request]).outputs[0].token_ids[:-1]])
    choices = witness.choices(request.stream, text[0].tolist())
    choices[4] = choices[4]._replace(values=choices[4].values * 1.001)
    follower = flips.Follower(w8a8, choices)
    with torch.inference_mode():
        block = specloop.target.Block.prompt(text, row=0, start=0, score_last=False)
        follower.forward(w8a8.new_cache(slots=1, positions=6), [block])
    assert follower.jumped == {4}


@pytest.mark.slow
def test_an_honest_run_with_quantised_activations_passes_in_bf16(w8a8):
    target = Target.from_pretrained(w8a8.name, quantization="w8a8", dtype="bfloat16")
    engine = static(engine_for(target))
    found = LosslessCheck(engine)(*decoded(engine))
    assert not any(check.failed or check.unseen_flips or (parts and parts.kind == "fault") for check, parts in found)
