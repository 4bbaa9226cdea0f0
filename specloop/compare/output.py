"""What the command prints, and the files that it writes."""

import sys
from pathlib import Path

from specloop.compare import answer, paper, tables
from specloop.compare.comparison import Comparison
from specloop.compare.pivot import Pivot
from specloop.reporting.fitted import paragraphs
from specloop.storage import replacing


def show(comparison: Comparison, pivot: Pivot | None = None, *, folder: Path | None = None) -> None:
    """Print the table, the warnings and the answer; with `folder`, write the files too. `pivot` replaces the table."""
    print(tables.as_text(comparison) if pivot is None else paper.as_text(pivot), flush=True)
    for warning in tables.warnings(pivot or comparison):
        print(paragraphs(warning), file=sys.stderr, flush=True)
    if folder is not None:
        save(comparison, pivot, folder)
        print(paragraphs(f"Tables and plot: {folder}"))
    print(paragraphs(*(answer.of_comparison(comparison) if pivot is None else answer.of_pivot(pivot))), flush=True)


def save(comparison: Comparison, pivot: Pivot | None, folder: Path) -> None:
    from specloop.compare.plot import plot, plot_pivot, plot_quality  # matplotlib is slow to import

    if pivot is None:
        texts = tables.as_csv(comparison), tables.as_markdown(comparison), tables.as_latex(comparison)
    else:
        texts = paper.as_csv(pivot), paper.as_markdown(pivot), paper.as_latex(pivot)
    for suffix, text in zip(("csv", "md", "tex"), texts, strict=True):
        with replacing(folder / f"comparison.{suffix}") as scratch:
            scratch.write_text(text, encoding="utf-8")
    figures = {"comparison": plot(comparison) if pivot is None else plot_pivot(pivot)}
    if (quality := plot_quality(comparison)) is not None:
        figures["quality"] = quality
    for name, figure in figures.items():
        for suffix in ("png", "pdf"):
            with replacing(folder / f"{name}.{suffix}") as scratch:
                figure.savefig(scratch, format=suffix)
