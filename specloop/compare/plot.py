"""A comparison as a forest plot: a row for each run, and a panel for each figure."""

import textwrap

from matplotlib.figure import Figure

from specloop.compare.comparison import Comparison, label
from specloop.compare.tables import FIGURES
from specloop.reporting.figures import COLOURS, styled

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
        figure.supxlabel(caption + " See the warnings." * bool(comparison.warnings), fontsize=8)
    return figure
