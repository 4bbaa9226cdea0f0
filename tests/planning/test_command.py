"""python -m specloop.planning, on the tiny target."""

import json
import sys
from itertools import count

import pytest

import specloop
from specloop.planning import planner
from specloop.planning.__main__ import main

QUICK = {
    "target": "tiny",
    "data.limit": 2,
    "data.max_new_tokens": 12,
    "planning.depth": 2,
    "planning.nodes": "[4]",
    "planning.batch_sizes": "[1]",
    "planning.repeats": 1,
}


@pytest.fixture
def run(tmp_path, monkeypatch, own_root_logger):
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    numbers = count()

    def command(*overrides):
        folder = tmp_path / f"run{next(numbers)}"
        keys = QUICK | dict(override.split("=", 1) for override in overrides)
        keys |= {"hydra.run.dir": f"'{folder}'", "cache_dir": f"'{tmp_path / 'cache'}'"}
        monkeypatch.setattr(sys, "argv", ["planning", *(f"{key}={value}" for key, value in keys.items())])
        main()
        return folder

    return command


def test_a_plan_is_labelled_and_its_tree_is_a_config(run, capsys):
    folder = run("tree.depth=3", "engine.batch_size=2")
    printed = capsys.readouterr().out
    assert "Predicted speed-up" in printed and max(map(len, printed.splitlines())) <= 80
    assert " predicted to " in printed.splitlines()[-1]
    plan = json.loads((folder / "plan.json").read_text(), parse_constant=pytest.fail)
    found = {(row["tree"], row["batch_size"]) for row in plan["predictions"]}
    assert {(f"Chain(depth={depth})", size) for depth in (1, 2, 3) for size in (1, 2)} <= found
    assert all(key.startswith("predicted") for key in plan["predictions"][0] if "speed" in key or "second" in key)

    engine = specloop.build_engine("target=tiny", "tree=best_4", config_dir=folder / "conf")
    assert list(map(list, engine.tree.paths[1:])) == plan["static_trees"]["4"]


@pytest.mark.slow
def test_costs_are_measured_again_only_when_they_must_be(run, monkeypatch):
    measured, measure = [], planner.measure_costs
    monkeypatch.setattr(planner, "measure_costs", lambda *a, **k: measured.append(1) or measure(*a, **k))

    def measures(*overrides):
        measured.clear()
        run(*overrides)
        return bool(measured)

    assert measures()
    assert not measures("tree.depth=3", "data.limit=1")
    assert measures("planning.remeasure=true")
    assert measures("drafter.max_ngram=2")
    assert measures("tree.depth=9")
    assert measures("planning.batch_sizes=[4]")
    assert measures("planning.batch_sizes=[2]")
    assert measures("planning.repeats=2")


def test_a_head_is_planned_as_deep_as_it_drafts(run):
    folder = run("drafter=dflash", "drafter.load_format=dummy", "drafter.block_size=3", "planning.depth=6",
                 "tree=dynamic", "tree.depth=2")  # fmt: skip
    plan = json.loads((folder / "plan.json").read_text())
    assert len(plan["acceptance_by_rank"]) == 2
    assert any(row["tree"].startswith("DynamicTree") for row in plan["predictions"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("drafter=none", "nothing to plan"),
        ("drafter=eagle3", "set drafter.checkpoint"),
        ("verifier=rejection", "replay needs verifier=match"),
        ("planning.nodes=[1]", "planning.nodes must be"),
        ("planning.width=200", "at most 256"),
        ("planning.batch_sizes=[]", "planning.batch_sizes must be"),
        ("+planning.dept=3", "Did you mean 'depth'"),
        ("data.max_new_tokens=1", "raise max_new_tokens"),
    ],
)
@pytest.mark.sample(3)
def test_refusals(run, override, message):
    with pytest.raises(SystemExit, match=message):
        run(override)


def test_a_drafter_that_learns_the_answers_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(
        "seen = {}\n"
        "def remembering(history, max_tokens):\n"
        "    seen.update({tuple(history[:n]): history[n : n + 1] for n in range(len(history))})\n"
        "    return seen.get(tuple(history), [])\n"
        "def forgetting(history, max_tokens):\n"
        "    return history[-1:]\n"
    )
    assert (run("drafter=user", f"drafter.fn={tmp_path}/mine.py:forgetting") / "plan.json").exists()
    with pytest.raises(SystemExit, match="it remembers answers"):
        run("drafter=user", f"drafter.fn={tmp_path}/mine.py:remembering")
