"""The figures of `compare`: a bar for each run, a paper's grouped bars, and quality against speed."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from specloop.compare.comparison import Comparison, why_speedup_is_moot
from specloop.compare.names import PLAIN, is_plain
from specloop.compare.paper import name_of
from specloop.compare.pivot import Pivot
from specloop.compare.tables import FIGURES, heading, quality_differences, short_columns
from specloop.evaluation.findings import SPEEDUPS
from specloop.evaluation.intervals import Estimate
from specloop.reporting.figures import COLOURS, TONES, styled
from specloop.reporting.stored import printable

_NO_EFFECT = {"speedup": 1, "speedup_ratio": 1, "acceptance_length": 1, "length_difference": 0}
_RATIOS = (*SPEEDUPS, "speedup_ratio")
_MOST_RUNS = 60
_WIDEST_LINEAR_RANGE = 20  # an interval from two rounds can be vast, and is shown whole on a log scale


def plot(comparison: Comparison) -> Figure:
    """Each bar starts at "no effect", so a loss points the other way from a gain."""
    entries = comparison.entries[:_MOST_RUNS]
    shown = set(short_columns(comparison)) & set(comparison.figures)
    keys = [key for key in _NO_EFFECT if key in shown] or ["acceptance_length"]
    labels = [_filled(entry.flagged_label, 36) for entry in entries]
    if not comparison.has_plain_run:
        labels.append(PLAIN)
    row_height = 0.16 + 0.15 * max(map(_line_count, labels))
    with styled():
        size = 0.6 + 0.085 * _longest_line(labels) + 2.9 * len(keys), 1.2 + row_height * len(labels)
        figure = Figure(figsize=size, dpi=150, layout="constrained")
        panels = figure.subplots(ncols=len(keys), sharey=True, squeeze=False)[0]
        for axes, key in zip(panels, keys, strict=True):
            estimates = [entry.figures[key] for entry in entries]
            if not comparison.has_plain_run:
                estimates.append(Estimate(1) if key in ("speedup", "acceptance_length") else Estimate())
            _draw_bars(axes, key, estimates, moot=_moot_places(comparison, key))
        panels[0].set_yticks(range(len(labels)), labels)
        panels[0].set_ylim(len(labels) - 0.5, -0.5)
        caption = "Lines: 95% intervals. Green: a clear gain. Red: a clear loss. Grey: not clear."
        if any(key in ("speedup_ratio", "length_difference") for key in keys):
            reference = next(entry for entry in comparison.entries if entry.is_reference)
            caption += f" The reference is {reference.label}."
        if len(entries) < len(comparison.entries):
            caption += f" The best {len(entries)} of {len(comparison.entries)}."
        if comparison.warnings:
            caption += " See the warnings."
        figure.supxlabel(_filled(caption, int(size[0] * 14)), fontsize=8)
    return figure


def _moot_places(comparison: Comparison, key: str) -> set[int]:
    """The rows whose speeds show neither a gain nor a loss, whatever their intervals."""
    if key not in _RATIOS:
        return set()
    reference = next(entry.run for entry in comparison.entries if entry.is_reference)
    places = set()
    for place, entry in enumerate(comparison.entries):
        runs = [entry.run]
        if key == "speedup_ratio":  # a plain run drafts nothing, and is still a fair side of a ratio
            runs = [run for run in (entry.run, reference) if not is_plain(run.results.settings)]
        if why_speedup_is_moot(runs):
            places.add(place)
    return places


def _draw_bars(axes: Axes, key: str, estimates: Sequence[Estimate], *, moot: set[int]) -> None:
    origin = _NO_EFFECT[key]
    axes.axvline(origin, color="black", linewidth=0.8)
    for place, (value, low, high) in enumerate(estimates):
        tone = "unclear"
        if low is not None and high is not None:
            axes.plot([low, high], [place, place], color="black", linewidth=1, marker="|")
            if place not in moot and not low <= origin <= high:
                tone = "gain" if low > origin else "loss"
        if value is not None:
            colour = COLOURS[-1] if key == "acceptance_length" else TONES[tone]  # a slower method may accept more
            axes.barh(place, value - origin, 0.6, left=origin, color=colour)
    axes.use_sticky_edges = False
    axes.locator_params(axis="x", nbins=4)
    if key in _RATIOS:
        _mark_as_ratio(axes.xaxis, estimates)
    axes.set_title(heading(key), fontsize=10)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    # As tick labels, the values get room of their own, clear of the bars and the intervals.
    form = FIGURES[key][1] + ("×" if key in _RATIOS else "")
    texts = ["" if estimate.value is None else form.format(estimate.value) for estimate in estimates]
    values = axes.secondary_yaxis("right")
    values.set_yticks(range(len(texts)), texts)
    values.tick_params(length=0)
    values.spines["right"].set_visible(False)


def _mark_as_ratio(axis: XAxis | YAxis, estimates: Iterable[Estimate]) -> None:
    numbers = [1, *(number for estimate in estimates for number in estimate if number is not None)]
    if max(numbers) > _WIDEST_LINEAR_RANGE * min(numbers):
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_minor_formatter(NullFormatter())
    axis.set_major_formatter("{x:g}×")


def plot_pivot(pivot: Pivot) -> Figure:
    """A panel for each group and figure. A speed-up's bar starts at 1×, so a loss points down."""
    groups = list(dict.fromkeys(line.group for line in pivot.lines))
    methods = list(dict.fromkeys(map(name_of, pivot.lines)))
    figures, width = pivot.figures or ["acceptance_length"], 0.8 / len(methods)
    names = [_filled(printable(column), 24) for column in pivot.columns]
    labels = {method: _filled(method, 60) for method in methods}
    with styled():
        inches = max(5.5, 1 + max(0.16 * (len(methods) + 1), 0.3 * max(map(_line_count, names))) * len(names))
        legend_columns = max(1, int(inches / (0.7 + 0.085 * _longest_line(labels.values()))))
        legend_height = 0.2 * max(map(_line_count, labels.values())) * math.ceil(len(methods) / legend_columns)
        height = 1.2 + legend_height + 1.9 * len(groups) * len(figures)
        figure = Figure(figsize=(inches, height), dpi=150, layout="constrained")
        panels = iter(figure.subplots(len(groups) * len(figures), sharex=True, squeeze=False)[:, 0])
        handles = {}
        for group, key in ((group, key) for group in groups for key in figures):
            axes = next(panels)
            axes.set_title(_filled(printable(group), 60), loc="left", fontsize=9)
            axes.set_ylabel(_filled(heading(key), 22))
            origin = 1 if key in _RATIOS or key in _NO_EFFECT else 0
            axes.axhline(origin, color="black", linewidth=0.8)
            lines = [line for line in pivot.lines if line.group == group]
            for line in lines:
                place = methods.index(name := name_of(line))
                values, lows, highs = np.array([line.cells[key][column] for column in pivot.columns], dtype=float).T
                xs = np.arange(len(values)) - 0.4 + (place + 0.5) * width
                colour = _colour(place, len(methods))
                handles[labels[name]] = axes.bar(xs, values - origin, width * 0.9, bottom=origin, color=colour)
                axes.vlines(xs, lows, highs, color="black", linewidth=0.8)
            axes.use_sticky_edges = False
            if key in _RATIOS:
                _mark_as_ratio(axes.yaxis, (cell for line in lines for cell in line.cells[key].values()))
        axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=legend_columns)
    return figure


def plot_quality(comparison: Comparison) -> Figure | None:
    """Each run's difference from plain decoding, by each task metric or else by log-likelihood, against its speed."""
    keys = quality_differences(comparison)
    speed = "speedup" if "speedup" in comparison.figures else "acceptance_length"
    if not keys or all(entry.fidelity == "identical" for entry in comparison.entries):
        return None
    entries = comparison.entries[:20]
    labels = [_filled(entry.flagged_label, 64) for entry in entries]
    with styled():
        size = 1.5 + 4 * len(keys), 3.4 + 0.2 * sum(map(_line_count, labels))
        figure = Figure(figsize=size, dpi=150, layout="constrained")
        for axes, key in zip(figure.subplots(ncols=len(keys), squeeze=False)[0], keys, strict=True):
            axes.axhline(0, color=COLOURS[1], linewidth=0.8, linestyle="--")
            axes.axvline(1, color=COLOURS[1], linewidth=0.8, linestyle="--")
            axes.set(xlabel=f"{heading(speed)}, with 95% intervals", ylabel=_filled(heading(key), 36))
            points = []
            for place, entry in enumerate(entries):
                (x, *across), (y, *up) = np.array([entry.figures[speed], entry.figures[key]], dtype=float)
                colour = _colour(place, len(entries))
                axes.plot(across, [y, y], [x, x], up, color=colour, linewidth=1)
                points += axes.plot(x, y, "s" if entry.fidelity == "lossy" else "o", color=colour)
            if speed in _RATIOS:
                _mark_as_ratio(axes.xaxis, (entry.figures[speed] for entry in entries))
        figure.legend(points, labels, loc="outside lower left", fontsize=8)
    return figure


def _filled(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def _line_count(text: str) -> int:
    return text.count("\n") + 1


def _longest_line(texts: Iterable[str]) -> int:
    return max(len(line) for text in texts for line in text.split("\n"))


def _colour(place: int, count: int) -> Any:
    return COLOURS[place] if count <= len(COLOURS) else colormaps["tab20"](place % 20)
