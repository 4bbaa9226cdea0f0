"""A plan as files, and on the terminal."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specloop import progress
from specloop.core.shapes import Chain, StaticTree, TreeShape
from specloop.findings import as_records
from specloop.planning.planner import Plan
from specloop.planning.prediction import Prediction
from specloop.reporting import fitted
from specloop.storage import replacing

FORMAT = 1


def label(tree: TreeShape) -> str:
    if isinstance(tree, StaticTree) and not isinstance(tree, Chain):
        return f"StaticTree of {tree.nodes} nodes, depth {tree.depth}"
    return repr(tree)


def as_json(plan: Plan) -> dict[str, Any]:
    def row(prediction: Prediction) -> dict[str, Any]:
        return {**vars(prediction), "tree": repr(prediction.tree)}

    def best(size: int, *, chain: bool) -> dict[str, Any] | None:
        found = plan.predicted_best(size, chain=chain)
        return row(found) if found.pays else None

    return {
        "format": FORMAT,
        "conditions": plan.costs.conditions,
        "noisy": plan.costs.noisy,
        "findings": as_records(plan.findings),
        "predictions": list(map(row, plan.predictions)),
        "predicted_best": [best(size, chain=False) for size in plan.batch_sizes],
        "predicted_best_chain": [best(size, chain=True) for size in plan.batch_sizes],
        "predicted_to_pay_at": plan.predicted_to_pay_at,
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
    sizes, folder = plan.batch_sizes, progress.shortest(folder)
    rows = [["tree", "τ", *(f"batch {size}" for size in sizes)]]
    for tree in dict.fromkeys(each.tree for each in plan.predictions):
        row = [each for each in plan.predictions if each.tree is tree]
        names = [f"best_{budget}" for budget, best in plan.static_trees.items() if best.paths == _paths(tree)]
        name = label(tree) + (f" ({', '.join(names)})" if names else "")
        rows.append([name, f"{row[0].acceptance_length:.2f}", *(f"{each.predicted_speedup:.2f}×" for each in row)])
    rows.append(["predicted best depth", "", *(str(plan.predicted_best_depth(size) or "none") for size in sizes)])
    print("Predicted speed-up, by batch size. τ is the replayed acceptance length.", end="\n\n")
    print(fitted.table(rows), end="\n\n")
    lines = [
        *(f"Note: {finding.message}" for finding in plan.findings),
        "No speed-up here was measured. To measure a static tree, give train_eval:",
        f"  tree=best_{min(plan.static_trees)} --config-dir {shlex.quote(str(folder / 'conf'))}",
        f"Results: {folder}",
        *_conclusions(plan),
    ]
    print(fitted.paragraphs(*lines))


def _conclusions(plan: Plan) -> Iterator[str]:
    """They speak of the batch sizes that were tried, and of no other."""
    paying, losing = plan.predicted_to_pay_at, plan.predicted_to_stop_paying_at
    if paying is None:
        yield f"No tree is predicted to beat plain decoding at batch size {' or '.join(map(str, plan.batch_sizes))}."
        return
    best = next(best for best in map(plan.predicted_best, plan.batch_sizes) if best.pays)
    yield f"Predicted best at batch size {best.batch_size}: {label(best.tree)}, {best.predicted_speedup:.2f}×."
    if losing is None:
        yield f"Speculation is predicted to pay at batch size {paying}, the largest tried."
    elif losing == paying + 1:
        yield f"Speculation is predicted to pay at batch size {paying}, and not at {losing}."
    else:
        yield f"Speculation is predicted to stop paying at a batch size between {paying} and {losing}."


def _paths(tree: TreeShape) -> list[tuple[int, ...]] | None:
    return tree.paths if isinstance(tree, StaticTree) else None
