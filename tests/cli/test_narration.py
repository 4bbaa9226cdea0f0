"""What the command says while it works, and how it ends."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from specloop import progress
from specloop.cli import evaluation
from specloop.cli.narration import announced, download_watcher
from specloop.reporting.report import Report

_PATIENCE = 60  # seconds; only a failing test waits this long


def test_the_first_line_comes_before_torch(tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None\n"  # importing it now fails
        "from specloop.train_eval import main; main()"
    )
    ended = subprocess.run([sys.executable, "-c", program, f"hydra.run.dir={tmp_path}"], capture_output=True, text=True)
    assert ended.stderr.startswith("Starting specloop") and "import of torch halted" in ended.stderr


@pytest.mark.parametrize(("argument", "said"), [("--help", False), ("--cfg=job", False), ("tree.depth=2", True)])
def test_only_a_command_that_runs_is_announced(monkeypatch, capsys, argument, said):
    monkeypatch.setattr(sys, "argv", ["specloop", argument])
    with announced():
        assert ("Starting" in capsys.readouterr().err) == said


def test_a_silence_is_broken_with_the_present_work(monkeypatch, capsys):
    asked = threading.Event()
    monkeypatch.setattr(progress, "_MOST_PATIENCE", 0.01)
    with progress.narrating():
        progress.doing("Loading", lambda: asked.set() or "3 MB")
        assert asked.wait(_PATIENCE)
    assert "Loading: 3 MB (" in capsys.readouterr().err
    assert "specloop-progress" not in [thread.name for thread in threading.enumerate()]


def test_a_download_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    downloaded = download_watcher()
    assert downloaded() == ""
    (blobs := tmp_path / "models--a--b" / "blobs").mkdir(parents=True)
    (blobs / "abc.incomplete").write_bytes(bytes(2_000_000))
    assert downloaded() == "2 MB downloaded"


def test_a_command_and_a_path_are_not_broken():
    command, path = f"`python -m specloop.audit {'key=value ' * 9}`", "/a-folder" * 12
    lines = progress.wrapped(f"Test it with {command} and see {path} for more.").splitlines()
    assert lines == ["Test it with", f"  {command}", "  and see", f"  {path}", "  for more."]


def test_serving_commands_go_to_a_file_in_a_run_and_are_printed_elsewhere(tmp_path, capsys):
    advice = "Saved it.\nTo serve it in vLLM:\n  vllm serve it\nllama.cpp would not run it."
    progress.advise(advice)
    assert capsys.readouterr().err == f"{advice}\n"
    with progress.narrating(tmp_path):
        progress.advise(advice)
    said = capsys.readouterr().err
    assert "vllm" not in said.lower() and "would not run it" in said and "serving.txt" in said
    assert (tmp_path / "serving.txt").read_text() == f"{advice}\n"


@pytest.mark.slow
def test_a_run_fits_one_screen_and_ends_with_the_answers(run, capsys):
    Path("prompts.txt").write_text("prompt\n" + "".join(f"ab ab {number}\n" for number in range(6)))
    run("data.path=prompts.txt", "data.limit=null", "eval.report=true")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 30 and all(len(line) <= 80 for line in lines if not line.startswith(("Results", "Report")))
    labels = [line.partition(":")[0] for line in lines if line[:1].strip()]
    assert labels[0] == "Warning" and labels[-4:] == ["Results", "Report", "Lossless", "Faster"]


def test_the_answers_do_not_wait_for_a_report_that_hangs_and_then_fails(run, monkeypatch, capsys):
    answered, print_answers = threading.Event(), evaluation.print_answers

    def hang(_report):
        if answered.wait(_PATIENCE):
            raise KeyboardInterrupt

    monkeypatch.setattr(evaluation, "_SECONDS_BEFORE_ANSWERS", 0)
    monkeypatch.setattr(evaluation, "print_answers", lambda results: (print_answers(results), answered.set()))
    monkeypatch.setattr(Report, "save", hang)
    with pytest.raises(KeyboardInterrupt):
        run("eval.report=true")
    assert capsys.readouterr().out.count("Lossless: yes.") == 2


def test_a_sweeps_job_is_named_in_its_progress_and_prints_no_table(run, capsys):
    run("tree.depth=2,3", sweep=True)
    printed, said = capsys.readouterr()
    assert printed.count("Lossless: yes.") == 2 and "Acceptance rate" not in printed
    assert "[#0 tree.depth=2] Decoding" in said and "[#1 tree.depth=3] Decoding" in said
    assert "\n#1 : " in printed and all(len(line) <= 80 or "/" in line for line in printed.splitlines())
