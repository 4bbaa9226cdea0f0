"""The figures of `compare`: a forest plot of runs, a paper's bars, and quality against speed."""

import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from specloop.compare.comparison import Comparison, label
from specloop.compare.paper import name_of
from specloop.compare.pivot import Pivot
from specloop.compare.tables import FIGURES, heading
from specloop.reporting.figures import COLOURS, styled
from specloop.reporting.stored import printable

_NO_EFFECT = {"acceptance_length": 1, "length_difference": 0, "speedup": 1, "speedup_ratio": 1}
_MOST_RUNS = 60


def plot(comparison: Comparison) -> Figure:
    entries = comparison.entries[:_MOST_RUNS]
    keys = [key for key in comparison.figures if key in _NO_EFFECT] or ["acceptance_length"]
    labels = [textwrap.fill(label(entry), 48, max_lines=4) for entry in entries]
    row_height = 0.14 + 0.15 * max(text.count("\n") + 1 for text in labels)
    with styled():
        figure = Figure(figsize=(3.4 + 2.1 * len(keys), 1.1 + row_height * len(entries)), dpi=150, layout="constrained")
        panels = figure.subplots(ncols=len(keys), sharey=True, squeeze=False)[0]
        for axes, key in zip(panels, keys, strict=True):
            axes.axvline(_NO_EFFECT[key], color=COLOURS[1], linewidth=0.8, linestyle="--")
            for place, entry in enumerate(entries):
                value, low, high = entry.figures[key]
                colour = COLOURS[1 if entry.is_reference else 0]
                if low is not None:
                    axes.plot([low, high], [place, place], color=colour, linewidth=1.8)
                if value is not None:
                    axes.plot(value, place, "o", color=colour, markerfacecolor="white" if low is None else colour)
            axes.set_title(FIGURES[key][0], fontsize=10)
            axes.grid(axis="y", color="#e8eaee")
            axes.locator_params(axis="x", nbins=4)
            axes.tick_params(axis="y", length=0)
            axes.spines["left"].set_visible(False)
        panels[0].set_yticks(range(len(entries)), labels)
        panels[0].set_ylim(len(entries) - 0.5, -0.5)
        caption = "95% intervals. Grey: the reference. Hollow: no interval."
        if len(entries) < len(comparison.entries):
            caption += f" The best {len(entries)} of {len(comparison.entries)}."
        if comparison.warnings:
            caption += " See the warnings."
        figure.supxlabel(caption, fontsize=8)
    return figure


def plot_pivot(pivot: Pivot) -> Figure:
    """A panel for each group and figure."""
    groups, methods = (list(dict.fromkeys(map(key, pivot.lines))) for key in (lambda line: line.group, name_of))
    figures, width = pivot.figures or ["acceptance_length"], 0.8 / len(methods)
    with styled():
        size = max(5, 1 + 0.16 * (len(methods) + 1) * len(pivot.columns)), 1.2 + 1.8 * len(groups) * len(figures)
        figure = Figure(figsize=size, dpi=150, layout="constrained")
        panels = iter(figure.subplots(len(groups) * len(figures), sharex=True, squeeze=False)[:, 0])
        handles = {}
        for group, key in ((group, key) for group in groups for key in figures):
            (axes := next(panels)).set_title(printable(group), loc="left", fontsize=9)
            axes.set_ylabel(heading(key))
            if key in _NO_EFFECT:
                axes.axhline(1, color="black", linewidth=0.6, linestyle="--")
            for line in (line for line in pivot.lines if line.group == group):
                place = methods.index(name := name_of(line))
                values, lows, highs = np.array([line.cells[key][column] for column in pivot.columns], dtype=float).T
                xs = np.arange(len(values)) - 0.4 + (place + 0.5) * width
                handles[name] = axes.bar(xs, values, width * 0.9, color=_colour(place, len(methods)))
                axes.vlines(xs, lows, highs, color="black", linewidth=0.8)
            tallest = np.nanmax([0.1, *(bar.get_height() for bar in axes.patches)])
            axes.set_ylim(top=min(axes.get_ylim()[1], 1.5 * tallest))  # an interval over two prompts can be vast
        names = [printable(column, 24) for column in pivot.columns]
        axes.set_xticks(range(len(names)), names, rotation=25, ha="right")
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=3)
    return figure


def plot_quality(comparison: Comparison) -> Figure | None:
    """Each run's difference from plain decoding, by each task metric or else by log-likelihood, against its speed."""
    keys = [key for key in comparison.figures if key.endswith("_difference") and key != "length_difference"]
    keys = [key for key in keys if key not in FIGURES] or keys
    speed = "speedup" if "speedup" in comparison.figures else "acceptance_length"
    if not keys or all(entry.fidelity == "identical" for entry in comparison.entries):
        return None
    entries = comparison.entries[:20]
    with styled():
        figure = Figure(figsize=(1.5 + 4 * len(keys), 3.4 + 0.2 * len(entries)), dpi=150, layout="constrained")
        for axes, key in zip(figure.subplots(ncols=len(keys), squeeze=False)[0], keys, strict=True):
            axes.axhline(0, color=COLOURS[1], linewidth=0.8, linestyle="--")
            axes.set(xlabel=f"{heading(speed)}, with 95% intervals", ylabel=heading(key))
            points = []
            for place, entry in enumerate(entries):
                (x, *across), (y, *up) = np.array([entry.figures[speed], entry.figures[key]], dtype=float)
                colour = _colour(place, len(entries))
                axes.plot(across, [y, y], [x, x], up, color=colour, linewidth=1)
                points += axes.plot(x, y, "s" if entry.fidelity == "lossy" else "o", color=colour)
        figure.legend(points, [printable(label(entry), 80) for entry in entries], loc="outside lower left", fontsize=8)
    return figure


def _colour(place: int, count: int) -> Any:
    return COLOURS[place] if count <= len(COLOURS) else colormaps["tab20"](place % 20)
