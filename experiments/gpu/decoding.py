"""The engine's whole step, plain and with Eagle3: by batch size, context, and kind of target."""

import random
from importlib.util import find_spec
from statistics import median

from experiments.gpu.bench import Bench
from experiments.gpu.findings import Figure, Findings, Goal, Title, Unavailable
from experiments.gpu.pairs import DEPTH, Side, alternate, compare_runs, compare_steps, step_seconds
from specloop import Engine, Target

_LIMIT = "plain: share of the weight-bandwidth limit"


def measure_decoding(bench: Bench) -> Findings:
    """The goals are judged with the default settings, which come first."""
    length, weight_bytes = bench.size.short_prompt, bench.size.model.dense_weights * bench.dtype.itemsize
    bandwidth = "not measured" if bench.bandwidth is None else f"{bench.bandwidth / 1e12:.3g} TB/s, as measured here"
    yield _title(bench, bench.target, f"A step reads {weight_bytes / 1e9:.3g} GB of weights. Bandwidth is {bandwidth}")
    switches: dict[str, dict[str, bool]] = {
        "": {},
        ", no overlap": {"overlap": False},
        ", no graphs": {"graphs": False},
    }
    for label, options in switches.items():
        steps = compare_steps(bench, bench.target, f"1 × {length}{label}", [length], **options)
        share = bench.share_of_bandwidth(weight_bytes, steps.plain_seconds)
        yield steps.row | {_LIMIT: share}
        if not options:
            yield Figure(Goal.PLAIN_SHARE, share)
            yield Figure(Goal.STEP_RATIO, steps.ratio)


def measure_batches(bench: Bench) -> Findings:
    length = bench.size.prompt
    yield _title(bench, bench.target)
    for batch in bench.size.batches:
        yield compare_steps(bench, bench.target, f"{batch} × {length}", [length] * batch).row


def measure_arrivals(bench: Bench) -> Findings:
    size, rng = bench.size, random.Random(0)
    yield Title(
        f"Greedy runs of twice as many requests as slots, with prompts of about {size.short_prompt} tokens and answers "
        f"of about {size.answer}. {_acceptance(bench)}",
        bench.target.execution,
    )
    for batch in size.batches:
        lengths, answers = (
            [rng.randint(mean // 2, mean * 3 // 2) for _ in range(2 * batch)]
            for mean in (size.short_prompt, size.answer)
        )
        yield compare_runs(bench, batch, lengths, answers)


def measure_long(bench: Bench) -> Findings:
    long, short, batch = bench.size.long_prompt, bench.size.short_prompt, bench.size.uneven_batch
    yield _title(
        bench, bench.target, "The last case should add to the one before only the reading of the long KV cache"
    )
    cases = {
        f"1 × {long}": [long],
        f"{batch} × {short}": [short] * batch,
        f"1 × {long} and {batch - 1} × {short}": [long] + [short] * (batch - 1),
    }
    for case, lengths in cases.items():
        yield compare_steps(bench, bench.target, case, lengths).row


def measure_experts(bench: Bench) -> Findings:
    shape, length = bench.size.mixture, bench.size.short_prompt
    target = bench.load(shape)
    yield _title(bench, target, f"{shape.layers} layers, with {shape.active_experts} of {shape.experts} experts active")
    for batch in bench.size.batches[:2]:
        yield compare_steps(bench, target, f"experts, {batch} × {length}", [length] * batch).row


def measure_fp8(bench: Bench) -> Findings:
    if find_spec("torchao") is None:
        raise Unavailable("torchao is not installed")
    length = bench.size.short_prompt
    target = bench.load(bench.size.model, quantization="fp8")
    yield _title(bench, target, f"The target is quantised: {target.quantization}")
    for batch in bench.size.batches[:2]:
        row = compare_steps(bench, target, f"fp8, {batch} × {length}", [length] * batch).row
        yield row | {"plain: fp8 ÷ unquantised": _against_usual_target(bench, target, [length] * batch)}


def measure_compiled(bench: Bench) -> Findings:
    length = bench.size.short_prompt
    target = bench.load(bench.size.model, compile=True)
    yield _title(bench, target)
    row = compare_steps(bench, target, f"compiled, 1 × {length}", [length]).row
    yield row | {"plain: compiled ÷ default": _against_usual_target(bench, target, [length])}


def _against_usual_target(bench: Bench, target: Target, lengths: list[int]) -> float:
    """A plain step of `target` ÷ one of the bench's own."""
    with (
        Engine(bench.target, batch_size=len(lengths), prefix_cache=False) as usual,
        Engine(target, batch_size=len(lengths), prefix_cache=False) as other,
    ):
        sides = Side(usual, 1), Side(other, 1)
        for side in sides:
            step_seconds(side, bench.prompts(lengths), bench.size.steps)  # compiles and captures
        timings = alternate(bench, sides, lengths, lambda side, prompts: step_seconds(side, prompts, bench.size.steps))
    return median(timings.ratios())


def _title(bench: Bench, target: Target, *remarks: str) -> Title:
    what = f"One greedy step of requests × prompt tokens, in {bench.dtype}"
    return Title(". ".join([what, _acceptance(bench), *remarks]), target.execution)


def _acceptance(bench: Bench) -> str:
    return f"Eagle3 drafts a chain of {DEPTH}, and its acceptance is SYNTHETIC: {bench.accepted} draft tokens a step"
