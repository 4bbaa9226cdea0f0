"""The benchmarks run on the tiny target, without Hydra or W&B. Their timings are not judged."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from experiments.learned import SETS
from specloop import Eagle3, Engine, Target

NAMES = ["matmul", "step_cost", "versus_transformers", "gpu", "rules", "learned", "replay_speed"]


@pytest.fixture
def tables(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(f"experiments.{name}").main()
        printed = capsys.readouterr().out
        assert "threads, torch" in printed
        return [line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("| ")]

    return run


def test_matmul(tables):
    header, _, *rows = tables("matmul", "--models", "tiny", "--rows", 1, 3, "--repeats", 1)
    assert header == ["product", "1", "3"] and rows[0][0] == "`F.linear`"
    assert all(float(time) > 0 for row in rows for time in row[1:])


def test_step_cost(tables):
    rows = tables("step_cost", "--models", "tiny", "--context", 16, "--repeats", 1)[2:]
    assert [row[1] for row in rows if row[0] == "greedy"] == ["1", "2", "4", "8", "16"]
    assert rows[0][3:] == ["1.00", "1.00"]


def test_versus_transformers(tables):
    generate, lookup, plain, ngram = tables("versus_transformers", "--models", "tiny", "--limit", 3)[2:6]
    assert {row[5] for row in (generate, lookup, plain, ngram)} == {"3 of 3"}
    assert generate[4] == plain[4] == "1.00 (1.00 to 1.00)"
    assert float(lookup[4].split()[0]) > 1 and float(ngram[4].split()[0]) > 1


def test_rules(tables, tmp_path):
    options = ["--limit", 4, "--max-new-tokens", 9, "--temperatures", 1, "--figure", tmp_path / "rules.svg"]
    rows = {
        row[1].strip("`"): row[2:] for row in tables("rules", "--target", "tiny", "--drafter", "tiny", *options)[2:]
    }
    assert [row[0] for row in rows.values()] == ["identical", *["lossless"] * 3, *["lossy"] * 2]
    assert rows["match"][-2:] == ["+0.00 (+0.00 to +0.00)", "4 of 4"]
    assert rows["rejection"][1].startswith("4.00")  # the target drafts for itself
    assert float(rows["relaxed"][4].split()[0]) > 0  # and relaxed keeps its greedy guesses
    assert ElementTree.parse(tmp_path / "rules.svg").getroot().tag.endswith("svg")


def test_learned_gives_one_acceptance_length_by_replay_and_live(tables, tmp_path):
    drafter = Eagle3(load_format="dummy")
    Engine(Target.from_pretrained("tiny"), drafter=drafter)
    drafter.save(tmp_path / "head")
    rows = [{"category": name, "turns": [name, "More"]} for names in SETS.values() for name in names]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["--target", "tiny", "--data", tmp_path / "rows.jsonl", "--heads", f"eagle3={tmp_path / 'head'}"]
    options += ["--trees", "64,1,63", "--max-new-tokens", 6, "--cache-dir", tmp_path]
    (replayed,), (_, live) = (tables("learned", measure, *options)[2:] for measure in ("acceptance", "speed"))
    lengths = [float(cell.split()[0]) for cell in (replayed[-1], live[1])]
    assert lengths[0] == pytest.approx(lengths[1], abs=0.03) and lengths[0] > 1.05
    assert live[-1] == "18 of 18"


def test_adaptive(tables):
    rows = tables("adaptive", "--target", "tiny", "--limit", 2, "--max-new-tokens", 6, "--sizes", 3)
    assert [row[0] for row in rows[-2:]] == ["random Eagle3 head", "n-gram"]


def test_endurance(tables):
    rows = tables("endurance", "--target", "tiny", "--requests", 20, "--batch-size", 2, "--max-new-tokens", 3)
    assert [int(row[0]) for row in rows[-10:]] == list(range(2, 22, 2))


@pytest.mark.slow
def test_none_imports_hydra_or_wandb():
    imports = ", ".join(f"experiments.{name}" for name in NAMES)
    code = f"import sys, {imports}; assert not {{'hydra', 'omegaconf', 'wandb'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).resolve().parents[2], check=True)


@pytest.mark.slow
def test_replay_speed(tables, tmp_path):
    drafter = Eagle3(load_format="dummy")
    Engine(Target.from_pretrained("tiny"), drafter=drafter)
    drafter.save(tmp_path / "head")
    rows = tables("replay_speed", "--target", "tiny", "--head", tmp_path / "head", "--limit", 2, "--max-new-tokens", 6)
    assert [(row[1], row[-1]) for row in rows[2:]] == [("4 of 24", "0.00%")] * 2 + [("4 of 12", "0.00%")] * 2
