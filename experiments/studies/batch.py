"""Measured speed-up, throughput and latency against batch size.

python -m experiments.studies.batch --data question.jsonl --heads eagle3=runs/a/drafter

A round is one full batch that arrives at once. Every engine decodes it before the next, in a rotating order.
Large batches repeat the prompts, so their intervals show timing noise, and not how other prompts would differ.
"""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from experiments.common import first_turns, now, print_table, say, with_interval
from experiments.studies.setting import (
    COLOURS,
    HEAD_TREE,
    INK,
    drafters,
    load_target,
    parser_for,
    prompts_of,
    reporting,
)
from specloop import Chain, Engine, Output, Sampling
from specloop.evaluation.intervals import ratio_of_rates_interval

SHORT_TASKS = ["MT-Bench", "translation", "qa", "math_reasoning"]
PANELS = {
    "speedup": "Measured speed-up; bars are 95% intervals",
    "tokens_per_second": "Throughput, tokens a second",
    "time_to_first_token": "Median time to the first token, ms",
    "time_per_token": "Median time for each later token, ms",
}


class Timed(NamedTuple):
    outputs: list[Output]
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(len(output.token_ids) for output in self.outputs)


def time_rounds(
    engines: Mapping[str, Engine], rounds: Sequence[Any], max_new_tokens: int, sampling: Sampling | None = None
) -> dict[str, list[Timed]]:
    for engine in engines.values():
        engine.generate(["one, two, three, one,"] * engine.config.batch_size, max_new_tokens=4, sampling=sampling)
    order, timed = list(engines), {name: list[Timed]() for name in engines}
    for number, prompts in enumerate(rounds, 1):
        say(f"round {number} of {len(rounds)}")
        for name in order:
            started = now()
            outputs = engines[name].generate(prompts, max_new_tokens=max_new_tokens, sampling=sampling)
            timed[name].append(Timed(outputs, now() - started))
        order.append(order.pop(0))
    return timed


def figures(ours: Sequence[Timed], plain: Sequence[Timed]) -> dict[str, Any]:
    units = [(a.tokens, a.seconds, b.tokens, b.seconds) for a, b in zip(ours, plain, strict=True)]
    tokens, seconds, plain_tokens, plain_seconds = map(sum, zip(*units, strict=True))
    outputs, expected = ([output for each in side for output in each.outputs] for side in (ours, plain))
    found = {
        "speedup": tokens / seconds / (plain_tokens / plain_seconds),
        "interval": None if ours is plain else ratio_of_rates_interval(units),
        "tokens_per_second": tokens / seconds,
        "requests": len(outputs),
        "equal_to_plain": sum(a.token_ids == b.token_ids for a, b in zip(outputs, expected, strict=True)),
    }
    for key in ("time_to_first_token", "time_per_token"):
        found[f"{key}_ms"] = 1000 * median(value for output in outputs if (value := getattr(output, key)) is not None)
    return found


def draw(figure: Figure, results: list[dict[str, Any]], sizes: Sequence[int]) -> None:
    for axes, (key, title) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        for name in dict.fromkeys(row["drafter"] for row in results):
            rows = [row for row in results if row["drafter"] == name]
            values = [row.get(key, row.get(f"{key}_ms")) for row in rows]
            axes.plot(sizes, values, "o-", color=COLOURS.get(name, INK), label=name)
            for row in rows:
                if key == "speedup" and row["interval"]:
                    axes.vlines(row["batch_size"], *row["interval"], color=COLOURS[name])
        if key == "speedup":
            axes.axhline(1, color=INK, linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set(title=title, xlabel="batch size", ylim=(None if key == "speedup" else 0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=8)


def main() -> None:
    parser = parser_for(__doc__, limit=4, max_new_tokens=40)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=3, help="the fewest at any batch size")
    options = parser.parse_args()
    chosen, target = drafters(options, ["ngram", "eagle3"]), load_target(options)
    prompts = first_turns(target, prompts_of(options, SHORT_TASKS))
    random.Random(0).shuffle(prompts)

    results = []
    for size in options.batch_sizes:
        say(f"batch size {size}")
        engines = {"plain": Engine(target, batch_size=size, prefix_cache=False)}
        for name, drafter in chosen.items():
            tree = Chain(depth=3) if drafter.needs_static_tree else HEAD_TREE
            engines[name] = Engine(target, drafter=drafter, tree=tree, batch_size=size, prefix_cache=False)
        # Whole passes over the prompts, so that every batch size decodes the same mix.
        whole = math.lcm(len(prompts), size)
        asked = prompts * (math.ceil(options.rounds * size / whole) * whole // len(prompts))
        rounds = [asked[start : start + size] for start in range(0, len(asked), size)]
        timed = time_rounds(engines, rounds, options.max_new_tokens)
        for name, engine in engines.items():
            about = {"drafter": name, "tree": engine.drafter and repr(engine.tree), "batch_size": size}
            results.append({**about, **figures(timed[name], timed["plain"])})

    with reporting("batch", target, options, results) as figure:
        draw(figure, results, options.batch_sizes)
    rows = [
        [
            row["batch_size"],
            row["drafter"],
            with_interval(row["speedup"], row["interval"]),
            *(f"{row[key]:.1f}" for key in ("tokens_per_second", "time_to_first_token_ms", "time_per_token_ms")),
            f"{row['equal_to_plain']} of {row['requests']}",
        ]
        for row in results
    ]
    header = ["batch", "", "speed-up", "tokens/s", "first token, ms", "each later token, ms", "equal to plain"]
    title = f"{target.name}: {len(prompts)} first turns, up to {options.max_new_tokens} new tokens; 95% intervals"
    print_table(title, target.device, header, rows)


if __name__ == "__main__":
    main()
