"""The runner behind `make test-gpu`."""

import re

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
