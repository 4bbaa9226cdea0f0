"""Building and caching the library, with a stand-in source that compiles at once."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from specloop_kernels import native
from specloop_kernels.native import library

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")

SOURCE = """
#include "answer.h"
long long answer(void) { return ANSWER + EXTRA; }
long long mix(const float *x, long long n, double y, void *none) { return none ? 0 : n + (long long)(x[1] * y); }
"""


def build():
    """What a new process would get: the library's answer, or why there is none."""
    found = library._library.__wrapped__()
    return found.answer() if isinstance(found, ctypes.CDLL) else found


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The cache folder of a loader that has built nothing yet."""
    (sources := tmp_path / "sources").mkdir()
    (sources / "answer.c").write_text(SOURCE)
    (sources / "answer.h").write_text("#define ANSWER 42\n#ifndef EXTRA\n#define EXTRA 0\n#endif\n")
    monkeypatch.setattr(library, "SOURCES", sources)
    monkeypatch.setattr(library, "_library", library.cache(library._library.__wrapped__))
    monkeypatch.setattr(library, "_functions", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("SPECLOOP_CFLAGS", raising=False)
    return tmp_path / "cache/specloop/kernels"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    def use(script):
        (tmp_path / "my cc").write_text(script)
        monkeypatch.setenv("CC", f"sh '{tmp_path / 'my cc'}'")

    return use


def test_it_is_built_once_and_takes_each_kind_of_argument(folder):
    assert native.available() and native.failure() is None
    assert native.call("mix", torch.tensor([1.0, 4.0]), -(2**40), 2.5, None) == 10 - 2**40
    (path,) = folder.iterdir()
    made = path.stat()
    assert build() == 42 and (path.stat().st_ino, path.stat().st_mtime_ns) == (made.st_ino, made.st_mtime_ns)


def test_jobs_that_start_together_all_load_a_whole_library(folder, compiler, tmp_path):
    (arrived := tmp_path / "arrived").mkdir()
    wait = f"touch '{arrived}'/$$; for _ in $(seq 500); do [ $(ls '{arrived}' | wc -l) = 4 ] && break; sleep 0.02; done"
    compiler(f'case "$*" in *-lm) {wait};; esac; exec cc "$@"')
    with ThreadPoolExecutor(4) as jobs:
        assert list(jobs.map(lambda _: build(), range(4))) == [42] * 4
    assert len(list(arrived.iterdir())) == 4 and [path.suffix for path in folder.iterdir()] == [".so"]


def test_other_flags_sources_and_cpus_get_other_files(folder, compiler, monkeypatch):
    assert build() == 42
    monkeypatch.setenv("SPECLOOP_CFLAGS", "-DEXTRA=1")
    assert build() == 43
    monkeypatch.delenv("SPECLOOP_CFLAGS")
    for feature in (2, 3):  # one command, as -march=native is on two machines
        compiler(f'exec cc -DEXTRA={feature} "$@"')
        assert build() == 42 + feature
    (library.SOURCES / "answer.h").write_text("#define ANSWER 7\n")
    assert build() == 10 and len(list(folder.iterdir())) == 5


@pytest.mark.parametrize("kept", [0, 5000, -1])
def test_a_truncated_library_is_built_again(folder, kept):
    build()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.unlink()  # this process has the file mapped
    path.write_bytes(whole[:kept])
    assert build() == 42 and len(path.read_bytes()) == len(whole)


@pytest.mark.parametrize("fault", ["a file", "read-only"])
def test_an_unusable_cache_folder_is_passed_over(folder, fault):
    folder.parent.mkdir(parents=True)
    if fault == "a file":
        folder.touch()
    elif os.geteuid() == 0:
        pytest.skip("root can write anywhere")
    else:
        folder.mkdir(mode=0o500)
    assert build() == 42 and not list(folder.parent.rglob("*.so"))


def test_with_nowhere_to_write_it_says_so(folder, monkeypatch):
    folder.parent.mkdir(parents=True)
    folder.touch()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert "could not be built and loaded" in native.failure()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("CC", "no-such-compiler", "there is no C compiler (no-such-compiler was not found)"),
        ("CC", "false", "false could not build them (exit status 1)"),
        ("CC", "'cc", "CC or SPECLOOP_CFLAGS cannot be read"),
        ("SPECLOOP_CFLAGS", "-fno-such-flag", "-fno-such-flag"),
        ("SPECLOOP_CFLAGS", "-DEXTRA=undeclared_name", "undeclared_name"),
    ],
)
def test_a_missing_or_failing_compiler_is_named(folder, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    assert not native.available() and cause in native.failure() and "\n" not in native.failure()
    with pytest.raises(RuntimeError, match="there are no native kernels"):
        native.call("answer")
    assert not list(folder.glob("*"))


def test_a_compilers_message_may_be_in_any_encoding(compiler):
    compiler(r"printf 'error: \377 full' >&2; exit 1")
    assert "full" in native.failure()


@pytest.mark.slow
def test_without_a_compiler_a_run_equals_plain_decoding_and_says_why_it_is_slower(tmp_path):
    command = [sys.executable, "-m", "specloop.train_eval", "experiment=smoke", "logger=none", "target.device=cpu"]
    environment = {**os.environ, "CC": "no-such-compiler"}
    done = subprocess.run(
        [*command, "hydra.run.dir=run"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["metrics"]["identical_fraction"] == 1
    assert any("there is no C compiler (no-such-compiler was not found)" in note for note in results["notes"])
