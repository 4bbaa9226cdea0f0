"""What each plot shows. The page draws these in HTML, which costs a job no time, and `figures` in matplotlib."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeGuard

from specloop.evaluation.fairness import is_telling
from specloop.evaluation.results import Category, Results

_SIDES = {"": "speculative", "baseline_": "plain"}
_MOST_CURVES = 6
_MARGIN = 0.04  # of an axis, beyond its outermost value
_PHASES = {"prompt": "prefill", "graph": "CUDA graphs"}
_LENGTH = "Tokens per step, with 95% intervals. Plain decoding is at 1."


class Bar(NamedTuple):
    value: float | None
    interval: Sequence[float] | None = None

    @property
    def bounds(self) -> Sequence[float]:
        """The interval, if an axis can hold it."""
        return self.interval if self.interval and all(map(known, self.interval)) else ()


@dataclass(frozen=True)
class Bars:
    """Each row has a bar for each of `series`. `form` formats a value.

    Bars start at `origin`. An origin of 1 is plain decoding's value, and gets a line. The axis runs at least to
    `reach`, so that a small effect does not fill it.
    """

    title: str
    caption: str
    series: list[str]
    rows: list[tuple[str, list[Bar]]]
    form: str
    origin: float = 0
    reach: float = 0
    is_speedup: bool = False
    is_moot: bool = False  # speed-ups that show neither a gain nor a loss, whatever their intervals

    @property
    def limits(self) -> tuple[float, float]:
        """The ends of an axis that holds every bar and every interval."""
        if "%" in self.form:
            return 0, 1
        marks = [mark for _, row in self.rows for bar in row for mark in (bar.value, *bar.bounds)]
        numbers = [mark for mark in (*marks, self.origin, max(self.origin, self.reach)) if known(mark)]
        if self.is_speedup:  # the side of the losses always shows
            numbers.append(0.9)
        low, high = min(numbers), max(numbers)
        margin = _MARGIN * (high - low) or 1
        return low - margin if low else 0, high + margin

    def interval_text(self, bar: Bar) -> str:
        """Without the unit, which the value beside it has."""
        number = self.form.partition("}")[0] + "}"
        return " to ".join(map(number.format, bar.interval or ()))

    def tone(self, bar: Bar) -> Literal["gain", "loss", "unclear"]:
        """Of a speed-up: whether its whole interval lies on one side of 1."""
        if self.is_moot or not bar.bounds:
            return "unclear"
        if bar.bounds[0] > 1:
            return "gain"
        return "loss" if bar.bounds[1] < 1 else "unclear"


@dataclass(frozen=True)
class Curves:
    """Each series is a list of (x, y). The y axis includes `floor`, and the x axis 0.

    `counts` are written at the points of the first series. The series named `guide` is a dashed line, and no data.
    """

    title: str
    caption: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]
    floor: float = 0
    counts: list[int] = field(default_factory=list)
    guide: str | None = None

    def ticks(self, axis: int) -> list[float]:
        """Round numbers that span the values."""
        values = [point[axis] for points in self.series.values() for point in points]
        smallest_gap = 1 if all(isinstance(value, int) for value in values) else 0
        values.append(self.floor if axis else 0)
        rough = max((max(values) - min(values)) / 5, smallest_gap) or 1
        power = 10 ** math.floor(math.log10(rough))
        gap = next((power * factor for factor in (1, 2, 5) if power * factor >= rough), power * 10)
        first = math.floor(min(values) / gap)
        return [gap * tick for tick in range(first, max(math.ceil(max(values) / gap), first + 1) + 1)]


def known(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def charts_of(results: Results) -> dict[str, Bars | Curves]:
    """The charts that the run has numbers for, by name."""
    charts = *_by_group(results), *_acceptance(results), *_time(results), *_treatment(results)
    bars = {name: chart for name, chart in charts if any(known(bar.value) for _, row in chart.rows for bar in row)}
    curves = *_online(results), *_calibration(results), *_training(results)
    return {**bars, **{name: chart for name, chart in curves if chart.series}}


def breakdowns(results: Results) -> dict[str, dict[str, Category]]:
    """The groups of each breakdown, by label. Turns and context lengths are left out if they make one group."""
    found = {"category": results.by_category, "task": results.by_task}
    if len(results.by_turn) > 1:
        found["turn"] = {f"turn {number}": group for number, group in results.by_turn.items()}
    if len(results.by_context_length) > 1:
        found["context length"] = {f"{span} tokens": group for span, group in results.by_context_length.items()}
    return {kind: groups for kind, groups in found.items() if groups}


def _by_group(results: Results) -> Iterator[tuple[str, Bars]]:
    found = breakdowns(results)
    categories = sorted(found.get("category", {}).items(), key=lambda item: -(item[1].acceptance_length or 0))
    if "task" in found:
        yield "speedup", _speedups("task", found["task"], results)
    else:
        yield "speedup", _speedups("category", dict(categories), results)
    yield "category", _lengths("category", dict(categories))
    for kind in ("turn", "context length"):
        name, groups = kind.replace(" ", "_"), found.get(kind, {})
        if any(known(group.speedup) for group in groups.values()):
            yield f"speedup_by_{name}", _speedups(kind, groups, results)
        yield name, _lengths(kind, groups)


def _speedups(kind: str, groups: Mapping[str, Category], results: Results) -> Bars:
    rows = [(name, [Bar(group.speedup, group.intervals.get("speedup"))]) for name, group in groups.items()]
    title = f"Speed-up by {kind}"
    if not any(known(group.speedup) for group in groups.values()):  # their turns shared batches
        rows, title = [], "Speed-up"
    rows.insert(0, ("whole run", [Bar(results.metrics.get("speedup"), results.intervals.get("speedup"))]))
    moot = results.why_speedup_is_moot
    grey = f"The bars are grey because {moot}." if moot else "Grey bars have no interval, or one that includes 1×."
    caption = f"With 95% intervals. Plain decoding is at 1×. {grey}"
    return Bars(title, caption, ["speed-up"], rows, "{:.2f}×", origin=1, reach=1.2, is_speedup=True, is_moot=bool(moot))


def _lengths(kind: str, groups: Mapping[str, Category]) -> Bars:
    rows = [
        (f"{name} ({group.counts.turns})", [Bar(group.acceptance_length, group.intervals.get("acceptance_length"))])
        for name, group in groups.items()
    ]
    caption = f"{_LENGTH} The number of turns is in brackets."
    return Bars(f"Acceptance length by {kind}", caption, ["acceptance length"], rows, "{:.2f}", origin=1, reach=2)


def _acceptance(results: Results) -> Iterator[tuple[str, Bars]]:
    rows = [(f"depth {row.depth}", [Bar(row.rate), Bar(row.conditional_rate)]) for row in results.by_depth]
    caption = "How often a step accepted a draft token at each depth."
    series = ["of all steps", "of the steps that tried this depth"]
    yield "depth", Bars("Acceptance rate by depth", caption, series, rows, "{:.1%}")

    rows = [
        (f"tokens {row.first} to {row.last}", [Bar(row.acceptance_length, row.interval)]) for row in results.by_position
    ]
    title = "Acceptance length by position in the answer"
    yield "position", Bars(title, _LENGTH, ["acceptance length"], rows, "{:.2f}", origin=1, reach=2)

    if found := results.diagnosis:
        rows = [(f"{width} children per node", [Bar(gain)]) for width, gain in found.wider.items()]
        rows.append(("one level deeper", [Bar(found.deeper)]))
        caption = f"Extra tokens per step, estimated from {found.steps:,} traced steps."
        if found.wider:
            caption += " The gains from more children are lower bounds."
        yield "gains", Bars("What a larger tree would gain", caption, ["gain"], rows, "{:+.2f}", reach=0.5)


def _online(results: Results) -> Iterator[tuple[str, Curves]]:
    series: dict[str, list[tuple[float, float]]] = {}
    for window in results.online.windows if results.online else ():
        lengths = {"learning online": window.acceptance_length, "initial weights": window.frozen_acceptance_length}
        for name, length in lengths.items():
            if known(length):
                series.setdefault(name, []).append((window.last, length))
    caption = "Tokens per step. Each point covers the requests since the previous point."
    title = "Acceptance length during online training"
    yield "online", Curves(title, caption, "requests served", "acceptance length", series, floor=1)


def _calibration(results: Results) -> Iterator[tuple[str, Curves]]:
    if results.diagnosis and (bins := results.diagnosis.calibration):
        guide = "perfect calibration"
        series = {"drafter": [(row.draft_probability, row.right) for row in bins], guide: [(0.0, 0.0), (1.0, 1.0)]}
        caption = "How often the drafter's first choice was right. Each point shows its count of draft tokens."
        counts = [row.trials for row in bins]
        chart = Curves("Calibration", caption, "draft probability", "share right", series, counts=counts, guide=guide)
        yield "calibration", chart


def _time(results: Results) -> Iterator[tuple[str, Bars]]:
    names, seconds = list(_SIDES.values()), results.seconds or {}
    sides = [seconds.get("speculative") or {}, seconds.get("baseline") or {}]
    phases = sorted({**sides[0], **sides[1]}, key=lambda phase: phase == "total")
    rows = [(_PHASES.get(phase, phase), [Bar(side.get(phase)) for side in sides]) for phase in phases]
    rows = [(phase, bars) for phase, bars in rows if any(bar.value for bar in bars)]
    yield "time", Bars("Time by phase", "Seconds, summed over all turns.", names, rows, "{:,.2f} s")
    titles = {"time_to_first_token": "Time to first token (TTFT)", "time_per_token": "Time per output token (TPOT)"}
    for key, title in titles.items():
        rows = []
        for quantile in ("median", "p99"):
            rows.append((quantile, [_milliseconds(results, f"{side}{key}_{quantile}") for side in _SIDES]))
        yield key, Bars(title, "Milliseconds, with 95% intervals. Lower is better.", names, rows, "{:,.1f} ms")


def _treatment(results: Results) -> Iterator[tuple[str, Bars]]:
    if not is_telling(results.treatment.values()):
        return
    sides = {"plain" if name == "baseline" else name: side for name, side in results.treatment.items()}
    rows = [(name, [Bar(side.peak_concurrency)]) for name, side in sides.items()]
    caption = "The most requests that were in flight at once."
    yield "concurrency", Bars("Peak concurrency", caption, ["requests"], rows, "{:,.0f}")
    rows = [(name, [Bar(side.eager_share)]) for name, side in sides.items()]
    caption = "The share of steps in which the target ran outside a CUDA graph."
    yield "eager_steps", Bars("Eager steps", caption, ["share"], rows, "{:.1%}")


def _milliseconds(results: Results, key: str) -> Bar:
    seconds, bounds = results.metrics.get(key), results.intervals.get(key)
    return Bar(seconds and 1000 * seconds, bounds and [1000 * bound for bound in bounds])


def _training(results: Results) -> Iterator[tuple[str, Curves]]:
    series: dict[str, list[tuple[float, float]]] = {}
    for point in results.training.history if results.training else ():
        for key, value in point.items():
            if known(step := point.get("step")) and known(value):
                series.setdefault(key, []).append((step, value))

    def named(part: str, limit: int = 1) -> dict[str, list[tuple[float, float]]]:
        keys = [key for key in series if part in key][:limit]
        return {key.removeprefix("accuracy_").replace("_", " "): series[key] for key in keys}

    steps = "training step"
    yield "training_loss", Curves("Training loss", "The loss on the training batches.", steps, "loss", named("loss"))
    caption = "How often the draft token was the target's most likely token."
    accuracies = named("accuracy_depth", _MOST_CURVES)
    yield "training_accuracy", Curves("Training accuracy", caption, steps, "accuracy", accuracies)
    caption = "Tokens per step, on texts that were held out of training."
    lengths = named("acceptance_length")
    yield "validation", Curves("Held-out acceptance length", caption, steps, "acceptance length", lengths, floor=1)
