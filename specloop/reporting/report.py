"""The report of a run, from its folder alone."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from specloop.reporting.charts import charts_of
from specloop.reporting.page import framed, render, save_page
from specloop.reporting.stored import flattened, read_run
from specloop.reporting.verdicts import faster, headlines, lossless

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report:
    """The report of the run in `folder`. As the last value of a notebook's cell, it shows itself."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._run = read_run(Path(folder).expanduser())

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes the page, by default to report.html in the run's folder, and returns its path."""
        path = self._run.folder / "report.html" if path is None else Path(path).expanduser()
        return save_page(self._html(), path)

    def figures(self) -> dict[str, "Figure"]:
        """The page's plots by name, as matplotlib figures."""
        from specloop.reporting.figures import draw  # matplotlib takes longer to import than the page to write

        return {name: draw(chart) for name, chart in charts_of(self._run.results).items()}

    def _repr_html_(self) -> str:
        return framed(self._html())

    def __repr__(self) -> str:
        return f"Report({str(self._run.folder)!r})"

    def _html(self) -> str:
        results = self._run.results
        settings = results.settings
        return render(
            self._run.rows,
            results.divergences,
            results=results,
            title=f"{settings.get('drafter') or 'No drafter'} on {results.environment.get('target')}",
            answers={"Lossless?": lossless(results), "Faster?": faster(results)},
            headlines=list(headlines(results)),
            charts=charts_of(results),
            settings=settings,
            environment=dict(flattened(results.environment)),
        )
