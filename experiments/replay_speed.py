"""What replay saves on a grid, and how close its acceptance is to live decoding's.

    python -m experiments.replay_speed --head runs/eagle3/drafter

Replay scores every point, from an empty cache. Live decoding runs `--live-points` of them, spread over both axes, and
its time is scaled to the grid. It decodes the speculative side alone: a live job also decodes its baseline.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

from experiments.common import MODELS, MODELS_HELP, first_turns, now, print_table
from specloop import Chain, DynamicTree, Eagle3, Engine, NGram, Output, Target
from specloop.data import load_prompts
from specloop.evaluation import Rollout

Point = Callable[..., Engine]  # takes the batch size
_COLUMNS = 4  # the values of each grid's second axis


def ngram_grid(target: Target) -> list[Point]:
    return [
        partial(Engine, target, drafter=NGram(max_ngram=longest), tree=Chain(depth=depth))
        for depth, longest in product((1, 2, 3, 4, 6, 8), (1, 2, 3, 4))
    ]


def eagle3_grid(target: Target, head: str) -> list[Point]:
    drafter = Eagle3(checkpoint=head)
    return [
        partial(Engine, target, drafter=drafter, tree=DynamicTree(nodes=nodes, depth=depth, top_k=3))
        for nodes, depth in product((4, 6, 8), (2, 3, 4, 5))
    ]


def spread(points: int, count: int) -> list[int]:
    """Evenly spaced rows of the grid, and each column in turn: an even stride would stay in one column."""
    rows = [(2 * index + 1) * points // (2 * count) // _COLUMNS for index in range(count)]
    return [row * _COLUMNS + index % _COLUMNS for index, row in enumerate(rows)]


def acceptance_length(outputs: Sequence[Output]) -> float:
    emitted = [count for output in outputs for count in output.emitted_per_step]
    return sum(emitted) / len(emitted)


def measure(name: str, grid: list[Point], prompts: Sequence[Any], options: argparse.Namespace) -> list[list[str]]:
    engines, length = [point() for point in grid], options.max_new_tokens
    engines[0].generate(prompts[:1], max_new_tokens=4)  # what happens once in a process is on neither side's clock
    with TemporaryDirectory() as cache:
        started = now()
        rollout = Rollout(engines[0].target, prompts, max_new_tokens=length, cache_dir=cache)
        rollout.replay(engines[0])  # reads the features
        rolled = now()
        replayed = [acceptance_length(rollout.replay(engine)) for engine in engines]
        once, replays = rolled - started, now() - rolled

    count = min(options.live_points, len(grid))
    chosen, rows = spread(len(grid), count), []
    for batch_size in options.batch_sizes:
        seconds, gaps = 0.0, []
        for index in chosen:
            engine, started = grid[index](batch_size=batch_size), now()
            outputs = engine.generate(prompts, max_new_tokens=length)
            seconds += now() - started
            gaps.append(abs(replayed[index] / acceptance_length(outputs) - 1))
        live = seconds * len(grid) / count
        times = [f"{value:.1f}" for value in (live, once, replays)]
        ratios = [f"{live / replays:.1f}×", f"{live / (once + replays):.1f}×"]
        rows.append([name, f"{count} of {len(grid)}", str(batch_size), *times, *ratios, f"{max(gaps):.2%}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="135M", help=MODELS_HELP)
    parser.add_argument("--head", help="an Eagle3 checkpoint for the target; without one, the n-gram grid alone runs")
    parser.add_argument("--data", help="a prompt file; by default the bundled prompts")
    parser.add_argument("--limit", type=int, default=18)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--live-points", type=int, default=_COLUMNS)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32], help="of live decoding")
    options = parser.parse_args()

    target = Target.from_pretrained(MODELS.get(options.target, options.target))
    prompts = first_turns(target, load_prompts(options.data, limit=options.limit))
    rows = measure("n-gram", ngram_grid(target), prompts, options)
    if options.head:
        rows += measure("Eagle3", eagle3_grid(target, options.head), prompts, options)
    header = ["grid", "points run live", "live batch", "live, scaled to the grid (s)", "rollout (s)", "replays (s)"]
    header += ["ratio without the rollout", "ratio with it", "largest gap in acceptance length"]
    title = f"{target.name}, {len(prompts)} prompts, up to {options.max_new_tokens} new tokens"
    print_table(title, target.device, header, rows)


if __name__ == "__main__":
    main()
