"""From rounds to the figures of `results.json`. docs/metrics.md defines each."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from operator import truediv
from typing import Any

from specloop.evaluation import latency, speed
from specloop.evaluation.counts import Counts
from specloop.evaluation.intervals import difference_of_rates_interval, jackknife_interval, ratio
from specloop.evaluation.rounds import Round, Turn, in_input_order


def summarise(rounds: Sequence[Round]) -> dict[str, Any]:
    turns = in_input_order(rounds)
    counts, replayed = Counts.of(turns), rounds[0].speculative is None
    # A replay's tokens are the rollout's by construction, which shows nothing.
    unchecked = {"identical_fraction": None} if replayed else {}
    batch_steps = None if replayed else sum(round.speculative.steps for round in rounds if round.speculative)
    return {
        "mode": "replay" if replayed else "live",
        "fidelity": turns[0].fidelity,
        "metrics": {
            **quality(turns),
            **unchecked,
            **speed.metrics(rounds),
            **latency.metrics(rounds),
            "mean_batch_size": ratio(counts.steps, batch_steps),
        },
        "intervals": {**quality_intervals(turns), **speed.intervals(rounds)},
        "counts": {**asdict(counts), "batch_steps": batch_steps},
        "log_likelihood_sums": dict(zip(("speculative", "baseline"), _likelihood_sums(turns), strict=True)),
        "by_depth": [
            {"depth": index + 1, "rate": ratio(accepted, counts.steps), "conditional_rate": ratio(accepted, tried)}
            for index, (accepted, tried) in enumerate(zip(counts.accepted_by_depth, counts.tried_by_depth, strict=True))
        ],
        "by_category": {
            category: {
                **quality(members),
                **unchecked,
                "intervals": quality_intervals(members),
                "counts": asdict(Counts.of(members)),
            }
            for category, members in _grouped(turns, lambda turn: turn.output.category).items()
        },
        "seconds": speed.seconds(rounds),
        "rounds": speed.rows(rounds),
        "divergences": [
            {"id": turn.output.id, "turn": turn.number, **asdict(turn.divergence)} for turn in turns if turn.divergence
        ],
    }


def quality(turns: Sequence[Turn]) -> dict[str, float | None]:
    """The figures that need no clock."""
    counts = Counts.of(turns)
    total, baseline_total = _likelihood_sums(turns)
    ours, plain = ratio(total, counts.new_tokens), ratio(baseline_total, counts.baseline_new_tokens)
    return {
        "acceptance_length": ratio(counts.emitted, counts.steps),
        "acceptance_rate": ratio(counts.accepted, counts.proposed),
        "identical_fraction": ratio(counts.identical_turns, counts.turns) if turns[0].fidelity == "identical" else None,
        "log_likelihood": ours,
        "baseline_log_likelihood": plain,
        "log_likelihood_difference": None if ours is None or plain is None else ours - plain,
    }


def quality_intervals(turns: Sequence[Turn]) -> dict[str, list[float] | None]:
    """The unit is the prompt: its steps, and its turns, are not independent of one another."""
    groups = _grouped(turns, lambda turn: turn.prompt_index).values()
    prompts = [Counts.of(members) for members in groups]
    scored = [
        (ours, counts.new_tokens, plain, counts.baseline_new_tokens)
        for counts, (ours, plain) in zip(prompts, map(_likelihood_sums, groups), strict=True)
        if ours is not None and plain is not None
    ]
    return {
        "acceptance_length": jackknife_interval([(c.emitted, c.steps) for c in prompts], truediv, lowest=1),
        "acceptance_rate": jackknife_interval([(c.accepted, c.proposed) for c in prompts], truediv, highest=1),
        "log_likelihood_difference": difference_of_rates_interval(scored if len(scored) == len(prompts) else []),
    }


def _likelihood_sums(turns: Sequence[Turn]) -> tuple[float | None, float | None]:
    return _sum([turn.log_likelihood for turn in turns]), _sum([turn.baseline_log_likelihood for turn in turns])


def _sum(values: Sequence[float | None]) -> float | None:
    total = sum(math.nan if value is None else value for value in values)
    return total if math.isfinite(total) else None


def _grouped(turns: Sequence[Turn], key: Callable[[Turn], Hashable]) -> dict[Hashable, list[Turn]]:
    groups = defaultdict(list)
    for turn in turns:
        groups[key(turn)].append(turn)
    return groups
