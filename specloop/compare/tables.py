"""A comparison as text, CSV, Markdown and LaTeX. In each, a formula or markup in a cell stays text."""

import csv
import io
import re
import unicodedata
from typing import Any

from specloop.compare.comparison import Comparison, Entry
from specloop.compare.names import PLAIN, drafter_name, with_flag
from specloop.compare.pivot import Pivot
from specloop.evaluation import other_tools
from specloop.evaluation.findings import codes
from specloop.evaluation.intervals import Estimate
from specloop.reporting import fitted
from specloop.reporting.stored import printable

FIGURES = {
    "acceptance_length": ("acceptance length", "{:.2f}"),
    "length_difference": ("length − reference", "{:+.3f}"),
    "speedup": ("speed-up", "{:.2f}"),
    "speedup_ratio": ("speed-up ÷ reference", "{:.3f}"),
    "tokens_per_second": ("tokens/s", "{:.1f}"),
    "log_likelihood_difference": ("log-likelihood − plain", "{:+.3f}"),
    **{key: (label, "{:.2f}") for key, label in other_tools.LABELS.items()},
}
_PAIRED = ("length_difference", "speedup_ratio")
_WIDEST_PADDED_FOLDER = 12
# pdfLaTeX stops at a Greek letter or a relation that is not written as a command.
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa mu nu xi pi rho sigma tau upsilon phi chi psi omega"
_GREEK_CAPITALS = "Gamma Delta Theta Xi Pi Sigma Phi Psi Omega"
_MATHS = {
    **{unicodedata.lookup(f"GREEK SMALL LETTER {name}"): name for name in _GREEK.split()},
    **{unicodedata.lookup(f"GREEK CAPITAL LETTER {name}"): name for name in _GREEK_CAPITALS.split()},
    **{"λ": "lambda", "Λ": "Lambda", "≤": "le", "≥": "ge", "≈": "approx", "∞": "infty", "÷": "div", "×": "times"},
}
_LATEX = {
    **{character: f"$\\{command}$" for character, command in _MATHS.items()},
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # after \\, a bracket or a star is an argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "−": "$-$",
    "–": "--",
}


def as_text(comparison: Comparison) -> str:
    """The short table, in 80 columns. Warnings name runs by folder, so a folder not named for its method is shown."""
    rows = _short_cells(comparison)
    if any(entry.name.partition(",")[0] != drafter_name(entry.run.results.settings) for entry in comparison.entries):
        folders = ["run", *(printable(entry.name) for entry in comparison.entries), ""]
        methods = ["method", *(with_flag(entry.method, entry.flag) for entry in comparison.entries), PLAIN]
        width = max(len(folder) for folder in folders if len(folder) <= _WIDEST_PADDED_FOLDER)
        for row, folder, method in zip(rows, folders, methods, strict=False):
            row[0] = f"{folder:<{width}}  {method}"
    return f"{fitted.table(rows)}\n\n{fitted.paragraphs(_caption(short_columns(comparison)))}\n"


def short_columns(comparison: Comparison) -> list[str]:
    """Acceptance length and speed-up; what the options ask for; and quality, where it varies."""
    wanted = {"acceptance_length", "speedup", comparison.ranked_by}
    if comparison.has_chosen_reference or "speedup" not in comparison.columns:
        wanted.add("length_difference" if comparison.ranked_by == "acceptance_length" else "speedup_ratio")
    for key in comparison.columns:
        values = {entry.figures[key].value for entry in comparison.entries} - {None}
        if key in quality_differences(comparison) and any(values):
            wanted |= {key, key.removesuffix("_difference")}
        elif key not in FIGURES and len(values) > 1:
            wanted.add(key)
    return [key for key in comparison.columns if key in wanted]


def quality_differences(comparison: Comparison) -> list[str]:
    """Each task metric's difference from plain decoding; or the log-likelihood's, if there is no task metric."""
    keys = [key for key in comparison.figures if key.endswith("_difference") and key != "length_difference"]
    return [key for key in keys if key not in FIGURES] or keys


def _short_cells(comparison: Comparison) -> list[list[str]]:
    keys = short_columns(comparison)
    rows = [["method", *map(heading, keys)]]
    for entry in comparison.entries:
        rows.append([entry.flagged_label, *(_cell(entry, key) for key in keys)])
    if not comparison.has_plain_run:
        rows.append([PLAIN, *(_plain_cell(comparison, key) for key in keys)])
    return rows


def _plain_cell(comparison: Comparison, key: str) -> str:
    """Each run decodes its own baseline, so a score is given only where they all agree, and a speed never."""
    if key in ("acceptance_length", "speedup"):
        return _figure(key, Estimate(1))
    scores = {entry.run.results.metrics.get(f"baseline_{key}") for entry in comparison.entries}
    return "–" if key in FIGURES or len(scores) > 1 else _figure(key, Estimate(scores.pop()))


def as_csv(comparison: Comparison) -> str:
    """Figures keep every digit, and each bound has a column."""
    figures = comparison.figures
    bounded = [key + end for key in figures for end in ("", "_low", "_high")]
    rows: list[list[Any]] = [["run", "reference", "fidelity", *comparison.settings, *bounded]]
    for entry in comparison.entries:
        numbers = [number for key in figures for number in entry.figures[key]]
        rows.append([entry.name, entry.is_reference, entry.fidelity, *map(entry.settings.get, comparison.settings)])
        rows[-1] += numbers
    rows = with_column(rows, "withheld", [entry.withheld for entry in comparison.entries])
    return csv_table(with_column(rows, "findings", [codes(entry.findings) for entry in comparison.entries]))


def with_column(rows: list[list[Any]], header: str, cells: list[str]) -> list[list[Any]]:
    """A last column, unless all its cells are empty."""
    if not any(cells):
        return rows
    return [[*row, cell] for row, cell in zip(rows, [header, *cells], strict=True)]


def csv_table(rows: list[list[Any]]) -> str:
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return file.getvalue()


def as_markdown(comparison: Comparison) -> str:
    """The short table, and then the table of every differing setting and every figure."""
    text = markdown_table(_short_cells(comparison), [_caption(short_columns(comparison)), *warnings(comparison)])
    remark = f"The same runs in full, ranked by {heading(comparison.ranked_by)}. {_caption(comparison.columns)}"
    text += "\n" + markdown_table(_cells(comparison), [remark])
    if cells := _other_tools_cells(comparison):
        text += "\n" + markdown_table(cells, _other_tools_remarks(comparison))
    return text


def markdown_table(cells: list[list[str]], remarks: list[str]) -> str:
    header, *rows = ([_markdown(cell) for cell in row] for row in cells)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n\n".join(["\n".join(lines), *map(_markdown, remarks)]) + "\n"


def as_latex(comparison: Comparison) -> str:
    """The short table, as a tabular for booktabs. The caption and the warnings are comments above it."""
    cells = _short_cells(comparison)
    header, *rows = (" & ".join([latex_text(name), *map(_latex_figure, row)]) + r" \\" for name, *row in cells)
    comments = map(latex_comment, (_caption(short_columns(comparison)), *warnings(comparison)))
    table = [rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, *table, r"\end{tabular}", ""])


def _latex_figure(cell: str) -> str:
    """An interval is set small, to keep the table narrow."""
    return re.sub(r"\(.*, .*\)", r"{\\scriptsize\g<0>}", latex_text(cell))


def latex_comment(line: str) -> str:
    return f"% {line}".replace("^^", "^ ^ ")  # TeX reads ^^M as the end of a line


def heading(key: str) -> str:
    """Any other key is a task metric's."""
    return FIGURES[key][0] if key in FIGURES else printable(re.sub("_difference$", " − plain", key))


def warnings(comparison: Comparison | Pivot) -> list[str]:
    return [f"Warning: {printable(warning)}" for warning in comparison.warnings]


def _cells(comparison: Comparison) -> list[list[str]]:
    shows_fidelity = any(entry.fidelity != "identical" for entry in comparison.entries)
    header = ["run", *map(printable, comparison.settings)]
    if shows_fidelity:
        header.append("fidelity")
    rows = [header + [heading(key) for key in comparison.columns]]
    for entry in comparison.entries:
        row = [printable(entry.name)]
        row += [printable(entry.settings.get(key, "–")) for key in comparison.settings]
        if shows_fidelity:
            row.append(entry.fidelity)
        rows.append(row + [_cell(entry, key) for key in comparison.columns])
    return with_column(rows, "flattered by", [entry.flattered for entry in comparison.entries])


def _other_tools_cells(comparison: Comparison) -> list[list[str]]:
    """Empty if no run recorded such a figure."""
    if not any(key in other_tools.LABELS for key in comparison.figures):
        return []
    rows = [["run", *other_tools.LABELS.values()]]
    for entry in comparison.entries:
        rows.append([printable(entry.name), *(_figure(key, entry.figures[key]) for key in other_tools.LABELS)])
    return rows


def _other_tools_remarks(comparison: Comparison) -> list[str]:
    reasons = [
        f"Where {heading(key)} is missing: {printable(reason)}."
        for entry in comparison.entries
        for key, reason in entry.null_reasons.items()
    ]
    return ["The same runs, as other tools count.", *dict.fromkeys(reasons)]


def _cell(entry: Entry, key: str) -> str:
    if entry.is_reference and key in _PAIRED:
        return "reference"
    if entry.withheld and key == "speedup":
        return printable(entry.withheld)
    return _figure(key, entry.figures[key])


def _figure(key: str, estimate: Estimate) -> str:
    if estimate.value is None:
        return "–"
    form = "{:+.3f}" if key.endswith("_difference") else "{:.3f}"
    if key in FIGURES:
        form = FIGURES[key][1]
    value, low, high = (number is not None and form.format(number).replace("-", "−") for number in estimate)
    unit = "×" if key == "speedup" else ""
    if key not in _PAIRED:
        return f"{value}{unit} ({low}, {high})" if low and key != "tokens_per_second" else f"{value}{unit}"
    if estimate.low is None or estimate.high is None:
        return f"{value} (no interval)"
    even = 0 if key == "length_difference" else 1
    if estimate.low == estimate.high == even:
        return "same"
    return f"{value} ({low}, {high}){'' if estimate.low <= even <= estimate.high else ' *'}"


def _caption(keys: list[str]) -> str:
    caption = "Acceptance length is tokens per step. Brackets hold 95% intervals."
    if any(key in _PAIRED for key in keys):
        caption += " A star marks a clear difference from the reference; 1 in 20 equal runs gets one by chance."
    return caption


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts with =, +, - or @, unless an apostrophe comes first."""
    if value is None or isinstance(value, int | float):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$@{}]|:(?=\S)|(?<=www)\.", r"\\\g<0>", text)


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)
