"""Charts as matplotlib figures. Nothing here touches pyplot, so a notebook keeps its own figures and back end."""

import io
import textwrap
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from specloop.reporting.charts import Bars, Curves, known
from specloop.reporting.stored import printable

COLOURS = ["#0f8b7e", "#8b93a3", "#d9822b", "#6a5acd", "#c2477a", "#3b82c4"]  # page/style.css has the same
TONES = {"gain": "#0f8b7e", "loss": "#d0404e", "unclear": "#b4bac6"}  # of a speed-up's bar
_MOST_ROWS = 40
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
}


class InlineFigure(Figure):
    """A notebook shows a plain `Figure` only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def styled() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def draw(chart: Bars | Curves) -> Figure:
    with styled():
        bars = len(chart.rows[:_MOST_ROWS]) * len(chart.series) if isinstance(chart, Bars) else 13
        figure = InlineFigure(figsize=(6, 1.4 + 0.22 * bars), dpi=120, layout="constrained")
        axes = figure.add_subplot()
        axes.set_title(chart.title, loc="left", fontweight="bold")
        if isinstance(chart, Bars):
            _bars(axes, chart)
        else:
            _curves(axes, chart)
        if len(chart.series) > 1:
            figure.legend(loc="outside lower center", ncols=3)
    return figure


def _curves(axes: Axes, chart: Curves) -> None:
    for name, points in chart.series.items():
        xs, ys = zip(*points, strict=True)
        if name == chart.guide:
            axes.plot(xs, ys, label=name, linestyle="--", linewidth=1, zorder=1)
        else:
            axes.plot(xs, ys, label=name, marker="o" if len(points) < 12 else "")
    for count, point in zip(chart.counts, next(iter(chart.series.values())), strict=False):
        axes.annotate(f"{count:,}", point, (-2, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xticks=chart.ticks(0), yticks=chart.ticks(1))
    axes.set_xlabel(f"{chart.x_label}\n\n{textwrap.fill(chart.caption, 70)}")
    axes.set_ylabel(chart.y_label)


def _bars(axes: Axes, chart: Bars) -> None:
    rows, height = chart.rows[:_MOST_ROWS], 0.8 / len(chart.series)
    limits = chart.limits
    for index, name in enumerate(chart.series):
        places, lengths, colours = [], [], []
        for number, (_, bars) in enumerate(rows):
            place, bar = number - 0.4 + (index + 0.5) * height, bars[index]
            if known(bar.value):
                places.append(place)
                lengths.append(bar.value - chart.origin)
                colours.append(TONES[chart.tone(bar)] if chart.is_speedup else COLOURS[index])
                label = chart.form.format(bar.value)
                axes.annotate(label, (limits[1], place), (6, 0), textcoords="offset points", va="center")
            if bar.bounds:
                axes.plot(bar.bounds, [place, place], color="black", linewidth=1, marker="|")
        if places:
            axes.barh(places, lengths, height * 0.9, left=chart.origin, label=name, color=colours)
    if chart.origin:
        axes.axvline(chart.origin, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [printable(label, 40) for label, _ in rows])
    axes.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5))
    if "%" in chart.form:
        axes.xaxis.set_major_formatter("{x:.0%}")
    elif chart.is_speedup:
        axes.xaxis.set_major_formatter("{x:g}×")
    left_out = (
        f" Only the first {len(rows)} of {len(chart.rows)} rows are shown." if len(rows) < len(chart.rows) else ""
    )
    axes.set_xlabel(textwrap.fill(chart.caption + left_out, 60))
