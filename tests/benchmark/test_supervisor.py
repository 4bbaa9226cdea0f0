"""Deadlines, and going on past a failure. The supervisor's clock is the tests' own, so nothing here is timed."""

import os
import select
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from experiments.gpu import supervisor

WORKER = [sys.executable, "-m", "tests.benchmark.stub_worker"]


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    """The reading end of a pipe that the child of the section `hangs` holds open."""
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("PIPE", str(tmp_path / "pipe"))
    descriptor = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    yield descriptor
    os.close(descriptor)


def is_closed(pipe, patience):
    return bool(select.select([pipe], [], [], patience)[0])


def test_it_goes_on_past_every_kind_of_failure(tmp_path):
    names = ["works-1", "lacks", "raises", "crashes", "works-2"]
    found = dict(supervisor.run_part(WORKER, names, 600, tmp_path / "log"))
    assert [(found[name].status, found[name].reason) for name in names] == [
        ("done", ""),
        ("skipped", "no such tool"),
        ("failed", "RuntimeError: an illegal memory access"),
        ("failed", "its process ended with status -9"),
        ("done", ""),
    ]
    first, raised, crashed, last = (found[name].rows[0]["process"] for name in names if name != "lacks")
    assert first == raised and len({raised, crashed, last}) == 3, "only a failure should cost a new process"
    assert "and advice" in (tmp_path / "log").read_text()


def test_a_section_is_stopped_at_its_deadline_with_its_children(tmp_path, monkeypatch, pipe):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=time.sleep))
    deadlines, found = {"hangs-1": 50, "hangs-2": 100}, {}
    for name, section in supervisor.run_part(WORKER, ["hangs-1", "works", "hangs-2"], 100, tmp_path / "log"):
        found[name] = section
        if name in deadlines and section.rows and section.status == "running":
            assert not is_closed(pipe, 0)
            clock.now = deadlines[name]
    assert [(section.status, len(section.rows)) for section in found.values()] == [
        ("stopped", 1),
        ("done", 1),
        ("stopped", 1),
    ]
    assert found["hangs-1"].reason == "its time ran out after 50 s"
    assert is_closed(pipe, 60)


def test_a_worker_that_never_reports_is_stopped(tmp_path):
    silent = [sys.executable, "-c", "import signal; signal.pause()"]
    found = dict(supervisor.run_part(silent, ["a", "b"], 0.01, tmp_path / "log"))
    assert [section.status for section in found.values()] == ["stopped"] * 2


def test_a_worker_ends_with_a_killed_supervisor(tmp_path, pipe):
    program = f"""
import os, pathlib
from experiments.gpu.supervisor import run_part
for _, section in run_part({WORKER!r}, ["hangs"], 600, pathlib.Path({str(tmp_path / "log")!r})):
    if section.rows:
        os.kill(os.getpid(), 9)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", program], cwd=supervisor.ROOT, env=environment).returncode == -9
    assert is_closed(pipe, 60)
