"""Rounds from the outputs of a hand-written loop. Nothing was timed, and only what was given can be compared."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from specloop.drafters.provenance import tokens_hash, trained_on_prompts
from specloop.engine import Engine, Output
from specloop.errors import SpecloopError
from specloop.evaluation import conditions
from specloop.evaluation.findings import of_counted_repeats, raised_by
from specloop.evaluation.live import fidelity_with_drafts, with_likelihoods
from specloop.evaluation.rounds import NOT_DECODED, Round, Turn
from specloop.findings import Finding
from specloop.rollouts.replay_guards import may_remember

Outputs = Iterable[Output | Sequence[Output]]  # an inner sequence is the turns of one conversation
_Place = tuple[int, int]


def rounds_of(engine: Engine, outputs: Outputs, plain: Outputs | None) -> tuple[list[Round], list[Finding]]:
    """One untimed round, and what qualifies its figures."""
    ours = _by_place("outputs", outputs)
    _require_of_engine(engine, ours.values())
    baselines = dict.fromkeys(ours, NOT_DECODED) if plain is None else _baselines(ours, _by_place("plain", plain))
    fidelity, findings = fidelity_with_drafts(engine), raised_by(engine)
    if fidelity in ("lossy", "unproven"):
        findings.append(Finding(fidelity, f"The verifier {engine.verifier.name} is {fidelity} with these drafts."))
    turns = [Turn(*place, copy.deepcopy(ours[place]), baselines[place], fidelity) for place in ours]
    differing = sum(turn.has_baseline and turn.output.token_ids != turn.baseline.token_ids for turn in turns)
    if fidelity == "identical" and differing:
        turns = [replace(turn, fidelity="unproven") for turn in turns]
        message = (
            f"{differing} of {len(turns)} outputs differ from plain decoding's. Outputs alone do not show whether "
            "rounding, other sampling settings or a fault is the cause: specloop.evaluate checks that."
        )
        findings.append(Finding("unexplained_differences", message))
    if plain is not None and turns[0].fidelity != "identical":
        turns = [with_likelihoods(engine, turn) for turn in turns]
    return [Round(turns)], [*findings, *conditions.of_turns(engine, turns), *_of_known_prompts(engine, turns)]


def _by_place(name: str, given: Outputs) -> dict[_Place, Output]:
    places = {}
    for index, item in enumerate(given if isinstance(given, Iterable) else [given]):
        for number, output in enumerate(item if isinstance(item, list | tuple) else [item]):
            if not isinstance(output, Output):
                raise SpecloopError(
                    f"{name}[{index}] is a {type(output).__name__}; give the Outputs that engine.generate returns, "
                    "or each request's last delta.output"
                )
            if output.finish_reason == "cancelled":
                raise SpecloopError(f"{name}[{index}] was cancelled before it ended; leave it out")
            places[index, number] = output
    if not places:
        raise SpecloopError(f"{name} is empty")
    return places


def _require_of_engine(engine: Engine, outputs: Iterable[Output]) -> None:
    """The run is labelled with the engine's parts, so outputs that those cannot have given are refused."""
    for output in outputs:
        if engine.drafter is None and any(output.proposed_per_step):
            raise SpecloopError(
                "these outputs had drafts, and the engine has no drafter; give the engine that made them"
            )
        if max(output.accepted_per_step, default=0) > engine.tree.depth:
            raise SpecloopError(
                f"these outputs accepted more tokens in a step than the engine's tree.depth, {engine.tree.depth}; "
                "give the engine that made them"
            )


def _baselines(ours: dict[_Place, Output], plain: dict[_Place, Output]) -> dict[_Place, Output]:
    if ours.keys() != plain.keys():
        raise SpecloopError(f"plain must have one output for each of outputs; it has {len(plain)} for {len(ours)}")
    for (index, number), output in ours.items():
        baseline = plain[index, number]
        if baseline is output or any(baseline.proposed_per_step):
            raise SpecloopError(f"plain[{index}] must come from a separate decoding, by an engine with no drafter")
        if baseline.prompt_ids != output.prompt_ids:
            raise SpecloopError(
                f"plain[{index}] answers another prompt than outputs[{index}]; put both in the order of the requests"
            )
        if output.token_ids and output.time_to_first_token is None:
            raise SpecloopError(
                f"outputs[{index}] comes from a replay, which copies plain decoding's tokens, so comparing them shows "
                'nothing; leave out plain, or use specloop.evaluate(mode="replay")'
            )
    return copy.deepcopy(plain)


def _of_known_prompts(engine: Engine, turns: Sequence[Turn]) -> Iterator[Finding]:
    if engine.drafter is None:
        return
    trained = engine.drafter.trained_prompts
    if seen := {turn.prompt_index for turn in turns if tokens_hash(turn.output.prompt_ids) in trained}:
        yield trained_on_prompts(len(seen), len({turn.prompt_index for turn in turns}))
    if may_remember(engine.drafter) or engine.learner is not None:
        yield from of_counted_repeats(len(turns) - len({tuple(turn.output.prompt_ids) for turn in turns}))
        message = (
            f"Drafter {engine.drafter.name} may remember earlier requests. If it had seen these prompts before, the "
            "acceptance figures are too high."
        )
        yield Finding("unknown_history", message)
