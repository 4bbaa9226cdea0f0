"""Every combination of groups runs or is refused by name, and sweeps keep their jobs apart."""

import json
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

from specloop.cli.config import CONFIG_DIR
from specloop.reporting import WandbLogger

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
DRAFTERS = {
    "none": [],
    "ngram": [],
    "user": [f"drafter.fn='{EXAMPLES}/successors.py:propose'"],
    "draft_model": ["drafter.name=tiny"],
    **{name: ["drafter.load_format=dummy", "drafter.vocab_size=200"] for name in ("eagle3", "mtp", "dflash")},
}
TREES = ("chain", "static", "dynamic")
VERIFIERS = {
    "match": "identical",
    "greedy": "identical",
    "rejection": "lossless",
    "block": "lossless",
    "traversal": "lossless",
    "typical": "lossy",
    "relaxed": "lossy",
    "user": "unproven",
}


def combinations():
    """By default each verifier meets each tree, and the drafters take turns."""
    for (v, verifier), (t, tree), (d, drafter) in product(*map(enumerate, (VERIFIERS, TREES, DRAFTERS))):
        yield pytest.param(drafter, tree, verifier, marks=[] if (v + t) % len(DRAFTERS) == d else [pytest.mark.slow])


@pytest.mark.parametrize(("drafter", "tree", "verifier"), list(combinations()))
def test_combinations(run, refusal, drafter, tree, verifier):
    overrides = [f"drafter={drafter}", *DRAFTERS[drafter], f"tree={tree}", f"verifier={verifier}"]
    overrides += [f"verifier.fn='{EXAMPLES}/rejection.py:verify'"] * (verifier == "user")
    overrides += ["sampling.temperature=0.3"] * (verifier != "greedy")
    overrides += ["data.categories=maths", "engine.batch_size=2"]
    causes = []
    if tree == "dynamic" and drafter in ("ngram", "user"):
        causes.append("rank nodes by draft probability")
    if verifier == "block" and (tree != "chain" or drafter == "user"):  # the example drafter branches under any shape
        causes.append("verifier=traversal")
    if causes:
        message = refusal(*overrides)
        assert any(cause in message for cause in causes), message
        return
    results = run(*overrides).results
    assert results["fidelity"] == VERIFIERS[verifier]
    assert results["metrics"]["identical_fraction"] == (1 if VERIFIERS[verifier] == "identical" else None)
    assert (results["counts"]["proposed"] > 0) == (drafter != "none")
    if drafter == "draft_model" and tree != "dynamic" and VERIFIERS[verifier] != "lossy":
        assert results["metrics"]["acceptance_length"] == 3.5  # the target drafts for itself: 7 tokens in 2 steps


def test_every_choice_of_every_group_composes():
    choices = sorted(path.relative_to(CONFIG_DIR) for path in Path(CONFIG_DIR).glob("*/*.yaml"))
    with initialize_config_dir(CONFIG_DIR, version_base="1.3"):
        for choice in choices:
            group = str(choice.parent)
            if choice.stem == "ray" and not find_spec("ray"):  # `make test-all` installs it
                continue
            added = "+" * (group == "launcher")  # it has no default
            config = compose("config", [f"{added}{group}={choice.stem}"], return_hydra_config=True)
            assert config.hydra.runtime.choices[group] == choice.stem
    assert len(choices) > 20


@pytest.mark.slow
def test_jobs_of_a_sweep_equal_the_same_runs_apart(run, tmp_path):
    (tmp_path / "stateful.py").write_text(
        "from itertools import count\n"
        "calls = count()\n"
        "def propose(history, max_tokens):\n"
        "    return history[-1:] * (next(calls) % 7 % (max_tokens + 1))\n"
    )
    shared = ["drafter=user", "drafter.fn=stateful.py:propose", "sampling.temperature=0.5"]
    sweep = run(*shared, "sampling.seed=1,2", sweep=True)
    assert sweep.job(0).tokens != sweep.job(1).tokens
    for number, seed in ((1, 2), (0, 1)):
        assert sweep.job(number).untimed == run(*shared, f"sampling.seed={seed}").untimed


def test_a_refused_job_does_not_end_a_sweep(refusal, tmp_path):
    assert "verifier=block" in refusal("tree=static", "verifier=block,match", sweep=True)
    assert [(tmp_path / "run0" / job / "results.json").exists() for job in "01"] == [False, True]


@pytest.mark.slow
def test_a_refused_job_does_not_keep_an_earlier_sweeps_results(run, refusal, tmp_path):
    earlier = run("tree.depth=1,2", sweep=True, name="again").job(1).results
    refusal("tree.depth=1,0", sweep=True, name="again")
    assert [(tmp_path / "again" / job / "results.json").exists() for job in "01"] == [True, False]
    assert json.loads((tmp_path / "again" / "1" / "results.previous.json").read_text()) == earlier


def test_a_part_of_a_part_can_be_in_a_file(run, tmp_path):
    (tmp_path / "mine.py").write_text("import specloop\n\n\nclass Mine(specloop.NGram):\n    pass\n")
    merged = ["drafter=user", "drafter._target_=specloop.Merged", "tree=static"]
    parts = ["+drafter.first._target_=specloop.NGram", f"+drafter.second._target_='{tmp_path}/mine.py:Mine'"]
    assert run(*merged, *parts).results["metrics"]["identical_fraction"] == 1


def test_settings_without_effect_are_noted(run):
    notes = " ".join(run("drafter=none", "tree.depth=7", "sampling.top_p=0.5").results["notes"])
    assert "the tree has no effect" in notes and "top_p and min_p have no effect" in notes


def test_each_job_of_a_sweep_is_one_wandb_run_in_one_group(run, wandb_runs):
    sweep = run("logger=wandb", "logger.upload=[text]", "tree.depth=1,2", sweep=True)
    (first,), (second,) = (wandb_runs(sweep.job(number).path) for number in (0, 1))
    assert first.id != second.id and first.group == second.group == sweep.path.name
    for number, logged in enumerate((first, second)):
        job = sweep.job(number)
        assert logged.config["tree"]["depth"] == number + 1 and f"tree.depth={number + 1}" in logged.name
        assert logged.history[-1]["speedup"] == job.results["metrics"]["speedup"]
        assert [row["text"] for row in logged.table] == [output["text"] for output in job.outputs]
        assert all(row["prompt"].startswith("<|start|>user") for row in logged.table)


@pytest.mark.slow
def test_a_long_sweeps_names_keep_the_swept_keys(run, monkeypatch):
    names = []
    monkeypatch.setattr(WandbLogger, "log", lambda *_, name, **__: names.append(name))
    long = ["logger=wandb", "data.limit=1", "eval.mode=replay", f"logger.entity={'x' * 120}"]
    run(*long, "tree.depth=1,2", sweep=True)
    Path("search").mkdir()
    Path("search/ngram.yaml").write_text("# @package _global_\nhydra: {sweeper: {params: {drafter.max_ngram: '1,2'}}}")
    run(*long, f"hydra.searchpath=[file://{Path.cwd()}]", "+search=ngram", sweep=True)
    run(*long, f"logger.project={'p' * 60}1{'p' * 60},{'p' * 60}2{'p' * 60}", sweep=True)
    assert [name.split()[0] for name in names] == [
        *("tree.depth=1", "tree.depth=2", "drafter.max_ngram=1", "drafter.max_ngram=2", "#0", "#1")
    ]
    assert max(map(len, names)) == 120


def test_a_project_that_wandb_would_reject_is_refused_before_the_work(refusal, monkeypatch):
    monkeypatch.setattr("specloop.train_eval.assemble_on", lambda *_: pytest.fail("the model was loaded"))
    assert "a team goes in logger.entity" in refusal("logger=wandb", "logger.project=team/proj")
