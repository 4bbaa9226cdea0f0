"""Made-up rounds in which speculation is 2.5 times as fast, and each side was treated as told."""

from dataclasses import replace

from specloop.engine import Output, Run, Treatment
from specloop.evaluation.rounds import Round, Turn

METHOD = Treatment(
    peak_concurrency=1,
    launches=5,
    eager_launches=1,
    graphs=True,
    overlap=True,
    kv_budget=6000,
    kv_tokens=400,
    waited_for_memory=False,
    capture_failure=None,
)
BASELINE = replace(METHOD, launches=13, kv_tokens=600)
STARVED = dict(waited_for_memory=True, kv_budget=3000, kv_tokens=300)


def _output(index, category, emitted, tokens):
    return Output(
        id=index,
        category=category,
        prompt_ids=[index],
        token_ids=tokens,
        finish_reason="length",
        emitted_per_step=emitted,
        accepted_per_step=[count - 1 for count in emitted],
        tried_per_step=[count - 1 for count in emitted],
        proposed_per_step=[count - 1 for count in emitted],
    )


def treated_round(index=0, *, method=(), baseline=(), category="qa", steps=4):
    """With 12 `steps` the output is a loop."""
    tokens = [2] * (1 + 3 * steps)
    ours, plain = (_output(index, category, emitted, tokens) for emitted in ([3] * steps, [1] * 3 * steps))
    plain_treatment = replace(BASELINE, launches=len(tokens))
    return Round(
        [Turn(index, 0, ours, plain)],
        Run([ours], {"prompt": 1.0, "graph": 1.0}, steps, 3 * steps, replace(METHOD, **dict(method))),
        Run([plain], {"prompt": 1.0, "graph": 4.0}, 3 * steps, 3 * steps, replace(plain_treatment, **dict(baseline))),
    )


def treated_rounds(**last):
    """Six rounds in two of Spec-Bench's categories. The first is a loop, and only the last is treated as told."""
    alike = [treated_round(index, category=("qa", "rag")[index % 2]) for index in range(1, 5)]
    return [treated_round(0, steps=12), *alike, treated_round(5, category="rag", **last)]
