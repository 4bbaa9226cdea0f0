"""A notebook's interrupted training resumes though its loss changes a global, and is refused after an edit."""

import pytest
import torch

import specloop
from specloop import Chain, Eagle3, Engine, SpecloopError, Training, TrainingData
from specloop.core.ranks import ALONE
from specloop.training.code_keys import CodeKeys
from specloop.training.state import STATE_FILE
from tests.models import random_prompts, tiny_target

CELL = """
import collections, itertools, torch
SCALE, calls, seen, total = 2, 0, [], torch.zeros(())
stats, ticks, recent, cache = {"scale": 2, "calls": 0}, itertools.count(), collections.deque(maxlen=3), {}
class Tally:
    calls = 0
def bump():
    global calls
    calls += 1
def loss(draft, target, own=[0]):
    STATEMENT
    return SCALE * stats["scale"] * (draft.softmax(-1) - target.softmax(-1)).abs().sum(-1)
"""
STATEMENTS = [
    "bump(); calls",
    "stats['calls'] += 1",
    "seen.append(draft.detach().sum())",
    "total.add_(1)",
    "next(ticks)",
    "recent.append(len(recent))",
    "cache[len(cache)] = 1",
    "Tally.calls += 1",
    "own[0] += 1",
]


def notebook(statement):
    exec(CELL.replace("STATEMENT", statement), cells := {"__name__": "__main__"})
    return cells


@pytest.mark.parametrize("statement", STATEMENTS)
def test_what_training_changes_is_state_and_what_the_user_changes_is_not(tmp_path, statement):
    def keys(cells):
        return CodeKeys(Eagle3(), Training(loss=cells["loss"]), tmp_path, ALONE)

    def step(cells):
        cells["loss"](torch.ones(1, 2), torch.ones(1, 2))

    cells = notebook(statement)
    step(cells)
    first = keys(cells)
    step(cells)
    first.on_entry({"step": 1})
    (tmp_path / STATE_FILE).touch()
    step(cells)
    assert keys(cells).keys == keys(notebook(statement)).keys == first.keys
    for edit in ("SCALE = 3", "stats['scale'] = 3", CELL.replace("STATEMENT", statement).replace("abs", "square")):
        exec(edit, edited := notebook(statement))
        assert keys(edited).keys != first.keys


def test_it_resumes_to_the_uninterrupted_result(tmp_path, capsys):
    def train(cells, name):
        engine = Engine(tiny_target(vocab_size=6, dtype=torch.float32), drafter=Eagle3(), tree=Chain(depth=2))
        data = TrainingData(prompts=random_prompts([4, 7] * 5, vocab=6), max_new_tokens=6)
        training = Training(epochs=3, loss=cells["loss"])
        return specloop.train_drafter(engine, folder=tmp_path / name, data=data, training=training, cache_dir=tmp_path)

    statement = "stats['calls'] += 1\n    if stats['calls'] == 8: raise KeyboardInterrupt"
    cells = notebook(statement)
    with pytest.raises(KeyboardInterrupt):
        train(cells, "run")
    resumed = train(cells, "run")
    assert "resuming at step" in capsys.readouterr().err
    assert resumed["history"] == train(cells, "whole")["history"]
    cells["stats"]["scale"] = 3
    with pytest.raises(SpecloopError, match=r"other settings \(train.loss\)"):
        train(cells, "run")
