"""The top of a report: is it lossless, is it faster, and the headline figures."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from specloop.evaluation.results import Results
from specloop.reporting.charts import known
from specloop.reporting.check_text import describe_check, gaps


class Answer(NamedTuple):
    tone: Literal["good", "bad", "unsure"]
    word: str
    reason: str


class Headline(NamedTuple):
    label: str
    value: str
    interval: str
    remark: str


def lossless(results: Results) -> Answer:
    counts = results.counts
    check = "".join(f" {line}" for line in describe_check(results.check)) if results.check else ""
    if results.fidelity == "lossy":
        return Answer("bad", "No", "This verifier changes the output. Quote the log-likelihood beside the speed-up.")
    if results.faults:
        reason = f"{results.faults} of {counts.turns} outputs fail the check, or differ by more than rounding explains."
        return Answer("bad", "No", reason + check)
    if counts.failed_turns:
        return Answer("bad", "Not shown", f"{counts.failed_turns} of {counts.turns} turns ended with an error.")
    if results.fidelity == "unproven":
        reason = (
            "Nothing shows that this verifier, with these drafts, keeps the target's distribution. "
            "Test it with specloop.audit."
        )
        return Answer("unsure", "Unproven", reason)
    if results.replayed:
        reason = "A replay scores the drafter against plain decoding's own tokens, so there was nothing to compare."
        return Answer("unsure", "Not checked", reason)
    if results.fidelity == "lossless":
        reason = "This verifier keeps the target's distribution but not plain decoding's tokens: none were compared."
        return Answer("good", "By design", reason)
    reason = f"{counts.identical_turns} of {counts.turns} outputs equal plain decoding, token for token."
    if ties := len(results.divergences):
        reason = f"{reason} {ties} part from it at a near-tie.{check}"
        if results.check and gaps(results.check):
            return Answer("unsure", "Partly shown", reason)
        return Answer("good", "Yes, up to rounding", reason)
    return Answer("good", "Yes", reason + check)


def faster(results: Results) -> Answer:
    speedup, interval = results.metrics.get("speedup"), results.intervals.get("speedup")
    if reasons := results.against_speedup:
        return Answer("unsure", "Cannot tell", " ".join(["No speed-up is given.", *(each.message for each in reasons)]))
    if not known(speedup):
        reason = "A replay times nothing: use eval.mode=live." if results.replayed else "Plain decoding was not timed."
        return Answer("unsure", "Not measured", reason)
    measured = f"{speedup:.2f}× plain decoding's speed"
    if results.counts.failed_turns:
        return Answer("unsure", "Cannot tell", f"{measured}, but some turns failed.")
    if results.settings.get("eval.arrival_rate"):
        return Answer("unsure", "Cannot tell", f"{measured}, with the waits for arrivals. Compare the latencies.")
    if not results.counts.proposed:
        return Answer("unsure", "Nothing drafted", f"{measured}, with no draft token proposed.")
    if interval is None:
        return Answer("unsure", "Cannot tell", f"{measured}, from too few rounds for an interval. Use more prompts.")
    if interval[0] > 1:
        return Answer("good", f"Yes, {speedup:.2f}×", "The whole 95% interval lies above plain decoding's speed.")
    if interval[1] < 1:
        return Answer("bad", f"No, {speedup:.2f}×", "The whole 95% interval lies below plain decoding's speed.")
    return Answer("unsure", "No clear difference", f"{measured}, and the 95% interval includes 1.")


def headlines(results: Results) -> Iterator[Headline]:
    for key, label, form, twin, remark in (
        ("acceptance_length", "Acceptance length", "{:.2f}", "", "τ, tokens per step"),
        ("speedup", "Speed-up", "{:.2f}×", "decode_speedup", "{} without prefill"),
        ("tokens_per_second", "Tokens/s", "{:,.1f}", "baseline_tokens_per_second", "plain decoding: {}"),
        ("acceptance_rate", "Acceptance rate", "{:.1%}", "", "of proposed draft tokens"),
        ("vocabulary_coverage", "Vocabulary coverage", "{:.1%}", "", "of tokens, which the drafter could propose"),
        ("log_likelihood_difference", "Log-likelihood", "{:+.3f}", "", "nats per token, less plain decoding's"),
        *((name, name, "{:.3f}", f"baseline_{name}", "plain decoding: {}") for name in results.task_metrics),
        *((f"{name}_difference", f"Δ {name}", "{:+.3f}", "", "paired with plain") for name in results.task_metrics),
    ):
        if known(value := results.metrics.get(key)):
            if twin:
                remark = remark.format(form.format(other)) if known(other := results.metrics.get(twin)) else ""
            if answers := results.answers.get(key):
                remark += f". Of {answers.scored} answers, {answers.cut} cut and {answers.unreadable} unreadable"
            interval = " to ".join(map(form.format, results.intervals.get(key) or ()))
            yield Headline(label, form.format(value), interval, remark)
