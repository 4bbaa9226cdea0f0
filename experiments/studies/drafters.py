"""Every drafter on Spec-Bench's six tasks, by replay. Nothing is timed.

python -m experiments.studies.drafters --data question.jsonl --heads eagle3=runs/a/drafter mtp=runs/b/drafter
"""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from experiments.common import print_table, say, with_interval
from experiments.studies.setting import COLOURS, drafters, load_target, parser_for, reporting, roll_out
from specloop import Chain, Drafter, DynamicTree, Engine, NGram, Output, StaticTree, TreeShape
from specloop.evaluation.intervals import rate_interval, ratio
from specloop.evaluation.spec_bench import TASKS

SHAPES = ("a chain of 4", "a tree of 8 nodes")


def shapes_for(drafter: Drafter) -> list[TreeShape]:
    """A dynamic tree needs scores, which n-grams lack."""
    unscored = any(isinstance(part, NGram) for part in getattr(drafter, "parts", [drafter]))
    return [Chain(depth=4), StaticTree() if unscored else DynamicTree(nodes=8, depth=4, top_k=4)]


def figures(outputs: Sequence[Output]) -> dict[str, Any]:
    """The interval's unit is the prompt, with all its turns."""
    by_prompt: dict[str | int, list[int]] = {}
    for output in outputs:
        by_prompt.setdefault(output.id, []).extend(output.emitted_per_step)
    units = [(sum(steps), len(steps)) for steps in by_prompt.values()]
    emitted, steps = map(sum, zip(*units, strict=True))
    return {
        "steps": steps,
        "acceptance_length": ratio(emitted, steps),
        "interval": rate_interval(units),
        "draft_nodes": ratio(sum(sum(output.proposed_per_step) for output in outputs), steps),
    }


def draw(figure: Figure, results: list[dict[str, Any]]) -> None:
    for axes, shape in zip(figure.subplots(2, 1, sharey=True), SHAPES, strict=True):
        rows = [row for row in results if row["shape"] == shape]
        for rank, row in enumerate(rows):
            colour, tasks = COLOURS[row["drafter"]], row["tasks"].values()
            name = row["drafter"] + ", up to twice the nodes" * (row["drafter"] == "merged")
            places = [place + 0.7 * ((rank + 0.5) / len(rows) - 0.5) for place in range(len(tasks))]
            axes.plot(places, [task["acceptance_length"] for task in tasks], "o", color=colour, label=name)
            for place, task in zip(places, tasks, strict=True):
                if task["interval"]:
                    axes.vlines(place, *task["interval"], color=colour)
        axes.set_xticks(range(len(TASKS) + 1), [*TASKS, "all"])
        axes.set_title(f"Acceptance length with {shape}, by replay; bars are 95% intervals")
    axes.set_ylim(1, min(axes.get_ylim()[1], 5.1))  # a step of depth 4 emits at most 5
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(rows))


def main() -> None:
    options = parser_for(__doc__, limit=6, max_new_tokens=96).parse_args()
    chosen, target = drafters(options), load_target(options)
    rollout, results = roll_out(target, options), list[dict[str, Any]]()
    for name, drafter in chosen.items():
        for label, shape in zip(SHAPES, shapes_for(drafter), strict=True):
            say(f"replaying {name} with {label}")
            outputs = rollout.replay(Engine(target, drafter=drafter, tree=shape, batch_size=16))
            tasks = {task: figures([o for o in outputs if o.category in names]) for task, names in TASKS.items()}
            about = {"drafter": name, "name": drafter.name, "shape": label, "tree": repr(shape)}
            results.append({**about, "tasks": {**tasks, "all": figures(outputs)}})

    with reporting("drafters", target, options, results) as figure:
        draw(figure, results)
    for label in SHAPES:
        rows = [
            [
                row["name"],
                *(with_interval(row["tasks"][task]["acceptance_length"], None) for task in TASKS),
                with_interval(row["tasks"]["all"]["acceptance_length"], row["tasks"]["all"]["interval"]),
                with_interval(row["tasks"]["all"]["draft_nodes"], None, ".1f"),
            ]
            for row in results
            if row["shape"] == label
        ]
        title = f"Acceptance length on {target.name} with {label}, by replay of {len(rollout.outputs)} turns"
        print_table(title, target.device, ["", *TASKS, "all", "draft nodes a step"], rows)


if __name__ == "__main__":
    main()
