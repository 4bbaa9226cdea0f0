"""A plan as files, and on the terminal."""

import json
import shlex
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from specloop.core.shapes import Chain, StaticTree, TreeShape
from specloop.planning.planner import Plan
from specloop.planning.prediction import Prediction
from specloop.storage import replacing

FORMAT = 1


def label(tree: TreeShape) -> str:
    if isinstance(tree, StaticTree) and not isinstance(tree, Chain):
        return f"StaticTree of {tree.nodes} nodes, depth {tree.depth}"
    return repr(tree)


def as_json(plan: Plan) -> dict[str, Any]:
    def row(prediction: Prediction) -> dict[str, Any]:
        return {**vars(prediction), "tree": repr(prediction.tree)}

    return {
        "format": FORMAT,
        "conditions": plan.costs.conditions,
        "noisy": plan.costs.noisy,
        "predictions": list(map(row, plan.predictions)),
        "predicted_best": [row(plan.predicted_best(size)) for size in plan.batch_sizes],
        "predicted_best_chain": [row(plan.predicted_best(size, chain=True)) for size in plan.batch_sizes],
        "predicted_to_stop_paying_at": plan.predicted_to_stop_paying_at,
        "acceptance_by_rank": plan.acceptance_by_rank,
        "static_trees": {str(budget): tree.paths[1:] for budget, tree in plan.static_trees.items()},
    }


def save(plan: Plan, folder: Path, config: dict[str, Any]) -> None:
    texts = {"plan.json": json.dumps({**as_json(plan), "config": config}, indent=2) + "\n"}
    for budget, tree in plan.static_trees.items():
        texts[f"conf/tree/best_{budget}.yaml"] = (
            f"_target_: specloop.StaticTree\nchoices: {json.dumps(tree.paths[1:])}\ndepth: null\n"
        )
    for name, text in texts.items():
        with replacing(folder / name) as scratch:
            scratch.write_text(text)
    plan.costs.save(folder / "costs.json")


def print_plan(plan: Plan, folder: Path) -> None:
    sizes, console = plan.batch_sizes, Console(markup=False, emoji=False, highlight=False)
    table = Table("tree", title="Predicted speed-up, by batch size", title_justify="left", box=box.SIMPLE_HEAD)
    for header in ("acceptance\nlength", *map(str, sizes)):
        table.add_column(header, justify="right", no_wrap=True)
    for tree in dict.fromkeys(each.tree for each in plan.predictions):
        row = [each for each in plan.predictions if each.tree is tree]
        names = [f"best_{budget}" for budget, best in plan.static_trees.items() if best.paths == _paths(tree)]
        name = label(tree) + (f" ({', '.join(names)})" if names else "")
        table.add_row(name, f"{row[0].acceptance_length:.2f}", *(f"{each.predicted_speedup:.2f}×" for each in row))
    table.add_section()
    table.add_row(
        "predicted best depth", "", *(str(plan.predicted_best(size, chain=True).tree.depth) for size in sizes)
    )
    console.print(table)

    best, limit = plan.predicted_best(sizes[0]), plan.predicted_to_stop_paying_at
    lines = [
        f"Predicted best at batch size {best.batch_size}: {label(best.tree)}, {best.predicted_speedup:.2f}×.",
        f"Speculation is predicted to pay at batch size {sizes[-1]}, the largest tried."
        if limit is None
        else f"Speculation is predicted not to pay from batch size {limit} on.",
        "No speed-up here was measured. To measure a static tree, end the main job's command with: "
        f"tree=best_{min(plan.static_trees)} --config-dir {shlex.quote(str(folder / 'conf'))}",
        f"Results: {folder}",
    ]
    console.print("\n".join(lines), soft_wrap=True)
    if plan.costs.noisy:
        warning = "The timings scattered widely, so do not trust these predictions. Run it again on a quiet machine."
        console.print(warning, style="bold yellow", soft_wrap=True)


def _paths(tree: TreeShape) -> list[tuple[int, ...]] | None:
    return tree.paths if isinstance(tree, StaticTree) else None
