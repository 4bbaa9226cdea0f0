"""python -m specloop.compare RUNS...: which setting is best, and is the difference real?"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specloop.compare import RANKINGS
from specloop.errors import SpecloopError

_LAYOUT = ("rows", "columns", "within", "mean_over", "figures")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m specloop.compare",
        description="Say which runs are lossless, which is fastest, and whether its lead is clear.",
    )
    parser.add_argument("runs", nargs="+", metavar="RUNS", help="folders of runs or of sweeps")
    parser.add_argument(
        "--reference", metavar="RUN", help="a run's folder, or its name in the table (default: the first)"
    )
    parser.add_argument("--by", choices=RANKINGS, help="the ranking (default: speedup, if every run was timed)")
    parser.add_argument(
        "--out", metavar="FOLDER", type=Path, help="write comparison.csv, .md, .tex, .png and .pdf there"
    )
    table = parser.add_argument_group("a paper's table", "KEYS are settings, with commas between them.")
    keys: dict[str, Any] = dict(metavar="KEYS", type=lambda text: text.split(","), action="extend", default=[])
    table.add_argument("--rows", **keys, help="a line for each value (default: drafter)")
    table.add_argument(
        "--columns", metavar="KEY", help="category, task (Spec-Bench's six), turn, context_length, or a setting"
    )
    table.add_argument("--within", **keys, help="compare only the runs that agree in these")
    table.add_argument("--mean-over", **keys, help="pool the runs that differ in these, such as sampling.seed")
    table.add_argument(
        "--figures",
        **keys,
        help="of speedup, acceptance_length and the task metrics (the default), or such as spec_bench_speedup",
    )
    table.add_argument(
        "--label", metavar="NAME=LABEL", action="append", default=[], help="rename a method, a group or a column"
    )
    options = parser.parse_intermixed_args(arguments)
    layout = {key: value for key in _LAYOUT if (value := getattr(options, key))}
    if (layout or options.label) and (options.reference or options.by):
        parser.error("--reference and --by are for the list of runs, and do not go with a paper's table")
    if unsplit := [label for label in options.label if "=" not in label]:
        parser.error(f"--label takes NAME=LABEL, got {unsplit[0]!r}")
    print("Reading the runs", file=sys.stderr, flush=True)

    # Imported late, so that --help and the line above do not wait for them.
    from specloop.compare.comparison import compare
    from specloop.compare.output import show
    from specloop.compare.pivot import pivot

    try:
        laid_out = pivot(options.runs, labels=options.label, **layout) if layout or options.label else None
        comparison = compare(options.runs, reference=options.reference, by=options.by)
        show(comparison, laid_out, folder=options.out and options.out.expanduser())
    except SpecloopError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
