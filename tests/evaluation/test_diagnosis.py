"""Why drafts fail, against both models' own logits."""

import pytest
import torch

import specloop
from specloop import Chain, Engine, Sampling
from specloop.evaluation.diagnosis import diagnose
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.metrics import summarise
from tests.models import perturbed, random_prompts, reference, tiny_target


def diagnosed(engine, sampling):
    evaluation = LiveEvaluation(engine, random_prompts([3, 8, 5]), max_new_tokens=20, sampling=sampling, trace=2)
    rounds = list(evaluation)
    diagnose(engine, evaluation.traced)
    return [turn for _, turn in evaluation.traced], summarise(rounds)["diagnosis"]


@pytest.mark.parametrize(
    ("tree", "verifier", "temperature"),
    [
        (Chain(3), specloop.Match, 0),
        (specloop.DynamicTree(nodes=6), specloop.Match, 0),
        (specloop.StaticTree(), specloop.Rejection, 0.7),
    ],
)
@torch.no_grad()
def test_each_trial_has_both_models_figures(tree, verifier, temperature):
    target = tiny_target()
    draft = perturbed(target.model, 0.04)
    engine = Engine(target, drafter=specloop.DraftModel(draft), tree=tree, verifier=verifier(), batch_size=2)
    turns, figures = diagnosed(engine, Sampling(temperature=temperature))
    ranks, steps = [], 0
    for turn in turns:
        output = turn.output
        text, done = torch.tensor([output.prompt_ids + output.token_ids]), len(output.prompt_ids) + 1
        ps, qs = (model(text).logits[0].softmax(1) for model in (target.model, draft))
        for trials, emitted, accepted in zip(
            turn.findings["trials"], output.emitted_per_step, output.accepted_per_step, strict=True
        ):
            for depth, trial in enumerate(trials):
                p, q, right, first = (
                    ps[done + depth - 1],
                    qs[done + depth - 1],
                    text[0, done + depth],
                    trial["draft_token"],
                )
                expected = dict(draft_probability=q[first], target_probability=p[first], right_token=right)
                expected |= dict(target_entropy=-(p * p.log()).sum(), rank=(q > q[right]).sum() + 1)
                assert {key: trial[key] for key in expected} == pytest.approx(
                    {key: float(value) for key, value in expected.items()}, abs=1e-4
                )
                ranks += [trial["rank"]] * (depth == accepted)
            done, steps = done + emitted, steps + 1
    assert len(turns) == 2 and 0 < figures["rejections"] == len(ranks) < steps == figures["steps"]
    assert figures["wider"].get("4") == (None if temperature else sum(rank <= 4 for rank in ranks) / steps)


@pytest.mark.parametrize(
    ("make", "has_probabilities"),
    [
        (lambda: lambda history, most: history[-most:], False),
        (lambda: specloop.Eagle3(load_format="dummy", vocab_size=30), True),
        (lambda: specloop.DFlash2(load_format="dummy"), True),
        (lambda: specloop.LayerSkip(layers=[0]), True),
    ],
)
def test_other_drafters(make, has_probabilities):
    turns, figures = diagnosed(Engine(tiny_target(), drafter=make(), tree=Chain(2)), Sampling())
    trials = [trial for turn in turns for step in turn.findings["trials"] for trial in step]
    assert {trial["draft_probability"] is not None for trial in trials} == {has_probabilities}
    assert sum(row["trials"] for row in figures["calibration"]) == len(trials) * has_probabilities


@pytest.mark.parametrize("depth", [2, 3])
def test_a_deeper_tree_gains_only_where_the_drafter_fills_this_one(depth):
    """It drafts two right tokens for one prompt, and nothing for the other."""
    prompts = random_prompts([3, 8, 5])
    text = prompts[0] + reference(tiny_target().model, prompts[0], 20)
    drafter = lambda history, most: text[len(history) :][: min(most, 2)] * (history[:3] == text[:3])  # noqa: E731
    turns, figures = diagnosed(Engine(tiny_target(), drafter=drafter, tree=Chain(depth)), Sampling())
    assert figures["steps"] == sum(len(turn.output.emitted_per_step) for turn in turns) == 7 + 19
    assert figures["deeper"] == pytest.approx(6 / 26 if depth == 2 else 0)
