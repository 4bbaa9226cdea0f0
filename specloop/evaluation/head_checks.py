"""What a drafter's checkpoint means for a run's figures: prompts that it has seen, and keys that it leaves in doubt."""

from collections.abc import Sequence
from statistics import fmean

from specloop.core.sampling import Sampling
from specloop.core.shapes import Chain
from specloop.data import Prompt
from specloop.drafters import Drafter
from specloop.drafters.learned import HeadDrafter
from specloop.drafters.provenance import prompt_hashes, trained_on_prompts
from specloop.engine import Engine, Output, Request
from specloop.errors import SpecloopError
from specloop.evaluation.rounds import Turn
from specloop.findings import Finding
from specloop.rollouts.replay import Recording, replay

_ANSWERS, _ANSWER_TOKENS = 8, 64
_DEPTH = 4
# Another reading accepts "far more" with this many times the draft tokens per step, and this many fewer steps in all.
_FACTOR, _FEWER_STEPS = 1.15, 8


def seen_prompts(drafter: Drafter | None, prompts: Sequence[Prompt], turns: Sequence[Turn] = ()) -> list[Finding]:
    """With `turns`, a prompt is also known by its tokens."""
    if drafter is None or not (trained := drafter.trained_prompts):
        return []
    asked = [(index, ()) for index in range(len(prompts))]
    read = [(turn.prompt_index, turn.output.prompt_ids) for turn in turns]
    seen = {index for index, ids in [*asked, *read] if not trained.isdisjoint(prompt_hashes(prompts[index], ids))}
    return [trained_on_prompts(len(seen), len(prompts))] if seen else []


def better_readings(engine: Engine, answers: Sequence[Output]) -> list[Finding]:
    """Replay a few of the target's `answers` under each reading of a checkpoint. Without a doubt it does nothing."""
    parts = getattr(engine.drafter, "parts", [engine.drafter])
    doubtful = [part for part in parts if isinstance(part, HeadDrafter) and part.other_readings]
    if not doubtful:
        return []
    engine.release_graphs()  # a second head needs room on a GPU
    usable = [answer for answer in answers if len(answer.token_ids) > 1 and not answer.error]
    shortest = sorted(usable, key=lambda answer: len(answer.prompt_ids))[:_ANSWERS]
    return [finding for head in doubtful if shortest for finding in _try_readings(engine, head, shortest)]


def _try_readings(engine: Engine, head: HeadDrafter, answers: Sequence[Output]) -> list[Finding]:
    findings, as_loaded = [], {}
    own_depth = min(_DEPTH, head.default_depth(engine.target) or _DEPTH)
    for reading in head.other_readings:
        try:
            with head.read_as(reading):
                depth = min(own_depth, head.default_depth(engine.target) or _DEPTH)  # a reading can shorten a block
                other = _emitted_per_step(engine, head, answers, depth)
        except SpecloopError as error:  # the run's own figures stand
            findings.append(Finding("untried_reading", f"The head could not be tried with {reading}: {error}"))
            continue
        if depth not in as_loaded:
            as_loaded[depth] = _emitted_per_step(engine, head, answers, depth)
        own = as_loaded[depth]
        if len(own) - len(other) >= _FEWER_STEPS and fmean(other) - 1 >= _FACTOR * (fmean(own) - 1):
            message = (
                f"The head's checkpoint seems to be misread, so its acceptance is understated. With {reading} its "
                f"acceptance length is {fmean(other):.2f}, against {fmean(own):.2f} as loaded, in a replay of "
                f"{len(answers)} of the target's answers with a chain of {depth}."
            )
            findings.append(Finding("misread_head", message))
    return findings


def _emitted_per_step(engine: Engine, head: HeadDrafter, answers: Sequence[Output], depth: int) -> list[int]:
    recordings = []
    for stream, answer in enumerate(answers):
        tokens = answer.token_ids[:_ANSWER_TOKENS]
        prompt = list(answer.prompt_ids)
        limit = len(prompt) + len(tokens)
        request = Request(
            id=answer.id, category="all", prompt_ids=prompt, limit=limit, sampling=Sampling(), stream=stream
        )
        recordings.append(Recording.read(engine.target, request, tokens, head.taps))
    alone = Engine(engine.target, drafter=head, tree=Chain(depth), backend=engine.config.backend, prefix_cache=False)
    outputs = replay(alone, recordings, batch_size=len(recordings))
    return [count for output in outputs for count in output.emitted_per_step]
