"""Files of format 1, which every later release must open. They are never written again.

They come from `target=tiny drafter=ngram tree.depth=2 data.max_new_tokens=8` on the two prompts below.
"""

import shutil
from pathlib import Path

import pytest

import specloop
from specloop.evaluation import Rollout
from specloop.evaluation.metrics import summarise
from specloop.evaluation.rounds import Journal
from specloop.planning import CostModel
from specloop.rollouts.store import Store
from tests.models import forbid_decoding

SAMPLES = Path(__file__).parent / "fixtures/format_1"
PROMPTS = ["one two one two one", "ab ab ab ab"]
TOKENS = [[135] * 8, [216, 201, 86, 201, 86, 201, 86, 201]]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "run")


def test_results_and_outputs(folder):
    assert specloop.load_results(folder)["acceptance_length"].tolist() == [14 / 9]
    turns = specloop.load_results(folder, per="turn")
    assert (turns["prompt"].tolist(), turns["steps"].tolist()) == (PROMPTS, [4, 5])
    specloop.Report(folder).save()
    assert PROMPTS[0] in (folder / "report.html").read_text()


def test_a_journal(folder):
    rounds = Journal(folder / "rounds.journal", "946ac653b4991c95813e5270").finished
    assert [turn.output.token_ids for each in rounds for turn in each.turns] == TOKENS
    stored = specloop.load_results(folder).iloc[0]
    assert summarise(rounds)["metrics"]["speedup"] == pytest.approx(stored["speedup"])


def test_a_rollout(folder, monkeypatch):
    # A cache file's name follows the library versions, through the target's config.
    monkeypatch.setattr(Store, "answers", lambda *_: folder / "answers.safetensors")
    forbid_decoding(monkeypatch)
    rollout = Rollout(specloop.Target.from_pretrained("tiny"), PROMPTS, max_new_tokens=8, cache_dir=folder)
    assert [output.token_ids for output in rollout.outputs] == TOKENS


def test_costs():
    costs = CostModel.load(SAMPLES / "costs.json")
    assert costs.plain_seconds([1], [96], empty=[0]) == pytest.approx([(0.000895901 + 0.0013658575) / 2])


def test_a_planned_tree(folder):
    (folder / "tree").mkdir()
    shutil.move(folder / "best_4.yaml", folder / "tree")
    shape = specloop.build_engine("target=tiny", "tree=best_4", config_dir=folder).tree
    assert (shape.nodes, shape.depth) == (3, 2)
