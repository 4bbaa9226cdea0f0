"""From rounds to the figures of `results.json`. docs/metrics.md defines each."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate
from operator import truediv
from typing import Any, TypeVar

import numpy as np

from specloop.engine import Output, Run
from specloop.evaluation import other_tools
from specloop.evaluation.diagnosis import diagnosis_figures
from specloop.evaluation.fairness import Side, compare_treatment
from specloop.evaluation.findings import against_speedup, in_brief, of_loops, without_speedups
from specloop.evaluation.intervals import (
    FEWEST_UNITS,
    difference_of_rates_interval,
    jackknife_interval,
    quantile_interval,
    rate_interval,
    ratio,
    ratio_of_rates_interval,
)
from specloop.evaluation.machine_load import machine_load, of_busy_machine
from specloop.evaluation.results import (
    Category,
    Check,
    Counts,
    Depth,
    Divergence,
    Position,
    Summary,
    Timing,
    context_bucket,
)
from specloop.evaluation.rounds import Round, Turn, in_input_order
from specloop.evaluation.spec_bench import task_of
from specloop.evaluation.tasks import count_answers, of_answers, task_figures
from specloop.findings import Finding, as_records, messages
from specloop.target.experts_read import ExpertsRead

_LOOP_TOKENS, _LOOP_REPEATS = 24, 3
_Key = TypeVar("_Key", bound=Hashable)
_Openings = Mapping[int, tuple[int, ...]]  # the tokens of each prompt's first turn, by the prompt's index
_PREFIXES = {"speculative": "", "baseline": "baseline_"}


def summarise(
    rounds: Sequence[Round],
    findings: Sequence[Finding] = (),
    *,
    depth: int | None = None,
    draftable: Collection[int] | None = None,
    mode: str | None = None,
) -> dict[str, Any]:
    """The contents of a `Summary`. If any finding invalidates the speed-up, none is given.

    findings  those that the rounds do not show.
    depth     the tree's, which bounds the acceptance length.
    draftable  the tokens that the drafter can propose, if that is not all.
    mode      "outputs" for those of a user's loop. By default timed rounds are "live", and others a "replay".
    """
    pairs = [(round.speculative, round.baseline) for round in rounds if round.speculative and round.baseline]
    findings = list(dict.fromkeys([*compare_treatment(pairs), *findings]))
    mode = mode or ("replay" if rounds[0].speculative is None else "live")
    results = _summary(rounds, depth, mode).contents()
    if reasons := against_speedup(findings):
        results = without_speedups(results)
        results["null_reasons"][other_tools.SPEEDUP] = in_brief(reasons)
    turns = in_input_order(rounds)
    if draftable is not None:
        results["metrics"]["vocabulary_coverage"] = _coverage(turns, draftable)
    if load := machine_load(round.cpu_time for round in rounds if not round.turns[0].repeat):
        results["machine_load"] = load.contents()
        findings += of_busy_machine(load, results["intervals"]["speedup"])
    findings += [*of_uncounted_repeats(turns), *of_loops(results), *of_answers(turns)]
    return results | {"findings": as_records(findings), "notes": messages(findings)}


def _summary(all_rounds: Sequence[Round], depth: int | None, mode: str) -> Summary:
    turns = in_input_order(all_rounds)
    rounds = [round for round in all_rounds if not round.turns[0].repeat]  # repeats have rounds of their own
    counted = [turn for turn in turns if not turn.repeat]
    counts, most = _count(turns), _most_per_step(turns, depth)
    # A replay's tokens are the rollout's by construction, which shows nothing.
    unchecked = {"identical_fraction": None} if mode == "replay" else {}
    batch_steps = None if mode != "live" else sum(round.speculative.steps for round in rounds if round.speculative)
    (scores, score_intervals), (latencies, latency_intervals) = task_figures(turns), _latencies(rounds)
    categories = _grouped(turns, lambda turn: turn.output.category)
    tasks = _grouped(turns, lambda turn: task_of(turn.output.category))
    straight = [turn for turn in turns if not (is_loop(turn.output.token_ids) or is_loop(turn.baseline.token_ids))]
    numbers = _grouped(turns, lambda turn: turn.number + 1)
    contexts = _grouped(turns, lambda turn: context_bucket(len(turn.output.prompt_ids)))
    others = other_tools.measure(_by_prompt(turns), rounds)
    openings = _openings(turns)

    def part(members: Sequence[Turn]) -> Category:
        return Category.model_validate(_part(members, rounds, depth, openings) | unchecked)

    return Summary(
        mode=mode,
        fidelity="unproven" if any(turn.fidelity == "unproven" for turn in turns) else turns[0].fidelity,
        metrics={
            **quality(turns),
            **unchecked,
            **_speeds(rounds),
            **others.values,
            **latencies,
            **_cached_fractions(rounds),
            **_experts_read(rounds),
            **scores,
            "mean_batch_size": ratio(counts.steps, batch_steps),
        },
        intervals={
            **quality_intervals(turns, depth),
            **_speed_intervals(rounds),
            **others.intervals,
            **latency_intervals,
            **score_intervals,
        },
        null_reasons=others.null_reasons,
        counts=counts.model_copy(update={"batch_steps": batch_steps}),
        answers=count_answers(turns),
        max_acceptance_length=most,
        log_likelihood_sums=dict(zip(_PREFIXES, _likelihood_sums(turns), strict=True)),
        by_depth=[
            Depth(depth=index + 1, rate=ratio(accepted, counts.steps), conditional_rate=ratio(accepted, tried))
            for index, (accepted, tried) in enumerate(zip(counts.accepted_by_depth, counts.tried_by_depth, strict=True))
        ],
        by_category={name: part(members) for name, members in categories.items()},
        by_task={} if None in tasks else {str(name): part(members) for name, members in tasks.items()},
        by_turn={str(number): part(numbers[number]) for number in sorted(numbers)},
        by_context_length={f"{first}-{last}": part(contexts[first, last]) for first, last in sorted(contexts)},
        by_position=_by_position(counted, most),
        looping_turns=len(turns) - len(straight),
        without_loops=part(straight) if 0 < len(straight) < len(turns) else None,
        diagnosis=diagnosis_figures(counted),
        seconds=_seconds(rounds),
        treatment=_treatment(rounds),
        rounds=[
            Timing.model_validate(row | {"category": _category(round)}) for round in rounds if (row := _row(round))
        ],
        divergences=[
            Divergence(id=turn.output.id, turn=turn.number, **asdict(turn.divergence))
            for turn in turns
            if turn.divergence
        ],
        check=Check.model_validate(check) if (check := _check(turns)) else None,
    )


def _coverage(turns: Sequence[Turn], draftable: Collection[int]) -> float | None:
    """Of the tokens that the acceptance figures count. A turn's first comes from its prefill, and is never drafted."""
    tokens = [token for turn in turns if not turn.repeat for token in turn.output.token_ids[1:]]
    return ratio(sum(token in draftable for token in tokens), len(tokens))


def _count(turns: Sequence[Turn]) -> Counts:
    outputs, counted = [turn.output for turn in turns], [turn for turn in turns if not turn.repeat]
    accepted = [count for turn in counted for count in turn.output.accepted_per_step]
    tried = [depth for turn in counted for depth in turn.output.tried_per_step]
    deepest = max(tried, default=0)
    identical = sum(
        turn.output.token_ids == turn.baseline.token_ids and turn.output.finish_reason != "error" for turn in turns
    )
    return Counts(
        turns=len(turns),
        identical_turns=identical if all(turn.has_baseline for turn in turns) else None,
        failed_turns=sum("error" in (turn.output.finish_reason, turn.baseline.finish_reason) for turn in turns),
        repeated_turns=len(turns) - len(counted),
        prompt_tokens=sum(len(output.prompt_ids) for output in outputs),
        new_tokens=sum(len(output.token_ids) for output in outputs),
        baseline_new_tokens=sum(len(turn.baseline.token_ids) for turn in turns),
        baseline_steps=sum(len(turn.baseline.emitted_per_step) for turn in counted),
        steps=sum(len(turn.output.emitted_per_step) for turn in counted),
        emitted=sum(sum(turn.output.emitted_per_step) for turn in counted),
        proposed=sum(sum(turn.output.proposed_per_step) for turn in counted),
        accepted=sum(accepted),
        accepted_by_depth=_reaching(accepted, deepest),
        tried_by_depth=_reaching(tried, deepest),
    )


def _reaching(depths: Sequence[int], deepest: int) -> list[int]:
    return [sum(depth >= level for depth in depths) for level in range(1, deepest + 1)]


def _most_per_step(turns: Sequence[Turn], depth: int | None) -> int:
    """The tokens of a step whose whole draft is accepted. Where the depth is not known, the largest draft bounds it."""
    if depth is None:
        return 1 + max((count for turn in turns for count in turn.output.proposed_per_step), default=0)
    return max([1 + depth, *(count for turn in turns for count in turn.output.emitted_per_step)])


def of_uncounted_repeats(turns: Sequence[Turn]) -> Iterator[Finding]:
    repeats = [turn for turn in turns if turn.repeat]
    if not repeats:
        return
    emitted = [count for turn in repeats for count in turn.output.emitted_per_step]
    theirs = f" Their own acceptance length is {sum(emitted) / len(emitted):.2f}." if emitted else ""
    yield Finding(
        "uncounted_repeats",
        f"{len(repeats)} of {len(turns)} turns repeat an earlier prompt, whose answer the drafter may remember. They "
        f"were decoded last, and count in no acceptance figure or speed.{theirs} eval.count_repeats=true counts them.",
    )


def _part(turns: Sequence[Turn], rounds: Sequence[Round], depth: int | None, openings: _Openings) -> dict[str, Any]:
    """The figures of some turns. They have a speed only if no round holds both some of them and others."""
    members = {id(turn) for turn in turns if not turn.repeat}
    own = [round for round in rounds if any(id(turn) in members for turn in round.turns)]
    own = own if sum(len(round.turns) for round in own) == len(members) else []
    scores, score_intervals = task_figures(turns)
    others = other_tools.measure(_by_prompt(turns, openings), own)
    return {
        **quality(turns),
        **_speeds(own),
        **others.values,
        **scores,
        "intervals": {
            **quality_intervals(turns, depth, openings),
            **_speed_intervals(own),
            **others.intervals,
            **score_intervals,
        },
        "counts": _count(turns),
    }


def _category(round: Round) -> str | None:
    first, *others = {turn.output.category for turn in round.turns}
    return None if others else first


def is_loop(tokens: Sequence[int]) -> bool:
    """Whether the output ends in repeats of one run of tokens."""
    text = list(tokens)
    for period in range(1, len(text) // _LOOP_REPEATS + 1):
        span = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        if span <= len(text) and text[-1] == text[-1 - period] and text[period - span :] == text[-span:-period]:
            return True
    return False


def _by_position(turns: Sequence[Turn], most: int) -> list[Position]:
    """Steps by the new tokens before them, in bins that double."""
    bins: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # each prompt's tokens by step
    for prompt, members in enumerate(_by_prompt(turns)):
        for emitted in (turn.output.emitted_per_step for turn in members):
            for done, count in zip(accumulate(emitted, initial=1), emitted, strict=False):
                first = 0 if done < 8 else 1 << done.bit_length() - 1
                bins[first][prompt].append(count)
    rows = []
    for first, prompts in sorted(bins.items()):
        units = [(sum(counts), len(counts)) for counts in prompts.values()]
        tokens, steps = map(sum, zip(*units, strict=True))
        last, interval = max(2 * first, 8) - 1, jackknife_interval(units, truediv, lowest=1, highest=most)
        rows.append(Position(first=first, last=last, steps=steps, acceptance_length=tokens / steps, interval=interval))
    return rows


def _openings(turns: Sequence[Turn]) -> _Openings:
    openings: dict[int, tuple[int, ...]] = {}
    for turn in sorted(turns, key=lambda turn: turn.number):
        openings.setdefault(turn.prompt_index, tuple(turn.output.prompt_ids))
    return openings


def _by_prompt(turns: Sequence[Turn], openings: _Openings | None = None) -> list[list[Turn]]:
    """The independent units: a prompt's turns belong together, and so do the rows that repeat it.

    `openings` are the whole run's, where `turns` may lack the first turns.
    """
    known = openings or _openings(turns)
    return list(_grouped(turns, lambda turn: known[turn.prompt_index]).values())


def _check(turns: Sequence[Turn]) -> dict[str, Any] | None:
    checked = [(turn, turn.check) for turn in turns if turn.check]
    if not checked:
        return None
    checks = [check for _, check in checked]
    return {
        "turns": len(checks),
        "tokens": sum(check.tokens for check in checks),
        "largest_error": _largest_if_finite([check.error for check in checks]),
        "rounding": max(check.rounding for check in checks),
        "tolerance": max(check.tolerance for check in checks),
        "witnessed_turns": sum(check.repeated is not None for check in checks),
        "attention_calls": sum(check.attention_calls for check in checks),
        "recurrent_calls": sum(check.recurrent_calls for check in checks),
        "largest_op_ulps": _largest_if_finite([check.op_ulps for check in checks]),
        "graph_turns": sum(check.graphs for check in checks),
        "overlap_turns": sum(check.overlap for check in checks),
        "unsteady_turns": sum(check.unsteady for check in checks),
        "unseen_flip_turns": sum(check.unseen_flips for check in checks),
        "unrepeated_turns": sum(check.repeated is False for check in checks),
        "faults": [
            {
                "id": turn.output.id,
                "turn": turn.number,
                "position": position,
                "part": part,
                "cause": check.op_cause if part == "ops" else None,
            }
            for turn, check in checked
            for part, position in check.faults.items()
        ],
    }


def _largest_if_finite(errors: Sequence[float | None]) -> float | None:
    """None stands for an error that is not finite."""
    finite = [error for error in errors if error is not None]
    return max(finite) if len(finite) == len(errors) else None


def quality(turns: Sequence[Turn]) -> dict[str, float | None]:
    """The figures that need no clock."""
    counts = _count(turns)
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


def quality_intervals(
    turns: Sequence[Turn], depth: int | None = None, openings: _Openings | None = None
) -> dict[str, list[float] | None]:
    """The unit is the prompt: its steps, and its turns, are not independent of one another."""
    groups, most = _by_prompt(turns, openings), _most_per_step(turns, depth)
    prompts = [_count(members) for members in groups]
    stepped = [counts for counts in prompts if counts.steps]
    scored = [
        (ours, counts.new_tokens, plain, counts.baseline_new_tokens)
        for counts, (ours, plain) in zip(prompts, map(_likelihood_sums, groups), strict=True)
        if ours is not None and plain is not None
    ]
    return {
        "acceptance_length": jackknife_interval(
            [(c.emitted, c.steps) for c in stepped], truediv, lowest=1, highest=most
        ),
        "acceptance_rate": jackknife_interval([(c.accepted, c.proposed) for c in stepped], truediv, highest=1),
        "log_likelihood_difference": difference_of_rates_interval(scored if len(scored) == len(prompts) else []),
    }


def _likelihood_sums(turns: Sequence[Turn]) -> tuple[float | None, float | None]:
    return _sum([turn.log_likelihood for turn in turns]), _sum([turn.baseline_log_likelihood for turn in turns])


def _sum(values: Sequence[float | None]) -> float | None:
    total = sum(math.nan if value is None else value for value in values)
    return total if math.isfinite(total) else None


def _grouped(turns: Sequence[Turn], key: Callable[[Turn], _Key]) -> dict[_Key, list[Turn]]:
    groups = defaultdict(list)
    for turn in turns:
        groups[key(turn)].append(turn)
    return groups


def _speeds(rounds: Sequence[Round]) -> dict[str, float | None]:
    """None for a side that was not timed."""
    table = _rows(rounds)
    found: dict[str, float | None] = {}
    for kind, tokens in (("", "new_tokens"), ("decode_", "emitted")):
        for prefix in _PREFIXES.values():
            count, spent = (sum(row.get(prefix + key, 0) for row in table) for key in (tokens, f"{kind}seconds"))
            found[f"{prefix}{kind}tokens_per_second"] = ratio(count, spent)
        found[f"{kind}speedup"] = ratio(found[f"{kind}tokens_per_second"], found[f"baseline_{kind}tokens_per_second"])
    return found


def _speed_intervals(rounds: Sequence[Round]) -> dict[str, list[float] | None]:
    """The unit is the round, which keeps each timing paired with its baseline's. Rounds of the same prompts are one."""
    alike: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for round in rounds:
        alike[frozenset(tuple(turn.output.prompt_ids) for turn in round.turns)].update(_row(round))
    table = list(alike.values()) if len(_by_prompt(in_input_order(rounds))) >= FEWEST_UNITS else []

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


def _rows(rounds: Sequence[Round]) -> list[dict[str, float]]:
    return [row for row in map(_row, rounds) if row]


def _seconds(rounds: Sequence[Round]) -> dict[str, Any]:
    """By side and phase."""
    sides: dict[str, Counter[str]] = defaultdict(Counter)
    for round in rounds:
        for side, run in _timed(round):
            sides[side].update(run.seconds)
    return {side: {**phases, "total": sum(phases.values())} for side, phases in sides.items()}


def _treatment(rounds: Sequence[Round]) -> dict[str, Side]:
    """By side."""
    sides = defaultdict(list)
    for round in rounds:
        for side, run in _timed(round):
            if run.treatment.launches:
                sides[side].append(run.treatment)
    return {side: Side.of(treatments) for side, treatments in sides.items()}


def _row(round: Round) -> dict[str, float]:
    row: dict[str, float] = {}
    for side, run in _timed(round):
        prefix = _PREFIXES[side]
        row[f"{prefix}new_tokens"] = sum(len(output.token_ids) for output in run.outputs)
        row[f"{prefix}seconds"] = sum(run.seconds.values())
        row[f"{prefix}emitted"] = run.decode_tokens  # a step with a prefill chunk is timed as "prompt"
        row[f"{prefix}decode_seconds"] = row[f"{prefix}seconds"] - run.seconds["prompt"] - run.seconds.get("idle", 0)
    return row


def _timed(round: Round) -> Iterator[tuple[str, Run]]:
    return ((side, run) for side in _PREFIXES if (run := getattr(round, side)) is not None)


def _cached_fractions(rounds: Sequence[Round]) -> dict[str, float | None]:
    """The share of each side's prompt tokens that came from its prefix cache; None for a side that was not timed."""
    fractions = {}
    for side, prefix in _PREFIXES.items():
        outputs = _timed_outputs(rounds, side)
        cached = sum(output.cached_tokens for output in outputs)
        fractions[f"{prefix}cached_fraction"] = ratio(cached, sum(len(output.prompt_ids) for output in outputs))
    return fractions


def _experts_read(rounds: Sequence[Round]) -> dict[str, float | None]:
    """The mean of the distinct experts that a layer read in a pass, for each side that counted them."""
    figures: dict[str, float | None] = {}
    for side, prefix in _PREFIXES.items():
        total = ExpertsRead.total(run.experts for round in rounds if (run := getattr(round, side)))
        if total.matmuls:
            figures[f"{prefix}experts_read"] = total.read / total.matmuls
            figures["experts_per_layer"] = total.held / total.matmuls
    return figures


def _timed_outputs(rounds: Sequence[Round], side: str) -> list[Output]:
    return [output for round in rounds if (run := getattr(round, side)) for output in run.outputs]


def _latencies(rounds: Sequence[Round]) -> tuple[dict[str, float | None], dict[str, list[float] | None]]:
    """TTFT and TPOT over requests, and their intervals; None for a side that was not timed."""
    figures, intervals = {}, {}
    for side, prefix in _PREFIXES.items():
        outputs = _timed_outputs(rounds, side)
        for name in ("time_to_first_token", "time_per_token"):
            times = [time for output in outputs if (time := getattr(output, name)) is not None]
            for label, percent in (("median", 50), ("p99", 99)):
                figures[f"{prefix}{name}_{label}"] = float(np.percentile(times, percent)) if times else None
                intervals[f"{prefix}{name}_{label}"] = quantile_interval(times, percent / 100)
    return figures, intervals
