"""The raw integers behind every rate. Counts are summed, and rates are never averaged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Any

from specloop.evaluation.rounds import Turn


@dataclass(frozen=True, kw_only=True)
class Counts:
    turns: int = 0
    identical_turns: int = 0
    failed_turns: int = 0  # on either side
    prompt_tokens: int = 0
    new_tokens: int = 0
    baseline_new_tokens: int = 0
    baseline_steps: int = 0
    steps: int = 0
    emitted: int = 0  # by those steps: the new tokens less each turn's first
    proposed: int = 0
    accepted: int = 0
    accepted_by_depth: tuple[int, ...] = ()  # entry d - 1: the steps that accepted a draft token at depth d
    tried_by_depth: tuple[int, ...] = ()  # entry d - 1: the steps that had one on trial there

    @classmethod
    def of(cls, turns: Iterable[Turn]) -> "Counts":
        return sum(map(cls._of_turn, turns), cls())

    @classmethod
    def _of_turn(cls, turn: Turn) -> "Counts":
        output = turn.output
        depth = max(output.tried_per_step, default=0)
        return cls(
            turns=1,
            identical_turns=int(output.token_ids == turn.baseline.token_ids and output.finish_reason != "error"),
            failed_turns=int("error" in (output.finish_reason, turn.baseline.finish_reason)),
            prompt_tokens=len(output.prompt_ids),
            new_tokens=len(output.token_ids),
            baseline_new_tokens=len(turn.baseline.token_ids),
            baseline_steps=len(turn.baseline.emitted_per_step),
            steps=len(output.emitted_per_step),
            emitted=sum(output.emitted_per_step),
            proposed=sum(output.proposed_per_step),
            accepted=sum(output.accepted_per_step),
            accepted_by_depth=_reaching(output.accepted_per_step, depth),
            tried_by_depth=_reaching(output.tried_per_step, depth),
        )

    def __add__(self, other: "Counts") -> "Counts":
        sums: dict[str, Any] = {}
        for field in fields(self):
            a, b = getattr(self, field.name), getattr(other, field.name)
            sums[field.name] = tuple(map(sum, zip_longest(a, b, fillvalue=0))) if isinstance(a, tuple) else a + b
        return Counts(**sums)


def _reaching(depths: Sequence[int], deepest: int) -> tuple[int, ...]:
    return tuple(sum(depth >= level for depth in depths) for level in range(1, deepest + 1))
