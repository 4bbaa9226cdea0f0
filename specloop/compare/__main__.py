"""python -m specloop.compare RUNS...: which setting is best, and is the difference real?"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from specloop.compare import tables
from specloop.compare.comparison import RANKINGS, Comparison, compare
from specloop.errors import SpecloopError
from specloop.storage import replacing


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m specloop.compare",
        description="Compare runs by the settings that differ, with paired 95% intervals against a reference.",
    )
    parser.add_argument("runs", nargs="+", metavar="RUNS", help="folders of runs or of sweeps")
    parser.add_argument(
        "--reference", metavar="RUN", help="a run's folder, or its name in the table (default: the first)"
    )
    parser.add_argument("--by", choices=RANKINGS, help="the ranking (default: speedup, if every run was timed)")
    parser.add_argument(
        "--out", metavar="FOLDER", type=Path, help="write comparison.csv, .md, .tex, .png and .pdf there"
    )
    options = parser.parse_intermixed_args(arguments)
    try:
        comparison = compare(options.runs, reference=options.reference, by=options.by)
        print(tables.as_text(comparison), end="", flush=True)
        for warning in tables.warnings(comparison):
            print(warning, file=sys.stderr)
        if options.out is not None:
            _save(comparison, options.out.expanduser())
    except SpecloopError as error:
        sys.exit(f"error: {error}")


def _save(comparison: Comparison, folder: Path) -> None:
    from specloop.compare.plot import plot  # matplotlib is slow to import

    for suffix, write in (("csv", tables.as_csv), ("md", tables.as_markdown), ("tex", tables.as_latex)):
        with replacing(folder / f"comparison.{suffix}") as scratch:
            scratch.write_text(write(comparison), encoding="utf-8")
    figure = plot(comparison)
    for suffix in ("png", "pdf"):
        with replacing(folder / f"comparison.{suffix}") as scratch:
            figure.savefig(scratch, format=suffix)
    print(f"Tables and plot: {folder}")


if __name__ == "__main__":
    main()
