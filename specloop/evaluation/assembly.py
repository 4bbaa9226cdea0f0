"""From an evaluation's rounds to the contents of results.json, for the command line and for Python alike."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from specloop.data.prompt import Prompts
from specloop.engine import Engine
from specloop.evaluation import conditions
from specloop.evaluation.diagnosis import diagnose
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.metrics import summarise
from specloop.evaluation.results import Online, Results, Training
from specloop.evaluation.rollout import ReplayEvaluation
from specloop.evaluation.rounds import Round, in_input_order
from specloop.evaluation.tasks import Metric, score_turn
from specloop.findings import Finding
from specloop.progress import doing

_ONE_PROCESS = {"pipeline": 1, "tensor": 1, "data": 1}


def examine(
    evaluation: LiveEvaluation | ReplayEvaluation, rounds: Sequence[Round], metrics: Mapping[str, Metric]
) -> tuple[list[Finding], Online | None]:
    """Add task scores and rejections to the turns. Returns the findings, and what any online training gained."""
    doing("Scoring the outputs")
    turns = in_input_order(rounds)
    for turn in turns:
        turn.findings.update(score_turn(metrics, evaluation.schedule.prompts[turn.prompt_index], turn))
    online = None
    if isinstance(evaluation, LiveEvaluation):
        doing("Diagnosing the rejected drafts")
        diagnose(evaluation.engine, evaluation.traced)
        if evaluation.adaptation is not None:
            online = evaluation.adaptation.summary()
    of_copies = evaluation.copies.each(conditions.findings, evaluation, turns)
    return [*conditions.timing_findings(evaluation.engine, rounds), *chain(*of_copies)], online


def build_results(
    engine: Engine,
    rounds: Sequence[Round],
    findings: Sequence[Finding],
    *,
    config: dict[str, Any],
    digests: dict[str, str],
    prompts: Prompts | None,
    sizes: Mapping[str, int] = _ONE_PROCESS,
    training: Mapping[str, Any] | None = None,
    online: Online | None = None,
    loading_seconds: float = 0.0,
    mode: str | None = None,
) -> dict[str, Any]:
    """The contents of results.json.

    prompts          None if only their tokens are known.
    sizes            those of the `parallel` group.
    loading_seconds  what the drafter took to load in an earlier engine.
    mode             as for `summarise`.
    """
    doing("Computing the intervals")
    draftable = None if engine.drafter is None else engine.drafter.draftable_tokens
    startup_seconds = dict(engine.startup_seconds)
    startup_seconds["drafter"] += loading_seconds
    contents = Results(
        config=config,
        environment={**conditions.environment(engine), "parallel": dict(sizes)},
        prompts_fingerprint=None if prompts is None else conditions.fingerprint(prompts),
        digests=digests,
        skipped_rows=[] if prompts is None else prompts.skipped_rows,
        startup_seconds=startup_seconds,
        training=Training.model_validate(training) if training else None,
        **summarise(rounds, findings, depth=engine.tree.depth, draftable=draftable, mode=mode),
    ).contents()
    if online is not None:
        contents["online"] = online.contents()
        if "vocabulary_coverage" in contents["metrics"]:  # the last vocabulary has seen these very tokens
            contents["metrics"]["vocabulary_coverage"] = online.vocabulary_coverage
    return contents
