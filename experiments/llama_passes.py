"""Single passes of specloop and llama.cpp over one GGUF file: their times, and their perplexity."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import torch

from experiments.common import now, with_interval
from experiments.decodings import SETTLING_SECONDS, rate
from experiments.llama_cpp import LlamaCpp, Settings
from experiments.step_cost import repeatable_step
from specloop import Engine, Sampling, Target
from specloop.evaluation.intervals import jackknife_interval
from specloop.evaluation.likelihood import log_likelihoods

Timing = Callable[[], float]  # runs something, and gives its seconds
NODES = 8
PLAIN_STEP, TREE_STEP, PREFILL = "plain decoding", f"{NODES} nodes", "prefill"
_BURST = {PLAIN_STEP: 8, TREE_STEP: 2}  # timed steps in a row, after one that wakes the threads and fills the caches
_TRIAL_ROUNDS = 2
PREFILL_TOKENS = 128


@contextmanager
def contenders(build: Path, path: Path, threads: Sequence[int], positions: int) -> Iterator[dict[Settings, LlamaCpp]]:
    """llama.cpp under each of its settings."""
    with ExitStack() as opened:
        grid = [Settings(*each) for each in product(threads, (False, True), (True, False))]
        yield {each: opened.enter_context(closing(LlamaCpp(build, path, each, positions=positions))) for each in grid}


def _seconds(job: Callable[[], object], count: int = 1) -> float:
    started = now()
    for _ in range(count):
        job()
    return (now() - started) / count


def _warm_seconds(job: Callable[[], object], count: int) -> float:
    job()
    return _seconds(job, count)


def their_timings(model: LlamaCpp, prompt: list[int]) -> dict[str, Timing]:
    """Each includes the argmax of its logits. Time the steps first, since a prefill replaces their context."""
    model.prefill(prompt)

    def plain_step() -> float:
        model.rewind(len(prompt))
        return _warm_seconds(lambda: model.append(prompt[-1:]).argmax(), _BURST[PLAIN_STEP])

    def verify() -> None:
        model.rewind(len(prompt))
        model.append(prompt[-NODES:], score_all=True).argmax(axis=1)

    return {
        PLAIN_STEP: plain_step,
        TREE_STEP: partial(_warm_seconds, verify, _BURST[TREE_STEP]),
        PREFILL: partial(_seconds, lambda: model.prefill(prompt[:PREFILL_TOKENS]).argmax()),
    }


def our_timings(target: Target, prompt: list[int]) -> dict[str, Timing]:
    """Plain decoding and prefill are whole requests to an engine. The tree's step includes its verification."""
    cached, uncached = Engine(target), Engine(target, prefix_cache=False)  # a hit saves the wait for the timed steps

    def plain_step() -> float:
        sampling = Sampling(ignore_eos=True)
        (output,) = cached.generate([prompt], max_new_tokens=1 + _BURST[PLAIN_STEP], sampling=sampling)
        assert output.time_per_token is not None
        return output.time_per_token

    verify = torch.inference_mode()(repeatable_step)(target, prompt, NODES, Sampling(), accepted=1)
    return {
        PLAIN_STEP: plain_step,
        TREE_STEP: partial(_warm_seconds, torch.inference_mode()(verify), _BURST[TREE_STEP]),
        PREFILL: partial(_seconds, partial(uncached.generate, [prompt[:PREFILL_TOKENS]], max_new_tokens=1)),
    }


def in_rounds(timings: Sequence[Timing], rounds: int) -> list[list[float]]:
    """Seconds, [rounds][timings]. The order rotates, and each waits for the threads of the last to stop spinning."""
    seconds = [[0.0] * len(timings) for _ in range(rounds)]
    for turn, row in enumerate(seconds):
        for place in range(len(timings)):
            index = (turn + place) % len(timings)
            time.sleep(SETTLING_SECONDS)
            row[index] = timings[index]()
    return seconds


def fastest(timings: Mapping[Settings, Timing], rounds: int) -> Settings:
    """By each one's best round, which noise cannot improve."""
    columns = zip(*in_rounds(list(timings.values()), rounds), strict=True)
    best = dict(zip(timings, map(min, columns), strict=True))
    return min(best, key=best.__getitem__)


def time_rows(
    target: Target, models: Mapping[Settings, LlamaCpp], prompt: list[int], rounds: Mapping[str, int]
) -> Iterator[list[object]]:
    """For each kind of pass: llama.cpp's fastest settings, its milliseconds, ours, and the ratio."""
    ours = our_timings(target, prompt)
    theirs = {settings: their_timings(model, prompt) for settings, model in models.items()}
    for kind, count in rounds.items():
        trials = _TRIAL_ROUNDS if kind == PREFILL else 2 * _TRIAL_ROUNDS
        settings = fastest({each: timings[kind] for each, timings in theirs.items()}, trials)
        ours[kind]()
        pairs = in_rounds([theirs[settings][kind], ours[kind]], count)
        means = [f"{1000 * sum(side) / count:.1f}" for side in zip(*pairs, strict=True)]
        yield [kind, f"`{settings}`", *means, rate(pairs, ".2f")]


def perplexity_row(target: Target, model: LlamaCpp, chunks: Sequence[list[int]]) -> list[str]:
    """llama.cpp's, ours, and the ratio. Each chunk is a text of its own, scored from its second token on."""
    losses = []
    for chunk in chunks:
        model.rewind(0)
        logits = torch.from_numpy(model.append(chunk[:-1], score_all=True))
        theirs = torch.nn.functional.cross_entropy(logits.double(), torch.tensor(chunk[1:]), reduction="sum")
        (likelihood,) = log_likelihoods(target, chunk[:1], [chunk[1:]])
        losses.append((float(theirs), -likelihood, len(chunk) - 1))
    their_loss, our_loss, count = map(sum, zip(*losses, strict=True))
    bounds = jackknife_interval(losses, lambda a, b, tokens: (b - a) / tokens, lowest=-math.inf)
    ratio = with_interval(math.exp((our_loss - their_loss) / count), bounds and [*map(math.exp, bounds)], ".4f")
    return [f"{math.exp(their_loss / count):.3f}", f"{math.exp(our_loss / count):.3f}", ratio]
