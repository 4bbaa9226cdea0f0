"""From rounds to the figures of `results.json`. docs/metrics.md defines each."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from operator import truediv
from typing import Any

from specloop.engine.engine import Run
from specloop.evaluation.counts import Counts
from specloop.evaluation.intervals import (
    difference_of_rates_interval,
    jackknife_interval,
    rate_interval,
    ratio_of_rates_interval,
)
from specloop.evaluation.live import Round, Turn


def summarise(rounds: Sequence[Round]) -> dict[str, Any]:
    turns = in_input_order(rounds)
    counts = Counts.of(turns)
    seconds = _seconds([round.speculative for round in rounds])
    baseline_seconds = _seconds([round.baseline for round in rounds])
    speed = _ratio(counts.new_tokens, seconds["total"])
    baseline_speed = _ratio(counts.baseline_new_tokens, baseline_seconds["total"])
    decode_speed = _ratio(counts.emitted, seconds["total"] - seconds["prompt"])
    baseline_decode_speed = _ratio(counts.baseline_steps, baseline_seconds["total"] - baseline_seconds["prompt"])
    batch_steps = sum(round.speculative.steps for round in rounds)
    return {
        "fidelity": turns[0].fidelity,
        "metrics": {
            **quality(turns),
            "tokens_per_second": speed,
            "baseline_tokens_per_second": baseline_speed,
            "speedup": _ratio(speed, baseline_speed),
            "decode_tokens_per_second": decode_speed,
            "baseline_decode_tokens_per_second": baseline_decode_speed,
            "decode_speedup": _ratio(decode_speed, baseline_decode_speed),
            "mean_batch_size": _ratio(counts.steps, batch_steps),
        },
        "intervals": {**quality_intervals(turns), **_speed_intervals(rounds)},
        "counts": {**asdict(counts), "batch_steps": batch_steps},
        "log_likelihood_sums": dict(zip(("speculative", "baseline"), _likelihood_sums(turns), strict=True)),
        "by_depth": [
            {"depth": index + 1, "rate": _ratio(accepted, counts.steps), "conditional_rate": _ratio(accepted, tried)}
            for index, (accepted, tried) in enumerate(zip(counts.accepted_by_depth, counts.tried_by_depth, strict=True))
        ],
        "by_category": {
            category: {
                **quality(members),
                "intervals": quality_intervals(members),
                "counts": asdict(Counts.of(members)),
            }
            for category, members in _grouped(turns, lambda turn: turn.output.category).items()
        },
        "seconds": {"speculative": seconds, "baseline": baseline_seconds},
        "rounds": [_round_row(round) for round in rounds],
        "divergences": [
            {"id": turn.output.id, "turn": turn.number, **asdict(turn.divergence)} for turn in turns if turn.divergence
        ],
    }


def in_input_order(rounds: Sequence[Round]) -> list[Turn]:
    return sorted((turn for round in rounds for turn in round.turns), key=lambda turn: (turn.prompt_index, turn.number))


def quality(turns: Sequence[Turn]) -> dict[str, float | None]:
    """The figures that need no clock."""
    counts = Counts.of(turns)
    total, baseline_total = _likelihood_sums(turns)
    ours, plain = _ratio(total, counts.new_tokens), _ratio(baseline_total, counts.baseline_new_tokens)
    return {
        "acceptance_length": _ratio(counts.emitted, counts.steps),
        "acceptance_rate": _ratio(counts.accepted, counts.proposed),
        "identical_fraction": _ratio(counts.identical_turns, counts.turns)
        if turns[0].fidelity == "identical"
        else None,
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


def _speed_intervals(rounds: Sequence[Round]) -> dict[str, list[float] | None]:
    """The unit is the round, which keeps each timing paired with its baseline's."""
    rows = [_round_row(round) for round in rounds]

    def paired(*names: str) -> list[list[float]]:
        return [[row[side + name] for side in ("", "baseline_") for name in names] for row in rows]

    whole = paired("new_tokens", "seconds")
    return {
        "tokens_per_second": rate_interval([row[:2] for row in whole]),
        "baseline_tokens_per_second": rate_interval([row[2:] for row in whole]),
        "speedup": ratio_of_rates_interval(whole),
        "decode_speedup": ratio_of_rates_interval(paired("emitted", "decode_seconds")),
    }


def _round_row(round: Round) -> dict[str, float]:
    row: dict[str, float] = {}
    for prefix, run in (("", round.speculative), ("baseline_", round.baseline)):
        row[f"{prefix}new_tokens"] = sum(len(output.token_ids) for output in run.outputs)
        row[f"{prefix}seconds"] = sum(run.seconds.values())
        row[f"{prefix}emitted"] = sum(sum(output.emitted_per_step) for output in run.outputs)
        row[f"{prefix}decode_seconds"] = row[f"{prefix}seconds"] - run.seconds["prompt"]
    return row


def _seconds(runs: Sequence[Run]) -> dict[str, float]:
    phases = {phase: sum(run.seconds[phase] for run in runs) for phase in runs[0].seconds}
    return {**phases, "total": sum(phases.values())}


def _grouped(turns: Sequence[Turn], key: Callable[[Turn], Hashable]) -> dict[Hashable, list[Turn]]:
    groups = defaultdict(list)
    for turn in turns:
        groups[key(turn)].append(turn)
    return groups


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None
