"""The tables of a report: every metric of both sides, the breakdowns, and the outputs that differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from specloop.evaluation.findings import SPEEDUPS, in_brief
from specloop.evaluation.results import Category, Results
from specloop.reporting.charts import breakdowns, known


class Cell(NamedTuple):
    text: str
    interval: str = ""


class Table(NamedTuple):
    """Each row is a label and its cells. `header` names the labels' column too."""

    title: str
    header: list[str]
    rows: list[tuple[str, list[Cell]]]
    caption: str = "Small figures are 95% intervals."


def tables_of(results: Results) -> list[Table]:
    groups = [_groups(kind, groups) for kind, groups in breakdowns(results).items()]
    return [table for table in (_metrics(results), *groups, _divergences(results)) if table.rows]


def _metrics(results: Results) -> Table:
    rows = []
    for key, label, form in _metric_labels(results):
        sides = (key, f"baseline_{key}")
        if key in SPEEDUPS and results.against_speedup:
            rows.append((label, [Cell(in_brief(results.against_speedup)), Cell("")]))
        elif any(known(results.metrics.get(side)) for side in sides):
            cells = [_cell(results.metrics.get(side), results.intervals.get(side), form) for side in sides]
            rows.append((label, cells))
        if answers := results.answers.get(key):
            scored = f"{label}: of {answers.scored} answers"
            rows.append((f"{scored}, cut at the length limit", _counts(answers.cut, answers.baseline_cut)))
            rows.append((f"{scored}, unreadable", _counts(answers.unreadable, answers.baseline_unreadable)))
    return Table("All metrics", ["", "speculative", "plain"], rows)


def _metric_labels(results: Results) -> Iterator[tuple[str, str, str]]:
    """Each metric's key, label and format."""
    copies = results.environment.get("parallel", {}).get("data", 1)
    speed = "Tokens/s per copy of the target" if copies > 1 else "Tokens/s"
    yield "acceptance_length", "Acceptance length (tokens per step)", "{:.2f}"
    yield "acceptance_rate", "Acceptance rate", "{:.1%}"
    yield "vocabulary_coverage", "Tokens in the draft vocabulary", "{:.1%}"
    yield "tokens_per_second", speed, "{:,.1f}"
    yield "decode_tokens_per_second", f"{speed}, without prefill", "{:,.1f}"
    yield "speedup", "Speed-up", "{:.2f}×"
    yield "decode_speedup", "Speed-up, without prefill", "{:.2f}×"
    yield "cached_fraction", "Prompt tokens served from the prefix cache", "{:.1%}"
    if experts := results.metrics.get("experts_per_layer"):
        yield "experts_read", f"Experts read per layer, of {experts:g}", "{:.1f}"
    yield "log_likelihood", "Log-likelihood per token", "{:.3f}"
    yield "log_likelihood_difference", "Log-likelihood, minus plain decoding's", "{:+.3f}"
    for name in results.task_metrics:
        yield name, name, "{:.3f}"
        yield f"{name}_difference", f"{name}, minus plain decoding's", "{:+.3f}"


def _groups(kind: str, groups: Mapping[str, Category]) -> Table:
    columns = {"acceptance_length": ("acceptance length", "{:.2f}"), "acceptance_rate": ("acceptance rate", "{:.1%}")}
    if any(known(group.speedup) for group in groups.values()):
        columns["speedup"] = "speed-up", "{:.2f}×"
    rows = []
    for name, group in groups.items():
        cells = [_cell(getattr(group, key), group.intervals.get(key), form) for key, (_, form) in columns.items()]
        rows.append((name, [*_counts(group.counts.turns), *cells]))
    return Table(f"By {kind}", ["", "turns", *(label for label, _ in columns.values())], rows)


def _divergences(results: Results) -> Table:
    rows = []
    for each in sorted(results.divergences, key=lambda divergence: divergence.kind != "fault"):
        tokens = [_cell(number, None, "{}") for number in (each.position, each.token, each.baseline_token)]
        logits = [_cell(number, None, "{:.2g}") for number in (each.margin, each.tolerance)]
        rows.append((f"{each.id}, turn {each.turn + 1}", [Cell(each.kind.replace("_", " ")), *tokens, *logits]))
    header = ["prompt", "kind", "position", "token id", "plain token id", "margin", "tolerance"]
    caption = "The first new token that differs. The margin is the gap between the two tokens' logits."
    return Table("Outputs that differ from plain decoding", header, rows, caption)


def _cell(value: float | None, bounds: Sequence[float] | None, form: str) -> Cell:
    if not known(value):
        return Cell("–")
    return Cell(form.format(value), " to ".join(map(form.format, bounds or ())))


def _counts(*numbers: int) -> list[Cell]:
    return [Cell(f"{number:,}") for number in numbers]
