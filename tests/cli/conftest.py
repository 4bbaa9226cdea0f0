import json
import sys
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest

from specloop.train_eval import main
from tests.reporting.offline import wandb_runs  # noqa: F401

QUICK = ["target=tiny", "logger=none", "data.limit=2", "data.max_new_tokens=8", "eval.report=false"]


class Folder(NamedTuple):
    path: Path

    @property
    def results(self):
        return json.loads((self.path / "results.json").read_text(), parse_constant=pytest.fail)

    @property
    def outputs(self):
        return [json.loads(line) for line in (self.path / "outputs.jsonl").read_text().splitlines()]

    @property
    def untimed(self):
        """Without `trials` too: they hold floats, and a split target leaves out the drafter's side."""
        return [{key: row[key] for key in row if not key.startswith(("time_", "trials"))} for row in self.outputs]

    @property
    def tokens(self):
        return [output["token_ids"] for output in self.outputs]

    def job(self, number):
        return Folder(self.path / str(number))


@pytest.fixture
def run(tmp_path, monkeypatch, own_root_logger):
    """The command line, in this process and in an empty directory. Later overrides replace the quick defaults."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a user's file puts its folder on the path
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # an interrupted command silences it
    numbers = count()

    def command(*overrides, sweep=False, name=None):
        folder = tmp_path / (name or f"run{next(numbers)}")
        given = {override.lstrip("~").partition("=")[0] for override in overrides}
        defaults = [override for override in QUICK if override.partition("=")[0] not in given]
        place = f"hydra.{'sweep' if sweep else 'run'}.dir='{folder}'"
        monkeypatch.setattr(sys, "argv", ["specloop", *["-m"] * sweep, *defaults, *overrides, place])
        main()
        return Folder(folder)

    return command


@pytest.fixture
def refusal(run, capsys):
    """What a command that must fail tells its user."""

    def command(*overrides, **options):
        with pytest.raises(SystemExit) as caught:
            run(*overrides, **options)
        assert caught.value.code
        message = capsys.readouterr().err + str(caught.value.code)
        assert "Traceback" not in message
        return message

    return command
