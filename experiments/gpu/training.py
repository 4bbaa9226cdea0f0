"""The speed of Eagle3's training step, with the loader and the optimiser, on hidden states that are on disk."""

import time
from tempfile import TemporaryDirectory

import torch
from torch import nn

from experiments.gpu.bench import Bench
from experiments.gpu.findings import Figure, Findings, Goal, Title
from specloop import Eagle3, Engine, Training, TrainingData, train_drafter
from specloop.training import Muon

_UNTIMED_STEPS = 2


def measure_training(bench: Bench) -> Findings:
    size, target = bench.size, bench.target
    yield Title(
        f"Training a fresh Eagle3 head with the default settings, after {_UNTIMED_STEPS} untimed steps, and without "
        "validation or saving",
        target.execution,
    )
    steps, marks = size.training_steps, list[float]()

    def mark_step(*_arguments: object) -> None:
        # A wait after every step would hide whether the host keeps ahead of the device.
        if bench.on_gpu and len(marks) + 1 in (_UNTIMED_STEPS, steps):
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    def optimizer(parameters: list[nn.Parameter]) -> Muon:
        muon = Muon(parameters)
        muon.register_step_post_hook(mark_step)
        return muon

    asked = size.text // 8
    mask = [0] * asked + [1] * (size.text - asked)
    texts = bench.prompts([size.text] * (steps * size.texts_per_step + 1))  # one is held out
    data = TrainingData(
        prompts=[{"input_ids": tokens, "loss_mask": mask} for tokens in texts],
        answers="given",
        max_length=size.text,
        max_new_tokens=size.answer,
        held_out=1,
        batch_size=size.texts_per_step,
        features="disk",
    )
    training = Training(epochs=1, batch_size=size.texts_per_step, optimizer=optimizer)
    with (
        Engine(target, drafter=Eagle3(), prefix_cache=False) as engine,
        TemporaryDirectory(dir=bench.scratch) as folder,
    ):
        result = train_drafter(engine, folder=f"{folder}/run", data=data, training=training, cache_dir=folder)
    if len(marks) != steps or result["texts"] != steps * size.texts_per_step:
        raise RuntimeError(f"{steps} whole steps were planned, but {len(marks)} ran, on {result['texts']} texts")
    seconds = (marks[-1] - marks[_UNTIMED_STEPS - 1]) / (steps - _UNTIMED_STEPS)
    speed = size.texts_per_step * size.text / seconds
    yield {
        "texts × tokens": f"{size.texts_per_step} × {size.text}",
        "precision": result["precision"],
        "step, ms": 1000 * seconds,
        "tokens/s": speed,
        "the target's reading of all texts, s": result["seconds"]["rollouts"],
    }
    yield Figure(Goal.TRAINING, speed)
