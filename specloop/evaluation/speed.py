"""The figures that need a clock. Those of a side that was not timed are None."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from specloop.engine.engine import Run
from specloop.evaluation.intervals import rate_interval, ratio, ratio_of_rates_interval
from specloop.evaluation.rounds import Round

_PREFIXES = {"speculative": "", "baseline": "baseline_"}


def metrics(rounds: Sequence[Round]) -> dict[str, float | None]:
    table = rows(rounds)
    found: dict[str, float | None] = {}
    for kind, tokens in (("", "new_tokens"), ("decode_", "emitted")):
        for prefix in _PREFIXES.values():
            count, spent = (sum(row.get(prefix + key, 0) for row in table) for key in (tokens, f"{kind}seconds"))
            found[f"{prefix}{kind}tokens_per_second"] = ratio(count, spent)
        found[f"{kind}speedup"] = ratio(found[f"{kind}tokens_per_second"], found[f"baseline_{kind}tokens_per_second"])
    return found


def intervals(rounds: Sequence[Round]) -> dict[str, list[float] | None]:
    """The unit is the round, which keeps each timing paired with its baseline's."""
    table = rows(rounds)

    def units(names: Sequence[str], *prefixes: str) -> list[list[float]]:
        keys = [prefix + name for prefix in prefixes for name in names]
        return [[row[key] for key in keys] for row in table if set(keys) <= set(row)]

    whole, decode = ("new_tokens", "seconds"), ("emitted", "decode_seconds")
    return {
        "tokens_per_second": rate_interval(units(whole, "")),
        "baseline_tokens_per_second": rate_interval(units(whole, "baseline_")),
        "speedup": ratio_of_rates_interval(units(whole, "", "baseline_")),
        "decode_speedup": ratio_of_rates_interval(units(decode, "", "baseline_")),
    }


def rows(rounds: Sequence[Round]) -> list[dict[str, float]]:
    return [row for row in map(_row, rounds) if row]


def seconds(rounds: Sequence[Round]) -> dict[str, dict[str, float]]:
    """By side and phase."""
    sides: dict[str, Counter[str]] = defaultdict(Counter)
    for round in rounds:
        for side, run in _timed(round):
            sides[side].update(run.seconds)
    return {side: {**phases, "total": sum(phases.values())} for side, phases in sides.items()}


def _row(round: Round) -> dict[str, float]:
    row: dict[str, float] = {}
    for side, run in _timed(round):
        prefix = _PREFIXES[side]
        row[f"{prefix}new_tokens"] = sum(len(output.token_ids) for output in run.outputs)
        row[f"{prefix}seconds"] = sum(run.seconds.values())
        row[f"{prefix}emitted"] = run.decode_tokens  # a step that also reads a prompt is timed as "prompt"
        row[f"{prefix}decode_seconds"] = row[f"{prefix}seconds"] - run.seconds["prompt"] - run.seconds.get("idle", 0)
    return row


def _timed(round: Round) -> Iterator[tuple[str, Run]]:
    return ((side, run) for side in _PREFIXES if (run := getattr(round, side)) is not None)
