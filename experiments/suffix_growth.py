"""The time of one `suffix` draft, by how much earlier text the drafter holds.

    python -m experiments.suffix_growth

"Looping" text repeats 20 tokens. "Zipf" text draws from 32,000 tokens, with a chance that falls as 1 / rank.
"""

import time
from collections.abc import Callable
from statistics import median

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from experiments.common import print_table
from specloop import BestFirstTree, Chain, SuffixIndex, TreeShape

OUTPUT_LENGTH, MAX_DEPTH = 1000, 24
Texts = Callable[[int], NDArray[np.int64]]


def draft_ms(held: SuffixIndex, text: NDArray[np.int64], shape: TreeShape) -> float:
    """The median over a request's steps, each of which indexes its new tokens and searches both indexes."""
    own, times = SuffixIndex(MAX_DEPTH), []
    for length in range(200, len(text), 3):
        started = time.perf_counter()
        own.extend(text[len(own) : length])
        for index in (own, held):
            index.draft(text[length - MAX_DEPTH : length], shape, depth=shape.depth, factor=1, offset=0, floor=0.1)
        times.append(1000 * (time.perf_counter() - started))
    return median(times)


def main() -> None:
    rng, chances = np.random.default_rng(0), 1 / np.arange(1, 32001)
    kinds: dict[str, Texts] = {
        "looping": lambda length: np.arange(length) % 20,
        "Zipf": lambda length: rng.choice(len(chances), length, p=chances / chances.sum()),
    }
    rows = []
    for kind, texts in kinds.items():
        held, before = SuffixIndex(MAX_DEPTH), psutil.Process().memory_info().rss
        for size in (10**4, 10**5, 10**6):
            while len(held) < size:
                held.add_text(texts(OUTPUT_LENGTH - 1), most_tokens=size)
            times = [draft_ms(held, texts(800), shape) for shape in (Chain(), BestFirstTree())]
            megabytes = (psutil.Process().memory_info().rss - before) / 1e6
            rows.append([kind, f"{size:,}", *(f"{each:.3f}" for each in times), f"{megabytes:.0f}"])
    header = ["text", "tokens held", "ms, chain of 4", "ms, 16 nodes", "MB"]
    print_table("One suffix draft", torch.device("cpu"), header, rows)


if __name__ == "__main__":
    main()
