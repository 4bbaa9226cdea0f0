"""The lines that end a comparison: which methods are lossless, which is best, and whether its lead is clear."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from specloop.compare.comparison import Comparison, are_like_for_like, why_speedup_is_moot
from specloop.compare.names import PLAIN, is_plain, with_flag
from specloop.compare.paired import compare_length, compare_speed
from specloop.compare.pivot import Line, Pivot
from specloop.evaluation.intervals import Estimate
from specloop.evaluation.machine_load import describe
from specloop.evaluation.results import Results
from specloop.reporting import unclear, verdicts
from specloop.reporting.stored import StoredRun, printable

_MOST_LISTED = 5
_NO_INTERVAL = "too few prompts for an interval"


class _Method(NamedTuple):
    name: str
    flag: str  # why it cannot be the best; empty if it is lossless and nothing flatters it
    runs: Sequence[StoredRun]
    figures: dict[str, Estimate]

    @property
    def drafts(self) -> bool:
        return not is_plain(self.runs[0].results.settings)

    def estimate(self, figure: str) -> Estimate:
        """Empty for a speed that ranks nothing. With arrivals, for example, a speed counts the waits for requests."""
        if figure == "speedup" and why_speedup_is_moot(self.runs):
            return Estimate()
        if figure == "tokens_per_second" and any(run.results.settings.get("eval.arrival_rate") for run in self.runs):
            return Estimate()
        return self.figures.get(figure, Estimate())


def of_comparison(comparison: Comparison) -> list[str]:
    methods = [_Method(entry.label, entry.flag, [entry.run], entry.figures) for entry in comparison.entries]
    lines = list(_lossless(methods))
    if comparison.ranked_by == "tokens_per_second":
        return [*lines, *_most_tokens_per_second(methods)]
    if comparison.ranked_by == "acceptance_length":
        lines += _longest(methods)
    return [*lines, *_fastest(methods)]


def of_pivot(pivot: Pivot) -> list[str]:
    """Each group has its own best method. So has each column, if the columns are a setting's values."""
    lines = list(_lossless([_Method(_with_group(line), line.flag, line.members, {}) for line in pivot.lines]))
    for group in dict.fromkeys(line.group for line in pivot.lines):
        for column in pivot.ranked_columns:
            methods = [
                _Method(line.name, line.flag, *line.ranked[column])
                for line in pivot.lines
                if line.group == group and line.ranked[column].runs
            ]
            places = [group] if len(pivot.ranked_columns) == 1 else [group, f"column {column}"]
            if place := ", ".join(filter(None, places)):
                lines.append(f"For {printable(place)}:")
            if not any(method.estimate("speedup").value for method in methods):
                lines += _longest(methods)
            lines += _fastest(methods)
    return lines


def _with_group(line: Line) -> str:
    return f"{line.name} for {printable(line.group)}" if line.group else line.name


def _lossless(methods: Sequence[_Method]) -> Iterator[str]:
    names: dict[str, list[str]] = defaultdict(list)
    for method in methods:
        answer = verdicts.least_lossless(run.results for run in method.runs)
        names[answer.word.lower()].append(method.name)
    if len(names) == 1:
        count = sum(len(method.runs) for method in methods)
        runs = {1: "the one run", 2: "both runs"}.get(count, f"all {count} runs")
        line = f"Lossless: {next(iter(names))} ({runs})."
        is_replay = all(run.results.replayed for method in methods for run in method.runs)
        yield f"{line} A replay uses plain decoding's own tokens." if is_replay else line
        return
    *rare, commonest = sorted(names, key=lambda word: len(names[word]))
    for word in rare:
        yield f"Lossless: {word} ({_listed(names[word])})."
    others = names[commonest]
    yield f"Lossless: {commonest} ({f'the other {len(others)}' if len(others) > _MOST_LISTED else _listed(others)})."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _ranked(methods: Sequence[_Method], figure: str) -> tuple[list[_Method], list[_Method]]:
    """Best first: the methods that may win, and the flagged ones that are ahead of them all."""
    measured = [method for method in methods if method.estimate(figure).value is not None]
    measured.sort(key=lambda method: -(method.estimate(figure).value or 0))
    eligible = [method for method in measured if not method.flag] or measured
    ahead = measured[: measured.index(eligible[0])] if measured else []
    return eligible, ahead


def _passed_over(ahead: Sequence[_Method], figure: str, form: str) -> Iterator[str]:
    if ahead:
        value = form.format(ahead[0].estimate(figure).value)
        yield f"Not ranked: {_flagged(ahead[0])}, though it reaches {value}."


def _flagged(method: _Method) -> str:
    return with_flag(method.name, method.flag)


def _fastest(methods: Sequence[_Method]) -> Iterator[str]:
    drafting = [method for method in methods if method.drafts]
    ranked, ahead = _ranked(drafting, "speedup")
    if not ranked:
        yield f"Fastest: {_why_untimed(drafting)}"
        return
    yield from _without_speedup(drafting)
    yield from _passed_over(ahead, "speedup", "{:.2f}×")

    best, *rivals = ranked
    speedup = best.estimate("speedup")
    # Under other conditions the baselines differ, and the highest speed-up need not be the highest speed.
    title = "Fastest" if are_like_for_like([method.runs[0] for method in ranked]) else "Highest speed-up"
    measured = f"{speedup.value:.2f}× plain decoding's speed ({_ratio_interval(speedup, digits=2)})"
    if all(_is_below(method.estimate("speedup"), 1) for method in ranked):
        yield f"{title}: {PLAIN}. Next comes {_flagged(best)}, at {measured}."
    elif not _is_above(speedup, 1):
        yield f"{title}: not clear. The best drafter, {_flagged(best)}, runs at {measured}."
        yield from _what_would_settle(speedup, [best])
    else:
        yield from _lead(title, best, rivals, "speedup", measured)


def _without_speedup(methods: Sequence[_Method]) -> Iterator[str]:
    names: dict[str, list[str]] = defaultdict(list)
    for method in methods:
        if method.estimate("speedup").value is None:
            names[why_speedup_is_moot(method.runs) or "no speed-up is given"].append(method.name)
    for reason, own in names.items():
        yield f"Not ranked, since {reason}: {_listed(own)}."


def _why_untimed(methods: Sequence[_Method]) -> str:
    results = [run.results for method in methods for run in method.runs]
    if not results:
        return "no run has a drafter. To rank plain runs, use --by tokens_per_second."
    if all(each.replayed for each in results):
        return "not measured. A replay times nothing: use eval.mode=live."
    if any(each.settings.get("eval.arrival_rate") for each in results):
        return "cannot tell. With eval.arrival_rate, speeds count the waits for requests: compare the latencies."
    if any(each.against_speedup for each in results):
        return "cannot tell. The warnings say why no speed-up is given."
    timed = [run for method in methods for run in method.runs if run.results.metrics.get("speedup") is not None]
    if moot := why_speedup_is_moot(timed):
        return f"cannot tell, since {moot}."
    return "not measured. Plain decoding was not timed."


def _longest(methods: Sequence[_Method]) -> Iterator[str]:
    ranked, ahead = _ranked([method for method in methods if method.drafts], "acceptance_length")
    if ranked:
        best, *rivals = ranked
        length = best.estimate("acceptance_length")
        measured = f"{length.value:.2f} tokens per step ({_interval(length, '{:.2f}')})"
        yield from _passed_over(ahead, "acceptance_length", "{:.2f} tokens per step")
        yield from _lead("Highest acceptance length", best, rivals, "acceptance_length", measured)


def _most_tokens_per_second(methods: Sequence[_Method]) -> Iterator[str]:
    ranked, ahead = _ranked(methods, "tokens_per_second")
    if not ranked:
        yield f"Fastest: {_why_untimed(methods)}"
        return
    yield from _passed_over(ahead, "tokens_per_second", "{:.1f} tokens/s")
    speed = ranked[0].estimate("tokens_per_second")
    yield (
        f"Most tokens/s: {_flagged(ranked[0])}, at {speed.value:.1f} tokens/s ({_interval(speed, '{:.1f}')}). "
        "That lead is not tested, since a machine's speed drifts between runs."
    )


def _lead(title: str, best: _Method, rivals: Sequence[_Method], figure: str, measured: str) -> Iterator[str]:
    """A lead is clear if it is clear over every rival. The rival named is the best one that makes it unclear."""
    if not rivals:
        yield f"{title}: {_flagged(best)}, at {measured}."
        return
    doubtful = next((rival for rival in rivals if not _clearly_beats(best, rival, figure)), None)
    if doubtful is None:
        yield f"{title}: {_flagged(best)}, at {measured}."
        yield f"Its lead over {rivals[0].name} is clear: {_evidence(best, rivals[0], figure, clear=True)}."
        return
    yield f"{title}: not clear. {_flagged(best)} leads, at {measured}."
    yield f"Its lead over {doubtful.name} is not clear: {_evidence(best, doubtful, figure, clear=False)}."
    if figure == "speedup":
        yield from _what_would_settle(_difference(best, doubtful, figure), [best, doubtful])


def _difference(best: _Method, rival: _Method, figure: str) -> Estimate:
    """Paired, which pooled runs cannot be."""
    if len(best.runs) > 1 or len(rival.runs) > 1:
        return Estimate()
    paired = compare_speed if figure == "speedup" else compare_length
    return paired(best.runs[0], rival.runs[0])


def _clearly_beats(best: _Method, rival: _Method, figure: str) -> bool:
    if len(best.runs) == len(rival.runs) == 1:
        return _is_above(_difference(best, rival, figure), 1 if figure == "speedup" else 0)
    ceiling = rival.estimate(figure).high
    return ceiling is not None and _is_above(best.estimate(figure), ceiling)


def _evidence(best: _Method, rival: _Method, figure: str, *, clear: bool) -> str:
    if len(best.runs) > 1 or len(rival.runs) > 1:
        if best.estimate(figure).low is None or rival.estimate(figure).low is None:
            return "there are too few prompts for an interval"
        return "their intervals do not overlap" if clear else "their intervals overlap"
    difference = _difference(best, rival, figure)
    if difference.value is None:
        return "their prompts differ"
    if figure == "speedup":
        return f"{difference.value:.3f}× ({_ratio_interval(difference, digits=3)})"
    if difference.low == difference.high == 0:
        return "every prompt gave the same length"
    return f"{difference.value:+.3f} ({_interval(difference, '{:+.3f}')})"


def _what_would_settle(ratio: Estimate, methods: Sequence[_Method]) -> Iterator[str]:
    """Whether a machine was busy, and about how many prompts would make `ratio` clear."""
    runs = [run.results for method in methods for run in method.runs]
    busiest = max(runs, key=_busyness)
    if len(runs) == len(methods) and ratio.value and ratio.low and ratio.high:
        yield unclear.advice(busiest, ratio.value, [ratio.low, ratio.high])
    elif busiest.machine_load is not None:
        yield describe(busiest.machine_load)


def _busyness(results: Results) -> float:
    load = results.machine_load
    return -1 if load is None else max(load.lost, load.disturbed)


def _is_above(estimate: Estimate, level: float) -> bool:
    return estimate.low is not None and estimate.low > level


def _is_below(estimate: Estimate, level: float) -> bool:
    return estimate.high is not None and estimate.high < level


def _ratio_interval(ratio: Estimate, digits: int) -> str:
    if ratio.low is None or ratio.high is None:
        return _NO_INTERVAL
    return f"95% interval {verdicts.ratio_bounds(ratio.low, ratio.high, digits)}"


def _interval(estimate: Estimate, form: str) -> str:
    if estimate.low is None or estimate.high is None:
        return _NO_INTERVAL
    return f"95% interval {form.format(estimate.low)} to {form.format(estimate.high)}"
