"""Filling a cost model, by timing whole steps of real engines."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median
from typing import Any

from specloop.core.dynamic_tree import DynamicTree
from specloop.core.sampling import Sampling
from specloop.core.shapes import Chain, TreeShape
from specloop.core.tree import MAX_NODES
from specloop.engine import Engine
from specloop.errors import SpecloopError, require_int
from specloop.evaluation.conditions import environment
from specloop.planning.costs import CostModel
from specloop.planning.timing import Endless, Filler, Timed, Told, medians_in_turns, now, random_prompts, stepping
from specloop.planning.trees import comb
from specloop.planning.work import drafter_of
from specloop.verifiers import Match

_DEPTH, _WIDTH = 4, 4  # of the trees that the drafter is timed on
_PADDED_NODES = 32  # of a tree that is empty but for its root: enough for the slots' cost to show
_SHORT_CONTEXT, _CONTEXT_STEP = 64, 128
_PROMPT_LENGTHS = (1, 64, 256, 1024, 4096)
_SAMPLING_KEYS = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def conditions(engine: Engine, sampling: Sampling) -> dict[str, Any]:
    """What a step's time depends on, besides the drafter's own settings."""
    used = [key for key in _SAMPLING_KEYS if getattr(sampling, key) != getattr(Sampling(), key)]
    return {
        **environment(engine),
        "target_parameters": sum(weight.numel() for weight in engine.target.held_model.parameters()),
        "max_num_tokens": engine.config.max_num_tokens,
        "drafter": drafter_of(engine).name,
        "sampling": ", ".join(["sampled" if sampling.temperature else "greedy", *used]),
    }


def measure_costs(
    engine: Engine,
    *,
    sampling: Sampling | None = None,
    batch_sizes: Sequence[int] = (1, 2, 4, 8),
    nodes: int = 16,
    context: int = 512,
    repeats: int = 7,
) -> CostModel:
    """Time the engine's target and drafter, for trees of up to `nodes` nodes after up to `context` tokens.

    Dynamic trees are timed too if the engine's tree is one. `repeats` is the timings of each kind of step.
    """
    require_sizes("batch_sizes", batch_sizes, 1)
    for name, value in {"nodes": nodes, "context": context, "repeats": repeats}.items():
        require_int(name, value, 1)
    target, drafter, sampling = engine.target, drafter_of(engine), sampling or Sampling()
    limits = (target.context_limit, drafter.context_limit, target.exact_length and target.exact_length[0])
    limit = min(filter(None, limits))
    if nodes > MAX_NODES or context > limit:
        raise SpecloopError(
            f"this target and drafter can be timed up to {MAX_NODES} nodes and a context of {limit} tokens; "
            f"got {nodes} and {context}"
        )
    longest = min(-(-context // _CONTEXT_STEP) * _CONTEXT_STEP, limit)
    sizes, contexts = sorted({1, *batch_sizes}), [min(_SHORT_CONTEXT, longest // 2), longest]
    counts = [2**power for power in range(max(nodes - 1, 1).bit_length() + 1)]
    lengths = [length for length in _PROMPT_LENGTHS if length < longest - 1] + [longest - 1]

    free = Sampling(temperature=sampling.temperature, **{key: getattr(sampling, key) for key in _SAMPLING_KEYS})
    prompt = _time_prompts(engine, free, lengths)
    cells = [[_time_steps(engine, free, b, c, limit, counts, repeats) for c in contexts] for b in sizes]
    return CostModel(
        conditions=conditions(engine, sampling),
        padded=engine.config.static,
        capturable=drafter.capturable,
        dynamic=engine.tree.pruned,
        batch_sizes=sizes,
        contexts=contexts,
        nodes=counts,
        prompt_lengths=lengths,
        prompt=prompt,
        **{name: [[cell[name] for cell in row] for row in cells] for name in cells[0][0]},
    )


def deepest_chain(engine: Engine, most: int) -> int:
    """The greatest depth, up to `most`, that the drafter does not refuse."""
    for depth in range(most, 1, -1):
        with suppress(SpecloopError):
            drafter_of(engine).attach(engine.target, Chain(depth))
            return depth
    return 1


def require_sizes(name: str, sizes: object, minimum: int) -> None:
    if (
        not isinstance(sizes, list | tuple | range)
        or not sizes
        or any(type(n) is not int or n < minimum for n in sizes)
    ):
        raise SpecloopError(f"{name} must be a list of one or more integers of at least {minimum}, got {sizes!r}")


def _like(engine: Engine, rows: int, *, skips_prefill: bool = True, **parts: Any) -> Engine:
    """Without overlap, so that a step's time is its own."""
    unset = dict.fromkeys(("drafter", "policy", "max_concurrency", "max_length", "max_kv_tokens"))
    scorer = Endless(engine.target, skips_prefill=skips_prefill)
    return engine.variant(batch_size=rows, overlap=False, scorer=scorer, verifier=Match(), **unset | parts)


def _time_prompts(engine: Engine, sampling: Sampling, lengths: Sequence[int]) -> list[list[float]]:
    drafter = Timed(drafter_of(engine), engine.target.device)
    alone = _like(engine, 1, skips_prefill=False, drafter=drafter)

    def seconds(length: int) -> tuple[float, float]:
        drafter.prefill_seconds = 0.0
        requests = alone.make_requests(random_prompts(engine.target, 1, length), max_new_tokens=1, sampling=sampling)
        return sum(alone.run(requests).seconds.values()) - drafter.prefill_seconds, drafter.prefill_seconds

    samples = []
    for length in lengths:
        # On a GPU a length's first prefill may compile kernels, so one timing of it is never enough.
        repeats = 3 if length <= 256 or engine.config.static else 1
        samples.append([seconds(length) for _ in range(repeats)])
    return [list(map(median, zip(*each, strict=True))) for each in samples]


def _time_steps(
    engine: Engine, sampling: Sampling, rows: int, context: int, limit: int, counts: Sequence[int], repeats: int
) -> dict[str, Any]:
    """One entry of each of the model's tables."""
    drafter, filler, depth = Timed(drafter_of(engine), engine.target.device), Filler(), deepest_chain(engine, _DEPTH)
    shapes: dict[str, TreeShape] = {"first": Chain(1), "chain": Chain(depth), "wide": comb(depth, _WIDTH)}
    if engine.tree.pruned:  # with room for every candidate, so that no level is cut short
        shapes["dynamic"] = DynamicTree(nodes=shapes["wide"].nodes, depth=depth, top_k=2)
    widest = comb(depth, _WIDTH)
    widest.pruned = engine.tree.pruned
    sizes = [(count, count) for count in counts]
    if not engine.config.static:
        sizes.append((_PADDED_NODES, 1))
    stars = {nodes: Filler.shape_for(nodes) for nodes, _ in sizes}
    filling, drafting = Told(), Told()

    def fill(nodes: int, live: int) -> None:
        filler.nodes, filler.live, filling.shape = nodes, live, stars[nodes]
        filled()

    def draft(shape: TreeShape) -> None:
        drafting.shape = shape
        drafted()

    engines: dict[str, Engine] = {}
    with ExitStack() as stack:

        def start(name: str, kinds: int, **parts: Any) -> Callable[[], None]:
            """The timed steps lie evenly around `context`. A random child is accepted now and then."""
            steps = kinds * (1 + repeats)
            room = 2 * (steps + 2 * rows * context // engine.config.max_num_tokens + _DEPTH)
            if room >= limit:
                raise SpecloopError(f"a context of {limit} tokens is too short for {repeats} repeats; use fewer")
            length = min(max(context - steps // 2, 1), limit - room)
            engines[name] = _like(engine, rows, **parts)
            return stack.enter_context(stepping(engines[name], length, room, sampling))

        plain = start("plain", 2)
        filled = start("verification", len(sizes), drafter=filler, tree=stars[max(stars)], policy=filling)
        drafted = start("drafting", len(shapes), drafter=drafter, tree=widest, policy=drafting)
        jobs: dict[object, Callable[[], None]] = {"plain": plain, "plain again": plain}  # it is in every ratio
        jobs |= {size: partial(fill, *size) for size in sizes}
        jobs |= {name: partial(draft, shape) for name, shape in shapes.items()}
        times, noise = medians_in_turns(jobs, repeats, partial(now, engine.target.device))
    _require_equal_capture(engines, rows)
    return {**_tables(times, rows, counts, depth), "noise": noise}


def _require_equal_capture(engines: Mapping[str, Engine], rows: int) -> None:
    """The tables hold differences and ratios of these engines' steps, which would measure the loss of the graphs."""
    failures = {name: failure for name, engine in engines.items() if (failure := engine.treatment.capture_failure)}
    if 0 < len(failures) < len(engines):
        name, failure = next(iter(failures.items()))
        raise SpecloopError(
            f"at batch size {rows} the {name} steps could not be captured in a CUDA graph and others could, so their "
            f"times do not compare: {failure}. With engine.graphs=false all run eagerly"
        )


def _tables(times: dict[object, float], rows: int, counts: Sequence[int], depth: int) -> dict[str, Any]:
    root, later = times[1, 1], max(depth - 1, 1)
    level = max(times["chain"] - times["first"], 0) / later
    node = max(times["wide"] - times["chain"], 0) / (later * (_WIDTH - 1))
    dynamic = max(times.get("dynamic", 0) - times["chain"] - (depth - 1) * node, 0) / depth
    return {
        "plain": (times["plain"] + times["plain again"]) / 2,
        "target": [times[count, count] for count in counts],
        "empty": max(times.get((_PADDED_NODES, 1), 0) - root, 0) / (rows * (_PADDED_NODES - 1)),
        "draft": [times["chain"] - root - (depth - 1) * level, level, node, dynamic],
    }
