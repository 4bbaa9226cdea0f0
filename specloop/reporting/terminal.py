"""Progress while a run lasts, and its figures afterwards."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from specloop.evaluation.fairness import Side, is_telling
from specloop.evaluation.findings import SPEEDUPS, against_speedup, findings_of, in_brief
from specloop.evaluation.rounds import Round
from specloop.findings import Finding
from specloop.reporting.check_text import describe_check, gaps
from specloop.reporting.stored import Check, count_faults, describe_loops, printable, task_metrics

_SHOWN_DIVERGENCES = 10
_NOT_COMPARED = {
    "lossless": "This verifier keeps plain decoding's distribution but not its tokens, so they were not compared.",
    "unproven": "UNPROVEN: nothing shows that this verifier keeps the target's distribution.",
    "lossy": "LOSSY: this verifier changes the output. Quote the log-likelihood beside the speed-up.",
}


def with_progress(rounds: Iterable[Round], total_turns: int) -> Iterator[Round]:
    """It redraws between rounds only: a refreshing thread would take time from the code being timed."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("Evaluating", total=total_turns)
        done = 0
        for round in rounds:
            before, done = done, done + len(round.turns)
            progress.update(task, completed=done, refresh=True)
            if not console.is_terminal and done * 10 // total_turns > before * 10 // total_turns:
                console.print(f"Decoded {done} of {total_turns} turns")
            yield round


def print_results(results: Mapping[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # users' text stays text
    groups = [_groups(f"By {kind}", results.get(f"by_{kind}", {})) for kind in ("category", "task")]
    reasons = against_speedup(findings_of(results))
    timing = _latency(results), _seconds(results), _treatment(results)
    for table in (_headline(results, reasons), *groups, _depths(results), *timing):
        if table.row_count:
            console.print(table)
    if loops := describe_loops(results):
        console.print(loops, style="yellow", soft_wrap=True)
    explanations = [reason.message for reason in reasons]
    for note in results["notes"]:
        if note not in explanations:
            console.print(f"Note: {note}", style="yellow", soft_wrap=True)
    for explanation in explanations:
        console.print(f"No speed-up is given. {explanation}", style="red", soft_wrap=True)
    divergences = sorted(results["divergences"], key=lambda divergence: divergence["kind"] != "fault")
    for divergence in divergences[:_SHOWN_DIVERGENCES]:
        console.print(_describe(divergence), style="red" if divergence["kind"] == "fault" else "yellow", soft_wrap=True)
    if check := results.get("check"):
        console.print("\n  ".join(describe_check(Check.model_validate(check))), soft_wrap=True)
    console.print(_verdict(results), style="bold", soft_wrap=True)


def _table(title: str, first: str, *others: str) -> Table:
    table = Table(first, title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for name in others:
        table.add_column(name, justify="right")
    return table


def _headline(results: Mapping[str, Any], reasons: list[Finding]) -> Table:
    counts, environment = results["counts"], results["environment"]
    title = (
        f"{environment['target']}, {environment['dtype']}: {counts['turns']} turns, {counts['new_tokens']} new tokens"
    )
    if results["fidelity"] in ("lossy", "unproven"):
        title = f"{results['fidelity'].upper()}. {title}"
    table = _table(title, "", "value", "95% interval")
    table.min_width = min(len(title), 78)
    rows = [
        ("acceptance_length", "Acceptance length (tokens per step)", "{:.2f}"),
        ("acceptance_rate", "Acceptance rate", "{:.1%}"),
        ("tokens_per_second", "Tokens/s", "{:.1f}"),
        ("baseline_tokens_per_second", "Tokens/s, plain", "{:.1f}"),
        ("speedup", "Speed-up", "{:.2f}×"),
        ("decode_speedup", "Speed-up without prefill", "{:.2f}×"),
    ]
    if environment.get("parallel", {}).get("data", 1) > 1:
        rows = [(key, label.replace("/s", "/s per copy"), form) for key, label, form in rows]
    if results["mode"] == "replay":
        rows = rows[:2]
    if results["fidelity"] != "identical":
        rows += [
            ("log_likelihood", "Log-likelihood per token", "{:.3f}"),
            ("baseline_log_likelihood", "Log-likelihood per token, plain", "{:.3f}"),
            ("log_likelihood_difference", "Difference in log-likelihood", "{:+.3f}"),
        ]
    for name in task_metrics(results["metrics"]):
        rows += [(name, name, "{:.3f}"), (f"baseline_{name}", f"{name}, plain", "{:.3f}")]
        rows += [(f"{name}_difference", f"Difference in {name}", "{:+.3f}")]
    for key, label, form in rows:
        value = in_brief(reasons) if reasons and key in SPEEDUPS else _figure(results["metrics"][key], form)
        table.add_row(label, value, _interval(results["intervals"].get(key), form))
    return table


def _groups(title: str, groups: Mapping[str, Any]) -> Table:
    timed = any(row.get("speedup") for row in groups.values())
    table = _table(title, "", "turns", "length", "95% interval", "rate", *["speed-up", "95% interval"] * timed)
    for name, row in groups.items():
        speed = [_figure(row.get("speedup"), "{:.2f}×"), _interval(row["intervals"].get("speedup"), "{:.2f}")]
        table.add_row(
            printable(name),
            str(row["counts"]["turns"]),
            _figure(row["acceptance_length"], "{:.2f}"),
            _interval(row["intervals"]["acceptance_length"], "{:.2f}"),
            _figure(row["acceptance_rate"], "{:.1%}"),
            *speed * timed,
        )
    return table


def _depths(results: Mapping[str, Any]) -> Table:
    table = _table("Accepted by depth", "depth", "of all steps", "when tried")
    for row in results["by_depth"]:
        table.add_row(str(row["depth"]), _figure(row["rate"], "{:.1%}"), _figure(row["conditional_rate"], "{:.1%}"))
    return table


def _latency(results: Mapping[str, Any]) -> Table:
    table = _table("Milliseconds", "", "median", "95% interval", "p99")
    for label, name in (("TTFT", "time_to_first_token"), ("TPOT", "time_per_token")):
        for side, key in ((label, name), (f"{label}, plain", f"baseline_{name}")):
            if median := results["metrics"].get(f"{key}_median"):
                bounds, p99 = results["intervals"].get(f"{key}_median"), results["metrics"].get(f"{key}_p99")
                interval = _interval(bounds and [1000 * bound for bound in bounds], "{:.1f}")
                table.add_row(side, f"{1000 * median:.1f}", interval, _figure(p99 and 1000 * p99, "{:.1f}"))
    return table


def _seconds(results: Mapping[str, Any]) -> Table:
    sides = results["seconds"].values()
    names = [name for name in results["seconds"].get("speculative", ()) if any(side.get(name) for side in sides)]
    table = _table("Seconds", "", *names)
    for side, phases in results["seconds"].items():
        table.add_row("plain" if side == "baseline" else side, *(f"{phases.get(name, 0):.2f}" for name in names))
    return table


def _treatment(results: Mapping[str, Any]) -> Table:
    sides = {name: Side.model_validate(side) for name, side in results.get("treatment", {}).items()}
    table = _table("Treatment", "", "peak concurrency", "eager steps", "room for tokens", "waited for memory")
    if is_telling(sides.values()):
        for name, side in sides.items():
            table.add_row(
                "plain" if name == "baseline" else name,
                str(side.peak_concurrency),
                _figure(side.eager_share, "{:.1%}"),
                f"{side.kv_tokens:,}",
                "yes" if side.waited_for_memory else "no",
            )
    return table


def _describe(divergence: Mapping[str, Any]) -> str:
    return (
        f"Prompt {divergence['id']}, turn {divergence['turn'] + 1}, "
        f"leaves plain decoding at new token {divergence['position']}: "
        f"{divergence['token']} for {divergence['baseline_token']}, margin {_figure(divergence['margin'], '{:.2g}')}, "
        f"tolerance {_figure(divergence['tolerance'], '{:.2g}')}: {divergence['kind'].replace('_', ' ')}"
    )


def _verdict(results: Mapping[str, Any]) -> str:
    counts, divergences = results["counts"], results["divergences"]
    if results["mode"] == "replay":
        return "Replayed against the target's rollout: nothing was timed, and the tokens are the rollout's own."
    if results["fidelity"] in _NOT_COMPARED:
        return _NOT_COMPARED[results["fidelity"]]
    equal = f"{counts['identical_turns']} of {counts['turns']} outputs equal plain decoding, token for token."
    if faults := count_faults(results):
        return f"NOT LOSSLESS: {faults} outputs fail the check, or differ by more than rounding explains. {equal}"
    if not divergences:
        return equal
    if results.get("check") and gaps(Check.model_validate(results["check"])):
        return f"{equal} {len(divergences)} part from it at a near-tie. That rounding explains it is only partly shown."
    return f"{equal} {len(divergences)} part from it at a near-tie, which rounding explains."


def _figure(value: float | None, form: str) -> str:
    return "–" if value is None else form.format(value)


def _interval(bounds: list[float] | None, form: str) -> str:
    return "" if bounds is None else " to ".join(map(form.format, bounds))
