"""A paper's table: methods down, categories or a setting across, in groups, and pooled over seeds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from operator import truediv
from typing import Any

import numpy as np

from specloop import released
from specloop.compare.comparison import caveats, differing
from specloop.compare.paired import emitted_and_steps, max_acceptance_length, timings, turns_by_prompt
from specloop.compare.pooled import Units, pooled
from specloop.compare.provenance import unexplained
from specloop.compare.runs import find_runs, names_of
from specloop.errors import SpecloopError, require_choice
from specloop.evaluation import other_tools
from specloop.evaluation.findings import FLATTERING, SPEEDUPS, in_brief
from specloop.evaluation.intervals import FEWEST_UNITS, Estimate, from_log, proportion_interval
from specloop.evaluation.results import Results
from specloop.evaluation.spec_bench import TASKS, task_of
from specloop.findings import Finding
from specloop.reporting.check_text import gaps
from specloop.reporting.stored import Row, StoredRun, printable

OVERALL = "all"
_PARTS = ("category", "task")


@dataclass(frozen=True)
class Line:
    """One method in one group. `cells` is by figure, and then by column."""

    group: str
    method: str
    flag: str  # empty if it is lossless, and nothing flatters it
    runs: int
    cells: dict[str, dict[str, Estimate]]
    withheld: dict[str, str]  # by column: why it has no speed-up, in brief
    findings: list[Finding]

    def reason(self, figure: str, column: str) -> str:
        """What stands in the figure's place, if anything."""
        return self.withheld[column] if figure in SPEEDUPS else ""

    def has(self, figure: str) -> bool:
        return any(cell.value is not None or self.reason(figure, column) for column, cell in self.cells[figure].items())


@dataclass(frozen=True)
class Pivot:
    lines: list[Line]
    columns: list[str]
    figures: list[str]
    warnings: list[str]

    def is_best(self, line: Line, figure: str, column: str) -> bool:
        """Among the lossless methods of its own group."""
        rivals = [each for each in self.lines if each.group == line.group and not each.flag]
        values = [value for each in rivals if (value := each.cells[figure][column].value) is not None]
        return not line.flag and len(values) > 1 and line.cells[figure][column].value == max(values)


def pivot(
    paths: Sequence[str],
    *,
    rows: Sequence[str] = (),
    columns: str | None = None,
    within: Sequence[str] = (),
    mean_over: Sequence[str] = (),
    labels: Sequence[str] = (),
    figures: Sequence[str] = (),
) -> Pivot:
    """Runs share a line only if they differ in nothing but `mean_over`.

    Any other difference goes into its name, whether it is in their settings or in their `provenance`.
    """
    found, warnings = find_runs(paths)
    runs, rows = list({run.folder.resolve(): run for run in found}.values()), rows or ["drafter"]
    unused = set(labels)

    def named(name: str) -> str:
        """Either side of NAME=LABEL may hold an =, so a label is found by its name."""
        label = next((label for label in labels if label.startswith(f"{name}=")), None)
        unused.discard(label)
        return name if label is None else label[len(name) + 1 :]

    across = [] if columns is None or columns in _PARTS else [columns]
    for flag, keys in (("--rows", rows), ("--columns", across), ("--within", within), ("--mean-over", mean_over)):
        _require_settings(flag, keys, runs)
    metrics = list(dict.fromkeys(name for run in runs for name in run.results.task_metrics))
    known = ["speedup", "acceptance_length", *metrics]
    for figure in figures:
        require_choice("--figures", figure, [*known, *other_tools.LABELS])

    names, lines = dict(zip(map(id, runs), names_of(runs), strict=True)), list[Line]()
    parts = _parts(runs, columns)
    for group, members in _grouped(runs, within).items():
        title = ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in zip(within, group, strict=True))
        warnings += caveats(members, [names[id(run)] for run in members], members[0], [*mean_over, *across])
        for method, alike in _methods(members, rows, [*mean_over, *across]):
            by_column = _grouped(alike, across)
            pools = {column: by_column.get((column,) * len(across), []) for column in parts}
            cells = {
                figure: {named(column): _estimate(figure, pools[column], part) for column, part in parts.items()}
                for figure in figures or known
            }
            withheld = {
                named(column): in_brief(finding for run in pool for finding in run.results.against_speedup)
                for column, pool in pools.items()
            }
            findings = [finding for run in alike for finding in run.results.findings]
            lines.append(Line(named(title), named(method), _flag(alike), len(alike), cells, withheld, findings))
    if unused:
        choices = ", ".join(dict.fromkeys(line.method for line in lines))
        raise SpecloopError(f"--label: {min(unused)!r} names nothing in the table, whose methods are {choices}")
    if len({named(column) for column in parts}) < len(parts):
        raise SpecloopError("--label gives two columns the same name")
    if len({(line.group, line.method, line.flag) for line in lines}) < len(lines):
        raise SpecloopError("--label gives two lines the same name")
    warnings += _missing(figures, runs, names_of(runs))
    shown = [figure for figure in figures or known if any(line.has(figure) for line in lines)]
    return Pivot(lines, [named(column) for column in parts], shown, warnings)


def _missing(figures: Sequence[str], runs: Sequence[StoredRun], names: Sequence[str]) -> Iterator[str]:
    for name, run in zip(names, runs, strict=True):
        for figure in figures:
            if reason := run.results.null_reasons.get(figure):
                yield f"Run {name} has no {figure}: {reason}."


def _require_settings(flag: str, keys: Sequence[str], runs: Sequence[StoredRun]) -> None:
    settings = {key for run in runs for key in run.results.settings}
    if unknown := [key for key in keys if key not in settings]:
        choices = [*settings, *_PARTS] if flag == "--columns" else settings
        near = get_close_matches(unknown[0], choices, cutoff=0.4)
        raise SpecloopError(f"{flag}: no run has a setting {unknown[0]!r}; the nearest are {', '.join(near) or 'none'}")


def _grouped(runs: Sequence[StoredRun], keys: Sequence[str]) -> dict[tuple[str, ...], list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        settings = run.results.settings
        groups[tuple(_text(released.setting(settings, key)) for key in keys)].append(run)
    return groups


def _text(value: Any) -> str:
    if value is None:
        return "none"
    return f"{value:.15g}" if isinstance(value, float) else printable(value)


def _methods(
    runs: Sequence[StoredRun], rows: Sequence[str], free: Sequence[str]
) -> Iterator[tuple[str, list[StoredRun]]]:
    for values, members in _grouped(runs, rows).items():
        keys = [key for key in differing([run.results.settings for run in members]) if key not in free]
        for others, alike in _grouped(members, keys).items():
            pairs = [f"{key}={value}" for key, value in zip(keys, others, strict=True) if value != "none"]
            for facts, same in _by_provenance(alike).items():
                yield " ".join([*values, *pairs, *facts]), same


def _by_provenance(runs: Sequence[StoredRun]) -> dict[tuple[str, ...], list[StoredRun]]:
    groups = defaultdict(list)
    for run, facts in zip(runs, unexplained(runs, differing([run.results.settings for run in runs])), strict=True):
        groups[tuple(f"{name}={value}" for name, value in facts.items())].append(run)
    return groups


def _parts(runs: Sequence[StoredRun], columns: str | None) -> dict[str, Sequence[str] | None]:
    """Each column's categories, or None for all."""
    categories = list(dict.fromkeys(row.category for run in runs for row in run.rows))
    if columns == "task":
        if others := [name for name in categories if task_of(name) is None]:
            raise SpecloopError(f"--columns task is for Spec-Bench, which has no {others[0]!r}; use --columns category")
        return {**{task: names for task, names in TASKS.items() if {*names} & {*categories}}, OVERALL: None}
    if columns == "category":
        return {
            **{"'all'" if name == OVERALL else name: [name] for name in categories if categories[1:]},
            OVERALL: None,
        }
    return dict.fromkeys([OVERALL] if columns is None else [value for (value,) in _grouped(runs, [columns])])


def _flag(runs: Sequence[StoredRun]) -> str:
    standings = {run.results.standing for run in runs}
    if any(run.results.check and gaps(run.results.check) for run in runs):
        standings.add("partly shown")
    worst_first = ("NOT LOSSLESS", "failed turns", "lossy", "unproven", "not checked", "partly shown")
    worst = next((flag for flag in worst_first if flag in standings), "")
    flattered = in_brief(finding for run in runs for finding in run.results.findings if finding.code in FLATTERING)
    return ", ".join(filter(None, [worst, flattered]))


def _estimate(figure: str, runs: Sequence[StoredRun], categories: Sequence[str] | None) -> Estimate:
    prompts = [_prompts(run, categories) for run in runs]
    count = len({key for run in prompts for key in run})
    if figure == "speedup":
        rounds = [_rounds(run, categories) for run in runs]
        logs = pooled(rounds, lambda a, b, c, d: np.log(a / b / (c / d)), fewest=2)  # a round may hold many prompts
        speedup = Estimate(*(None if log is None else from_log(log) for log in logs))
        return speedup if count >= FEWEST_UNITS else Estimate(speedup.value)
    if figure == "acceptance_length":
        length = pooled([{key: emitted_and_steps(rows) for key, rows in run.items()} for run in prompts], truediv)
        return length.within(1, max(map(max_acceptance_length, runs), default=1))
    if figure in other_tools.LENGTHS:
        return _other_length(figure, prompts)
    if figure == other_tools.SPEEDUP:
        return _spec_bench_speedup(runs, categories)
    scores = [
        {key: [row.scores[figure] for row in rows if figure in row.scores] for key, rows in run.items()}
        for run in prompts
    ]
    units = [{key: [sum(values), len(values)] for key, values in run.items()} for run in scores]
    value, low, high = estimate = pooled(units, truediv)
    binary = all(score in (0, 1) for run in scores for values in run.values() for score in values)
    if value is None or low is None or high is None or not binary:
        return estimate
    # Wilson's over the prompts keeps a width where every score is the same.
    least, most = proportion_interval(value * count, count)
    if len(runs) == 1:
        return Estimate(value, least, most)
    return Estimate(value, min(low, least), max(high, most)).within(0, 1)


def _other_length(figure: str, runs: Sequence[dict[Any, list[Row]]]) -> Estimate:
    try:
        units = [
            {key: other_tools.share_of(figure, (row for row in rows if not row.repeat)) for key, rows in run.items()}
            for run in runs
        ]
    except other_tools.Unknowable:
        return Estimate()
    return pooled(units, truediv).within(1, np.inf)


def _spec_bench_speedup(runs: Sequence[StoredRun], categories: Sequence[str] | None) -> Estimate:
    """Spec-Bench takes the mean over runs. That mean has no interval here."""
    estimates = [_recorded(other_tools.SPEEDUP, run.results, categories) for run in runs]
    if len(estimates) == 1:
        return estimates[0]
    values = [estimate.value for estimate in estimates if estimate.value is not None]
    return Estimate(sum(values) / len(values)) if values and len(values) == len(runs) else Estimate()


def _recorded(figure: str, results: Results, categories: Sequence[str] | None) -> Estimate:
    """Of the whole run, of one category, or of the task that several categories make up."""
    if categories is None:
        return Estimate(results.metrics.get(figure), *(results.intervals.get(figure) or ()))
    if len(categories) == 1:
        part = results.by_category.get(categories[0])
    else:
        part = results.by_task.get(task_of(categories[0]) or "")
    if part is None:
        return Estimate()
    return Estimate(part.contents().get(figure), *(part.intervals.get(figure) or ()))


def _is_in(row: Row, categories: Sequence[str] | None) -> bool:
    return categories is None or row.category in categories


def _prompts(run: StoredRun, categories: Sequence[str] | None) -> dict[Any, list[Row]]:
    prompts = {key: [row for row in rows if _is_in(row, categories)] for key, rows in turns_by_prompt(run).items()}
    return {key: rows for key, rows in prompts.items() if rows}


def _rounds(run: StoredRun, categories: Sequence[str] | None) -> Units:
    """Empty unless each of these categories' turns was timed in a round without other categories."""
    rounds = enumerate(zip(run.results.rounds or (), timings(run), strict=False))
    units: Units = {
        place: sums for place, (round, sums) in rounds if categories is None or round.category in categories
    }
    tokens = sum(len(row.token_ids) for row in run.rows if _is_in(row, categories) and not row.repeat)
    return units if sum(unit[0] for unit in units.values()) == tokens else {}
