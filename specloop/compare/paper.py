"""A `Pivot` as text, CSV, Markdown and LaTeX."""

from collections.abc import Iterator
from itertools import groupby, product
from typing import Any

from specloop.compare import tables
from specloop.compare.pivot import Line, Pivot
from specloop.evaluation.findings import codes
from specloop.reporting.stored import printable

_CAPTION = "Length is tokens a step. Brackets hold 95% intervals, over prompts and over the runs of a line."
_SYMBOLS = {"speedup": r"$\times$", "acceptance_length": r"$\tau$"}


def name_of(line: Line) -> str:
    name = printable(line.method)
    return f"{name} [{line.flag}]" if line.flag else name


def as_text(pivot: Pivot) -> str:
    return tables.text_table(list(_cells(pivot)), _CAPTION)


def as_markdown(pivot: Pivot) -> str:
    return tables.markdown_table(list(_cells(pivot)), [_CAPTION, *tables.warnings(pivot)])


def as_csv(pivot: Pivot) -> str:
    rows: list[list[Any]] = [["group", "method", "flag", "runs", "figure", "column", "value", "low", "high"]]
    reasons, findings = [], []
    for line, figure, column in product(pivot.lines, pivot.figures, pivot.columns):
        rows.append([line.group, line.method, line.flag, line.runs, figure, column, *line.cells[figure][column]])
        reasons.append(line.reason(figure, column))
        findings.append(codes(line.findings))
    return tables.csv_table(tables.with_column(tables.with_column(rows, "withheld", reasons), "findings", findings))


def as_latex(pivot: Pivot) -> str:
    """For booktabs and graphicx. It shrinks to the line's width if it is wider."""
    width = 2 + len(pivot.columns)
    caption = "Scripts give the 95% interval. Bold: the best lossless method of a group, significant or not."
    lines = [
        *map(tables.latex_comment, (caption, *tables.warnings(pivot))),
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        r"\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.2}%",
        rf"\begin{{tabular}}{{@{{}}ll{'c' * len(pivot.columns)}@{{}}}}",
        r"\toprule",
        " & ".join(["", "", *map(_stacked, pivot.columns)]) + r" \\",
    ]
    for group, members in groupby(pivot.lines, lambda line: line.group):
        title = rf"\multicolumn{{{width}}}{{@{{}}l}}{{\itshape {tables.latex_text(printable(group))}}} \\"
        lines.append(r"\midrule")
        if group:
            lines.append(title)
        for line in members:
            for place, figure in enumerate(pivot.figures):
                name = "" if place else tables.latex_text(name_of(line))
                cells = [_latex(pivot, line, figure, column) for column in pivot.columns]
                symbol = _SYMBOLS.get(figure) or tables.latex_text(printable(figure))
                lines.append(" & ".join([name, symbol, *cells]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""])


def _stacked(heading: str) -> str:
    """A long heading breaks at its spaces and underscores, since the widest sets its column's width."""
    words = printable(heading).replace("_", " ").split() if len(heading) > 9 else [printable(heading)]
    return r"\shortstack{" + r"\\".join(map(tables.latex_text, words)) + "}"


def _latex(pivot: Pivot, line: Line, figure: str, column: str) -> str:
    if reason := line.reason(figure, column):
        return _stacked(reason)
    value, low, high = line.cells[figure][column]
    bold = pivot.is_best(line, figure, column)
    if value is None:
        return "--"
    scripts = "" if low is None or high is None else rf"\,_{{{low:.2f}}}^{{{high:.2f}}}"
    return rf"$\mathbf{{{value:.2f}}}{scripts}$" if bold else f"${value:.2f}{scripts}$"


def _cells(pivot: Pivot) -> Iterator[list[str]]:
    first_column = 0 if any(line.group for line in pivot.lines) else 1  # the group's is left out if it is empty
    header = ["group", "method", "runs", "figure", *map(printable, pivot.columns)]
    yield header[first_column:]
    for line in pivot.lines:
        for figure in pivot.figures:
            cells = [
                printable(line.reason(figure, each)) or _plain(*line.cells[figure][each]) for each in pivot.columns
            ]
            start = [printable(line.group), name_of(line), str(line.runs), tables.heading(figure)]
            yield start[first_column:] + cells


def _plain(value: float | None, low: float | None, high: float | None) -> str:
    return "–" if value is None else f"{value:.2f}" + ("" if low is None else f" ({low:.2f}, {high:.2f})")
