"""Whether the adaptive policy keeps up with the best fixed tree, and with plain decoding when the drafter is useless.

python -m experiments.adaptive --data question.jsonl --eagle3 runs/eagle3/drafter
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from experiments.common import MODELS, MODELS_HELP, first_turns, now, print_table, with_interval
from specloop import Adaptive, Chain, Drafter, DynamicTree, Eagle3, Engine, NGram, Output, Target, TreeShape
from specloop.data import load_prompts
from specloop.engine.prompts import Prompt
from specloop.evaluation.intervals import ratio_of_rates_interval


class Decoded(NamedTuple):
    tokens: int
    seconds: float
    output: Output


Timings = Sequence[Decoded]  # one for each prompt


def in_lockstep(
    engines: Mapping[str, Engine], prompts: Sequence[Prompt], max_new_tokens: int
) -> dict[str, list[Decoded]]:
    """The engine that is furthest behind takes the next step, so a drifting machine slows all alike."""
    timings: dict[str, list[Decoded]] = {name: [] for name in engines}
    for prompt in prompts:
        streams = {name: engine.stream([prompt], max_new_tokens=max_new_tokens) for name, engine in engines.items()}
        tokens, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
        outputs = {name: stream.outputs[0] for name, stream in streams.items()}
        while streams:
            name, started = min(streams, key=tokens.__getitem__), now()
            if (delta := next(streams[name], None)) is None:
                del streams[name]
            else:
                tokens[name] += len(delta.token_ids)
            seconds[name] += now() - started
        for name in engines:
            timings[name].append(Decoded(tokens[name], seconds[name], outputs[name]))
    return timings


def rate(timings: Timings) -> float:
    return sum(each.tokens for each in timings) / sum(each.seconds for each in timings)


def ratio(ours: Timings, theirs: Timings) -> str:
    units = [(*a[:2], *b[:2]) for a, b in zip(ours, theirs, strict=True)]
    return with_interval(rate(ours) / rate(theirs), ratio_of_rates_interval(units))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a prompt file; by default the bundled prompts")
    parser.add_argument("--categories", nargs="+")
    parser.add_argument("--target", default="135M", help=MODELS_HELP)
    parser.add_argument("--eagle3", help="a trained head for the target")
    parser.add_argument("--limit", type=int, default=10)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--sizes", nargs="+", type=int, default=[2, 3, 4, 6], help="fixed trees, besides 8 nodes")
    options = parser.parse_args()
    target = Target.from_pretrained(MODELS.get(options.target, options.target))
    prompts = first_turns(target, load_prompts(options.data, limit=options.limit, categories=options.categories))

    dynamic = DynamicTree(nodes=8, depth=4, top_k=3)
    drafters: dict[str, tuple[Callable[[], Drafter], TreeShape, list[int]]] = {
        "random Eagle3 head": (lambda: Eagle3(load_format="dummy"), dynamic, []),
        "n-gram": (NGram, Chain(depth=7), [*options.sizes, 8]),
    }
    if options.eagle3:
        drafters["Eagle3"] = (lambda: Eagle3(checkpoint=options.eagle3), dynamic, [*options.sizes, 8])
    engines = {"plain": Engine(target, prefix_cache=False)}
    for name, (drafter, tree, sizes) in drafters.items():
        engines[name] = Engine(target, drafter=drafter(), tree=tree, policy=Adaptive(), prefix_cache=False)
        engines |= {
            f"{name} {n}": Engine(target, drafter=drafter(), tree=tree.within(nodes=n), prefix_cache=False)
            for n in sizes
        }
    for engine in engines.values():
        engine.warm_up()
        if engine.policy:
            engine.policy.attach(engine.tree)  # it starts knowing nothing
    timings = in_lockstep(engines, prompts, options.max_new_tokens)

    rows = []
    for name, (_, _, sizes) in drafters.items():
        fixed = {1: timings["plain"]} | {n: timings[f"{name} {n}"] for n in sizes}
        best = max(fixed, key=lambda n: rate(fixed[n]))
        by_size = ", ".join(f"{n}: {rate(fixed[n]) / rate(fixed[1]):.2f}" for n in fixed)
        rows.append([name, by_size, ratio(timings[name], fixed[1]), ratio(timings[name], fixed[best])])
    title = f"{target.name}, batch 1, {len(prompts)} prompts, {options.max_new_tokens} tokens, prompt pass included"
    print_table(title, target.device, ["drafter", "fixed ÷ plain, by nodes", "adaptive ÷ plain", "÷ best fixed"], rows)


if __name__ == "__main__":
    main()
