"""The main job: train an Eagle3 head, export it, load it back, and evaluate it against plain decoding."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

from experiments.gpu.bench import Bench
from experiments.gpu.checks import describe_rounds
from experiments.gpu.command import python_module
from experiments.gpu.findings import Findings, Title
from experiments.gpu.supervisor import ROOT
from specloop import Eagle3, Engine, Sampling, Training, TrainingData, train_drafter
from specloop.data import load_prompts
from specloop.evaluation.live import LiveEvaluation
from specloop.target.tiny import tiny_tokenizer

_WHAT = (
    "An Eagle3 head is trained, exported and evaluated on bundled prompts, as bytes. The target's weights are random"
)
_BATCH_SIZE = 4


def run_job(bench: Bench) -> Findings:
    model = bench.model_folder(bench.size.model)
    tiny_tokenizer().save_pretrained(model)
    run = bench.scratch / "run"
    yield from _by_train_eval(bench, model, run) if find_spec("hydra") else _by_python_api(bench, run)


def _by_train_eval(bench: Bench, model: Path, run: Path) -> Findings:
    title = f"{_WHAT}. By `train_eval`"
    yield Title(title)
    trained, evaluated = bench.size.job_prompts
    settings = {
        "target": "pretrained",
        "target.name": f"'{model}'",
        "target.load_format": "dummy",
        "target.device": bench.device.type,
        "target.dtype": str(bench.dtype).removeprefix("torch."),
        "drafter": "eagle3",
        "train.epochs": 1,
        "train.data.limit": trained,
        "train.data.max_new_tokens": bench.size.answer,
        "data.limit": evaluated,
        "data.max_new_tokens": bench.size.answer,
        "engine.batch_size": _BATCH_SIZE,
        "logger": "none",
        "cache_dir": f"'{bench.scratch}'",
        "hydra.run.dir": f"'{run}'",
    }
    command = [
        *python_module("specloop.train_eval", bench.kind),
        *(f"{key}={value}" for key, value in settings.items()),
    ]
    if code := subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode:
        raise RuntimeError(f"train_eval ended with status {code}; the log has its output")
    results = json.loads((run / "results.json").read_bytes())
    yield Title(title, results["environment"]["execution"])
    sides = results["treatment"]["baseline"], results["treatment"]["speculative"]
    yield {
        "training steps": results["training"]["steps"],
        "outputs": results["counts"]["turns"],
        "equal to plain decoding's": results["counts"]["identical_turns"],
        "τ": results["metrics"]["acceptance_length"],
        "speed-up": results["metrics"]["speedup"],
        "eager steps: plain, speculative": ", ".join(f"{side['eager_share']:.0%}" for side in sides),
        "findings": " ".join(finding["message"] for finding in results["findings"]),
    }


def _by_python_api(bench: Bench, run: Path) -> Findings:
    yield Title(f"{_WHAT}. By the Python API, since Hydra is not installed", bench.target.execution)
    trained, evaluated = bench.size.job_prompts
    data = TrainingData(limit=trained, max_new_tokens=bench.size.answer)
    prompts = load_prompts(str(ROOT / "specloop/data/prompts/evaluation.jsonl"), limit=evaluated)
    with Engine(bench.target, drafter=Eagle3(), batch_size=_BATCH_SIZE) as engine:
        result = train_drafter(engine, folder=run, data=data, training=Training(epochs=1), cache_dir=bench.scratch)
        rounds = list(LiveEvaluation(engine, prompts, max_new_tokens=bench.size.answer, sampling=Sampling()))
    row = describe_rounds(rounds)
    yield {"training steps": result["steps"], **row}
    if row["faults"]:
        raise RuntimeError(f"the lossless check found {row['faults']} faults")
