"""Replay and sweeps on the command line, and engines from the same configs."""

import json

import pytest
from omegaconf import OmegaConf

import specloop
from specloop import Engine, SpecloopError, Target
from specloop.cli import engine as cli_engine

RANDOM = "import random\ndef guess(history, max_tokens):\n    return history[-1:] * random.randrange(max_tokens + 1)\n"


def steps(folder):
    return [(row["token_ids"], row["emitted_per_step"], row["proposed_per_step"]) for row in folder.outputs]


@pytest.fixture
def calls(monkeypatch):
    """The name of each target loaded, and for each decode whether it had a drafter."""
    seen, load, decode = [], Target.__init__, Engine.run
    monkeypatch.setattr(cli_engine, "_kept", [])
    monkeypatch.setattr(Target, "__init__", lambda *args, **options: seen.append("load") or load(*args, **options))
    monkeypatch.setattr(
        Engine,
        "run",
        lambda self, *args: (
            seen.extend([] if self.scorer is not self.target else ["draft" if self.drafter else "plain"])
            or decode(self, *args)
        ),
    )
    return seen


def test_a_replayed_sweep_loads_and_rolls_out_once_and_equals_a_live_run(run, calls):
    options = ["data.limit=1", "target.dtype=float64", "drafter.pick=earliest", "drafter.max_ngram=1"]
    sweep = run("eval.mode=replay", "tree.depth=1,3", *options, sweep=True)
    assert calls == ["load", "plain"]
    replayed, live = sweep.job(1), run("tree.depth=3", *options)
    assert steps(replayed) == steps(live) != steps(sweep.job(0))
    results = replayed.results
    assert (results["mode"], results["metrics"]["speedup"], results["seconds"]) == ("replay", None, {})
    assert results["prompts_fingerprint"] == live.results["prompts_fingerprint"]


@pytest.mark.slow
def test_a_parts_first_weights_do_not_depend_on_the_job_before(run, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import random, numpy, specloop, torch\ndef make():\n"
        "    print('drew', torch.rand(()), random.random(), numpy.random.rand())\n    return specloop.NGram()\n"
    )
    run("drafter=user", "drafter._target_=mine.py:make", "eval.mode=replay", "sampling.seed=1,2", sweep=True)
    first, second = (line for line in capsys.readouterr().out.splitlines() if line.startswith("drew"))
    assert first == second


def test_a_cached_baseline_gives_tokens_and_no_time(run, calls):
    sweep = run("eval.baseline=cached", "tree.depth=1,3", "data.limit=1", sweep=True)
    assert calls.count("plain") == 1
    metrics = sweep.job(1).results["metrics"]
    assert metrics["identical_fraction"] == 1 and metrics["tokens_per_second"] > 0
    assert metrics["speedup"] is metrics["baseline_tokens_per_second"] is None


def test_a_job_in_a_sweep_equals_the_job_alone_and_failures_end_only_their_own(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "good.py").write_text(RANDOM)
    (tmp_path / "quits.py").write_text("def guess(history, max_tokens):\n    raise SystemExit(3)\n")
    functions = "good.py:guess,quits.py:guess,absent.py:guess,good.py:guess"
    with pytest.raises(SystemExit):
        run("drafter=user", f"drafter.fn={functions}", "data.limit=1", sweep=True)
    assert "SystemExit(3)" in capsys.readouterr().err
    monkeypatch.setattr(cli_engine, "_kept", [])
    alone = run("drafter=user", "drafter.fn=good.py:guess", "data.limit=1")
    sweep = alone._replace(path=tmp_path / "run0")
    assert steps(sweep.job(0)) == steps(sweep.job(3)) == steps(alone)


def test_optuna_finds_the_best_objective(run):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    options = ["hydra.sweeper.n_trials=3", "eval.objective=acceptance_rate", "data.max_new_tokens=16"]
    sweep = run("experiment=tune_ngram", *options, sweep=True)
    rates = [sweep.job(number).results["metrics"]["acceptance_rate"] for number in range(3)]
    assert OmegaConf.load(sweep.path / "optimization_results.yaml").best_value == max(filter(None, rates))


def test_what_a_replay_cannot_give_is_refused_before_the_rollout(refusal, calls):
    assert "times nothing" in refusal("eval.mode=replay", "eval.objective=speedup")
    assert "verifier=match" in refusal("eval.mode=replay", "verifier=rejection")
    assert "plain" not in calls


def test_build_engine(tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree" / "mine.yaml").write_text(json.dumps({"_target_": "specloop.Chain", "depth": 7}))
    first = specloop.build_engine("target=tiny", "drafter.max_ngram=5", "engine.batch_size=3")
    second = specloop.build_engine("target=tiny", "tree=mine", config_dir=tmp_path)
    assert (first.drafter.max_ngram, first.config.batch_size, second.drafter.max_ngram, second.tree.depth) == (
        5,
        3,
        3,
        7,
    )
    assert first.target is second.target
    next(first.target.model.parameters()).detach().zero_()
    assert specloop.build_engine("target=tiny").target is not first.target
    with pytest.raises(SpecloopError, match="dept"):
        specloop.build_engine("target=tiny", "tree.dept=3")
