import json
import subprocess
import sys
from pathlib import Path

import pytest

from specloop import Sampling
from specloop.audit.__main__ import main
from specloop.audit.run import DEFAULT_SAMPLES, DEFAULT_SAMPLING

ROOT = Path(__file__).parents[2]


@pytest.fixture
def audit(monkeypatch, tmp_path, own_root_logger):
    def run(arguments):
        folders = [f"hydra.run.dir={tmp_path}", f"hydra.sweep.dir={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["audit", *arguments.split(), "audit.samples=300", *folders])
        return main()

    monkeypatch.chdir(ROOT)
    return run


@pytest.mark.parametrize(
    "arguments",
    [
        "verifier=user verifier.fn=examples/rejection.py:verify",
        "verifier=rejection drafter=ngram tree=static sampling.top_p=0.8",
        "verifier=traversal drafter=eagle3 tree=dynamic",
        "verifier=block drafter=mtp",
        "drafter=dflash",
    ],
)
@pytest.mark.sample(2)
def test_lossless_exits_with_0(audit, arguments, capsys, tmp_path):
    assert audit(arguments) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("lossless") and max(map(len, printed.splitlines())) <= 80
    assert "\nLossless: yes. 300 outputs show no bias" in printed
    assert json.loads((tmp_path / "audit.json").read_text())["verdict"] == "lossless"


@pytest.mark.parametrize("arguments", ["verifier=typical", "-m verifier=relaxed,match"])
def test_biased_exits_with_1(audit, arguments, capsys):
    assert audit(arguments) == 1
    printed = capsys.readouterr().out
    assert "biased: " in printed and "\nLossless: no." in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("verifier=blok", "blok"),
        ("+audit.sample=3", "Did you mean 'samples'"),
        ("drafter=none", "says nothing about the verifier"),
        ("drafter.name=no/such/model", "no/such/model"),
        ("verifier=block tree=static", "verifier=traversal"),
        ("verifier=user verifier.fn=examples/successors.py:propose", "verifier propose raised TypeError"),
        ("-m verifier=typical,greedy", "cannot sample"),
    ],
)
@pytest.mark.sample(3)
def test_a_run_that_fails_exits_with_2(audit, arguments, cause, capsys):
    assert audit(arguments) == 2
    assert cause in capsys.readouterr().err


def test_the_command_and_the_function_have_the_same_defaults():
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        config = compose("audit")
    assert Sampling(**{key: value for key, value in config.sampling.items() if key != "_target_"}) == DEFAULT_SAMPLING
    assert config.audit.samples == DEFAULT_SAMPLES


@pytest.mark.slow
def test_a_kernel_is_audited_by_the_real_command_with_nothing_set(tmp_path):
    pytest.importorskip("triton")
    arguments = f"verifier=user verifier.fn=examples/triton_rejection.py:verify tree=static hydra.run.dir={tmp_path}"
    result = subprocess.run([sys.executable, "-m", "specloop.audit", *arguments.split()], cwd=ROOT, capture_output=True)
    assert result.returncode == 0 and result.stdout.startswith(b"lossless"), result.stderr


@pytest.mark.slow
def test_the_function_needs_no_hydra():
    code = "import sys, specloop; specloop.audit_verifier; sys.exit('hydra' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
