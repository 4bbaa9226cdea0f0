"""Projections as a plot, as files, and on the terminal."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specloop import progress
from specloop.errors import SpecloopError
from specloop.planning.projection.result import FORMAT, Projection
from specloop.reporting import fitted
from specloop.reporting.figures import InlineFigure, styled
from specloop.storage import replacing

_SETTINGS = ["model", "drafter", "tree", "tensor_parallel", "precision", "kv_dtype", "overlap"]
_SETTINGS += ["prompt_tokens", "new_tokens", "acceptance_length"]


def plot_projections(projections: Iterable[Projection]) -> Figure:
    """Plot the break-even acceptance length against batch size, and the speed-up if there is one.

    A band spans the median error that validation showed. A dashed line has no published speed-up to validate it.
    """
    projections = list(projections)
    if not projections:
        raise SpecloopError("there are no projections to plot")
    panels = {"break_even_acceptance_length": "Predicted break-even acceptance length"}
    if any(each.predicted_speedup is not None for each in projections):
        panels["predicted_speedup"] = "Predicted speed-up"
    with styled():
        figure = InlineFigure(figsize=(3 + 3.2 * len(panels), 4), dpi=120, layout="constrained")
        for axes, (field, title) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            axes.set_title(title, loc="left", fontweight="bold")
            _draw(axes, projections, field)
        if len(panels) > 1:
            figure.axes[1].axhline(1, color="black", linewidth=0.6)
        figure.suptitle(_heading(projections), fontsize=8, wrap=True)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(panels))
    return figure


def _draw(axes: Axes, projections: Sequence[Projection], field: str) -> None:
    for index, (name, curve) in enumerate(_curves(projections).items()):
        points = [(each.batch_size, getattr(each, field)) for each in curve if getattr(each, field) is not None]
        sizes, values = [size for size, _ in points], [value for _, value in points]
        errors, colour = curve[0].validation, f"C{index}"
        if errors is None:
            axes.plot(sizes, values, "o--", color=colour, label=f"{name} (not validated)")
            continue
        partly = any(finding.code == "beyond_validation" for each in curve for finding in each.findings)
        note = f"median error {errors.median:.0%}" + (", on other set-ups" if partly else "")
        axes.plot(sizes, values, "o-", color=colour, label=f"{name} ({note})")
        low, high = ([value * (1 + sign * errors.median) for value in values] for sign in (-1, 1))
        axes.fill_between(sizes, low, high, color=colour, alpha=0.15, linewidth=0)
    ticks = sorted({each.batch_size for each in projections})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set_xlabel("batch size")


def _varying(projections: Sequence[Projection]) -> list[str]:
    return [key for key in _SETTINGS if len({getattr(each, key) for each in projections}) > 1]


def _describe(projection: Projection, key: str) -> str:
    value = getattr(projection, key)
    if key in ("model", "drafter", "tree", "precision"):
        return str(value)
    return f"{key}={round(value, 2):g}" if isinstance(value, float) else f"{key}={value}"


def _heading(projections: Sequence[Projection]) -> str:
    """The settings that they all share."""
    first, varying = projections[0], _varying(projections)
    return ", ".join(
        _describe(first, key) for key in _SETTINGS if key not in varying and getattr(first, key) is not None
    )


def _curves(projections: Sequence[Projection]) -> dict[str, list[Projection]]:
    """By device, engine and whatever else differs."""
    curves: dict[str, list[Projection]] = {}
    varying = _varying(projections)
    for each in projections:
        name = ", ".join([each.device, each.engine, *(_describe(each, key) for key in varying)])
        curves.setdefault(name, []).append(each)
    return {name: sorted(curve, key=lambda each: each.batch_size) for name, curve in curves.items()}


def save(projections: Sequence[Projection], folder: Path, config: dict[str, Any]) -> None:
    record = {"format": FORMAT, "projections": [each.as_json() for each in projections], "config": config}
    with replacing(folder / "projection.json") as scratch:
        scratch.write_text(json.dumps(record, indent=2) + "\n")
    with replacing(folder / "projection.png") as scratch:
        plot_projections(projections).savefig(scratch, format="png")


def print_projections(projections: Sequence[Projection], folder: Path) -> None:
    print(fitted.paragraphs(f"Projection (format {FORMAT}): {_heading(projections)}"), end="\n\n")
    has_speedups = projections[0].predicted_speedup is not None
    curves = _curves(projections)
    for name, curve in curves.items():
        rows = [["batch size", "plain tokens/s", "break-even acceptance length"]]
        if has_speedups:
            rows[0].append("speed-up")
        for each in curve:
            cells = [f"{each.predicted_baseline_tokens_per_second:,.0f}", f"{each.break_even_acceptance_length:.2f}"]
            if has_speedups:
                cells.append(f"{each.predicted_speedup:.2f}×")
            rows.append([str(each.batch_size), *cells])
        print(fitted.paragraphs(f"Predicted for {name}"))
        print(fitted.table(rows), end="\n\n")
    findings = dict.fromkeys(finding for each in projections for finding in each.findings)
    lines = [f"Note: {finding.message}" for finding in findings]
    if not has_speedups:
        lines.append("For a speed-up, set planning.acceptance_length to one measured on this model.")
    lines.append(f"Results: {progress.shortest(folder)}")
    print(fitted.paragraphs(*lines, *(_conclusion(name, curve) for name, curve in curves.items())))


def _conclusion(name: str, curve: Sequence[Projection]) -> str:
    """It speaks of the smallest and the largest batch size."""
    ends = {each.batch_size: each for each in (curve[0], curve[-1])}
    if curve[0].predicted_speedup is not None:
        speedups = [f"{each.predicted_speedup:.2f}× at batch size {size}" for size, each in ends.items()]
        return f"Predicted speed-up for {name}: {', and '.join(speedups)}."
    clauses = [
        f"none at batch size {size}"
        if math.isinf(each.break_even_acceptance_length)
        else f"{each.break_even_acceptance_length:.2f} at batch size {size}"
        for size, each in ends.items()
    ]
    return f"Predicted break-even acceptance length for {name}: {', and '.join(clauses)}."
