"""Each rank's memory while it loads its part of a target, and the split target's tokens against the whole's. Linux.

torchrun --standalone --nproc-per-node 2 -m experiments.pipeline_memory
"""

import argparse
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from experiments.common import MODELS, MODELS_HELP, print_table
from specloop import Engine, NGram, Target
from specloop.parallel import Parallel
from specloop.target.loading import load_skeleton

PROMPTS = [
    [{"role": "user", "content": "Write a Python function that reverses a string."}],
    [{"role": "user", "content": "Repeat twice: the quick brown fox jumps over the lazy dog."}],
]
_SAMPLE_SECONDS = 0.005


def held(device: torch.device) -> tuple[int, int]:
    """Bytes allocated, and bytes of files that are mapped and have been read."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    anonymous, mapped = (1024 * int(fields[name].split()[0]) for name in ("RssAnon", "RssFile"))
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else anonymous, mapped


def measured(load: Callable[[], Target], device: torch.device) -> tuple[Target, list[int]]:
    """The target, and in bytes: its weights, and the most that loading it added to each figure of `held`."""
    samples, done = [held(device)], threading.Event()

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            samples.append(held(device))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    target = load()
    done.set()
    watcher.join()
    samples.append(held(device))
    weights = sum(weight.nbytes for weight in target.model.parameters())
    return target, [weights, *(max(series) - series[0] for series in zip(*samples, strict=True))]


def decoded(engine: Engine, max_new_tokens: int) -> list[tuple[list[int], list[int]]]:
    outputs = engine.generate(PROMPTS, max_new_tokens=max_new_tokens)
    return [(output.token_ids, output.emitted_per_step) for output in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="360M", help=MODELS_HELP)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()
    name, stages = MODELS.get(args.model, args.model), int(os.environ.get("WORLD_SIZE", 2))
    load_skeleton(name, trust_remote_code=False)  # so that the family's imports are not counted

    with Parallel(pipeline=stages) as parallel:
        device = parallel.device
        part, sizes = measured(lambda: parallel.load_target(name), device)
        ours = decoded(parallel.engine(part, drafter=NGram(), batch_size=2), args.max_new_tokens)
        figures: list[Any] = [None] * stages
        dist.all_gather_object(figures, sizes)
    if not parallel.writes:
        return

    whole, sizes = measured(lambda: Target.from_pretrained(name, device=device, matmul="torch"), device)
    theirs = decoded(Engine(whole, drafter=NGram(), batch_size=2, prefix_cache=False), args.max_new_tokens)
    rows = {**{f"stage {stage}": row for stage, row in enumerate(figures)}, "one process": sizes}
    print_table(
        f"{name} in {whole.dtype}, in MB",
        device,
        ["", "weights", "peak allocated while loading", "peak of mapped files"],
        [[label, *(round(size / 1e6) for size in row)] for label, row in rows.items()],
    )
    if ours != theirs:
        raise SystemExit(f"The split target gave {ours}, and the whole one {theirs}.")
    print(
        f"\nAll {sum(len(tokens) for tokens, _ in ours)} tokens, and the count of each step, are the single process's."
    )


if __name__ == "__main__":
    main()
