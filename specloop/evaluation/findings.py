"""What qualifies a run's figures, as values that code can act on. It imports no torch."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

SPEEDUPS = ("speedup", "decode_speedup")


class Finding(BaseModel):
    """One entry of `findings` in results.json. docs/metrics.md lists the codes.

    code         names the kind of finding, and never changes. A reader need not know it.
    message      whole sentences, for people. No code reads them.
    invalidates  "speedup": each side's speed is true, but their ratio is not. "speeds": no timing means anything.
    """

    model_config = ConfigDict(strict=True, frozen=True)

    code: str
    message: str
    invalidates: Literal["speedup", "speeds"] | None = None


INTERPRETED = Finding(
    code="interpreted_kernels",
    message="The kernels ran in Triton's interpreter: the tokens are real, but the speeds mean nothing.",
    invalidates="speeds",
)


def against_speedup(findings: Iterable[Finding]) -> list[Finding]:
    """The reasons why no speed-up is given."""
    return [finding for finding in findings if finding.invalidates]


def in_brief(findings: Iterable[Finding]) -> str:
    """Their codes as words, for a table's cell."""
    return ", ".join(dict.fromkeys(finding.code.replace("_", " ") for finding in findings))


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

    holders = ("metrics", "intervals", "by_category", "by_task", "without_loops")
    return {key: cleared(value) if key in holders else value for key, value in results.items()}
