"""Every drafter on Spec-Bench's six tasks: acceptance length and measured speed, under one node budget.

python -m experiments.studies.drafters --data question.jsonl --heads eagle3=runs/heads/eagle3/drafter
"""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from experiments.adaptive import Decoded, in_lockstep, rate
from experiments.common import first_turns, print_table, say, spec_bench, with_interval
from experiments.studies.setting import (
    COLOURS,
    HEAD_TREE,
    HEADS,
    INK,
    drafters,
    load_target,
    parser_for,
    prompts_of,
    reporting,
)
from specloop import BestFirstTree, Chain, Engine, TreeShape
from specloop.evaluation import Rollout
from specloop.evaluation.intervals import rate_interval, ratio_of_rates_interval
from specloop.evaluation.metrics import is_loop
from specloop.evaluation.spec_bench import TASKS, task_of

PANELS = {"acceptance_length": "Acceptance length", "speedup": "Measured speed-up, with prefill"}
LEARNED_TASKS = ["MT-Bench", "math_reasoning"]


def shape_for(name: str) -> TreeShape:
    """At most 8 nodes. A model's levels take time, so its tree is shallower, and stops where it is unsure."""
    if name == "ngram":
        return Chain(depth=7)
    looks_up = name in ("suffix", "token_recycling", "suffix+token_recycling")
    return BestFirstTree(nodes=8, depth=7 if "suffix" in name else 4) if looks_up else HEAD_TREE


def figures(ours: Sequence[Decoded], plain: Sequence[Decoded]) -> dict[str, Any]:
    """Each is a value and its interval, whose unit is the prompt."""
    steps = [(sum(each.output.emitted_per_step), len(each.output.emitted_per_step)) for each in ours]
    times = [(a.tokens, a.seconds, b.tokens, b.seconds) for a, b in zip(ours, plain, strict=True)]
    emitted, count = map(sum, zip(*steps, strict=True))
    return {
        "acceptance_length": [emitted / max(count, 1), rate_interval(steps)],
        "speedup": [rate(ours) / rate(plain), ratio_of_rates_interval(times)],
    }


def draw(figure: Figure, results: dict[str, dict[str, Any]]) -> None:
    columns = [*TASKS, "all"]
    for axes, (key, title) in zip(figure.subplots(2, 1), PANELS.items(), strict=True):
        for rank, (name, parts) in enumerate(results.items()):
            places = [place + 0.8 * ((rank + 0.5) / len(results) - 0.5) for place in range(len(columns))]
            axes.plot(places, [parts[column][key][0] for column in columns], "o", ms=4, color=COLOURS[name], label=name)
            for place, column in zip(places, columns, strict=True):
                if bounds := parts[column][key][1]:
                    axes.vlines(place, *bounds, color=COLOURS[name], linewidth=0.8)
        axes.axhline(1, color=INK, linewidth=0.8)
        axes.set(title=f"{title}; bars are 95% intervals")
        axes.set_xticks(range(len(columns)), columns)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)


def main() -> None:
    parser = parser_for(__doc__, limit=4, max_new_tokens=64)
    parser.add_argument(
        "--replayed", type=int, default=16, help="prompts of MT-Bench and math_reasoning, for the heads"
    )
    options = parser.parse_args()
    chosen, target, prompts = drafters(options), load_target(options), prompts_of(options, list(TASKS))
    engines = {
        name: Engine(target, drafter=drafter, tree=shape_for(name), prefix_cache=False)
        for name, drafter in chosen.items()
    }
    engines["plain"] = Engine(target, prefix_cache=False)
    for engine in engines.values():
        engine.warm_up()
    for drafter in chosen.values():
        drafter.forget_requests()
    say("decoding")
    decoded = in_lockstep(engines, first_turns(target, prompts), options.max_new_tokens)
    plain, places = decoded.pop("plain"), range(len(prompts))
    parts = {task: [place for place in places if task_of(prompts[place].category) == task] for task in TASKS}
    parts |= {
        "all": list(places),
        "no loops": [place for place in places if not is_loop(plain[place].output.token_ids)],
    }
    results: dict[str, dict[str, Any]] = {}
    for name, ours in decoded.items():
        if any(a.output.token_ids != b.output.token_ids for a, b in zip(ours, plain, strict=True)):
            raise SystemExit(f"{name} left plain decoding")
        results[name] = {
            part: figures([ours[place] for place in own], [plain[place] for place in own])
            for part, own in parts.items()
            if own
        }
    with reporting("drafters", target, options, results) as figure:
        draw(figure, results)
    for key, title in PANELS.items():
        rows = [[name, *(with_interval(*part[key]) for part in found.values())] for name, found in results.items()]
        print_table(title, target.device, ["", *(f"{part} ({len(own)})" for part, own in parts.items() if own)], rows)

    if heads := [name for name in chosen if name.split("+")[-1] in HEADS]:
        asked = spec_bench(options.data, LEARNED_TASKS, limit=options.replayed)
        rollout, rows = Rollout(target, asked, max_new_tokens=128, cache_dir=options.cache_dir), []
        for name in heads:
            scores = rollout.score(
                Engine(target, drafter=chosen[name], tree=BestFirstTree(nodes=16, depth=5), prefix_cache=False)
            )
            found = (scores["by_task"][task] for task in LEARNED_TASKS)
            rows.append(
                [name, *(with_interval(f["acceptance_length"], f["intervals"]["acceptance_length"]) for f in found)]
            )
        print_table("Acceptance length with 16 nodes, by replay", target.device, ["", *LEARNED_TASKS], rows)


if __name__ == "__main__":
    main()
