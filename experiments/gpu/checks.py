"""Whether the checks that guard a result pass an honest run at this size and precision."""

import time
from collections.abc import Sequence

import torch

from experiments.gpu.bench import Bench
from experiments.gpu.findings import Figure, Findings, Goal, Row, Title
from experiments.gpu.pairs import DEPTH, eager_shares, treatment_of
from specloop import Chain, DraftModel, Engine, Sampling
from specloop.data import Prompt
from specloop.evaluation.live import LiveEvaluation
from specloop.evaluation.rounds import Round, Turn

_COMPARED_TEXTS = 4


def check_load(bench: Bench) -> Findings:
    started = time.perf_counter()
    target = bench.target
    seconds = time.perf_counter() - started
    yield Title(
        f"Loading and checking the target in {bench.dtype}. The error is that of the logits after a prefill, relative "
        "to transformers' own",
        target.execution,
    )
    errors = []
    for text in torch.tensor(bench.prompts([bench.size.short_prompt] * _COMPARED_TEXTS), device=bench.device):
        found = target.read(text).logits[0, 0].double()
        expected = target.reference_logits(text[None])[0, -1].double()
        errors.append(float((found - expected).norm() / expected.norm()))
    yield {"seconds": seconds, "largest error": max(errors), "`rounding_bound`": target.rounding_bound}
    if bench.on_gpu and (target.runner.kind != "fused" or target.runner.slowdown):
        raise RuntimeError(f"every figure of this target is a fallback's: it runs {target.execution}")


def count_false_alarms(bench: Bench) -> Findings:
    size, target = bench.size, bench.target
    yield Title(
        f"The lossless check on honest runs in {bench.dtype}, at batch {size.checked_batch}. The target drafts for "
        "itself, so that deep nodes are accepted",
        target.execution,
    )
    prompts = [
        Prompt(index, "random", ("",), chat=False, input_ids=tuple(tokens))
        for index, tokens in enumerate(bench.prompts([size.short_prompt] * size.checked_prompts))
    ]
    alarms = 0
    with Engine(target, drafter=DraftModel(target), tree=Chain(depth=DEPTH), batch_size=size.checked_batch) as engine:
        for round in LiveEvaluation(engine, prompts, max_new_tokens=size.answer, sampling=Sampling()):
            row = describe_rounds([round])
            alarms += row["faults"]
            yield row
    yield Figure(Goal.FALSE_ALARMS, alarms)
    if alarms:
        raise RuntimeError(f"the lossless check found {alarms} faults: false alarms, or a real fault on this device")


def describe_rounds(rounds: Sequence[Round]) -> Row:
    turns = [turn for round in rounds for turn in round.turns]
    if errors := [output.error for turn in turns for output in (turn.output, turn.baseline) if output.error]:
        raise RuntimeError(f"{len(errors)} requests failed: {errors[0]}")
    emitted = [count for turn in turns for count in turn.output.emitted_per_step]
    checks = [turn.check for turn in turns if turn.check is not None]
    ulps = [check.op_ulps for check in checks if check.op_ulps is not None]
    faulty = list(filter(_is_fault, turns))
    for turn in faulty:
        print(f"Fault in output {turn.prompt_index}: {turn.check}, {turn.divergence}")  # for the log
    plain = treatment_of([round.baseline for round in rounds if round.baseline])
    speculative = treatment_of([round.speculative for round in rounds if round.speculative])
    return {
        "outputs": len(turns),
        "equal to plain decoding's": sum(turn.output.token_ids == turn.baseline.token_ids for turn in turns),
        "checked": len(checks),
        "also through graphs": sum(check.graphs for check in checks),
        "largest finite error of an op, ulps": max(ulps, default=None),
        "faults": len(faulty),
        "τ": sum(emitted) / len(emitted),
        "eager steps: plain, speculative": eager_shares(plain, speculative),
    }


def _is_fault(turn: Turn) -> bool:
    failed_check = turn.check is not None and turn.check.failed
    return failed_check or (turn.divergence is not None and turn.divergence.kind == "fault")
