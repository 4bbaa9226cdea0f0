"""An interrupted evaluation loses no finished round."""

import errno
import json
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch

from specloop.evaluation import rounds
from specloop.reporting import WandbLogger
from tests.cli.conftest import QUICK

# It remembers across requests, and stops at the third prompt for as long as a file says so.
DRAFTER = """
import os, pathlib
following = {}
def guess(history, max_tokens):
    if len(history) > 20 and os.path.exists("stop"):
        exec(pathlib.Path("stop").read_text())
    following.update(zip(history, history[1:]))
    return [following.get(history[-1], 0)]
"""
JOB = ["drafter=user", "drafter.fn=mine.py:guess", "data.path=prompts.txt", "data.chat=false", "data.limit=4"]


@pytest.fixture
def stop(tmp_path):
    (tmp_path / "mine.py").write_text(DRAFTER)
    (tmp_path / "prompts.txt").write_text("ab\ncd\n" + "long " * 6 + "\ncd\n")
    return tmp_path / "stop"


@pytest.fixture
def interrupted(run, stop, tmp_path):
    stop.write_text("raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        run(*JOB, name="job")
    stop.unlink()
    return tmp_path / "job" / "rounds.journal"


def steps(folder):
    return [(row["token_ids"], row["emitted_per_step"]) for row in folder.outputs]


def carried_on(folder, rounds):
    return any(note.startswith(f"The first {rounds} rounds") for note in folder.results["notes"])


def test_it_carries_on_past_a_torn_line_with_the_drafters_memory(run, interrupted):
    kept = interrupted.read_bytes()
    interrupted.write_bytes(kept + kept.splitlines()[-1][:50])
    resumed = run(*JOB, name="job")
    assert carried_on(resumed, 2) and not interrupted.exists()
    assert steps(resumed) == steps(run(*JOB)) and steps(resumed)[1] != steps(resumed)[3]
    first_round = json.loads(kept.splitlines()[1][9:])
    assert resumed.results["rounds"][0]["seconds"] == sum(first_round["speculative"]["seconds"].values())


@pytest.mark.parametrize("change", ["config", "code"])
def test_a_changed_job_starts_afresh(run, interrupted, tmp_path, change):
    if change == "code":
        (tmp_path / "mine.py").write_text(DRAFTER.replace(", 0)", ", 1)"))
    assert not carried_on(run(*JOB, *["tree.depth=2"] * (change == "config"), name="job"), 2)


def test_no_stored_file_holds_the_prefix_caches_revision(run, interrupted):
    stored = [interrupted.read_text(), (run(*JOB, name="job").path / "outputs.jsonl").read_text()]
    assert all("cached_tokens" in text and "cache_revision" not in text for text in stored)


def test_damage_is_named(refusal, interrupted):
    interrupted.write_bytes(interrupted.read_bytes().replace(b'"prompt_index": 0', b'"prompt_index": 1'))
    assert "rounds.journal is damaged at line 2" in refusal(*JOB, name="job")


def test_a_full_disk(run, refusal, stop, monkeypatch):
    def line(entry, whole=rounds._line):
        if "turns" in entry and entry["turns"][0]["prompt_index"] == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return whole(entry)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "_line", line)
        assert "No space left" in refusal(*JOB, name="job")
    assert carried_on(run(*JOB, name="job"), 2)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_process(run, stop, number):
    stop.write_text(f"os.kill(os.getpid(), {int(number)})")
    overrides = [override for override in QUICK if not override.startswith("data.limit")]
    command = [sys.executable, "-m", "specloop.train_eval", *overrides, *JOB, "hydra.run.dir=job"]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it ignored
    done = subprocess.run(command, env=os.environ | threads, preexec_fn=heed, capture_output=True, text=True)
    assert done.returncode == -number and "Traceback" not in done.stderr
    stop.unlink()
    assert carried_on(run(*JOB, name="job"), 2)


def test_a_failing_logger_loses_nothing(run, monkeypatch, capsys):
    def log(*_arguments, **_options):
        raise ConnectionError("outage")

    monkeypatch.setattr(WandbLogger, "log", log)
    folder = run("logger=wandb", "eval.report=true", "eval.mode=replay")
    assert "outage" in capsys.readouterr().out
    assert len(folder.outputs) == folder.results["counts"]["turns"] and (folder.path / "report.html").exists()


def test_an_online_run_is_live_closed_while_timing_and_continued(run, wandb_runs, monkeypatch, tmp_path):
    """The real client writes each stretch offline, in place of a server."""
    import wandb

    from specloop.engine import Engine
    from specloop.reporting import wandb_logger

    opened, logged, init, decode, log = [], [], wandb.init, Engine.run, wandb.Run.log

    def open_offline(*, mode, resume, **options):
        opened.append((init(mode="offline", **options), mode, resume))
        return opened[-1][0]

    def timed(engine, requests):
        if engine.scorer is engine.target and any(request.trace for request in requests):
            assert opened and all(each._is_finished for each, *_ in opened)
            if not (tmp_path / "went on").exists() and any("progress/turns" in row for row in logged):
                (tmp_path / "went on").touch()
                raise KeyboardInterrupt
        return decode(engine, requests)

    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(wandb, "init", open_offline)
    monkeypatch.setattr(wandb.Run, "log", lambda own, row, **k: (logged.append(row), log(own, row, **k)))
    monkeypatch.setattr(wandb_logger, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(Engine, "run", timed)
    job = "logger=wandb", "drafter=eagle3", "train.data.limit=10", "train.data.max_new_tokens=8", "train.epochs=2"
    with pytest.raises(KeyboardInterrupt):
        run(*job, name="job")
    steps = [row["train/step"] for row in logged if "train/step" in row]
    folder = run(*job, name="job")
    assert steps == [point["step"] for point in folder.results["training"]["history"]]
    assert steps == [row["train/step"] for row in logged if "train/step" in row]
    assert {(each.id, mode, resume) for each, mode, resume in opened} == {(opened[0][0].id, "online", "allow")}
    assert not (folder.path / "wandb_run.json").exists()
