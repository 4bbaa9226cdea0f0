"""What an evaluation yields."""

from collections.abc import Iterable
from dataclasses import dataclass

from specloop.engine import Output
from specloop.engine.engine import Run
from specloop.evaluation.divergence import Divergence
from specloop.evaluation.fidelity import Fidelity


@dataclass(frozen=True)
class Turn:
    """One request, decoded both ways. If equal tokens were promised they are compared; otherwise both are scored."""

    prompt_index: int
    number: int  # within its conversation, from 0
    output: Output
    baseline: Output
    fidelity: Fidelity = "identical"
    divergence: Divergence | None = None
    log_likelihood: float | None = None  # summed over the new tokens
    baseline_log_likelihood: float | None = None


@dataclass(frozen=True)
class Round:
    """Requests that both engines decoded back to back. A side that came from a rollout has no run, and so no time."""

    turns: list[Turn]
    speculative: Run | None = None
    baseline: Run | None = None


def in_input_order(rounds: Iterable[Round]) -> list[Turn]:
    return sorted((turn for round in rounds for turn in round.turns), key=lambda turn: (turn.prompt_index, turn.number))
