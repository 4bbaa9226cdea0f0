"""Whether time and memory grow in step with the work: python -m experiments.growth

Each size is one whole job in a process of its own. The target is `tiny`, so that specloop's own costs are not hidden
behind a model's. The smallest job of each kind shows what every job pays.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from experiments.common import print_table

TEXT = "The committee met on Tuesday to go over the plans for the new bridge. "


def prompts(folder: Path, *, count: int, length: int, new: int = 16) -> list[str]:
    """`tiny` has a token for each byte."""
    rows = (json.dumps({"prompt": f"{index} {TEXT * length}"[:length]}) for index in range(count))
    (path := folder / "prompts.jsonl").write_text("\n".join(rows))
    return [f"data.path={path}", f"data.max_new_tokens={new}", "engine.batch_size=8"]


WORK: dict[str, tuple[tuple[int, ...], Callable[[Path, int], list[str]]]] = {
    "prompts": ((8, 480, 4800), lambda folder, size: prompts(folder, count=size, length=60)),
    "tokens in each of 96 prompts": ((8, 190, 1900), lambda folder, size: prompts(folder, count=96, length=size)),
    "training texts": (
        (20, 200, 2000),
        lambda folder, size: [
            *prompts(folder, count=2, length=20),
            *["drafter=eagle3", f"train.data.limit={size}", "train.data.max_new_tokens=16", "train.epochs=1"],
        ],
    ),
}


def cost(overrides: list[str], folder: Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    common = ["target=tiny", "logger=none", f"cache_dir={folder}/cache", f"hydra.run.dir={folder}/run"]
    common.append("engine.prefix_cache=false")
    command = [sys.executable, "-m", "specloop.train_eval", *common, *overrides]
    with (folder / "log").open("w+") as log:
        job = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, "OMP_NUM_THREADS": "1"})
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit((folder / "log").read_text())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    rows = []
    for name, (sizes, overrides) in WORK.items():
        costs = []
        for size in sizes:
            with TemporaryDirectory() as folder:
                costs.append(cost(overrides(Path(folder), size), Path(folder)))
        seconds, megabytes = (", ".join(f"{each[index]:.0f}" for each in costs) for index in (0, 1))
        rows.append([name, ", ".join(map(str, sizes)), seconds, megabytes])
    print_table("Whole jobs on one thread", torch.device("cpu"), ["work", "sizes", "CPU seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
