"""The runner behind `make test-gpu`."""

import json
import re
import subprocess
import sys

import pytest

from tests import on_gpu


def test_it_finds_marked_files_and_folders_once():
    found = {path.removeprefix(f"{on_gpu.TESTS}/") for path in on_gpu.paths()}
    assert {"kernels", "engine/test_gpu.py"} <= found
    assert not any(path.startswith(("kernels/", "cli")) for path in found)


@pytest.mark.slow
@pytest.mark.parametrize(("selection", "code", "ran"), [("all", 1, "abc"), ("test_b", 0, "b"), ("nothing", 5, "")])
def test_shards_run_each_test_once_and_report_a_failure(tmp_path, capsys, selection, code, ran):
    path = tmp_path / "all.py"
    path.write_text("def test_a(): pass\ndef test_b(): pass\ndef test_c(): assert False\n")
    assert on_gpu.run_shards([str(path), "-v", "-k", selection], 2) == code
    assert sorted(re.findall(r"::test_(\w) (?:PASSED|FAILED)", capsys.readouterr().out)) == list(ran)


TESTS = """
import pytest

@pytest.mark.gpu
def test_small(): pass

@pytest.mark.gpu
def test_wrong(): assert 1 + 1 == 3

@pytest.mark.gpu
@pytest.mark.large
def test_large(): pass

@pytest.mark.large
def test_on_a_cpu(): pass
"""


def outcomes(folder, *arguments, **files):
    """The exit code and the outcomes by name, of a run over these files."""
    (folder / "pytest.ini").write_text("[pytest]\nmarkers =\n gpu\n large\n")
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    record = folder / "outcomes.jsonl"
    command = [sys.executable, "-m", "tests.on_gpu", "--paths", folder, f"--outcomes={record}", *arguments]
    code = subprocess.run(command, cwd=on_gpu.TESTS.parent, check=False).returncode
    entries = list(map(json.loads, record.read_text().splitlines()))
    found = {entry["test"].rpartition("::")[2]: entry for entry in entries}
    assert len(found) == len(entries)
    return code, found


@pytest.mark.parametrize("processes", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_large_tests_are_left_out(tmp_path, processes):
    code, found = outcomes(tmp_path, "--processes", processes, test_all=TESTS)
    assert code == 1
    assert {name: entry["outcome"] for name, entry in found.items()} == {"test_small": "passed", "test_wrong": "failed"}
    assert "1 + 1 == 3" in found["test_wrong"]["detail"]


def test_large_tests_run_alone(tmp_path):
    code, found = outcomes(tmp_path, "--large", test_all=TESTS)
    assert (code, list(found)) == (0, ["test_large"])


def test_only_a_missing_optional_package_skips_a_file(tmp_path):
    lacking = "import sys\nsys.modules['scipy'] = None\nimport scipy"
    files = dict(test_all=TESTS, test_lacking=lacking, test_broken="import specloop_typo")
    _, found = outcomes(tmp_path, "--processes", "1", **files)
    names = "test_lacking.py", "test_broken.py", "test_small"
    assert [found[name]["outcome"] for name in names] == ["skipped", "failed", "passed"]
