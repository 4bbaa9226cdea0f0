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
        bars = len(chart.rows[:_MOST_ROWS]) * len(chart.series) if isinstance(chart, Bars) else 9
        figure = InlineFigure(figsize=(6, 1.4 + 0.22 * bars), dpi=120, layout="constrained")
        axes = figure.add_subplot()
        axes.set_title(chart.title, loc="left", fontweight="bold")
        if isinstance(chart, Bars):
            _bars(axes, chart)
        else:
            for name, points in chart.series.items():
                axes.plot(*zip(*points, strict=True), label=name, marker="o" if len(points) < 12 else "")
            axes.set_xlabel(chart.caption)
        if len(chart.series) > 1:
            figure.legend(loc="outside lower center", ncols=3)
    return figure


def _bars(axes: Axes, chart: Bars) -> None:
    rows, height = chart.rows[:_MOST_ROWS], 0.8 / len(chart.series)
    for index, name in enumerate(chart.series):
        places, values = [], []
        for number, (_, bars) in enumerate(rows):
            place, (value, interval) = number - 0.4 + (index + 0.5) * height, bars[index]
            if known(value):
                places.append(place)
                values.append(value)
                label = chart.form.format(value)
                axes.annotate(label, (chart.end, place), (6, 0), textcoords="offset points", va="center")
            if interval:
                axes.plot(interval, [place, place], color="black", linewidth=1, marker="|")
        axes.barh(places, values, height * 0.9, label=name, color=COLOURS[index])
    axes.set_yticks(range(len(rows)), [printable(label, 40) for label, _ in rows])
    axes.set(xlim=(0, chart.end), ylim=(len(rows) - 0.5, -0.5))
    if "%" in chart.form:
        axes.xaxis.set_major_formatter("{x:.0%}")
    left_out = f" The first {len(rows)} of {len(chart.rows)}." if len(rows) < len(chart.rows) else ""
    axes.set_xlabel(textwrap.fill(chart.caption + left_out, 60))
