"""The engine's whole step at batch 1: plain and with Eagle3, with graphs, overlap and compilation on and off."""

import time
from collections.abc import Sequence
from itertools import product
from statistics import median
from typing import Any

import torch

from experiments.gpu.bench import Bench, Goal, Section, ratio
from experiments.gpu.synthetic import SyntheticAcceptance
from specloop import Chain, Eagle3, Engine, Target

DEPTH = 4
_RUNS = 3
_LIMIT = "share of the weight-bandwidth limit"


def measure_decoding(bench: Bench) -> Section:
    return _measure(bench, Target(bench.model), "without torch.compile", list(product([True, False], [True, False])))


def measure_compiled(bench: Bench) -> Section:
    return _measure(bench, Target(bench.model, compile=True), "with torch.compile", [(True, True), (False, True)])


def _measure(bench: Bench, target: Target, label: str, switches: Sequence[tuple[bool, bool]]) -> Section:
    """`switches` are (graphs, overlap). The goals are judged at the first."""
    drafter, model = Eagle3(load_format="dummy"), bench.model
    prompt = torch.randint(bench.size.vocab, (bench.size.prompt,)).tolist()
    looked_up = model.get_input_embeddings().get_parameter("weight")
    weight_bytes = sum(weight.nbytes for weight in model.parameters() if weight is not looked_up)
    section = Section(
        f"A greedy step at batch 1 after {len(prompt)} tokens, {label}, on {weight_bytes / 1e9:.3g} GB of dummy "
        f"weights in {bench.dtype}. Eagle3 drafts a chain of {DEPTH}. "
        f"Its acceptance is SYNTHETIC: {bench.accepted} draft tokens a step"
    )
    for graphs, overlap in switches:
        plain = eagle3 = None
        notes: list[str] = []
        if bench.on_gpu or not graphs:
            options: dict[str, Any] = dict(graphs=graphs, overlap=overlap, tree=Chain(depth=DEPTH))
            engine = Engine(target, **options)
            speculating = Engine(target, drafter=drafter, verifier=SyntheticAcceptance(bench.accepted), **options)
            plain = step_seconds(engine, prompt, steps=bench.size.steps, emitted=1)
            eagle3 = step_seconds(speculating, prompt, steps=bench.size.steps, emitted=bench.accepted + 1)
            notes = engine.notes + speculating.notes
        section.rows.append(
            {
                "graphs": "on" if graphs else "off",
                "overlap": "on" if overlap else "off",
                "plain, ms": ratio(plain, 1e-3),
                _LIMIT: bench.share_of_bandwidth(weight_bytes, plain),
                "Eagle3, ms": ratio(eagle3, 1e-3),
                "Eagle3 ÷ plain": ratio(eagle3, plain),
                "synthetic speed-up": ratio(plain, ratio(eagle3, bench.accepted + 1)),
                "notes": " ".join(notes),
            }
        )
    judged = section.rows[0]
    section.goals += [
        Goal(f"plain decoding {label}: {_LIMIT}", 0.75, judged[_LIMIT]),
        Goal(f"Eagle3 step of depth {DEPTH} ÷ plain step, {label}", 1.3, judged["Eagle3 ÷ plain"], at_most=True),
    ]
    return section


def step_seconds(engine: Engine, prompt: list[int], *, steps: int, emitted: int) -> float:
    """The wall time from one step's tokens to the next's, over `steps` steps in mid-stream that each give `emitted`.

    The ends are left out: there overlap shifts a launch in or out of the span, and the length limit trims the draft.
    """
    means = []
    for _ in range(1 + _RUNS):  # the first compiles and captures
        stream = engine.stream([prompt], max_new_tokens=(steps + 3) * emitted + DEPTH)
        times, counts = zip(*((time.perf_counter(), len(delta.token_ids)) for delta in stream), strict=True)
        if counts[2 : steps + 2] != (emitted,) * steps:
            raise RuntimeError(
                f"each step should give {emitted} tokens, but they gave {counts}: {stream.outputs[0].error}"
            )
        means.append((times[steps + 1] - times[1]) / steps)
    engine.release_graphs()
    return median(means[1:])
