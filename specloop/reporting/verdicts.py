"""A run's answers, to "is it lossless?" and "is it faster?", and its headline figures."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from specloop.evaluation.results import Results
from specloop.reporting import unclear
from specloop.reporting.charts import known
from specloop.reporting.check_text import counted, describe_check, gaps

Tone = Literal["good", "bad", "unsure"]
_NOTABLE_DRAFTING = 0.2  # of a step's time
_MOST_DIGITS = 5
# Every word of `lossless`, the worst first.
_LOSSLESS_WORDS = (
    "No",
    "Not shown",
    "Unproven",
    "Not checked",
    "Partly shown",
    "By design",
    "Yes, up to rounding",
    "Yes",
)


class Answer(NamedTuple):
    """One verdict, which the terminal, the report, `compare` and W&B all show.

    word    the verdict alone, for a heading or a table's cell.
    reason  the sentences that go under `word`, with the evidence.
    line    the verdict and its main reason, to follow a label: "yes. All 60 outputs equal plain decoding's."
    """

    tone: Tone
    word: str
    reason: str
    line: str


class Headline(NamedTuple):
    label: str
    value: str
    interval: str
    remark: str


def lossless(results: Results) -> Answer:
    counts = results.counts
    check = " ".join(describe_check(results.check)) if results.check else ""
    if results.fidelity == "lossy":
        reason = "This verifier changes the output. Quote the log-likelihood beside the speed-up."
        return _answer("bad", "No", reason)
    if results.faults:
        reason = f"{results.faults} of {counts.turns} outputs fail the check, or differ by more than rounding explains."
        return _answer("bad", "No", reason, check)
    if counts.failed_turns:
        return _answer("bad", "Not shown", f"{counts.failed_turns} of {counts.turns} turns ended with an error.")
    for finding in results.findings:
        if finding.code == "unexplained_differences":
            return _answer("unsure", "Not shown", finding.message)
    if results.fidelity == "unproven":
        reason = (
            "Nothing shows that this verifier, with these drafts, keeps the target's distribution. "
            "Test it with specloop.audit."
        )
        return _answer("unsure", "Unproven", reason)
    if results.replayed:
        return _answer("unsure", "Not checked", "A replay decodes no output to compare.")
    if results.fidelity == "lossless":
        reason = "This verifier keeps the target's distribution but not plain decoding's tokens, so none were compared."
        return _answer("good", "By design", reason)
    if results.lacks_baseline:
        return _answer("unsure", "Not checked", "No outputs of plain decoding were given to compare with.")
    if ties := len(results.divergences):
        reason = f"{counts.identical_turns} of {counts.turns} outputs equal plain decoding's, and "
        reason += "1 differs after a near-tie." if ties == 1 else f"{ties} differ after a near-tie."
        if results.check and gaps(results.check):
            return _answer("unsure", "Partly shown", f"{reason} The check could not rule out a fault.", check)
        return _answer("good", "Yes, up to rounding", reason, check)
    caveats = " ".join(gaps(results.check)) if results.check else ""  # the report lists the parts that held apart
    if counts.turns == 1:
        return _answer("good", "Yes", "The one output equals plain decoding's.", caveats)
    return _answer("good", "Yes", f"All {counts.turns} outputs equal plain decoding's.", caveats)


def least_lossless(runs: Iterable[Results]) -> Answer:
    """The answer that holds for all of several runs."""
    return min(map(lossless, runs), key=lambda answer: _LOSSLESS_WORDS.index(answer.word))


def faster(results: Results) -> Answer:
    speedup, interval = results.metrics.get("speedup"), results.intervals.get("speedup")
    length = results.metrics.get("acceptance_length")
    if reasons := results.against_speedup:
        return _answer(
            "unsure", "Cannot tell", " ".join(["No speed-up is given.", *(each.message for each in reasons)])
        )
    if not known(speedup):
        return _answer("unsure", "Not measured", _why_untimed(results, length))
    measured = f"{speedup:.2f}× plain decoding's speed"
    if moot := results.why_speedup_is_moot:
        reason = f"{measured}, but {moot}."
        if results.counts.failed_turns:
            return _answer("unsure", "Cannot tell", reason)
        if results.settings.get("eval.arrival_rate"):
            return _answer("unsure", "Cannot tell", f"{reason} Compare the latencies.")
        return _answer("unsure", "Nothing drafted", reason)
    if interval is None:
        rounds = counted(len(results.rounds), "timed round") if results.rounds else "so few timed rounds"
        reason = f"{measured}, but there is no interval from {rounds}. Use more prompts."
        return _answer("unsure", "Cannot tell", reason)
    figures = f"{speedup:.2f}× (95% interval {ratio_bounds(interval[0], interval[1])})"
    if known(length):
        figures += f", at {length:.2f} tokens per step"
    if interval[0] > 1:
        reason = "The whole 95% interval lies above plain decoding's speed."
        return Answer("good", f"Yes, {speedup:.2f}×", reason, f"yes, {figures}.")
    if interval[1] < 1:
        cause = _why_slower(results)
        reason = f"The whole 95% interval lies below plain decoding's speed. {cause}"
        return Answer("bad", f"No, {speedup:.2f}×", reason.rstrip(), f"no, {figures}. {cause}".rstrip())
    advice = unclear.advice(results, speedup, interval)
    reason = f"{measured}, and the 95% interval includes 1. {advice}"
    return Answer("unsure", "No clear difference", reason, f"no clear difference, {figures}. {advice}")


def _answer(tone: Tone, word: str, reason: str, evidence: str = "") -> Answer:
    return Answer(tone, word, f"{reason} {evidence}".rstrip(), f"{word.lower()}. {reason}")


def ratio_bounds(low: float, high: float, digits: int = 2) -> str:
    """A bound that would be rounded to 1 gets more digits, since the verdict turns on it."""
    while digits < _MOST_DIGITS and any(bound != 1 and round(bound, digits) == 1 for bound in (low, high)):
        digits += 1
    return f"{low:.{digits}f} to {high:.{digits}f}"


def _why_untimed(results: Results, length: float | None) -> str:
    reason = "Plain decoding was not timed."
    if results.replayed:
        reason = "A replay times nothing: use eval.mode=live."
    elif results.from_outputs:
        reason = "Outputs alone hold no timing: use specloop.evaluate."
    elif results.settings.get("eval.baseline") == "cached":
        reason = "Plain decoding was not timed: use eval.baseline=timed."
    return f"{reason} A step emits {length:.2f} tokens." if known(length) else reason


def _why_slower(results: Results) -> str:
    """A plain step emits one token, so a step's cost in plain steps is its tokens over the decoding speed-up."""
    length, decoding = results.metrics.get("acceptance_length"), results.metrics.get("decode_speedup")
    if not length or not decoding:
        return ""
    ours, plain = ((results.seconds or {}).get(side) or {} for side in ("speculative", "baseline"))
    prefill, plain_prefill = ours.get("prompt") or 0, plain.get("prompt") or 0
    if decoding >= 1:
        cause = f"Without prefill the speed-up is {decoding:.2f}×"
        if prefill > plain_prefill:
            return f"{cause}, but prefill takes {prefill:.2f} s against plain decoding's {plain_prefill:.2f} s."
        return f"{cause}."
    cause = f"A step costs as much as {length / decoding:.2f} plain steps"
    steps = (ours.get("total") or 0) - prefill - (ours.get("idle") or 0)
    if steps > 0 and (share := (ours.get("draft") or 0) / steps) >= _NOTABLE_DRAFTING:
        return f"{cause}, and drafting takes {share:.0%} of it."
    return f"{cause}."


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
