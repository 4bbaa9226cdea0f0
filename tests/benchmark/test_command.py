"""`python -m experiments.gpu`: its options, its report, and its start on a machine where nothing is installed."""

import json
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from experiments.gpu import command, parts, worker
from experiments.gpu.findings import Section
from experiments.gpu.report import Report
from experiments.gpu.supervisor import ROOT
from tests.benchmark.tools import stand_in_sanitizer

BARE = ("torch", "triton", "transformers", "pytest")
# Only the newest transformers requires `kernels`, and only the newest huggingface_hub pydantic.
LEFT_OUT = ("kernels", "pydantic")


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """A new environment that links to the packages of BARE and what those require, and holds nothing else."""
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    wanted, linked = list(BARE), set(LEFT_OUT)
    while wanted:
        if (name := wanted.pop()) in linked:
            continue
        linked.add(name)
        package = metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        needs = map(Requirement, package.requires or ())
        wanted += [need.name for need in needs if need.marker is None or need.marker.evaluate({"extra": ""})]
    return str(folder / "bin/python")


def run_bare(python, *arguments, **variables):
    environment = {"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **variables}
    return subprocess.run([python, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_bare_environment_is_bare(bare_python):
    names = [
        "specloop_kernels",
        "hydra",
        "omegaconf",
        "wandb",
        "psutil",
        "scipy",
        "pandas",
        "pydantic",
        "xdist",
        "torch",
    ]
    program = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    assert run_bare(bare_python, "-c", program).stdout.split() == ["torch"]


def test_without_a_gpu_it_says_so_and_starts_nothing(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu", "--output", str(tmp_path)])
    with pytest.raises(SystemExit, match="There is no GPU"):
        command.main()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("test", "no part 'test'"), ("--minutes 11", "at most 9.5"), ("--simulated --size 8b", "small alone")],
)
def test_bad_options(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["gpu", *arguments.split()])
    with pytest.raises(SystemExit):
        command.main()
    assert message in capsys.readouterr().err


def test_it_saves_as_it_goes_and_reports_a_failure_last(monkeypatch, tmp_path, capsys):
    pytest.importorskip("triton")
    asked = []

    def run_part(worker, names, seconds, log):
        asked.append((names, seconds))
        yield names[0], Section(title="Half", rows=[{"a": 1}])
        assert json.loads((tmp_path / "gpu.json").read_text())["sections"][names[0]]["rows"] == [{"a": 1}]
        yield names[0], Section("failed", "a cause") if names[0] == "sanitizer" else Section("done")

    monkeypatch.setattr(command, "run_part", run_part)
    arguments = ["memory", "--sections", "ops", "attention", "--simulated", "--output", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["gpu", *arguments])
    with pytest.raises(SystemExit, match="1"):
        command.main()
    assert asked == [(["sanitizer", "large"], 240), (["attention", "ops"], 360)]
    assert json.loads((tmp_path / "gpu.json").read_text())["unfinished"] == {"sanitizer": "a cause"}
    assert "- sanitizer failed: a cause" in capsys.readouterr().out.partition("## Summary")[2]


def test_the_usual_parts_fit_in_half_an_hour_and_hold_every_section():
    assert sum(parts.PARTS[name].minutes for name in parts.USUAL_PARTS) <= 30
    assert max(part.minutes for part in parts.PARTS.values()) < 10
    assert list(worker.MEASURES) == parts.SECTIONS


@pytest.mark.parametrize(
    ("size", "device", "verdicts"),
    [("8b", "gpu", ["NO", "yes", "–"]), ("1b", "gpu", ["–"] * 3), ("8b", "simulated", ["–"] * 3)],
)
def test_goals_are_judged_only_at_their_size_on_a_real_gpu(size, device, verdicts):
    figures = {"PLAIN_SHARE": 0.79, "STEP_RATIO": 1.3}
    summary = Report(size, device, {"decoding": Section("done", figures=figures)}).summary()
    share, ratio, training = verdicts
    assert f"| at least 0.8 | 0.79 | {share} |" in summary
    assert f"| at most 1.3 | 1.3 | {ratio} |" in summary
    assert f"| at least 40,000 | not measured | {training} |" in summary
    assert ("SIMULATED" in summary) == (device == "simulated")


@pytest.mark.slow
def test_a_bare_checkout_runs_every_part(bare_python, tmp_path):
    stand_in_sanitizer(tmp_path, 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"')
    arguments = ["-m", "experiments.gpu", "--simulated", "--repeats=1", f"--output={tmp_path}"]
    done = run_bare(bare_python, *arguments, PATH=f"{tmp_path}:/usr/bin:/bin")
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "gpu.log").read_text()
    results = json.loads((tmp_path / "gpu.json").read_text())
    not_done = {name for name, section in results["sections"].items() if section["status"] != "done"}
    assert not_done == {"fp8"}
    assert list(results["sections"]) == parts.SECTIONS[:-1]
    assert all(goal["measured"] is not None and goal["met"] is None for goal in results["goals"])
    assert "Python API" in results["sections"]["job"]["title"]
    assert {row["equal verdicts"] for row in results["sections"]["verification"]["rows"]} == {"2 of 2"}
    default, _, no_graphs = results["sections"]["decoding"]["rows"]
    assert no_graphs["eager steps: plain, Eagle3"] == "100%, 100%" != default["eager steps: plain, Eagle3"]
    tables = [text for text in (tmp_path / "gpu.md").read_text().split("## ") if "| --- |" in text]
    assert len(tables) == len(results["sections"]) and all("SIMULATED" in text for text in tables)
    summary = done.stdout.partition("## Summary")[2]
    assert "SIMULATED" in summary and "fused, on Triton kernels" in summary and torch.__version__ in summary
