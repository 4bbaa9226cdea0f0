"""The GPU tests: the usual ones, attention's under compute-sanitizer, and the large ones."""

import json
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from experiments.gpu.bench import Bench
from experiments.gpu.command import python_module
from experiments.gpu.findings import Figure, Findings, Goal, Row, Rows, Title, Unavailable

_LISTED = 12
_SANITIZER_FOUND_ERRORS = 86  # an exit status that pytest does not use


def run_gpu_tests(bench: Bench) -> Findings:
    yield Title("The GPU tests, but for the large ones")
    code, outcomes = yield from _run(bench, "tests", bench.size.tests)
    if outcomes["failed"] or not code:
        yield Figure(Goal.FAILED_TESTS, outcomes["failed"])
    _require_success(code, outcomes)


def run_sanitizer(bench: Bench) -> Findings:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if sanitizer is None:
        raise Unavailable("compute-sanitizer is not installed")
    yield Title("The attention kernels' tests under compute-sanitizer's memcheck")
    # Importing torch can outlast the default timeout, and libraries probe the driver with calls that are meant to fail.
    options = ["--tool=memcheck", "--launch-timeout=0", "--report-api-errors=no"]
    wrapper = [sanitizer, *options, f"--error-exitcode={_SANITIZER_FOUND_ERRORS}"]
    arguments = ["--processes", "1", *bench.size.sanitized_tests]
    # Within one of the caching allocator's blocks, an access past a tensor's end would go unseen.
    code, outcomes = yield from _run(bench, "sanitizer", arguments, wrapper, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    if code == _SANITIZER_FOUND_ERRORS:
        raise RuntimeError("compute-sanitizer reported errors; the log has them")
    _require_success(code, outcomes)


def run_large_tests(bench: Bench) -> Findings:
    yield Title("The tests of offsets past 2³¹, one at a time")
    code, outcomes = yield from _run(bench, "large", ["--large", *bench.size.large_tests])
    _require_success(code, outcomes)


def _run(
    bench: Bench,
    name: str,
    arguments: Sequence[str],
    wrapper: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> Generator[Rows, None, tuple[int, Counter[str]]]:
    """Yields the table so far, each second. Returns the exit status, and the count of each outcome."""
    if not bench.on_gpu:
        raise Unavailable("there is no GPU")
    record = bench.scratch / f"{name}.jsonl"
    record.touch()
    command = [*wrapper, *python_module("tests.on_gpu", bench.kind), f"--outcomes={record}", *arguments]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env={**os.environ, **(variables or {})})
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=1)
        whole_lines = record.read_bytes().split(b"\n")[:-1]
        entries = {entry["test"]: entry for entry in map(json.loads, whole_lines)}  # shards each collect every file
        outcomes = Counter(entry["outcome"] for entry in entries.values())
        yield Rows(_table(outcomes, list(entries.values())))
        if process.returncode is not None:
            return process.returncode, outcomes


def _table(outcomes: Counter[str], entries: Sequence[dict[str, Any]]) -> list[Row]:
    """The counts, and then the failures and the files that were skipped whole."""
    failures = [entry for entry in entries if entry["outcome"] == "failed"]
    skipped_files = [entry for entry in entries if entry["outcome"] == "skipped" and "::" not in entry["test"]]
    counts = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    rows = [{"test": "all so far", "outcome": counts}]
    for entry in [*failures, *skipped_files][:_LISTED]:
        lines = entry["detail"].splitlines() or [""]
        cause = next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])
        rows.append({"test": f"`{entry['test']}`", "outcome": f"{entry['outcome']}: {cause[:160]}"})
    return rows


def _require_success(code: int, outcomes: Counter[str]) -> None:
    if code or not outcomes["passed"]:
        raise RuntimeError(f"{outcomes['failed']} failed and {outcomes['passed']} passed, with exit status {code}")
