"""The fastest dynamic tree for a drafter, by live decoding at batch 1, without prefill.

    python -m experiments.trees eagle3=runs/a/drafter
    python -m experiments.trees draft_model=135M --target 1.7B --nodes 8 12 --depth 4 5 --top-k 3 --keep-above 0

A race over a grid. In each round every tree left decodes the same new prompt, and then the slowest so far drop out, at
a pace that fits `--seconds`. The preset's tree runs to the end, as the reference. The winner's lead is partly luck, so
measure it again on other prompts.
"""

import argparse
import random
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle, product

from experiments.common import MODELS, MODELS_HELP, first_turns, now, print_table, say
from experiments.decodings import WARM_UP, Decoding, Method, acceptance_length, by_specloop, speed, speedup
from experiments.learned import DRAFTERS
from experiments.presets import DRAFT_MODEL_PRESET, HEAD_PRESET, TREE_KEYS, preset_tree
from specloop import DraftModel, DynamicTree, Engine, Sampling, Target
from specloop.data import load_prompts
from specloop.engine.request import Request

_GRID: dict[str, list[float]] = dict(
    nodes=[4, 8, 12], depth=[4], top_k=[2, 4], keep_above=[0.02, 0.06], expand_above=[0.15, 0.35]
)
_FINALISTS = 3
_ROUNDS_FOR_ALL = 2  # one prompt says too little to drop a tree


def race(
    methods: Mapping[str, Method], reference: str, requests: Sequence[Request], seconds: float
) -> dict[str, list[Decoding]]:
    """Each method's decodings of the first requests, best first: by the rounds that it lasted, and then by speed."""
    runs: dict[str, list[Decoding]] = {name: [] for name in methods}
    left, order, started = list(methods), random.Random(0), now()

    def rank(name: str) -> tuple[int, float]:
        tokens, spent = map(sum, zip(*(run.work(prefill=False) for run in runs[name]), strict=True))
        return -len(runs[name]), spent / max(tokens, 1)

    for rounds, request in enumerate(cycle(requests), start=1):
        for name in order.sample(left, len(left)):
            runs[name].append(methods[name](request))
        used = (now() - started) / seconds
        say(f"round {rounds}: {len(left)} trees, {used:.0%} of the time")
        if used >= 1:
            break
        if rounds >= _ROUNDS_FOR_ALL:
            kept = max(_FINALISTS, round(len(methods) * (_FINALISTS / len(methods)) ** used))
            left = [name for place, name in enumerate(sorted(left, key=rank)) if place < kept or name == reference]
    return {name: runs[name] for name in sorted(runs, key=rank)}


def print_race(title: str, target: Target, found: Mapping[str, list[Decoding]], preset: str) -> None:
    rows = [
        [
            name,
            len(runs),
            acceptance_length(runs),
            speed(runs, prefill=False),
            speedup(runs, found[preset][: len(runs)], prefill=False),
        ]
        for name, runs in found.items()
    ]
    header = ["tree", "prompts", "acceptance length", "tokens/s", "÷ the preset's"]
    print_table(f"{title}, best first; only rows with as many prompts share them", target.device, header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafter", help="eagle3=FOLDER, mtp=FOLDER, dflash=FOLDER or draft_model=MODEL")
    parser.add_argument("--target", default="135M", help=MODELS_HELP)
    for key, values in _GRID.items():
        parser.add_argument(f"--{key.replace('_', '-')}", nargs="+", type=type(values[0]), default=values)
    parser.add_argument("--data", help="a prompt file, not the benchmark's; default: the bundled evaluation prompts")
    parser.add_argument("--categories", nargs="+", help="these alone")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--seconds", type=float, default=100, help="the round in which they run out is the last")
    options = parser.parse_args()
    kind, _, source = options.drafter.partition("=")
    if kind not in (*DRAFTERS, "draft_model") or not source or options.seconds <= 0:
        parser.error("give a drafter as KIND=SOURCE, and --seconds above 0")

    preset = preset_tree(HEAD_PRESET if kind in DRAFTERS else DRAFT_MODEL_PRESET)
    grid = product(*(vars(options)[key] for key in TREE_KEYS))
    trees = {
        repr(tree): tree for tree in [preset, *(DynamicTree(**dict(zip(TREE_KEYS, x, strict=True))) for x in grid)]
    }
    prompts = load_prompts(options.data, categories=options.categories)
    random.Random(0).shuffle(prompts)
    target = Target.from_pretrained(MODELS.get(options.target, options.target))
    drafter = DRAFTERS[kind](checkpoint=source) if kind in DRAFTERS else DraftModel(MODELS.get(source, source))
    engines = {name: Engine(target, drafter=drafter, tree=tree, prefix_cache=False) for name, tree in trees.items()}
    engines[repr(preset)].generate([WARM_UP], max_new_tokens=8)
    requests = Engine(target, prefix_cache=False).make_requests(
        first_turns(target, prompts), max_new_tokens=options.max_new_tokens, sampling=Sampling()
    )

    methods = {name: partial(by_specloop, engine) for name, engine in engines.items()}
    found = race(methods, repr(preset), requests, options.seconds)
    print_race(f"{options.drafter} for {target.name}", target, found, repr(preset))


if __name__ == "__main__":
    main()
