"""Depth and tree shape at batch 1: acceptance by replay, and the speed-up that the cost model predicts.

python -m experiments.studies.shapes --data question.jsonl --heads eagle3=runs/a/drafter

The static trees are fitted to the prompts that they are scored on, so their figures are biased upwards.
"""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.common import print_table, say
from experiments.studies.setting import COLOURS, INK, drafters, load_target, parser_for, reporting, roll_out
from specloop import Chain, DynamicTree, Engine
from specloop.planning import plan, predict
from specloop.planning.files import label

MARKERS = {"Chain": ("o-", "chain"), "StaticTree": ("s--", "best static tree"), "DynamicTree": ("^:", "dynamic tree")}
PANELS = {"acceptance_length": "Acceptance length, by replay", "predicted_speedup": "Predicted speed-up at batch 1"}


def draw(figure: Figure, results: list[dict[str, Any]]) -> None:
    figure.set_figheight(4.5)
    for axes, (key, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for name, kind in dict.fromkeys((row["drafter"], row["kind"]) for row in results):
            points = sorted((r["nodes"], r[key]) for r in results if (r["drafter"], r["kind"]) == (name, kind))
            style, words = MARKERS[kind]
            axes.plot(*zip(*points, strict=True), style, color=COLOURS[name], label=f"{name}, {words}")
        axes.axhline(1, color=INK, linewidth=0.8)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title=title, xlabel="most nodes, with the root; a chain's depth is one less")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)


def main() -> None:
    parser = parser_for(__doc__, limit=6, max_new_tokens=96)
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--nodes", nargs="+", type=int, default=[4, 8, 16])
    parser.add_argument("--repeats", type=int, default=11, help="timings of each kind of step")
    options = parser.parse_args()
    chosen, target = drafters(options, ["ngram", "eagle3"]), load_target(options)
    rollout, results, table = roll_out(target, options), [], []
    for name, drafter in chosen.items():
        say(f"planning {name}")
        dynamic = [DynamicTree(nodes=nodes, depth=min(options.depth, nodes - 1), top_k=3) for nodes in options.nodes]
        *others, own = [Chain(depth=1)] if drafter.needs_static_tree else dynamic
        sizes = dict(depth=options.depth, nodes=options.nodes, repeats=options.repeats)
        found = plan(Engine(target, drafter=drafter, tree=own, prefix_cache=False), rollout, batch_sizes=[1], **sizes)
        if found.costs.noisy:
            print(f"The timings for {name} scattered widely: the machine is not quiet.")
        more = [
            predict(Engine(target, drafter=drafter, tree=tree, prefix_cache=False), rollout, found.costs)
            for tree in others
        ]
        for each in sorted(found.predictions + more, key=lambda each: (type(each.tree).__name__, each.tree.nodes)):
            about = {
                "drafter": name,
                "kind": type(each.tree).__name__,
                "nodes": each.tree.nodes,
                "noisy": found.costs.noisy,
            }
            results.append({**about, **vars(each), "tree": repr(each.tree)})
            table.append([name, label(each.tree), f"{each.acceptance_length:.2f}", f"{each.predicted_speedup:.2f}"])

    with reporting("shapes", target, options, results) as figure:
        draw(figure, results)
    title = f"{target.name} at batch 1, {len(rollout.outputs)} turns"
    print_table(title, target.device, ["", "tree", "acceptance length, by replay", "predicted speed-up"], table)


if __name__ == "__main__":
    main()
