"""A folder that is used again loses no result, and a search finds the best job."""

import json
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from specloop import SpecloopError
from specloop.cli.direction import maximise
from specloop.cli.folders import held, keep_earlier_results
from specloop.compare.runs import find_runs

REPLAY = ["eval.mode=replay", "data.limit=1"]


def depths(folder):
    runs, left_out = find_runs([folder])
    assert left_out == []
    return [json.loads((run.folder / "results.json").read_text())["config"]["tree"]["depth"] for run in runs]


@pytest.mark.sample(1)
@pytest.mark.parametrize("naming", [[], ["hydra.sweep.subdir=depth/${tree.depth}"]])
def test_a_second_sweep_neither_overwrites_the_first_nor_mixes_with_it(run, naming, capsys):
    run("tree.depth=2,4,8", *REPLAY, *naming, sweep=True, name="depth")
    run("tree.depth=7", *REPLAY, name="depth/alone")
    run("tree.depth=1,3", *REPLAY, *naming, sweep=True, name="depth")
    (earlier,) = Path("depth/.earlier").iterdir()
    assert sorted(depths("depth")) == [1, 3, 7] and depths(earlier) == [2, 4, 8]
    assert str(earlier) in capsys.readouterr().err


@pytest.mark.slow
def test_every_run_in_one_folder_is_kept_once(run, refusal):
    for depth in (1, 2, 3):
        run(f"tree.depth={depth}", *REPLAY, name="job")
        refusal("tree.depth=0", name="job")
    assert depths("job/.earlier") == [1, 2, 3]
    configs = sorted(Path("job/.earlier").glob("*/.hydra/config.yaml"))
    assert [OmegaConf.load(config).tree.depth for config in configs] == [1, 2, 3]


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_with_more_jobs(run):
    Path("prompts.txt").write_text("ab\n" + "long " * 6)
    Path("mine.py").write_text(
        "import os\ndef guess(history, most):\n"
        "    if len(history) > 20 and os.path.exists('stop'): raise KeyboardInterrupt\n    return []\n"
    )
    job = ["drafter=user", "drafter.fn=mine.py:guess", "data.path=prompts.txt", "data.chat=false"]
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        run(*job, "tree.depth=1,2", sweep=True, name="sweep")
    Path("stop").unlink()
    sweep = run(*job, "tree.depth=1,2,3", sweep=True, name="sweep")
    assert any(note.startswith("The first 1 round") for note in sweep.job(0).results["notes"])


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("audit", ["audit.json"]),
        ("planning", ["plan.json", "costs.json", "conf/tree/best_4.yaml"]),
        ("config", ["results.json", "results.previous.json", "report.html"]),
    ],
)
def test_each_commands_results_are_kept(tmp_path, command, names):
    for name in names:
        (tmp_path / "0" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "0" / name).write_text(name)
    copy = keep_earlier_results(tmp_path, command, sweep=True)
    assert [(copy / "0" / name).read_text() for name in names] == names and not (tmp_path / "0" / names[0]).exists()


def test_two_commands_cannot_share_a_folder_at_once(refusal, tmp_path):
    with held(tmp_path / "job", "config"):
        assert "another command is writing" in refusal(name="job")
    assert list((tmp_path / "job").iterdir()) == []


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("options", "best"),
    [([], max), (["eval.objective=acceptance_rate"], max), (["hydra.sweeper.direction=minimize"], min)],
)
def test_optuna_maximises_unless_it_is_told_not_to(run, options, best):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1", "tree.depth=1,6"]
    sweep = run(*search, "eval.mode=replay", "data.max_new_tokens=32", *options, sweep=True)
    objective = "acceptance_rate" if "eval.objective=acceptance_rate" in options else "acceptance_length"
    values = {sweep.job(number).results["metrics"][objective] for number in (0, 1)}
    assert len(values) == 2 and OmegaConf.load(sweep.path / "optimization_results.yaml").best_value == best(values)


@pytest.mark.parametrize(("key", "value"), [("optim.maximize", False), ("ax_config.experiment.minimize", True)])
def test_another_sweeper_may_not_minimise_unasked(key, value):
    hydra = OmegaConf.from_dotlist([f"sweeper.{key}={value}", "overrides.hydra=[]"])
    with pytest.raises(SpecloopError, match=f"{key}={str(not value).lower()}"):
        maximise(hydra)
    hydra.overrides.hydra = [f"hydra.sweeper.{key}={value}"]
    maximise(hydra)
    assert OmegaConf.select(hydra.sweeper, key) is value


TABLE = """
import specloop
from {package}_table import table
def propose(history, most):
    table.update(zip(history, history[1:]))
    return [table[history[-1]]] if history[-1] in table else []
def make():
    table["made"] = table.get("made", 0) + 1
    assert table["made"] == 1
    return specloop.NGram()
"""


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("part", "place", "imported"),
    [
        ("fn=mine.part:propose", "elsewhere", False),
        ("fn=mine.part:propose", "elsewhere", True),
        ("fn=elsewhere/mine/part.py:propose", "elsewhere", True),
        ("fn=mine.part:propose", "site-packages", True),
        ("_target_=mine.part.make", "site-packages", False),
    ],
)
def test_jobs_are_equal_however_the_function_is_named(run, tmp_path, monkeypatch, part, place, imported):
    (package := tmp_path / place / "mine").mkdir(parents=True)
    helper = "mine/own" if place == "site-packages" else "mine"
    (package / "__init__.py").touch()
    (package / "part.py").write_text(TABLE.format(package=helper.replace("/", ".")))
    (package.parent / f"{helper}_table.py").write_text("table = {}")
    monkeypatch.syspath_prepend(package.parent)
    try:
        own = __import__("mine.part").part if imported else None
        sweep = run(
            "drafter=user", f"drafter.{part}", "sampling.seed=0,1", *REPLAY, "data.max_new_tokens=24", sweep=True
        )
        assert sys.modules.get("mine.part") is own and not (own and own.table)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "mine_table")]:
            del sys.modules[name]
    first, second = (sweep.job(number).outputs[0] for number in (0, 1))
    assert all(first[key] == second[key] for key in ("emitted_per_step", "proposed_per_step"))


def test_a_sweep_refuses_a_function_of_the_main_module(refusal):
    assert "file.py:name" in refusal("drafter=user", "drafter.fn=__main__:propose", "tree.depth=1,2", sweep=True)


@pytest.mark.parametrize(("launcher", "plugin"), [("joblib", "joblib"), ("submitit_local", "submitit")])
def test_timed_jobs_may_not_share_cores(refusal, launcher, plugin):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher")
    assert f"use +launcher={launcher}" in refusal(f"hydra/launcher={launcher}", "tree.depth=1,2", sweep=True)


def test_another_commands_sweep_keeps_a_finished_search(tmp_path):
    names = ["0/results.json", "0/.hydra/config.yaml", "optimization_results.yaml"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    copy = keep_earlier_results(tmp_path, "audit", sweep=True)
    assert [(copy / name).read_text() for name in names] == names
