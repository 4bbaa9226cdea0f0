"""Runs the tests marked `gpu` in parallel, since most of their time goes to compiling kernels on the host.

    python -m tests.on_gpu [pytest's arguments]
    python -m tests.on_gpu --large    # those that are also marked `large`, which cannot share a GPU, one at a time

It is also a pytest plugin. Without pytest-xdist it starts one pytest for each shard, and picks a shard's tests.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
MOST_PROCESSES = 12  # each holds a CUDA context, and a few tests take 4 GB
# What a machine with only torch, triton, transformers and pytest lacks. A file that imports one of these is skipped.
OPTIONAL = ("scipy", "hypothesis", "hydra", "omegaconf", "pydantic", "fastapi", "llguidance")


def pytest_addoption(parser):
    parser.addoption("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    parser.addoption("--outcomes", type=Path, help="add a line of JSON to this file as each test ends")


def pytest_configure(config):
    is_xdist_worker = hasattr(config, "workerinput")
    if config.getoption("outcomes") and not is_xdist_worker:
        config.pluginmanager.register(OutcomeWriter(config.getoption("outcomes")))


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    index, count = config.getoption("shard")
    items[:] = items[index::count]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    cause = report.call.excinfo.value.__cause__ if report.failed else None
    if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL:
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"{cause.name} is not installed")
    return report


class OutcomeWriter:
    """pytest prints its failures last, so a run that is stopped would leave none."""

    def __init__(self, path):
        self._path = path

    def pytest_collectreport(self, report):
        if not report.passed:
            self._write(report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(report)

    def _write(self, report):
        entry = {"test": report.nodeid, "outcome": report.outcome, "detail": report.longreprtext}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")


def paths():
    """Only the files and folders that use the mark, because collecting the others may need Hydra."""
    marked = {path for path in TESTS.rglob("*.py") if "mark.gpu" in path.read_text(encoding="utf-8")}
    folders = {path.parent for path in marked if path.name == "conftest.py"}
    files = {path for path in marked if path.name.startswith("test_") and not folders & set(path.parents)}
    return sorted(map(str, folders | files))


def run_shards(arguments, count):
    """The worst exit code. A shard may be left without a test, as long as some shard has one."""
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(count)]
        command = [sys.executable, "-m", "pytest", "-p", "tests.on_gpu", *arguments, "--shard"]
        shards = [
            subprocess.Popen([*command, str(index), str(count)], stdout=log, stderr=log, cwd=TESTS.parent)
            for index, log in enumerate(logs)
        ]
        for shard, log in zip(shards, logs, strict=True):
            shard.wait()
            log.seek(0)
            print(log.read(), flush=True)
    empty = pytest.ExitCode.NO_TESTS_COLLECTED
    return max((abs(shard.returncode) for shard in shards if shard.returncode != empty), default=empty)


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.on_gpu", allow_abbrev=False)
    parser.add_argument("--large", action="store_true", help="run the tests that hold up to 17 GB each, and no others")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, MOST_PROCESSES))
    parser.add_argument("--paths", nargs="+", default=paths(), help="by default, all that have GPU tests")
    options, others = parser.parse_known_args(arguments)
    marks = "gpu and large" if options.large else "gpu and not large"
    chosen = ["-q", "--continue-on-collection-errors", "-m", marks, *options.paths, *others]
    if options.large or options.processes == 1:
        return pytest.main(["-p", "tests.on_gpu", *chosen])
    if find_spec("xdist"):
        return pytest.main(["-p", "tests.on_gpu", "-n", str(options.processes), "--dist", "worksteal", *chosen])
    return run_shards(chosen, options.processes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
