"""A `Pivot` as text, CSV, Markdown and LaTeX."""

from collections.abc import Iterator
from itertools import groupby, product
from typing import Any

from specloop.compare import tables
from specloop.compare.names import PLAIN, with_flag
from specloop.compare.pivot import Line, Pivot
from specloop.evaluation.findings import codes
from specloop.reporting import fitted
from specloop.reporting.stored import printable

_CAPTION = "Acceptance length is tokens per step. Brackets hold 95% intervals."
_SYMBOLS = {"speedup": r"$\times$", "acceptance_length": r"$\tau$"}


def name_of(line: Line) -> str:
    return with_flag(printable(line.name), line.flag)


def as_text(pivot: Pivot) -> str:
    """For each group: one table with the figures across; or with `--columns`, a table for each figure."""
    parts = []
    for group in dict.fromkeys(line.group for line in pivot.lines):
        if group:
            parts.append(fitted.paragraphs(printable(group)))
        if len(pivot.columns) == 1:
            headings = {(figure, pivot.columns[0]): tables.heading(figure) for figure in pivot.figures}
            parts.append(_text_table(pivot, group, "method", headings))
            continue
        for figure in pivot.figures:
            headings = {(figure, column): printable(column) for column in pivot.columns}
            parts.append(_text_table(pivot, group, tables.heading(figure), headings))
    return "\n\n".join([*parts, fitted.paragraphs(_CAPTION)]) + "\n"


def _text_table(pivot: Pivot, group: str, title: str, headings: dict[tuple[str, str], str]) -> str:
    """`headings` is by figure and column."""
    rows = [[title, *headings.values()]]
    for line in pivot.lines:
        if line.group == group:
            pooled = max(len(ranked.runs) for ranked in line.ranked.values())
            name = name_of(line) if pooled == 1 else f"{name_of(line)} ({pooled} runs)"
            rows.append([name, *(_cell(line, figure, column) for figure, column in headings)])
    if pivot.lacks_plain_run(group) and any(figure in _SYMBOLS for figure, _ in headings):
        rows.append([PLAIN, *("1.00" if figure in _SYMBOLS else "–" for figure, _ in headings)])
    return fitted.table(rows)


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
    caption = (
        "Scripts give the 95% interval. Bold: the best lossless method of a group, significant or not. "
        "A speed-up below 1 is never bold."
    )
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
        if pivot.lacks_plain_run(group):
            for place, figure in enumerate(_of_plain_decoding(pivot)):
                cells = ["$1.00$"] * len(pivot.columns)
                lines.append(" & ".join(["" if place else PLAIN, _SYMBOLS[figure], *cells]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""])


def _of_plain_decoding(pivot: Pivot) -> list[str]:
    """The table's figures that are 1 for plain decoding, by definition."""
    return [figure for figure in pivot.figures if figure in _SYMBOLS]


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
    for group, members in groupby(pivot.lines, lambda line: line.group):
        for line, figure in product(members, pivot.figures):
            start = [printable(group), name_of(line), str(line.runs), tables.heading(figure)]
            yield start[first_column:] + [_cell(line, figure, column) for column in pivot.columns]
        if pivot.lacks_plain_run(group):
            for figure in _of_plain_decoding(pivot):
                start = [printable(group), PLAIN, "–", tables.heading(figure)]
                yield start[first_column:] + ["1.00"] * len(pivot.columns)


def _cell(line: Line, figure: str, column: str) -> str:
    return printable(line.reason(figure, column)) or _plain(*line.cells[figure][column])


def _plain(value: float | None, low: float | None, high: float | None) -> str:
    return "–" if value is None else f"{value:.2f}" + ("" if low is None else f" ({low:.2f}, {high:.2f})")
