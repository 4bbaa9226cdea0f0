"""A paper's table: methods down, categories or a setting across, in groups, and pooled over seeds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from operator import truediv
from typing import Any, NamedTuple

import numpy as np

from specloop import released
from specloop.compare.comparison import caveats, flag_of, why_speedup_is_moot
from specloop.compare.names import differing, drafter_name, is_plain, method_names, setting_text
from specloop.compare.paired import emitted_and_steps, max_acceptance_length, timings, turns_by_prompt
from specloop.compare.parts import KINDS, OVERALL, Part, parts_by_heading
from specloop.compare.pooled import Units, pooled
from specloop.compare.provenance import unexplained
from specloop.compare.runs import find_runs, names_of
from specloop.errors import SpecloopError, require_choice
from specloop.evaluation import other_tools
from specloop.evaluation.findings import SPEEDUPS, in_brief
from specloop.evaluation.intervals import FEWEST_UNITS, Estimate, from_log, proportion_interval
from specloop.evaluation.results import Results
from specloop.findings import Finding
from specloop.reporting.stored import Row, StoredRun

_NAMING = ("drafter", "method")
_RANKED_BY = ("speedup", "acceptance_length")


class Ranked(NamedTuple):
    """The runs behind one of a line's columns, and the figures by which methods are ranked."""

    runs: list[StoredRun]
    figures: dict[str, Estimate]


@dataclass(frozen=True)
class Line:
    """One method in one group. `cells` is by figure, and then by column."""

    group: str
    method: str  # its classes and every setting that differs, as the CSV has it
    name: str  # short, for people
    flag: str  # empty if it is lossless, and nothing flatters it
    runs: int
    cells: dict[str, dict[str, Estimate]]
    withheld: dict[str, str]  # by column: why it has no speed-up, in brief
    findings: list[Finding]
    members: list[StoredRun]
    ranked: dict[str, Ranked]  # by each of `Pivot.ranked_columns`

    def reason(self, figure: str, column: str) -> str:
        """What stands in the figure's place, if anything."""
        return self.withheld[column] if figure in SPEEDUPS else ""

    def may_win(self, figure: str, column: str) -> bool:
        runs = self.ranked[column].runs if column in self.ranked else self.members
        return not self.flag and not (figure in SPEEDUPS and why_speedup_is_moot(runs))

    def has(self, figure: str) -> bool:
        return any(cell.value is not None or self.reason(figure, column) for column, cell in self.cells[figure].items())


@dataclass(frozen=True)
class Pivot:
    lines: list[Line]
    columns: list[str]
    figures: list[str]
    warnings: list[str]
    ranked_columns: list[str]  # those that hold whole runs

    def lacks_plain_run(self, group: str) -> bool:
        members = [run for line in self.lines if line.group == group for run in line.members]
        return not any(is_plain(run.results.settings) for run in members)

    def is_best(self, line: Line, figure: str, column: str) -> bool:
        """Among the lossless methods of its own group. A speed-up must also beat plain decoding's, which is 1."""
        rivals = [each for each in self.lines if each.group == line.group and each.may_win(figure, column)]
        values = [value for each in rivals if (value := each.cells[figure][column].value) is not None]
        if not line.may_win(figure, column) or len(values) < 2 or (figure in SPEEDUPS and max(values) <= 1):
            return False
        return line.cells[figure][column].value == max(values)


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

    across = [] if columns is None or columns in KINDS else [columns]
    for flag, keys in (("--rows", rows), ("--columns", across), ("--within", within), ("--mean-over", mean_over)):
        _require_settings(flag, keys, runs)
    metrics = list(dict.fromkeys(name for run in runs for name in run.results.task_metrics))
    known = ["speedup", "acceptance_length", *metrics]
    for figure in figures:
        require_choice("--figures", figure, [*known, *other_tools.LABELS])

    names, lines = dict(zip(map(id, runs), names_of(runs), strict=True)), list[Line]()
    parts = _parts(runs, columns)
    whole = [column for column, part in parts.items() if part is None]
    for group, members in _grouped(runs, within).items():
        title = ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in zip(within, group, strict=True))
        warnings += caveats(members, [names[id(run)] for run in members], members[0], [*mean_over, *across])
        for method, short, alike in _methods(members, rows, [*mean_over, *across]):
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
            ranked = {
                named(column): Ranked(pools[column], {key: _estimate(key, pools[column], None) for key in _RANKED_BY})
                for column in whole
            }
            if named(method) != method:
                method = short = named(method)
            elif named(short) != short:
                method = short = named(short)
            lines.append(
                Line(named(title), method, short, flag_of(alike), len(alike), cells, withheld, findings, alike, ranked)
            )
    if unused:
        choices = ", ".join(dict.fromkeys(line.name for line in lines))
        raise SpecloopError(f"--label: {min(unused)!r} names nothing in the table, whose methods are {choices}")
    if len({named(column) for column in parts}) < len(parts):
        raise SpecloopError("--label gives two columns the same name")
    if labels and len({(line.group, line.name, line.flag) for line in lines}) < len(lines):
        raise SpecloopError("--label gives two lines the same name")
    warnings += _missing(figures, runs, names_of(runs))
    shown = [figure for figure in figures or known if any(line.has(figure) for line in lines)]
    return Pivot(lines, [named(column) for column in parts], shown, warnings, [named(column) for column in whole])


def _missing(figures: Sequence[str], runs: Sequence[StoredRun], names: Sequence[str]) -> Iterator[str]:
    for name, run in zip(names, runs, strict=True):
        for figure in figures:
            if reason := run.results.null_reasons.get(figure):
                yield f"Run {name} has no {figure}: {reason}."


def _require_settings(flag: str, keys: Sequence[str], runs: Sequence[StoredRun]) -> None:
    settings = {key for run in runs for key in run.results.settings}
    if unknown := [key for key in keys if key not in settings]:
        choices = [*settings, *KINDS] if flag == "--columns" else settings
        near = get_close_matches(unknown[0], choices, cutoff=0.4)
        raise SpecloopError(f"{flag}: no run has a setting {unknown[0]!r}; the nearest are {', '.join(near) or 'none'}")


def _grouped(runs: Sequence[StoredRun], keys: Sequence[str]) -> dict[tuple[str, ...], list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        settings = run.results.settings
        groups[tuple(setting_text(released.setting(settings, key)) for key in keys)].append(run)
    return groups


def _methods(
    runs: Sequence[StoredRun], rows: Sequence[str], free: Sequence[str]
) -> Iterator[tuple[str, str, list[StoredRun]]]:
    """Each line's full name, its short name, and its runs."""
    for values, members in _grouped(runs, rows).items():
        keys = [key for key in differing([run.results.settings for run in members]) if key not in free]
        groups = _grouped(members, keys)
        configs = [alike[0].results.settings for alike in groups.values()]
        for (others, alike), brief in zip(groups.items(), method_names(configs, free), strict=True):
            pairs = [f"{key}={value}" for key, value in zip(keys, others, strict=True) if value != "none"]
            drafter = drafter_name(alike[0].results.settings)
            if any(key in _NAMING for key in rows):
                words = [drafter if key in _NAMING else value for key, value in zip(rows, values, strict=True)]
                words += brief.removeprefix(drafter).split()
            else:
                words = [*values, brief] if len(groups) > 1 else [*values]
            for facts, same in _by_provenance(alike).items():
                yield " ".join([*values, *pairs, *facts]), " ".join([*words, *facts]), same


def _by_provenance(runs: Sequence[StoredRun]) -> dict[tuple[str, ...], list[StoredRun]]:
    groups = defaultdict(list)
    for run, facts in zip(runs, unexplained(runs, differing([run.results.settings for run in runs])), strict=True):
        groups[tuple(f"{name}={value}" for name, value in facts.items())].append(run)
    return groups


def _parts(runs: Sequence[StoredRun], columns: str | None) -> dict[str, Part | None]:
    """Each column's part of the turns, or None for all of them."""
    if columns is None:
        return {OVERALL: None}
    if columns in KINDS:
        return parts_by_heading(runs, columns)
    return dict.fromkeys(value for (value,) in _grouped(runs, [columns]))


def _estimate(figure: str, runs: Sequence[StoredRun], part: Part | None) -> Estimate:
    prompts = [_prompts(run, part) for run in runs]
    count = len({key for run in prompts for key in run})
    if figure == "speedup" and part is not None and not part.is_of_categories:
        return _recorded_speedup(runs, part)
    if figure == "speedup":
        rounds = [_rounds(run, part) for run in runs]
        logs = pooled(rounds, lambda a, b, c, d: np.log(a / b / (c / d)), fewest=2)  # a round may hold many prompts
        speedup = Estimate(*(None if log is None else from_log(log) for log in logs))
        return speedup if count >= FEWEST_UNITS else Estimate(speedup.value)
    if figure == "acceptance_length":
        length = pooled([{key: emitted_and_steps(rows) for key, rows in run.items()} for run in prompts], truediv)
        return length.within(1, max(map(max_acceptance_length, runs), default=1))
    if figure in other_tools.LENGTHS:
        return _other_length(figure, prompts)
    if figure == other_tools.SPEEDUP:
        return _spec_bench_speedup(runs, part)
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


def _spec_bench_speedup(runs: Sequence[StoredRun], part: Part | None) -> Estimate:
    """Spec-Bench takes the mean over runs. That mean has no interval here."""
    estimates = [_recorded(other_tools.SPEEDUP, run.results, part) for run in runs]
    if len(estimates) == 1:
        return estimates[0]
    values = [estimate.value for estimate in estimates if estimate.value is not None]
    return Estimate(sum(values) / len(values)) if values and len(values) == len(runs) else Estimate()


def _recorded_speedup(runs: Sequence[StoredRun], part: Part) -> Estimate:
    """A stored round does not name its turns. So each run's own totals are pooled, which gives no interval."""
    if len(runs) == 1:
        return _recorded("speedup", runs[0].results, part)
    totals = []
    for run in runs:
        recorded = part.recorded_in(run.results)
        if recorded is None or recorded.speedup is None:
            return Estimate()
        speeds, counts = recorded.contents(), recorded.counts
        first_tokens = counts.turns - counts.repeated_turns  # of the turns that count
        ours, plain = first_tokens + counts.emitted, first_tokens + counts.baseline_steps
        totals.append([ours, ours / speeds["tokens_per_second"], plain, plain / speeds["baseline_tokens_per_second"]])
    if not totals:
        return Estimate()
    tokens, seconds, baseline_tokens, baseline_seconds = np.sum(totals, axis=0)
    return Estimate(float(tokens / seconds / (baseline_tokens / baseline_seconds)))


def _recorded(figure: str, results: Results, part: Part | None) -> Estimate:
    if part is None:
        return Estimate(results.metrics.get(figure), *(results.intervals.get(figure) or ()))
    if (recorded := part.recorded_in(results)) is None:
        return Estimate()
    return Estimate(recorded.contents().get(figure), *(recorded.intervals.get(figure) or ()))


def _is_in(row: Row, part: Part | None) -> bool:
    return part is None or part.holds(row)


def _prompts(run: StoredRun, part: Part | None) -> dict[Any, list[Row]]:
    prompts = {key: [row for row in rows if _is_in(row, part)] for key, rows in turns_by_prompt(run).items()}
    return {key: rows for key, rows in prompts.items() if rows}


def _rounds(run: StoredRun, part: Part | None) -> Units:
    """Empty unless each of the part's turns was timed in a round without other categories."""
    rows = [row for row in run.rows if _is_in(row, part) and not row.repeat]
    categories = {row.category for row in rows}
    rounds = enumerate(zip(run.results.rounds or (), timings(run), strict=False))
    units: Units = {place: sums for place, (round, sums) in rounds if part is None or round.category in categories}
    return units if sum(unit[0] for unit in units.values()) == sum(len(row.token_ids) for row in rows) else {}
