import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# An editable install would supply whatever the wheel lacks, so its folders are taken off the path.
RUN = """
import runpy, sys
site, root = sys.argv.pop(1), sys.argv.pop(1)
sys.path[:] = [site, *(entry for entry in sys.path if entry.rstrip("/") not in (root, root + "/kernels"))]
runpy.run_module("specloop.train_eval", run_name="__main__", alter_sys=True)
assert all(sys.modules[name].__file__.startswith(site) for name in ("specloop", "specloop_kernels"))
"""


@pytest.mark.slow
def test_an_installed_wheel_runs_from_anywhere_with_its_configs_and_prompts(tmp_path):
    """Building fetches the build back end from the package index."""
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def python(*arguments):
        subprocess.run([sys.executable, *map(str, arguments)], cwd=elsewhere, env=environment, check=True)

    python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"specloop", "specloop_kernels"}
    python("-c", RUN, site, ROOT, "experiment=smoke", "logger=none", "hydra.run.dir=out")
    results = json.loads((elsewhere / "out" / "results.json").read_text())
    assert (results["metrics"]["identical_fraction"], len(results["by_category"])) == (1, 6)
