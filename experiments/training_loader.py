"""What a batch and a save cost the training thread, at the sizes of an 8B target.

    python -m experiments.training_loader

The hidden states are random, and their files are in the page cache. A sleep stands in for each pass, since a training
thread that waits for its GPU leaves the cores free too. On a GPU, the figures include the upload.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from experiments.common import now, print_table
from specloop import Target, Training
from specloop.rollouts.text import Text, storage_dtype
from specloop.target.loading import resolve_device
from specloop.training.cpu_tuning import reusing_memory
from specloop.training.loader import HostBatch, Loader
from specloop.training.saver import Saver
from specloop.training.state import TrainingState
from specloop.training.teacher import Teacher

_TAPS, _LAYERS, _VOCAB = (0, 1, 2), 3, 64
_FIRST_BATCHES = 6  # they fill the queue and the allocators' caches
_REPEATS = 3


def wide_target(width: int, device: torch.device) -> Target:
    """Its hidden states are `width` wide, and all else is small."""
    sizes = dict(intermediate_size=16, num_attention_heads=1, head_dim=64, vocab_size=_VOCAB)
    config = LlamaConfig.from_dict(dict(hidden_size=width, num_hidden_layers=_LAYERS, **sizes))
    return Target(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device), matmul="torch")


def stored_texts(target: Target, folder: Path, count: int, length: int) -> list[Text]:
    """Every token is an answer token, which is the most that a batch has to read."""
    files = {tap: folder / f"tap{tap}.safetensors" for tap in (*_TAPS, _LAYERS)}
    states = torch.randn(count * (length - 1), target.feature_size(0)).to(storage_dtype(target))
    for path in files.values():
        save_file({"features": states}, path)
    tokens, supervised = torch.arange(length) % _VOCAB, torch.ones(length, dtype=torch.bool)
    return [Text(tokens, supervised, files, index * (length - 1)) for index in range(count)]


def milliseconds(work: Callable[[], object]) -> float:
    started = now()
    work()
    return 1000 * (now() - started)


def batch_costs(teacher: Teacher, batches: Iterator[HostBatch], count: int, pass_seconds: float) -> list[float]:
    """Making each batch and freeing it."""
    costs = []
    for _ in range(_FIRST_BATCHES + count):
        costs.append(milliseconds(lambda: teacher.batch(next(batches))))
        time.sleep(pass_seconds)
    return costs[_FIRST_BATCHES:]


def save_costs(path: Path, gigabytes: float, device: torch.device) -> tuple[list[float], list[float]]:
    """Of the snapshot, and until the file is whole. Weights, best weights and momentum are a third each."""
    weights, momentum = (torch.ones(int(gigabytes * 1e9 / 12), device=device) for _ in range(2))
    state = TrainingState({}, best_weights={"weight": weights.to("cpu", copy=True)})
    own, whole = [], []
    with Saver(path, device) as saver:
        for _ in range(_REPEATS):
            own.append(milliseconds(lambda: saver.save(state, {"weight": weights}, {"momentum": momentum})))
            whole.append(own[-1] + milliseconds(saver.wait))
    return own, whole


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--texts", type=int, default=8)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--pass-ms", type=float, default=370, help="the default is an estimate for Eagle3 on an H100")
    parser.add_argument("--state-gb", type=float, default=3.5)
    options = parser.parse_args(arguments)

    target = wide_target(options.width, resolve_device(options.device))
    teacher = Teacher(target, _TAPS, Training(), "torch")
    with TemporaryDirectory() as folder:
        texts = stored_texts(target, Path(folder), options.texts, options.length)
        plan = repeat(texts)
        with reusing_memory(target.device):  # as in training
            with Loader(teacher.collate, plan) as batches:
                ahead = batch_costs(teacher, batches, options.batches, options.pass_ms / 1000)
            in_thread = batch_costs(teacher, map(teacher.collate, plan), _REPEATS, 0)
            snapshot, written = save_costs(Path(folder, "state.pt"), options.state_gb, target.device)
    costs = {
        "a batch, read ahead": ahead,
        "a batch, read on the training thread": in_thread,
        f"a save of {options.state_gb:g} GB: its snapshot": snapshot,
        "the same save, awaited": written,
    }
    title = (
        f"The training thread's time, for {options.texts} × {options.length} tokens with {len(_TAPS) + 1} states of "
        f"{options.width} in bf16, and {options.pass_ms:g} ms of sleep for each pass"
    )
    rows = [(name, f"{median(times):.1f}", f"{max(times):.1f}") for name, times in costs.items()]
    print_table(title, target.device, ["work", "median, ms", "longest, ms"], rows)


if __name__ == "__main__":
    main()
