"""The lossless check, on honest runs and planted faults, in the types that a GPU decodes in."""

from dataclasses import replace

import pytest
import torch

import specloop
from experiments.lossless_check import FAULTS
from specloop import Engine, Match, Sampling, SpecloopError, Target
from specloop.evaluation import lossless
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.lossless import fidelity_of
from specloop.evaluation.metrics import summarise
from specloop.evaluation.results import Check, count_faults
from specloop.reporting.check_text import describe_check
from tests.hybrids import tiny_hybrid
from tests.models import perturbed, quick_first, random_prompts, static, tiny_model

each_dtype = pytest.mark.parametrize("dtype", quick_first([torch.bfloat16, torch.float16]))
SAMPLED = Sampling(temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=2)


def evaluate(model, sampling=None, mode=lambda engine: engine, **parts):
    target = Target(model, matmul="torch")  # whose rounding, like a GPU's, depends on the shape of a pass
    draft = specloop.DraftModel(Target(perturbed(model, 0.01), matmul="torch"))
    engine = mode(Engine(target, **{"drafter": draft, "tree": specloop.StaticTree(), "batch_size": 2, **parts}))
    prompts = random_prompts([3, 9, 14, 6])
    return summarise(list(LiveEvaluation(engine, prompts, max_new_tokens=40, sampling=sampling or Sampling())))


def parts_at_fault(results):
    return {fault["part"] for fault in results["check"]["faults"]}


def said(results):
    return " ".join(describe_check(Check(**results["check"])))


def confident_model(dtype):
    """Its top logits are near 22, where bf16 has steps of 1/8."""
    model = tiny_model()
    model.lm_head.bias = torch.nn.Parameter(torch.full((61,), 19.0, dtype=torch.float64))
    return model.to(dtype)


@each_dtype
@pytest.mark.parametrize("sampling", quick_first([SAMPLED, None]))
@pytest.mark.parametrize(
    "make", [confident_model, lambda dtype: tiny_model("mixtral", dtype=dtype), lambda dtype: tiny_hybrid(dtype=dtype)]
)
def test_honest_runs_pass(make, dtype, sampling):
    results = evaluate(make(dtype), sampling, static)
    assert count_faults(results) == 0 and results["check"]["tokens"] == 160
    assert said(results).count("held") == 3 and "fp32 twins" in said(results) and "Not shown" not in said(results)


@each_dtype
@pytest.mark.parametrize("slack", [0.4, 0.13])
def test_a_lenient_verifier_is_caught(dtype, slack):
    class Lenient(Match):
        identical = True

        def __call__(self, logits, tree, sequences, depths):
            rows, nodes = (tree.parents >= 0).nonzero(as_tuple=True)
            logits[rows, tree.parents[rows, nodes], tree.tokens[rows, nodes]] += slack
            return super().__call__(logits, tree, sequences, depths)

    results = evaluate(confident_model(dtype), verifier=Lenient(), tree=specloop.Chain())
    assert parts_at_fault(results) == {"verifier"} and "own logits: FAILED" in said(results)


@each_dtype
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_the_target_is_caught(dtype, fault):
    with FAULTS[fault]():
        results = evaluate(confident_model(dtype))
    assert "ops" in parts_at_fault(results) and "verifier" not in parts_at_fault(results)
    assert "target" in parts_at_fault(results) or "32nd" in fault
    assert count_faults(results) > 0 and "ulp): FAILED" in said(results)


def test_a_verifier_that_cheats_only_on_the_clock_is_caught():
    class Sly(Match):
        identical, calls = True, 0

        def __call__(self, logits, *rest):
            self.calls += 1
            return super().__call__(-logits if self.calls == 30 else logits, *rest)

    assert count_faults(evaluate(confident_model(torch.bfloat16), verifier=Sly())) > 0


def test_a_subclass_that_decides_for_itself_claims_nothing():
    class Own:
        def __call__(self, *given):
            return super().__call__(*given)

    assert fidelity_of(type("Direct", (Match,), {"__call__": Own.__call__})()) == "unproven"
    assert fidelity_of(type("Mixed", (Own, Match), {})()) == "unproven"
    assert fidelity_of(type("Renamed", (Match,), {})()) == "identical"


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_model_of_nan_is_refused_at_load(name):
    model = tiny_model()
    model.get_parameter(name).data.fill_(torch.nan)
    with pytest.raises(SpecloopError, match="logits are NaN"):
        Target(model)


def test_large_attention_scores_load_in_bf16():
    model = tiny_model("qwen2", dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            weight.data.fill_(100)
    assert count_faults(evaluate(model)) == 0


def test_a_check_from_a_released_journal_claims_no_more_than_it_showed():
    engine = Engine(Target(tiny_model()), drafter=specloop.NGram())
    (round,) = LiveEvaluation(engine, random_prompts([5]), max_new_tokens=4, sampling=Sampling())
    released = lossless.Check(tokens=4, verifier_fault=None, target_fault=None, error=0.5, rounding=0.8)
    results = summarise([replace(round, turns=[replace(round.turns[0], check=released)])])
    assert said(results).count("held") == 2 and "Not shown: no attention" in said(results)
