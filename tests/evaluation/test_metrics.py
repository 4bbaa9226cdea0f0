"""The figures, from real runs of drafters that err where told."""

import json
import random
from dataclasses import replace

import pytest
from scipy import stats

import specloop
from specloop import Chain, Engine, Sampling
from specloop.data import Prompt
from specloop.engine import Output
from specloop.engine.engine import Run
from specloop.evaluation.live import LiveEvaluation, Round, Turn
from specloop.evaluation.metrics import summarise
from tests.models import random_prompts, reference, right_up_to, scripted, tiny_model, tiny_target, wrong

PROMPT = random_prompts([6], seed=8)[0]  # its first 8 new tokens differ, so any of them can be made the EOS
SECONDS = {"prompt": 1.0, "draft": 0.5, "verify": 2.0, "other": 0.5}


def round_of(output, baseline, *, index=0, number=0, seconds=SECONDS, baseline_seconds=SECONDS, **scores):
    output = replace(output, prompt_ids=[index, *output.prompt_ids])  # equal prompts would be one unit
    return Round(
        [Turn(index, number, output, baseline, **scores)],
        Run([output], seconds, len(output.emitted_per_step), sum(output.emitted_per_step)),
        Run([baseline], baseline_seconds, len(baseline.emitted_per_step), sum(baseline.emitted_per_step)),
    )


def decoded(guess, *, depth, new_tokens, target=None):
    target = target or tiny_target()
    drafter = scripted([PROMPT], [reference(tiny_target().model, PROMPT, 40)], guess)
    engines = Engine(target, drafter=drafter, tree=Chain(depth)), Engine(target)
    return summarise([round_of(*(engine.generate([PROMPT], max_new_tokens=new_tokens)[0] for engine in engines))])


def made_up(emitted, category="all"):
    return Output(
        id=0,
        category=category,
        prompt_ids=[1],
        token_ids=[2] * (1 + sum(emitted)),
        emitted_per_step=emitted,
        accepted_per_step=[count - 1 for count in emitted],
        tried_per_step=[min(count, 3) for count in emitted],
        proposed_per_step=[3] * len(emitted),
    )


def test_length_rate_and_depths_of_rounds_that_accept_3_0_1():
    # The prompt pass gives new token 0, so the steps begin at positions 1, 5 and 6.
    accepts = {1: 3, 5: 0, 6: 1}
    truth = reference(tiny_target().model, PROMPT, 40)
    drafter = scripted([PROMPT], [truth], lambda tokens, position: right_up_to(accepts[position])(tokens, position))
    model = tiny_model()
    assert truth[7] not in truth[:7]
    model.generation_config.eos_token_id = truth[7]
    (output,) = Engine(specloop.Target(model), drafter=drafter, tree=Chain(3)).generate([PROMPT], max_new_tokens=30)
    results = summarise([round_of(output, output)])
    assert results["metrics"]["acceptance_length"] == 7 / 3
    assert results["metrics"]["acceptance_rate"] == 4 / 9
    assert [row["rate"] for row in results["by_depth"]] == [2 / 3, 1 / 3, 1 / 3]
    assert [row["conditional_rate"] for row in results["by_depth"]] == [2 / 3, 1 / 2, 1]


def test_a_drafter_that_is_always_wrong():
    metrics = decoded(right_up_to(0), depth=3, new_tokens=9)["metrics"]
    assert (metrics["acceptance_length"], metrics["acceptance_rate"], metrics["identical_fraction"]) == (1, 0, 1)


def test_an_empty_draft_proposes_nothing():
    results = decoded(lambda truth, position: [], depth=3, new_tokens=9)
    assert (results["metrics"]["acceptance_length"], results["metrics"]["acceptance_rate"]) == (1, None)
    assert (results["counts"]["proposed"], results["by_depth"]) == (0, [])


def test_matches_after_a_rejection_do_not_count():
    def second_is_wrong(truth, position):
        return [wrong(token) if depth == 1 else token for depth, token in enumerate(truth)]

    counts = decoded(second_is_wrong, depth=4, new_tokens=11)["counts"]
    assert (counts["steps"], counts["accepted"], counts["emitted"]) == (5, 5, 10)


def test_tokens_past_eos_do_not_count():
    model = tiny_model()
    truth = reference(model, PROMPT, 3)
    assert truth[2] not in truth[:2]
    model.generation_config.eos_token_id = truth[2]
    results = decoded(right_up_to(5), depth=5, new_tokens=20, target=specloop.Target(model))
    counts = results["counts"]
    assert (counts["new_tokens"], counts["steps"], counts["emitted"], counts["accepted"]) == (3, 1, 2, 2)
    assert results["metrics"]["tokens_per_second"] == 3 / 4
    assert [row["rate"] for row in results["by_depth"]] == [1, 1]


@pytest.mark.parametrize(("depth", "rate"), [(2, 1), (8, 1 / 4)])
def test_the_rate_falls_with_depth_while_the_length_does_not(depth, rate):
    model = tiny_model()
    truth = reference(model, PROMPT, 4)
    assert truth[3] not in truth[:3]
    model.generation_config.eos_token_id = truth[3]
    metrics = decoded(right_up_to(2), depth=depth, new_tokens=30, target=specloop.Target(model))["metrics"]
    assert (metrics["acceptance_length"], metrics["acceptance_rate"]) == (3, rate)


def test_lengths_are_pooled_and_not_averaged():
    outputs = made_up([4], "a"), made_up([1] * 9, "b")
    results = summarise([round_of(output, output, index=index) for index, output in enumerate(outputs)])
    assert results["metrics"]["acceptance_length"] == 1.3
    assert {name: row["acceptance_length"] for name, row in results["by_category"].items()} == {"a": 4, "b": 1}


def test_turns_and_context_lengths_have_their_own_figures():
    def turn(index, number, context, emitted, **options):
        output = replace(made_up(emitted), prompt_ids=[1] * (context - 1))
        return round_of(output, output, index=index, number=number, **options)

    slow = {phase: 3 * seconds for phase, seconds in SECONDS.items()}
    rounds = [turn(0, 0, 128, [1, 2]), turn(1, 0, 31, [1]), turn(2, 0, 32, [2])]
    rounds.append(turn(0, 1, 255, [4], baseline_seconds=slow))

    def figures(results, breakdown):
        return [(name, row["acceptance_length"], row["speedup"]) for name, row in results[breakdown].items()]

    results = summarise(rounds)
    assert figures(results, "by_turn") == [("1", 1.5, 1), ("2", 4, 3)]
    assert figures(results, "by_context_length") == [("1-31", 1, 1), ("32-63", 2, 1), ("128-255", 7 / 3, 2)]

    shared = replace(rounds[1], turns=rounds[1].turns + rounds[2].turns)  # its time is neither length's
    results = summarise([rounds[0], shared, rounds[3]])
    assert [speedup for *_, speedup in figures(results, "by_context_length")] == [None, None, 2]

    results = summarise(rounds, [specloop.Finding("unfair", "Unfair.", invalidates="speedup")])
    assert {speedup for name in ("by_turn", "by_context_length") for *_, speedup in figures(results, name)} == {None}


def test_the_second_turns_of_one_repeated_prompt_are_one_unit():
    rounds = []
    for index in range(6):  # with sampling, each copy has another first answer, and so another second prompt
        first = Turn(index, 0, made_up([1]), made_up([1]))
        second = round_of(made_up([1 + index % 3]), made_up([1]), index=index, number=1)
        rounds += [replace(second, turns=[first]), second]
    assert summarise(rounds)["by_turn"]["2"]["intervals"]["acceptance_length"] is None


def test_speeds_are_tokens_over_seconds_on_each_side():
    slow = {"prompt": 2.0, "draft": 0.0, "verify": 9.0, "other": 1.0}
    metrics = summarise([round_of(made_up([4, 3]), made_up([1] * 5), baseline_seconds=slow)])["metrics"]
    assert (metrics["tokens_per_second"], metrics["baseline_tokens_per_second"]) == (8 / 4, 6 / 12)
    assert (metrics["decode_tokens_per_second"], metrics["baseline_decode_tokens_per_second"]) == (7 / 3, 5 / 10)
    assert (metrics["speedup"], metrics["decode_speedup"]) == (4, 14 / 3)


def test_the_turns_of_one_prompt_are_one_unit():
    outputs = made_up([4]), made_up([1, 2])
    results = summarise([round_of(output, output, number=number) for number, output in enumerate(outputs)])
    assert results["intervals"]["acceptance_length"] is None


def test_log_likelihood_is_pooled_over_each_sides_own_tokens():
    rounds = [
        round_of(made_up([1]), made_up([1] * 3), fidelity="lossy", log_likelihood=-1, baseline_log_likelihood=-8),
        round_of(
            made_up([3, 4]), made_up([1]), index=1, fidelity="lossy", log_likelihood=-9, baseline_log_likelihood=-1
        ),
    ]
    results = summarise(rounds)
    metrics = results["metrics"]
    assert (metrics["log_likelihood"], metrics["baseline_log_likelihood"]) == (-1, -1.5)
    assert (metrics["log_likelihood_difference"], metrics["identical_fraction"]) == (0.5, None)
    assert results["log_likelihood_sums"] == {"speculative": -10, "baseline": -9}
    assert results["intervals"]["log_likelihood_difference"] is None


def test_the_interval_of_the_log_likelihood_is_students_where_the_lengths_are_equal():
    totals = [-2.0] * 11 + [-6.0]
    rounds = [
        round_of(
            made_up([1]), made_up([1]), index=index, fidelity="lossy", log_likelihood=total, baseline_log_likelihood=-2
        )
        for index, total in enumerate(totals)
    ]
    expected = stats.ttest_1samp([total / 2 + 1 for total in totals], 0).confidence_interval()
    assert summarise(rounds)["intervals"]["log_likelihood_difference"] == pytest.approx(list(expected))


def of_lengths(*emitted, **options):
    outputs = map(made_up, emitted)
    return summarise([round_of(output, output, index=index) for index, output in enumerate(outputs)], **options)


def test_three_prompts_give_no_interval():
    results = of_lengths([4] * 9, [1] * 9, [1, 2])
    for part in (results, results["by_category"]["all"]):
        assert set(part["intervals"].values()) == {None}
    assert {row["interval"] for row in results["by_position"]} == {None}


@pytest.mark.parametrize("depth", [3, None])
def test_an_interval_stays_within_what_the_tree_allows(depth):
    rng, highs = random.Random(0), []
    for _ in range(15):
        emitted = [[rng.choice([1, 4, 4])] * rng.randint(1, 30) for _ in range(rng.randint(5, 7))]
        results = of_lengths(*emitted, depth=depth)
        found = [part["intervals"]["acceptance_length"] for part in (results, results["by_category"]["all"])]
        for low, high in found + [row["interval"] for row in results["by_position"] if row["interval"]]:
            assert 1 <= low <= high <= 4
            highs.append(high)
    assert max(highs) == 4


def test_listing_the_prompts_again_narrows_no_interval():
    outputs = [made_up(emitted) for emitted in ([4, 1], [1] * 5, [2, 3], [3], [1, 2, 2], [2] * 7)]
    once = [round_of(output, made_up([1] * 4), index=index) for index, output in enumerate(outputs)]
    again = [replace(each, turns=[replace(each.turns[0], prompt_index=index)]) for index, each in enumerate(once * 4)]
    for key in ("acceptance_length", "acceptance_rate", "speedup"):
        assert summarise(again)["intervals"][key] == pytest.approx(summarise(once)["intervals"][key])


def test_a_run_with_no_step_or_an_impossible_token_is_still_strict_json():
    scores = dict(fidelity="unproven", log_likelihood=-float("inf"), baseline_log_likelihood=-1.0)
    results = summarise([round_of(made_up([]), made_up([]), index=index, **scores) for index in range(3)])
    json.dumps(results, allow_nan=False)
    assert results["metrics"]["acceptance_length"] is results["metrics"]["log_likelihood"] is None


def test_a_failure_on_either_side_is_counted():
    good = made_up([1])
    bad = replace(good, finish_reason="error")
    assert summarise([round_of(good, bad), round_of(bad, bad), round_of(good, good)])["counts"]["failed_turns"] == 2


def test_plain_against_itself_reads_one_on_a_machine_that_warms_up_and_drifts(monkeypatch):
    """A simulated clock: each engine's first call compiles, and every call is slower than the one before."""
    calls, run = [], Engine.run

    def run_on_simulated_clock(engine, requests):
        if engine.verifier.on_host:  # the lossless check, which is off the clock
            return run(engine, requests)
        cost = (1 + len(calls)) + (0 if engine in calls else 1000)
        calls.append(engine)
        return run(engine, requests)._replace(seconds={"prompt": 0.0, "verify": float(cost)})

    monkeypatch.setattr(Engine, "run", run_on_simulated_clock)
    prompts = [Prompt(index, "all", (f"Prompt {index}",)) for index in range(4)]
    engine = Engine(specloop.Target.from_pretrained("tiny"))
    results = summarise(list(LiveEvaluation(engine, prompts, max_new_tokens=4, sampling=Sampling())))
    assert results["metrics"]["speedup"] == results["metrics"]["acceptance_length"] == 1
