"""What a job gives W&B. An offline run holds all that an online one would send."""

import subprocess
from pathlib import Path

import pytest

from specloop.reporting.privacy import WITHHELD, shareable
from specloop.target import tiny

SECRET = "Xyzzy"


def holders(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.sample(1)
@pytest.mark.parametrize("upload", ["[]", "[text]"])
def test_no_text_is_logged_unasked_and_none_is_staged_outside_the_run(run, wandb_runs, monkeypatch, tmp_path, upload):
    Path("prompts.jsonl").write_text(f'{{"id": "{SECRET}", "prompt": "{SECRET} {SECRET}"}}\n')
    Path("mine.py").write_text(
        f"import specloop\ndef make(hint):\n    print(hint)\n    return specloop.NGram() # {SECRET}"
    )
    for git in (["init", "-q"], ["remote", "add", "origin", f"{tmp_path}/{SECRET}"], ["add", "mine.py"]):
        subprocess.run(["git", *git], check=True)
    for name, value in dict(SAVE_CODE="true", CONSOLE="wrap", CODE_DIR=str(tmp_path)).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(tiny, "_CHAT_TEMPLATE", "{{ name }}" + tiny._CHAT_TEMPLATE)  # an unread variable is refused
    monkeypatch.setattr("specloop.cli.engine._kept", [])  # a target that is kept has its own template
    text = [f"data.system={SECRET}", f"sampling.stop=[{SECRET}]", f"+data.template_kwargs.name={SECRET}"]
    drafter = ["drafter=user", "drafter._target_=mine.py:make", f"+drafter.hint={SECRET}"]
    logger = ["logger=wandb", f"logger.upload={upload}", "eval.report=true"]
    folder = run(*text, *drafter, *logger, "data.path=prompts.jsonl", "data.limit=1", "eval.mode=replay")
    (logged,) = wandb_runs(folder.path)
    assert logged.history[-1]["acceptance_length"] == folder.results["metrics"]["acceptance_length"]
    assert logged.config["data"]["path"] == "prompts.jsonl" and SECRET not in logged.name
    assert bool(holders(folder.path / "wandb")) == (upload == "[text]")
    assert not (tmp_path / "wandb_data_dir").exists() and holders(tmp_path / "wandb_cache_dir") == []
    if upload == "[text]":
        assert SECRET in logged.table[0]["prompt"] and logged.config["data"]["system"] == SECRET


@pytest.mark.parametrize(
    ("key", "value", "shared"),
    [
        ("sampling.json_schema", {"const": 7}, WITHHELD),
        ("sampling.regex", 1234, WITHHELD),
        ("verifier.span", [5, 6], WITHHELD),
        ("drafter.table", {"a word": 1}, WITHHELD),
        ("drafter.phrases", [["a", "b"]], WITHHELD),
        ("data.path", "https://me:password@host/prompts.jsonl", WITHHELD),
        ("train.data", {"system": "Be brief", "limit": 3}, {"system": WITHHELD, "limit": 3}),
        ("data.template_kwargs", {"enable_thinking": False, "pin": 1}, {"enable_thinking": False, "pin": WITHHELD}),
        ("drafter.first", {"_target_": "a.B", "hint": "x"}, {"_target_": "a.B", "hint": WITHHELD}),
        ("tree.choices", [[0], [0, 1]], [[0], [0, 1]]),
        ("target.name", "owner/model", "owner/model"),
    ],
)
def test_what_counts_as_text(key, value, shared):
    assert shareable(key, value) == shared
