"""What findings do to a run's results. It imports no torch."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from specloop.findings import Finding

if TYPE_CHECKING:
    from specloop.engine import Engine

SPEEDUPS = ("speedup", "decode_speedup", "spec_bench_speedup")
# The codes of findings whose run is never a table's best, and is marked there.
FLATTERING = ("trained_on_prompts", "counted_repeats")

INTERPRETED = Finding(
    code="interpreted_kernels",
    message="The kernels ran in Triton's interpreter: the tokens are real, but the speeds mean nothing.",
    invalidates="speeds",
)


def raised_by(engine: "Engine") -> list[Finding]:
    """The `findings` of the engine and of its parts. A user's part may use that name for something else."""
    found = []
    for part in (engine, engine.target, engine.drafter, engine.verifier, engine.policy, engine.learner):
        held = getattr(part, "findings", ())
        if isinstance(held, list | tuple):
            found += [finding for finding in held if isinstance(finding, Finding)]
    return found


def findings_of(results: Mapping[str, Any]) -> list[Finding]:
    """Those that the contents of results.json, or the result of a training, hold."""
    return [Finding(**record) for record in results.get("findings", ())]


def against_speedup(findings: Iterable[Finding]) -> list[Finding]:
    """The reasons why no speed-up is given."""
    return [finding for finding in findings if finding.invalidates]


def codes(findings: Iterable[Finding]) -> str:
    """Each once, with spaces between them."""
    return " ".join(dict.fromkeys(finding.code for finding in findings))


def in_brief(findings: Iterable[Finding]) -> str:
    """Their codes as words, for a table's cell."""
    return ", ".join(dict.fromkeys(finding.code.replace("_", " ") for finding in findings))


def of_counted_repeats(count: int) -> list[Finding]:
    message = (
        f"{count} turns repeat an earlier prompt, and were counted as asked. The drafter may have copied its own "
        "answers to them, so acceptance and speed-up are higher than on new prompts."
    )
    return [Finding("counted_repeats", message)] if count else []


def of_loops(results: Mapping[str, Any]) -> list[Finding]:
    """From the contents of results.json."""
    if not (count := results.get("looping_turns")):
        return []
    text = f"{count} of {results['counts']['turns']} turns end in a loop, which flatters a drafter that looks text up."
    rest = results.get("without_loops") or {}
    labels = {"acceptance_length": "acceptance length", "speedup": "speed-up"}
    figures = [f"{label} {rest[key]:.2f}" for key, label in labels.items() if rest.get(key) is not None]
    return [Finding("loops", f"{text} Without them: {', '.join(figures)}." if figures else text)]


def without_speedups(results: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of results.json, with null for every speed-up and for its interval."""

    def cleared(figures: Any) -> Any:
        """At any depth. A category that is named "speedup" holds a mapping, and stays."""
        if not isinstance(figures, Mapping):
            return figures
        return {
            key: None if key in SPEEDUPS and not isinstance(value, Mapping) else cleared(value)
            for key, value in figures.items()
        }

    holders = ("metrics", "intervals", "by_category", "by_task", "by_turn", "by_context_length", "without_loops")
    return {key: cleared(value) if key in holders else value for key, value in results.items()}
