"""Quantised targets and draft models, against transformers' own decoding of the same quantised model."""

import pytest
import torch

import specloop
from specloop import Engine, SpecloopError, StaticTree, Target
from specloop.evaluation import Rollout
from specloop.findings import messages
from specloop.target.fingerprint import target_digest
from tests.models import random_prompts, reference, tiny_model, tokens_of

pytest.importorskip("torchao", reason="`make test-quantization` runs these")
PROMPTS = random_prompts([3, 9, 14])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model(dtype=torch.float32, intermediate_size=64).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8", "w8a8"])
def test_it_equals_its_own_plain_decoding_and_drafts_for_the_original(folder, scheme, tmp_path):
    whole, target = Target.from_pretrained(folder), Target.from_pretrained(folder, quantization=scheme)
    assert target.quantization == f"torchao {scheme}" and target_digest(target) != target_digest(whole)
    text = torch.tensor(PROMPTS[2])
    assert 1e-3 < (target.read(text).logits - whole.read(text).logits).abs().max() < 3
    for served, draft in ((target, whole), (whole, target)):
        engine = Engine(served, drafter=specloop.DraftModel(draft), tree=StaticTree(), batch_size=2)
        outputs = engine.generate(PROMPTS, max_new_tokens=12)
        assert tokens_of(outputs) == [reference(served.model, prompt, 12) for prompt in PROMPTS]
        assert sum(sum(output.accepted_per_step) for output in outputs) > 8
    assert not Rollout(target, PROMPTS, max_new_tokens=3, cache_dir=tmp_path).notes


def test_a_quantised_checkpoint_loads_and_the_results_say_so(folder, tmp_path, own_root_logger):
    from specloop.data import Prompt
    from specloop.evaluation.conditions import findings
    from specloop.evaluation.live import LiveEvaluation

    first = Target.from_pretrained(folder, quantization="int8")
    first.model.save_pretrained(tmp_path)
    target = Target.from_pretrained(tmp_path)
    assert torch.equal(*(each.read(torch.tensor(PROMPTS[1])).logits for each in (first, target)))
    engine = Engine(target, drafter=specloop.Eagle3(load_format="dummy"))
    prompts = [Prompt(0, "all", ("",), input_ids=tuple(PROMPTS[1]))]
    evaluation = LiveEvaluation(engine, prompts, max_new_tokens=9, sampling=specloop.Sampling())
    (turn,) = next(iter(evaluation)).turns
    assert not turn.check.failed and any(
        "quantised, by torchao int8" in note for note in messages(findings(evaluation, [turn]))
    )
    with pytest.raises(SpecloopError, match="already quantised"):
        Target.from_pretrained(tmp_path, quantization="int4")


def test_a_draft_model_is_quantised_at_load(folder):
    engine = Engine(Target.from_pretrained(folder), drafter=specloop.DraftModel(folder, quantization="int4"))
    assert 0 < sum(engine.generate(PROMPTS[:1], max_new_tokens=41)[0].accepted_per_step) < 32


def test_an_unknown_scheme_is_refused(folder):
    with pytest.raises(SpecloopError, match="int8, int4, fp8, w8a8"):
        Target.from_pretrained(folder, quantization="int3")


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("scheme", ["fp8", "int8", "w8a8"])
def test_only_rounded_activations_jump_and_dequantising_is_reported(folder, scheme, dtype):
    target = Target.from_pretrained(folder, device="cpu", dtype=dtype, quantization=scheme)
    assert target.jumps == (scheme == "w8a8") == (target.rounding_bound > 0.25)
    assert ("dequantised at every call" in target.execution) == (scheme != "w8a8")
    assert ("q8_0 or q4_0" in target.execution) == (scheme == "int8")
    assert ("need a GPU of sm_89" in target.execution) == (scheme == "fp8")
