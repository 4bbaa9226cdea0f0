"""Runs from Python, against the command line's runs and the outputs' own counts."""

import json
from dataclasses import replace
from functools import partial

import pytest

import specloop
from examples.medusa import Medusa
from specloop import Chain, Engine, NGram, RunResult, Sampling, SpecloopError, evaluate
from specloop.cli.config import composed
from specloop.cli.description import _part, describe
from specloop.cli.engine import build_parts
from specloop.compare.comparison import compare
from specloop.compare.pivot import pivot
from specloop.data import load_prompts
from specloop.evaluation import Rollout
from specloop.reporting.stored import read_run
from specloop.reporting.verdicts import faster, lossless
from tests.models import tiny_model

PROMPTS = [[5 + n, 6, 7, 8 + n] * 3 for n in range(6)]
ASKED = dict(sampling=Sampling(), max_new_tokens=12)


@pytest.fixture(scope="module")
def target():
    return specloop.Target.from_pretrained("tiny")


@pytest.fixture(scope="module")
def engine(target):
    return Engine(target, drafter=NGram(), tree=Chain(3), batch_size=4)


@pytest.fixture(scope="module")
def sides(engine):
    return [each.generate(PROMPTS, **ASKED) for each in (engine, Engine(engine.target, batch_size=4))]


def saved(result, folder):
    return read_run(result.save(folder)).results


def methods(*folders, **options):
    return [(line.method, line.runs) for line in pivot(list(map(str, folders)), **options).lines]


@pytest.mark.parametrize("mode", ["live", "replay"])
def test_evaluate_gives_the_command_lines_run(run, target, tmp_path, mode, capsys):
    typed = run("drafter=ngram", "tree.depth=2", "data.limit=5", "data.max_new_tokens=6", f"eval.mode={mode}")
    config, capture = typed.results["config"], capsys.readouterr()
    engine = Engine(target, drafter=NGram(), tree=Chain(2), batch_size=config["engine"]["batch_size"])
    ours = evaluate(engine, load_prompts(limit=5), max_new_tokens=6, mode=mode, cache_dir=tmp_path / "cache")
    answer = [line for line in capture.out.splitlines() if line.startswith("Lossless:")]
    assert answer and answer[0] in capsys.readouterr().out
    for group in ("target", "drafter", "tree", "verifier", "policy", "sampling", "data", "engine", "parallel"):
        assert ours.results["config"][group] == config[group]
    for key in ("mode", "counts", "prompts_fingerprint", "digests", "environment"):
        assert ours.results[key] == typed.results[key]
    folder = ours.save(tmp_path / "python")
    assert (folder / "report.html").exists()
    comparison = compare([str(typed.path), str(folder)])
    assert [entry.figures["length_difference"].value for entry in comparison.entries if not entry.is_reference] == [0]
    assert not any("than the reference's" in warning for warning in comparison.warnings)


@pytest.mark.parametrize(
    "overrides",
    [
        "drafter=none tree=static verifier=relaxed verifier.top_k=3 policy=schedule",
        "drafter=suffix drafter.max_depth=7 tree=dynamic tree.top_k=3 verifier=typical policy=adaptive",
        "drafter=merged drafter.second.top_k=2 tree=best_first verifier=block policy=acceptance_gate",
        "drafter=draft_model drafter.name=tiny drafter.window=9 verifier=traversal policy=confidence",
        "drafter=layer_skip verifier=greedy",
        "drafter=user drafter.fn=examples/successors.py:propose verifier=rejection",
        "drafter=eagle3 drafter.copy_heads=0 drafter.load_format=dummy drafter.passes=2",
        "drafter=dflash drafter.decay=0.5",
        "drafter=dflash2 drafter.selector_rank=4",
        "drafter=dspark",
        "drafter=mtp drafter.modules=2",
        "drafter=gemma4_assistant drafter.passes=2",
    ],
)
def test_parts_are_described_as_the_configs_that_built_them(overrides, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    config = composed(overrides.split())
    if config["tree"]["_target_"] == "specloop.Chain":
        config["tree"]["depth"] = 4
    assert {role: _part(part) for role, part in build_parts(config).items()} == {
        role: config[role] for role in ("drafter", "tree", "verifier", "policy")
    }


def test_a_loops_outputs_claim_no_speed_and_no_check(engine, tmp_path):
    for prompt in PROMPTS:
        engine.add_request(prompt, **ASKED)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += [delta.output for delta in engine.step() if delta.output]
    result = RunResult.from_outputs(engine, outputs, name="my loop", **ASKED)
    results = saved(result, tmp_path)
    steps = [count for output in outputs for count in output.emitted_per_step]
    assert results.metrics["acceptance_length"] == sum(steps) / len(steps) > 1
    unmeasured = ("speedup", "second", "time_", "identical", "likelihood")
    for figures in (results.metrics, results.by_turn["1"].contents()):
        assert {value for key, value in figures.items() if any(word in key for word in unmeasured)} == {None}
    assert (lossless(results).word, faster(results).word) == ("Not checked", "Not measured")
    assert "baseline" not in (tmp_path / "outputs.jsonl").read_text()
    (line,) = pivot([str(tmp_path)], rows=["method"]).lines
    assert (line.method, line.flag) == ("my loop", "not checked")
    assert len(specloop.load_results(tmp_path, per="step")) == len(steps)
    result.show()


def test_plain_outputs_are_compared(engine, sides, tmp_path):
    outputs, plain = sides
    assert lossless(saved(RunResult.from_outputs(engine, outputs, plain=plain, **ASKED), tmp_path)).word == "Yes"
    other = [replace(plain[0], token_ids=[9, *plain[0].token_ids]), *plain[1:]]
    results = saved(RunResult.from_outputs(engine, outputs, plain=other, **ASKED), tmp_path)
    assert (lossless(results).word, results.standing, results.counts.identical_turns) == ("Not shown", "unproven", 5)


def test_a_list_of_outputs_is_a_conversation(engine, sides):
    outputs, _ = sides
    results = RunResult.from_outputs(engine, [outputs[:2], outputs[2]], **ASKED).results
    assert {turn: row["counts"]["turns"] for turn, row in results["by_turn"].items()} == {"1": 2, "2": 1}


def test_outputs_that_would_mislead_are_refused(engine, sides, tmp_path):
    outputs, plain = sides
    rollout = Rollout(engine.target, PROMPTS, cache_dir=tmp_path, **ASKED)
    for maker, ours, theirs, cause in [
        (engine, outputs, outputs, "separate decoding"),
        (engine, outputs, plain[::-1], "another prompt"),
        (engine, outputs, plain[1:], "5 for 6"),
        (engine, rollout.replay(engine), rollout.outputs, "from a replay"),
        (Engine(engine.target), outputs, None, "no drafter"),
        (engine, ["text"], None, r"outputs\[0\] is a str"),
        (engine, [], None, "empty"),
        (engine, [replace(outputs[0], finish_reason="cancelled")], None, "cancelled"),
    ]:
        with pytest.raises(SpecloopError, match=cause):
            RunResult.from_outputs(maker, ours, plain=theirs, **ASKED)


def looking_back(distance):
    def propose(history, max_tokens):
        return history[-distance:][:max_tokens]

    return propose


def test_only_runs_of_the_same_method_are_pooled(target, tmp_path):
    for folder, (distance, seed) in enumerate([(1, 0), (1, 1), (2, 2)]):
        engine, sampling = Engine(target, drafter=looking_back(distance)), Sampling(temperature=1, seed=seed)
        outputs = engine.generate(PROMPTS[:2], max_new_tokens=3, sampling=sampling)
        RunResult.from_outputs(engine, outputs, sampling=sampling, max_new_tokens=3).save(tmp_path / str(folder))
    assert sorted(runs for _, runs in methods(tmp_path, mean_over=["sampling.seed"])) == [1, 2]


def test_what_cannot_be_read_is_never_taken_as_equal(target):
    class Scaled(NGram):
        def __init__(self, scale):
            super().__init__(max_ngram=2 * scale)

    def digests(engine, **settings):
        return describe(engine, Sampling(), {}, settings)[1]

    engine = Engine(target, drafter=Scaled(1))
    assert digests(engine)["drafter arguments"] != digests(engine)["drafter arguments"]
    assert "drafter arguments" not in digests(engine, **{"drafter.scale": 1})
    assert "target weights" in digests(Engine(specloop.Target(tiny_model())))


def test_a_setting_that_is_no_named_argument_tells_runs_apart(target):
    class Tuned(NGram):
        gain = 1

        def __init__(self, **options):
            super().__init__()
            self.options, self.seen = options, {}

    def digests(engine):
        return describe(engine, Sampling(), {}, {})[1]

    engine = Engine(target, drafter=Tuned(width=1))
    first = digests(engine)
    assert digests(Engine(target, drafter=Tuned(width=2))) != first
    engine.generate(PROMPTS[:1], **ASKED)
    engine.drafter.seen[5] = 6
    assert digests(engine) == first
    engine.drafter.gain = 2
    assert digests(engine) != first


def test_a_run_cannot_claim_settings_that_it_did_not_have(engine, sides):
    outputs, _ = sides
    for false in ({"tree.depth": 9}, {"sampling.temperature": 1}, {"engine.batch_size": 1}):
        with pytest.raises(SpecloopError, match="in this run, not"):
            RunResult.from_outputs(engine, outputs, settings=false, **ASKED)
    RunResult.from_outputs(engine, outputs, settings={"tree.depth": 3, "drafter.gain": 2}, **ASKED)
    with pytest.raises(SpecloopError, match="max_new_tokens is 4, but"):
        RunResult.from_outputs(engine, outputs, sampling=Sampling(), max_new_tokens=4)


def test_a_partial_is_named_after_its_function():
    assert _part(specloop.FunctionDrafter(partial(looking_back(1))))["fn"].endswith("test_from_python.py:propose")


def test_an_untrained_drafter_is_pointed_out(target):
    run = evaluate(Engine(target, drafter=Medusa()), PROMPTS[:1], max_new_tokens=3, quiet=True)
    assert "untrained_drafter" in [finding["code"] for finding in run.results["findings"]]


def test_online_training_is_described(target):
    engine = Engine(target, drafter=Medusa(), learner=specloop.OnlineTraining(adapt_vocabulary=False))
    config, digests = describe(engine, Sampling(), {}, {})
    assert (config["train"]["online"], config["train"]["updates"]["adapt_vocabulary"]) == (True, False)
    assert "train arguments" not in digests


def test_saving_again_loses_nothing(engine, sides, tmp_path):
    outputs, _ = sides
    for count in (1, 2, 3):
        result = RunResult.from_outputs(engine, outputs[:count], **ASKED)
        result.save(tmp_path / "run")
    kept = [json.loads(path.read_text()) for path in tmp_path.glob("run/.earlier/*/results.json")]
    assert sorted(results["counts"]["turns"] for results in kept) == [1, 2]
    with pytest.raises(SpecloopError, match="holds other runs"):
        result.save(tmp_path)
    (tmp_path / "run/rounds.journal").write_text("unfinished")
    with pytest.raises(SpecloopError, match="unfinished evaluation"):
        result.save(tmp_path / "run")
