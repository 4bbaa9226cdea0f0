"""The import linter refuses an import from a higher layer, however it is spelled."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINTER = Path(sys.executable).with_name("lint-imports")


@pytest.mark.skipif(not LINTER.exists(), reason="needs import-linter")
@pytest.mark.parametrize(
    ("module", "statement", "imported"),
    [
        ("core.planted", "from specloop import Engine", "specloop"),
        ("planted", "import specloop", "specloop"),
        ("core.planted", "from specloop import engine", "specloop.engine"),
    ],
)
def test_a_planted_import_breaks_a_contract(tmp_path, module, statement, imported):
    for package in (ROOT / "specloop", ROOT / "kernels/specloop_kernels"):
        shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__", "*.jsonl"))
    (tmp_path / "specloop" / f"{module.replace('.', '/')}.py").write_text(statement)
    command = [LINTER, "--no-cache", "--config", ROOT / ".importlinter"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"COLUMNS": "200"}, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"specloop.{module} -> {imported} (l.1)" in done.stdout
