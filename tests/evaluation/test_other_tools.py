"""Other tools' figures, against each tool's own bookkeeping, restated as a loop over scripted verdicts."""

import csv
import json
import random
from dataclasses import replace
from statistics import mean

import pytest

import specloop
from specloop import Chain, Engine
from specloop.compare.__main__ import main as compare
from specloop.evaluation.metrics import summarise
from specloop.evaluation.other_tools import LABELS
from specloop.evaluation.rounds import Round, in_input_order
from specloop.findings import Finding
from specloop.reporting.files import RunFolder
from specloop.reporting.report import Report
from specloop.reporting.terminal import print_results
from specloop.rollouts.replay import Recording, replay
from tests.evaluation.test_metrics import PROMPT, made_up, round_of
from tests.models import reference, right_up_to, scripted, tiny_model
from tests.reporting.folders import write_run

DEPTH = 3


def verdicts(script, end, limit):
    """(drafted, accepted) for each step of an answer of `end` tokens. `script[position]` is None for no draft."""
    position = 1
    while position < end:
        drafted = 0 if script[position] is None else min(DEPTH, limit - position - 1)
        accepted = min(script[position] or 0, drafted)
        yield drafted, accepted
        position += accepted + 1


def lengths_by_hand(answers):
    """`answers` are (verdicts, tokens in the answer)."""
    num_drafts = num_accepted_tokens = 0  # vLLM's scheduler
    completion_tokens = verify_ct = generated_tokens = 0  # SGLang's
    accept_lengths = []  # Spec-Bench's EAGLE loop
    for steps, end in answers:
        for drafted, accepted in steps:
            if drafted:
                num_drafts += 1
                num_accepted_tokens += accepted
            verify_ct += 1
            generated_tokens += accepted + 1
        completion_tokens += end
        appended, remaining = 0, iter(steps)
        while appended < end:
            _, accepted = next(remaining, (0, DEPTH))
            accept_lengths.append(1 + accepted)
            appended += 1 + accepted
        accept_lengths[-1] -= appended - end
    return {
        "vllm_acceptance_length": 1 + num_accepted_tokens / num_drafts if num_drafts else None,
        "sglang_acceptance_length": completion_tokens / verify_ct if verify_ct else None,
        "sglang_server_acceptance_length": generated_tokens / verify_ct if verify_ct else None,
        "spec_bench_acceptance_length": mean(accept_lengths),
    }


def engine_for(script, eos_position):
    model = tiny_model()
    truth = reference(model, PROMPT, 40)
    if eos_position is not None:
        model.generation_config.eos_token_id = truth[eos_position]

    def guess(tokens, position):
        return [] if script[position] is None else right_up_to(script[position])(tokens, position)

    return Engine(specloop.Target(model), drafter=scripted([PROMPT], [truth], guess), tree=Chain(DEPTH))


def test_lengths_of_scripted_steps_equal_each_tools_own_count():
    rng, rounds, answers = random.Random(0), [], []
    for number, eos_position in enumerate([0, 1, 2, 3, 4, 5, 6, 7, None, None, None, None]):
        script, limit = rng.choices([None, 0, 1, 2, 3, 3], k=20), rng.randint(9, 14)
        (output,) = engine_for(script, eos_position).generate([PROMPT], max_new_tokens=limit)
        end = limit if eos_position is None else eos_position + 1
        answers.append((list(verdicts(script, end, limit)), end))
        rounds.append(round_of(output, output, index=number // 2, number=number % 2))
        for scope in (slice(-1, None), slice(None)):
            expected = lengths_by_hand(answers[scope])
            metrics = summarise(rounds[scope])["metrics"]
            assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    outputs = [round.turns[0].output for round in rounds]
    assert any(output.accepted_past_stop for output in outputs)
    assert any(0 in output.proposed_per_step for output in outputs)


def test_the_manuals_example():
    output = replace(made_up([4, 1, 2, 1]), proposed_per_step=[3, 3, 3, 0])
    metrics = summarise([round_of(output, output)])["metrics"]
    assert [metrics[name] for name in ("acceptance_length", *LABELS)][:5] == [8 / 4, 7 / 3, 9 / 4, 8 / 4, 9 / 5]


@pytest.mark.parametrize(("eos_position", "unknown"), [(4, set()), (2, {"vllm", "sglang_server"})])
def test_a_replay_gives_the_live_lengths_unless_they_count_tokens_past_the_eos(eos_position, unknown):
    engine = engine_for([DEPTH] * 20, eos_position)
    (request,) = engine.make_requests([PROMPT], max_new_tokens=12)
    (output,) = engine.run([request]).outputs
    (played,) = replay(engine, [Recording.read(engine.target, request, output.token_ids, ())])
    live = summarise([round_of(output, output)])
    replayed = summarise([Round(round_of(played, output).turns)])
    nulls = {f"{tool}_acceptance_length" for tool in unknown} | {"spec_bench_speedup"}
    assert not live["null_reasons"] and set(replayed["null_reasons"]) == nulls
    for name in LABELS:
        assert replayed["metrics"][name] == (None if name in nulls else live["metrics"][name])


def timed_questions(seed=0):
    """Rounds, and the same as Spec-Bench's answer files: by question, each turn's tokens and wall time."""
    rng, rounds, questions = random.Random(seed), [], []
    for index in range(8):
        category, turns = ["writing", "coding", "qa"][index % 3], []
        for number in range(rng.randint(1, 3)):
            output = made_up(rng.choices([1, 2, 4], k=rng.randint(1, 9)), category)
            output.finish_reason = rng.choice(["stop", "length"])
            ours, plain = rng.uniform(1, 2), rng.uniform(1, 9)
            sides = {"seconds": {"prompt": 0.5, "verify": ours}, "baseline_seconds": {"prompt": 1, "verify": plain}}
            rounds.append(round_of(output, output, index=index, number=number, **sides))
            in_text = output.token_ids[:-1] if output.finish_reason == "stop" else output.token_ids
            turns.append((len(output.token_ids), 0.5 + ours, len(in_text), 1 + plain))
        questions.append((category, turns))
    return rounds, questions


def speedup_by_hand(questions, categories=("writing", "coding", "qa")):
    sums = [list(map(sum, zip(*turns, strict=True))) for category, turns in questions if category in categories]
    return mean(tokens / time for tokens, time, _, _ in sums) / mean(tokens / time for _, _, tokens, time in sums)


def test_spec_benchs_speedup_is_a_ratio_of_means_over_questions():
    rounds, questions = timed_questions()
    repeat = replace(rounds[0], turns=[replace(rounds[0].turns[0], prompt_index=9, repeat=True)])
    results = summarise([*rounds, repeat])
    speedup = results["metrics"]["spec_bench_speedup"]
    assert speedup == pytest.approx(speedup_by_hand(questions))
    low, high = results["intervals"]["spec_bench_speedup"]
    assert low < speedup < high
    expected = speedup_by_hand(questions, ["writing", "coding"])
    assert results["by_task"]["MT-Bench"]["spec_bench_speedup"] == pytest.approx(expected)


def test_spec_benchs_speedup_is_null_with_its_reason():
    rounds, _ = timed_questions()
    batched = [replace(rounds[0], turns=[turn for round in rounds for turn in round.turns])]
    waiting = [round_of(made_up([2]), made_up([1, 1]), seconds={"prompt": 1, "idle": 1})]
    for results, reason in (
        (summarise(batched), "batch size 1"),
        (summarise(waiting), "arrival rate"),
        (summarise([replace(round, baseline=None) for round in rounds]), "not timed"),
        (summarise(rounds, [Finding("unequal_memory", "Unequal.", "speedup")]), "unequal memory"),
    ):
        assert reason in results["null_reasons"]["spec_bench_speedup"]
        assert results["metrics"]["spec_bench_speedup"] is results["intervals"]["spec_bench_speedup"] is None
        assert all(part["spec_bench_speedup"] is None for part in results["by_category"].values())


def saved(folder, rounds, seed=0):
    folder.mkdir()
    config = {"drafter": {"_target_": "specloop.NGram"}, "sampling": {"seed": seed}}
    results = summarise(rounds) | {"config": config, "environment": {"target": "tiny", "dtype": "float32"}}
    RunFolder(folder).save(results, in_input_order(rounds))
    return json.loads((folder / "results.json").read_text())


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_report_and_compare_show_figures_and_reasons(tmp_path, capsys):
    rounds, _ = timed_questions()
    results = saved(tmp_path / "run", [replace(round, baseline=None) for round in rounds])
    write_run(tmp_path / "earlier")
    print_results(results)
    assert "SGLang" not in capsys.readouterr().out
    compare([str(tmp_path / "run"), str(tmp_path / "earlier"), "--out", str(tmp_path / "out")])
    for text in ((tmp_path / "out/comparison.md").read_text(), Report(tmp_path / "run").save().read_text()):
        assert "SGLang" in text and f"{results['metrics']['sglang_acceptance_length']:.2f}" in text
        assert "plain decoding was not timed" in text
    assert "As other tools count" not in Report(tmp_path / "earlier").save().read_text()


def test_a_papers_table_takes_them_by_task_and_over_runs(tmp_path):
    (first, questions), (second, more_questions) = timed_questions(0), timed_questions(1)
    counts = [saved(tmp_path / str(seed), rounds, seed)["counts"] for seed, rounds in enumerate([first, second])]
    layout = ["--columns=task", "--mean-over=sampling.seed", "--figures=spec_bench_speedup,sglang_acceptance_length"]
    compare([str(tmp_path / "0"), str(tmp_path / "1"), *layout, "--out", str(tmp_path / "out")])
    cells = {(row["figure"], row["column"]): float(row["value"]) for row in rows_of(tmp_path / "out/comparison.csv")}
    for task, categories in {"MT-Bench": ["writing", "coding"], "qa": ["qa"]}.items():
        expected = mean(speedup_by_hand(each, categories) for each in (questions, more_questions))
        assert cells["spec_bench_speedup", task] == pytest.approx(expected)
    tokens, steps = (sum(each[key] for each in counts) for key in ("new_tokens", "steps"))
    assert cells["sglang_acceptance_length", "all"] == pytest.approx(tokens / steps)
