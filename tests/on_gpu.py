"""Runs the tests marked `gpu` in parallel, since most of their time goes to compiling kernels on the host.

    python -m tests.on_gpu [pytest's arguments]

Without pytest-xdist it starts one pytest for each shard, and is the plugin that picks a shard's tests.
"""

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


def pytest_addoption(parser):
    parser.addoption("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    index, count = config.getoption("shard")
    items[:] = items[index::count]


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


if __name__ == "__main__":
    options = ["-q", "-m", "gpu", *paths(), *sys.argv[1:]]
    processes = min(os.cpu_count() or 1, MOST_PROCESSES)
    if find_spec("xdist"):
        sys.exit(pytest.main(["-n", str(processes), "--dist", "worksteal", *options]))
    sys.exit(run_shards(options, processes))
