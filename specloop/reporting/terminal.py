"""A run in the terminal: its progress, one short table, and the two answers. The report has the rest."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from specloop import progress
from specloop.evaluation.results import Divergence, Results
from specloop.evaluation.rounds import Round
from specloop.reporting.check_text import counted, failures, gaps
from specloop.reporting.stored import printable
from specloop.reporting.verdicts import faster, lossless

_MOST_OF_A_KIND = 3  # faults, or notes with one code
_COLOURS = {"good": "green", "bad": "red", "unsure": "yellow"}


class _Row(NamedTuple):
    label: str
    value: str
    interval: str = ""
    plain: str = ""


def with_progress(rounds: Iterable[Round], total_turns: int) -> Iterator[Round]:
    """A bar on a terminal, and lines in a log. Both are written between rounds, so they take no time from one."""
    console = Console(stderr=True, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_interactive)
    task = bar.add_task(progress.of_job("Decoding"), total=total_turns)
    if bar.disable:
        progress.begin(f"Decoding {counted(total_turns, 'turn')}")
    bar.start()
    try:
        done, last = 0, time.monotonic()
        for round in rounds:
            before, done, now = done, done + len(round.turns), time.monotonic()
            if progress.is_narrating():
                is_due = progress.is_line_due(within=2 * (now - last))  # or it might fall inside the next round
            else:
                is_due = done * 10 // total_turns > before * 10 // total_turns
            if not bar.disable:
                bar.update(task, completed=done, refresh=True)
                progress.heard()
            elif is_due:
                progress.say(progress.of_job(f"Decoded {done} of {total_turns} turns"))
            last = now
            yield round
    finally:
        if not bar.disable:
            bar.stop()


def print_results(contents: Mapping[str, Any]) -> None:
    """The table, the notes and the answers, from the contents of results.json."""
    print_figures(contents)
    print_answers(contents)


def print_figures(contents: Mapping[str, Any], *, brief: bool = False) -> None:
    """The table, the notes and any faults. A `brief` table has only the figures of the outputs' quality."""
    results, console = Results.model_validate(contents), _console()
    rows = [*([] if brief else _speed_rows(results)), *_quality_rows(results)]
    if not brief:
        console.print()
        _print(console, _title(results), "bold")
    if rows:
        console.print(_table(rows))
        console.print()
    for note in _notes(results):
        _print(console, f"Note: {note}", "yellow")
    if results.check and results.divergences:  # equal outputs need no check to explain them
        for gap in gaps(results.check):
            _print(console, gap, "yellow")
    for fault in _faults(results):
        _print(console, fault, "red")


def print_answers(contents: Mapping[str, Any]) -> None:
    results, console = Results.model_validate(contents), _console()
    for label, answer in (("Lossless: ", lossless(results)), ("Faster: ", faster(results))):
        _print(console, label + answer.line, f"bold {_COLOURS[answer.tone]}", indent=len(label))


def _console() -> Console:
    return Console(width=progress.WIDTH, markup=False, emoji=False, highlight=False)  # users' text stays text


def _print(console: Console, text: str, style: str, indent: int = 2) -> None:
    line = printable(" ".join(text.splitlines()))
    console.print(progress.wrapped(line, indent), style=style, soft_wrap=True)


def _title(results: Results) -> str:
    counts, environment = results.counts, results.environment
    precision = environment.get("quantization") or environment["dtype"]
    title = f"{environment['target']}, {precision}: {counted(counts.turns, 'turn')}, {counts.new_tokens:,} new tokens"
    return f"{results.fidelity.upper()}. {title}" if results.fidelity in ("lossy", "unproven") else title


def _table(rows: list[_Row]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(overflow="fold")
    has_plain = any(row.plain for row in rows)
    for name in ("value", "95% interval", "plain") if has_plain else ("value", "95% interval"):
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(row if has_plain else row[:-1]))
    return table


def _row(results: Results, key: str, label: str, form: str, scale: float = 1) -> _Row:
    value, plain = results.metrics.get(key), results.metrics.get(f"baseline_{key}")
    return _Row(
        label,
        "–" if value is None else form.format(scale * value),
        " to ".join(form.format(scale * bound) for bound in results.intervals.get(key) or ()),
        "" if plain is None else form.format(scale * plain),
    )


def _speed_rows(results: Results) -> Iterator[_Row]:
    yield _row(results, "acceptance_length", "Acceptance length (tokens per step)", "{:.2f}")
    yield _row(results, "acceptance_rate", "Acceptance rate", "{:.1%}")
    if "vocabulary_coverage" in results.metrics:
        yield _row(results, "vocabulary_coverage", "Tokens in the draft vocabulary", "{:.1%}")
    if results.replayed or results.from_outputs or not results.has_true_speeds:
        return
    has_copies = results.environment.get("parallel", {}).get("data", 1) > 1
    yield _row(results, "tokens_per_second", "Tokens/s per copy" if has_copies else "Tokens/s", "{:.1f}")
    if results.settings.get("eval.arrival_rate"):
        for label, name in (("TTFT", "time_to_first_token"), ("TPOT", "time_per_token")):
            for quantile in ("median", "p99"):
                yield _row(results, f"{name}_{quantile}", f"{label}, {quantile} (ms)", "{:.1f}", scale=1000)
    elif results.metrics.get("speedup") is not None and not results.against_speedup:
        yield _row(results, "speedup", "Speed-up", "{:.2f}×")
        yield _row(results, "decode_speedup", "Speed-up without prefill", "{:.2f}×")


def _quality_rows(results: Results) -> Iterator[_Row]:
    if results.fidelity != "identical":
        yield _row(results, "log_likelihood", "Log-likelihood per token", "{:.3f}")
        yield _row(results, "log_likelihood_difference", "  difference from plain", "{:+.3f}")
    for name in results.task_metrics:
        yield _row(results, name, printable(name), "{:.3f}")
        yield _row(results, f"{name}_difference", "  difference from plain", "{:+.3f}")
        if answers := results.answers.get(name):
            ours = f"{answers.cut}, {answers.unreadable}"
            plain = f"{answers.baseline_cut}, {answers.baseline_unreadable}"
            yield _Row(f"  of {answers.scored}: cut, unreadable", ours, plain=plain)


def _notes(results: Results) -> Iterator[str]:
    """Those that withhold the speed-up are in the answer."""
    seen: Counter[str] = Counter()
    for finding in results.findings:
        if not finding.invalidates:
            seen[finding.code] += 1
            if seen[finding.code] <= _MOST_OF_A_KIND:
                yield finding.message
    for code, count in seen.items():
        if count > _MOST_OF_A_KIND:
            yield f"results.json has {count - _MOST_OF_A_KIND} more of the kind {code}."


def _faults(results: Results) -> Iterator[str]:
    faults = [divergence for divergence in results.divergences if divergence.kind == "fault"]
    yield from map(_describe, faults[:_MOST_OF_A_KIND])
    if len(faults) > _MOST_OF_A_KIND:
        yield f"results.json has {counted(len(faults) - _MOST_OF_A_KIND, 'more fault')}."
    if results.check:
        yield from failures(results.check)


def _describe(fault: Divergence) -> str:
    margin, tolerance = ("–" if value is None else f"{value:.2g}" for value in (fault.margin, fault.tolerance))
    return (
        f"Fault: prompt {fault.id}, turn {fault.turn + 1}, leaves plain decoding at new token {fault.position}: "
        f"{fault.token} for {fault.baseline_token}, margin {margin}, tolerance {tolerance}."
    )
