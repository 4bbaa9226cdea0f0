"""HTML pages to save or to show in a notebook: a run's report, and a view of an engine's outputs."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specloop.errors import SpecloopError
from specloop.evaluation import other_tools
from specloop.evaluation.results import flattened
from specloop.reporting import header
from specloop.reporting.charts import charts_of
from specloop.reporting.check_text import describe_check
from specloop.reporting.page import framed, render, save_page
from specloop.reporting.stored import Row, read_run
from specloop.reporting.tables import tables_of
from specloop.reporting.verdicts import faster, headlines, lossless

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from specloop.engine import Output


class Report:
    """The HTML report of the run in `folder`. A notebook displays it inline."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._run = read_run(Path(folder).expanduser())

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the page, by default to report.html in the run's folder, and return its path."""
        path = self._run.folder / "report.html" if path is None else Path(path).expanduser()
        return save_page(self._html(), path)

    def figures(self) -> dict[str, "Figure"]:
        """The report's plots as matplotlib figures, by name."""
        from specloop.reporting.figures import draw  # matplotlib takes longer to import than the page to write

        return {name: draw(chart) for name, chart in charts_of(self._run.results).items()}

    def _repr_html_(self) -> str:
        return framed(self._html())

    def __repr__(self) -> str:
        return f"Report({str(self._run.folder)!r})"

    def _html(self) -> str:
        results = self._run.results
        return render(
            self._run.rows,
            results.divergences,
            results=results,
            title=header.title(results),
            facts=header.facts(self._run),
            answers={"Lossless?": lossless(results), "Faster?": faster(results)},
            headlines=list(headlines(results)),
            other_tools=list(other_tools.as_text(results)),
            charts=charts_of(results),
            tables=tables_of(results),
            check=describe_check(results.check) if results.check else [],
            settings=results.settings,
            environment=dict(flattened(results.environment)),
            treatment=dict(flattened(results.model_dump(include={"treatment"})["treatment"])),
        )


class OutputsPage:
    """The HTML page that `show` returns. A notebook displays it inline."""

    def __init__(self, rows: list[Row]) -> None:
        self._page, self._count = render(rows, title="specloop outputs"), len(rows)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the page to `path`, and returns the path."""
        return save_page(self._page, Path(path).expanduser())

    def _repr_html_(self) -> str:
        return framed(self._page)

    def __repr__(self) -> str:
        return f"<a page of {self._count} outputs: display it in a notebook, or call .save(path)>"


def show(outputs: "Output | Iterable[Output]", tokenizer: Any) -> OutputsPage:
    """A page that shows each output's text, with its accepted draft tokens highlighted.

    Outputs that were generated with `trace=True` also show each step's draft tree.
    `tokenizer` is the target's tokenizer, the `Target` or the `Engine`.
    """
    from specloop.engine import Output  # torch, which readers of finished runs do without
    from specloop.reporting.token_text import text_fields

    listed = list(outputs) if isinstance(outputs, Iterable) else [outputs]
    if not listed or not all(isinstance(output, Output) for output in listed):
        raise SpecloopError("show takes what engine.generate returns: an Output, or a list of one or more")
    for holder in ("target", "tokenizer"):
        if not hasattr(tokenizer, "decode"):
            tokenizer = getattr(tokenizer, holder, tokenizer)
    if not hasattr(tokenizer, "decode"):
        raise SpecloopError("show needs the target's tokenizer, or a Target or an Engine that has one")
    return OutputsPage([Row.model_validate(asdict(output) | text_fields(output, tokenizer)) for output in listed])
