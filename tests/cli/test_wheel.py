"""The installed package, away from the checkout. Building it fetches the build back end from the package index."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
QUICK = ["target=tiny", "data.limit=2", "data.max_new_tokens=8"]


def requirements(lines):
    return {canonicalize_name(each.name): each for each in map(Requirement, lines)}


def pins(file):
    lines = [line for line in (ROOT / file).read_text().splitlines() if line and not line.startswith("#")]
    return {name: Version(next(iter(pin.specifier)).version) for name, pin in requirements(lines).items()}


def test_the_constraints_follow_pyproject():
    extras = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
    declared = requirements([*PROJECT["dependencies"], *extras])
    del declared["specloop"]
    tested = pins("constraints.txt")
    assert [name for name, each in declared.items() if name not in tested or tested[name] not in each.specifier] == []
    bounds = [(name, bound) for name, each in declared.items() for bound in each.specifier]
    assert pins("constraints-oldest.txt") == {name: Version(b.version) for name, b in bounds if b.operator == ">="}


def base_dependencies(*, without):
    """The installed distributions that specloop's base requirements lead to."""
    found, waiting = {}, [(line, "") for line in PROJECT["dependencies"]]
    while waiting:
        line, extra = waiting.pop()
        needed = Requirement(line)
        if needed.name != without and (not needed.marker or needed.marker.evaluate({"extra": extra})):
            for key in {(needed.name, each) for each in ("", *needed.extras)} - found.keys():
                found[key] = distribution(needed.name)
                waiting += [(line, key[1]) for line in found[key].requires or ()]
    return found.values()


def new_environment(folder, *, without):
    """It links to this environment's copies of the base dependencies, and so downloads none. Returns its Python."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for each in base_dependencies(without=without):
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(each.locate_file(top))
    return folder / "bin" / "python", site


@pytest.mark.slow
@pytest.mark.parametrize(("source", "without"), [("wheel", "triton"), ("git", None)])
def test_every_command_works_when_installed(tmp_path, source, without):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    python, site = new_environment(tmp_path / "environment", without=without)
    home = tmp_path / "elsewhere"
    (home / "mine" / "tree").mkdir(parents=True)
    (home / "mine" / "tree" / "short.yaml").write_text("_target_: specloop.Chain\ndepth: 2\n")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")

    def run(*command, status=0):
        done = subprocess.run(list(map(str, command)), cwd=home, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def results(folder):
        return json.loads((home / folder / "results.json").read_text())

    package = f"git+{ROOT.as_uri()}"  # the last commit
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # by way of the source archive
        (package,) = tmp_path.glob("*.whl")
    before = set(site.iterdir())
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    added = {path.name for path in set(site.iterdir()) - before if path.suffix != ".dist-info"}
    assert added == {"specloop", "specloop_kernels"}
    assert not any((site / name).exists() for name in ("pytest", "pyarrow", "hydra_plugins", without) if name)

    job = [python, "-m", "specloop.train_eval", *QUICK]
    run(*job, "tree=short", "hydra.run.dir=one", "--config-dir=mine")
    assert (results("one")["metrics"]["identical_fraction"], results("one")["config"]["tree"]["depth"]) == (1, 2)
    assert (home / "one" / "report.html").read_text().startswith("<!doctype html>")

    training = ["train.data.limit=10", "train.data.max_new_tokens=6", "train.epochs=1"]
    run(*job, "drafter=ngram,eagle3", *training, "logger=none", "hydra.sweep.dir=sweep", "--multirun")
    assert [results(f"sweep/{number}")["metrics"]["identical_fraction"] for number in range(2)] == [1, 1]
    assert "eagle3" in run(python, "-m", "specloop.compare", "sweep", "--out=compared").lower()
    assert (home / "compared" / "comparison.png").stat().st_size

    assert "lossless" in run(python, "-m", "specloop.audit", "audit.samples=1000")
    planning = ["planning.depth=2", "planning.nodes=[4]", "planning.batch_sizes=[1]", "planning.repeats=3"]
    run(python, "-m", "specloop.planning", *QUICK, *planning, "hydra.run.dir=plan")
    assert json.loads((home / "plan" / "plan.json").read_text())["format"] == 1

    if without:
        assert "needs the triton package" in run(*job, "engine.backend=triton", "logger=none", status=1)
