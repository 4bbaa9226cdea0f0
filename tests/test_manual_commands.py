"""The shell commands of the README and the manual run as written, page by page and in order, at a small size."""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
import warnings
from importlib.util import find_spec
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from tests.parallel.commands import LOOPBACK

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

DECODING = {"target.name": "tiny", "data.limit": 6, "data.max_new_tokens": 6}
TRAINING = {"train.epochs": 1, "train.data.limit": 6, "train.data.max_new_tokens": 6}
SMALL = {
    "specloop.train_eval": DECODING | {"logger": "none"},
    "specloop.planning": DECODING | {"planning.repeats": 1},
    "specloop.serve": {"target.name": "tiny", "serve.port": 0},
    "specloop.audit": {"audit.samples": 2000},
}
# These need a GPU, a cluster or a large download, so their configs are composed and not run.
ELSEWHERE = re.compile(r"launcher=(slurm|ray)|experiment=(qwen|llama)|device=cuda|--nnodes|distilgpt2|hf://")
NEEDS = {"specloop.serve": "serve", "planning.device": "projection", "launcher=joblib": "joblib", "tune_": "optuna"}


def commands(page):
    blocks = re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL)
    lines = "\n".join(blocks).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def module_of(words):
    return words[words.index("-m") + 1] if words[0] in ("python", "torchrun") and "-m" in words else ""


def made_small(module, arguments):
    """The sizes go straight after the command's overrides, since no flag may come between two overrides."""
    text = " ".join(arguments)
    if "planning.device" in text:  # a projection loads no model
        return arguments
    sizes = dict(SMALL.get(module, {}))
    if module == "specloop.train_eval" and re.search(r"eagle3|mtp|dflash|dspark|train\.|_target_=examples", text):
        sizes |= TRAINING
    if re.search(r"draft_model\b|smollm2_1_7b", text) and "drafter.name=runs" not in text and "audit" not in module:
        sizes["drafter.name"] = "tiny"
    if "tune_" in text:
        sizes["hydra.sweeper.n_trials"] = 2
    kept = [word for word in arguments if word.partition("=")[0] not in sizes]
    places = [index + 1 for index, word in enumerate(kept) if "=" in word and not word.startswith("-")]
    end = max(places, default=0)
    return [*kept[:end], *(f"{key}={value}" for key, value in sizes.items()), *kept[end:]]


def run_here(module, arguments, monkeypatch):
    """In this process, which has torch loaded already."""
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'specloop.* found in sys.modules")
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as ended:
            assert not ended.code, f"{module} {' '.join(arguments)}: {ended.code}"


def serve_one_request(arguments):
    command = [sys.executable, "-m", "specloop.serve", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            printed = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", printed)):
                line = server.stdout.readline()
                assert line, printed
                printed += line
            body = json.dumps({"prompt": "One, two,", "max_tokens": 4}).encode()
            request = Request(f"{address[0]}/v1/completions", body, {"Content-Type": "application/json"})
            assert json.load(urlopen(request))["usage"]["completion_tokens"] > 0
        finally:
            server.terminate()


def run_on_ranks(words, module, arguments):
    (size,) = re.findall(r"--nproc[-_]per[-_]node[= ](\d+)", " ".join(words))
    with socket.create_server(("127.0.0.1", 0)) as free:
        ranks = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", *ranks, "-m", module, *arguments]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def users_folder(tmp_path, monkeypatch, own_root_logger):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    rows = [{"prompt": f"{n} and {n} and {n} make", "answer": 3 * n, "category": "ab"[n % 2]} for n in range(12)]
    for name in ("prompts.jsonl", "question.jsonl", "gsm8k_test.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def has_our_commands(page):
    return any(module_of(words).startswith("specloop.") for words in commands(page))


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page != PAGES[0])) for page in filter(has_our_commands, PAGES)],
    ids=lambda page: page.name,
)
@pytest.mark.usefixtures("users_folder")
def test_a_pages_commands_run_in_order(page, monkeypatch):
    for words in commands(page):
        module = module_of(words)
        if words[0] == "cp":
            shutil.copy(*words[1:])
        if not module.startswith("specloop."):
            continue
        written = words[words.index("-m") + 2 :]
        if ELSEWHERE.search(" ".join(words)):
            first_job = [word if "[" in word else word.partition(",")[0] for word in written if word != "-m"]
            run_here(module, [*first_job, "--cfg", "job"], monkeypatch)
        elif module == "specloop.serve":
            serve_one_request(made_small(module, written))
        elif words[0] == "torchrun":
            run_on_ranks(words, module, made_small(module, written))
        else:
            run_here(module, made_small(module, written), monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_has_what_it_needs_by_then(page):
    """`make run` installs no extra, so a page must install one before a command that needs it."""
    installed = set()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in commands(page):
        line = " ".join(words)
        if words[:2] == ["pip", "install"]:
            installed |= {extra for extras in re.findall(r"\.\[(.*?)\]", line) for extra in extras.split(",")}
        elif words[0] == "make":
            assert words[1] in targets
        elif module_of(words).startswith("specloop."):
            assert {extra for sign, extra in NEEDS.items() if sign in line} <= installed, line
        elif module_of(words).startswith("experiments."):
            assert find_spec(module_of(words)), line
    assert installed <= set(EXTRAS)
