"""specloop beside llama.cpp: python -m experiments.versus_llama_cpp --data question.jsonl --eagle3 135M=FOLDER

Batch 1 on the CPU, decoding only, on the same weights and threads. For each prompt, llama-bench takes as many steps as
plain decoding, from the same context length. Every method has its turn before the next prompt, in a rotating order.
A short trial picks llama.cpp's fastest unquantised type, and the ratios are against the faster of its two attentions.

The result depends on llama.cpp's build, so the first table names its instruction sets. conda-forge's has SSE3 alone;
one built for the machine reads 16-bit weights several times as fast.
"""

import argparse
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import track

from experiments import llama_cpp
from experiments.common import MODELS, first_turns, print_table
from experiments.versus_transformers import NGRAM, PLAIN, by_specloop, rate, ratio
from specloop import Chain, DynamicTree, Eagle3, Engine, NGram, Sampling, SpecloopError, Target
from specloop.data import load_prompts
from specloop.engine.request import Request

CHECK_PROMPT, CHECK_TOKENS = "The committee met on Tuesday to go over the plans for the new bridge, and", 16
TRIAL_CONTEXT, TRIAL_TOKENS = 16, 12
EAGLE3_TREE = DynamicTree(nodes=4, depth=4, top_k=3, keep_above=0.08, expand_above=0.35)


class Timing(NamedTuple):
    tokens: int
    seconds: float
    steps: int
    text: list[int] | None = None


def fastest_gguf(target: Target, programs: Path, folder: Path) -> Path:
    """Write each type, check that llama.cpp reads it as the same model, and time it briefly."""
    threads, rows, seconds = torch.get_num_threads(), [], {}
    (ours,) = Engine(target).generate([CHECK_PROMPT], max_new_tokens=CHECK_TOKENS)
    for kind in llama_cpp.TYPES:
        llama_cpp.write_gguf(target, kind, path := folder / f"{kind}.gguf")
        text, features = llama_cpp.complete(programs, path, CHECK_PROMPT, tokens=CHECK_TOKENS, threads=threads)
        same = text == ours.text.strip()
        if kind == "F32" and not same:  # the other types round activations, and may break a near-tie
            raise SpecloopError(f"llama.cpp runs another model: it wrote {text!r}, not {ours.text!r}")
        trial = partial(llama_cpp.decoding_seconds, programs, path, context=TRIAL_CONTEXT, tokens=TRIAL_TOKENS)
        both = [trial(threads=threads, flash=flash) for flash in (False, True)]
        seconds[path] = min(both)
        rows.append([kind, *(f"{TRIAL_TOKENS / each:.1f}" for each in both), "yes" if same else "no"])
    header = ["type", "tokens/s", "with flash attention", f"{CHECK_TOKENS} greedy tokens equal ours"]
    print_table(f"{target.name} in llama.cpp, built with {features}: one short trial", target.device, header, rows)
    return min(seconds, key=seconds.__getitem__)


def by_llama_cpp(programs: Path, model: Path, flash: bool, request: Request, steps: int) -> Timing:
    size = dict(context=len(request.prompt_ids), tokens=steps, threads=torch.get_num_threads())
    return Timing(steps, llama_cpp.decoding_seconds(programs, model, flash=flash, **size), steps)


def by_engine(engine: Engine, request: Request, _steps: int) -> Timing:
    decoding = by_specloop(engine, request)
    return Timing(decoding.later_tokens, decoding.later_seconds, decoding.steps, decoding.tokens)


def time_all(
    methods: Mapping[str, Callable[[Request, int], Timing]], work: Sequence[tuple[Request, int]]
) -> dict[str, list[Timing]]:
    order = list(methods)
    timings: dict[str, list[Timing]] = {name: [] for name in order}
    for request, steps in track(work, "prompts", console=Console(stderr=True), auto_refresh=False, transient=True):
        for name in order:
            timings[name].append(methods[name](request, steps))
        order.append(order.pop(0))
    return timings


def report(title: str, target: Target, timings: Mapping[str, list[Timing]], theirs: Sequence[str]) -> None:
    best = min(theirs, key=lambda name: sum(timing.seconds for timing in timings[name]))
    rows = []
    for name, runs in timings.items():
        ratios = [
            ratio([(a.tokens, a.seconds, b.tokens, b.seconds) for a, b in zip(runs, timings[other], strict=True)])
            for other in (best, PLAIN)
        ]
        equal = sum(a.text == b.text for a, b in zip(runs, timings[PLAIN], strict=True))
        speed = rate([(run.tokens, run.seconds) for run in runs], ".1f")
        length = rate([(run.tokens, run.steps) for run in runs], ".2f")
        rows.append([name, speed, length, *ratios, "–" if name in theirs else f"{equal} of {len(runs)}"])
    header = ["method", "tokens/s", "acceptance length", f"÷ {best}", "÷ plain", "equal to plain"]
    print_table(title, target.device, header, rows)


def compare(model: str, programs: Path, folder: Path, options: argparse.Namespace) -> None:
    target = Target.from_pretrained(MODELS.get(model, model), device="cpu", dtype="float32", compile=options.compile)
    engines = {PLAIN: Engine(target), NGRAM: Engine(target, drafter=NGram(), tree=Chain(options.depth))}
    if head := dict(pair.split("=", 1) for pair in options.eagle3).get(model):
        engines["`eagle3`"] = Engine(target, drafter=Eagle3(checkpoint=head), tree=EAGLE3_TREE)
    for engine in engines.values():
        engine.generate(["one, two, three, one, two, three, one,"], max_new_tokens=8)

    prompts = first_turns(target, load_prompts(options.data, limit=options.limit, seed=options.seed))
    requests = engines[PLAIN]._requests(prompts, options.max_new_tokens, Sampling())
    # Where each answer stops, so that llama.cpp can go first too. The prompt pass gives the first token.
    answers = Engine(target, batch_size=len(requests))._run(requests).outputs
    work = [(request, steps) for request, a in zip(requests, answers, strict=True) if (steps := len(a.token_ids) - 1)]

    path = fastest_gguf(target, programs, folder)
    theirs = {
        f"llama.cpp {path.stem}{', flash attention' * flash}": partial(by_llama_cpp, programs, path, flash)
        for flash in (False, True)
    }
    ours = {name: partial(by_engine, engine) for name, engine in engines.items()}
    title = (
        f"{target.name} ({target.execution}), batch 1, greedy, without the prompt pass: {len(work)} prompts with "
        f"{sum(len(request.prompt_ids) for request, _ in work)} tokens in all, up to {options.max_new_tokens} new "
        "tokens each; 95% intervals over prompts"
    )
    report(title, target, time_all({**theirs, **ours}, work), list(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-bench", default="llama-bench", help="the program; llama-completion lies beside it")
    parser.add_argument("--data", help="Spec-Bench's question.jsonl, or any prompt file; default: the bundled prompts")
    parser.add_argument(
        "--models", nargs="+", default=list(MODELS), help="135M, 360M, or another SmolLM2's hub id or folder"
    )
    parser.add_argument("--eagle3", nargs="+", default=[], help="trained heads, each as MODEL=FOLDER")
    parser.add_argument("--limit", type=int, default=13, help="prompts, evenly by category; Spec-Bench has 13")
    parser.add_argument("--seed", type=int, default=0, help="which prompts")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--depth", type=int, default=3, help="ngram's draft tokens")
    parser.add_argument("--compile", action="store_true", help="torch.compile the target's layers")
    options = parser.parse_args()
    if not (program := shutil.which(options.llama_bench)):
        parser.error(f"{options.llama_bench} was not found: install llama.cpp, or give --llama-bench")
    if stray := [pair for pair in options.eagle3 if "=" not in pair or pair.partition("=")[0] not in options.models]:
        parser.error(f"--eagle3 takes MODEL=FOLDER for one of {', '.join(options.models)}, got {stray[0]}")
    for model in options.models:
        with TemporaryDirectory() as folder:
            compare(model, Path(program).parent, Path(folder), options)


if __name__ == "__main__":
    main()
