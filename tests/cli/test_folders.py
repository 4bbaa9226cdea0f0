"""Relative paths, places that cannot be written, and folders that hold earlier results."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from specloop import Engine, Target
from specloop.cli import command
from specloop.cli.config import _anchored

CHDIR = "hydra.job.chdir=true"


def test_relative_paths_start_where_the_command_was_typed(run):
    target = Target.from_pretrained("tiny")
    for part in (target.model, target.tokenizer):
        part.save_pretrained("model")
    Path("prompts.txt").write_text("".join(f"Question {number}\n" for number in range(6)))
    Path("schema.json").write_text('{"const": 7}')
    Path("mine.py").write_text("def guess(history, most):\n    open('mine.log', 'w').close()\n    return []\n")
    paths = [CHDIR, "target.name=model", "data.path=prompts.txt", "cache_dir=cache", "data.limit=1"]

    guided = run(*paths, "drafter=user", "drafter.fn=mine.py:guess", "sampling.json_schema=schema.json")
    assert guided.outputs[0]["text"].strip() == "7" and (guided.path / "mine.log").exists()
    training = ["train.data.path=prompts.txt", "train.data.max_new_tokens=6", "train.epochs=1"]
    trained = run(*paths, "drafter=eagle3", *training, name="trained")
    assert Path("cache/rollouts").is_dir() and not (trained.path / "cache").exists()
    assert run(*paths, "drafter=eagle3", "drafter.checkpoint=trained/drafter").untimed == trained.untimed


def test_only_paths_are_moved(tmp_path, monkeypatch):
    for name in ("latest", "code", "g.lark", "a.py", "draft", "run", "2024"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "run")
    text = {
        "drafter": {"pick": "latest", "name": "owner/model", "checkpoint": "~/head", "fn": "package.module:f"},
        "data": {"categories": ["code"], "path": "hf://a/b", "template_kwargs": {"name": "code"}, "system": "a.py:f"},
        "sampling": {"grammar": 'start: "a"' * 99, "stop": ["a.py:f"], "json_schema": {"path": "code"}},
        "logger": {"name": "latest"},
        "train": {"data": {"path": "../code"}},  # it is there only from the run's folder
    }
    assert _anchored("", text, tmp_path) == text
    paths = {"grammar": "g.lark", "first": {"_target_": "a.py:C", "name": "draft"}, "metrics": ["m", "a.py:f"]}
    assert _anchored("", paths | {"path": "absent.txt", "cache_dir": 2024}, tmp_path) == {
        "grammar": f"{tmp_path}/g.lark",
        "first": {"_target_": f"{tmp_path}/a.py:C", "name": f"{tmp_path}/draft"},
        "metrics": ["m", f"{tmp_path}/a.py:f"],
        "path": f"{tmp_path}/absent.txt",
        "cache_dir": f"{tmp_path}/2024",
    }


@pytest.mark.parametrize("sweep", [False, True])
@pytest.mark.parametrize("name", ["file", "file/run", "dangling"])
def test_a_run_folder_that_cannot_be_made(refusal, name, sweep):
    Path("file").touch()
    Path("dangling").symlink_to("nowhere/run")
    assert f"cannot write in {Path(name).absolute()}" in refusal(name=name, sweep=sweep)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="root can write anywhere")
@pytest.mark.parametrize("locked", ["job", "job/.hydra", "job/specloop.log"])
def test_a_read_only_run_folder(refusal, locked):
    Path("job/.hydra").mkdir(parents=True)
    Path("job/specloop.log").touch()
    Path(locked).chmod(0o555)
    assert "hydra.run.dir" in refusal(name="job")


def test_a_folder_that_refuses_even_root(refusal, monkeypatch):
    def read_only(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(command, "TemporaryFile", read_only)
    assert "Read-only file system; set hydra.run.dir" in refusal()


@pytest.mark.parametrize(
    ("blocked", "overrides"),
    [("job/outputs.partial.jsonl", []), ("job/rounds.journal", []), ("cache", ["cache_dir=cache", "eval.mode=replay"])],
)
def test_other_places_that_cannot_be_written(refusal, blocked, overrides):
    Path(blocked).mkdir(parents=True) if "." in blocked else Path(blocked).touch()
    assert blocked in refusal(*overrides, name="job")


def test_memory_that_cannot_be_had(refusal, monkeypatch):
    target = Target.from_pretrained("tiny")
    target.model.config.max_position_embeddings = 10**12
    for part in (target.model, target.tokenizer):
        part.save_pretrained("model")
    assert "GB free; lower" in refusal("target.name=model", "data.max_new_tokens=100000000000")
    monkeypatch.setattr(Engine, "step", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in refusal()


def test_a_refused_rerun_says_whose_results_the_folder_holds(run, refusal):
    folder = run(name="job")
    before, whose = folder.results, f"{folder.path}/results.json is from an earlier command"
    for mistake in ("tree.dept=3", "tree.depth=0", "data.path=absent.txt", "tree.depth=("):
        assert whose in refusal(mistake, name="job") and folder.results == before
    shutil.copytree("job", "sweep/0")
    assert "0/results.json is from an earlier" in refusal("tree.dept=1,2", name="sweep", sweep=True)

    Path("mine.py").write_text("def guess(history, most): 1 / 0")
    message = refusal("drafter=user", "drafter.fn=mine.py:guess", name="job")
    assert whose.replace("results.json", "results.previous.json") in message
    assert json.loads(Path("job/results.previous.json").read_text()) == before
    assert "earlier command" not in refusal("tree.depth=0")
