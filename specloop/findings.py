"""What qualifies a run's figures, as a value that code can act on. Any part may raise one: it imports nothing else."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    """A note on a run, which the results, the terminal, the report, `compare` and W&B all show.

    A drafter, a verifier or a target raises one by putting it in its `findings`. docs/metrics.md lists the codes.

    code         names the kind of finding, and never changes. A reader need not know it.
    message      whole sentences, for people. No code reads them.
    invalidates  "speedup": each side's speed is true, but their ratio is not. "speeds": no timing means anything.
    """

    code: str
    message: str
    invalidates: Literal["speedup", "speeds"] | None = None


def messages(findings: Iterable[Finding]) -> list[str]:
    return [finding.message for finding in findings]


def as_records(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """As JSON holds them."""
    return [asdict(finding) for finding in findings]
