"""specloop beside llama.cpp: python -m experiments.versus_llama_cpp --data question.jsonl --eagle3 135M=FOLDER

Greedy, at batch 1 on the CPU, with the same weights, prompts and threads. Every method decodes a prompt's first turn
before the next prompt, in a rotating order. A short trial picks llama.cpp's fastest unquantised type and attention.
The trees are the presets'. It needs `pip install llama-cpp-python`, which builds llama.cpp for the machine.
"""

import argparse
import gc
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, cycle, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from experiments import decodings, llama_cpp
from experiments.common import MODELS, first_turns, interleaved_medians, now, print_table, spec_bench
from experiments.decodings import NGRAM, PLAIN, WARM_UP, Decoding, Method, by_specloop, in_turns, speed, speedup
from experiments.llama_cpp import LlamaCpp
from experiments.presets import DRAFT_MODEL_PRESET, HEAD_PRESET, preset_tree
from experiments.step_cost import repeatable_step
from specloop import DraftModel, Eagle3, Engine, NGram, Sampling, SpecloopError, Target
from specloop.data import load_prompts
from specloop.evaluation.spec_bench import TASKS
from specloop.storage import digest

_TRIAL_STEPS, _PAIRED_STEPS = 20, 100
_F32_TRIED_BELOW = 2**29  # bytes of checkpoint; past the caches, twice the bytes to read cannot win
_LOGIT_TOLERANCE = 0.05  # llama.cpp rounds activations and its KV cache to 16 bits


def gguf_files(name: str, folder: Path) -> dict[str, Path]:
    """By type. A file that an earlier run left for the same checkpoint is used again."""
    files = {file.resolve(): file.stat() for file in llama_cpp.checkpoint_files(name)}
    key = digest([(file, status.st_size, status.st_mtime_ns) for file, status in files.items()])
    small = sum(status.st_size for status in files.values()) < _F32_TRIED_BELOW
    paths = {kind: folder / f"{key}.{kind}.gguf" for kind in llama_cpp.TYPES if small or kind != "F32"}
    for kind, path in paths.items():
        if not path.exists():
            llama_cpp.write_gguf(name, kind, path)
    return paths


def fastest(target: Target, contenders: Mapping[str, LlamaCpp], text: list[int]) -> str:
    """Check that each is our model, and time its steps after this text."""
    ours, errors = target.read(torch.tensor(text)).logits[0, 0], {}
    for name, contender in contenders.items():
        errors[name] = float((torch.tensor(contender.prefill(text)) - ours).norm() / ours.norm())
        if not errors[name] < _LOGIT_TOLERANCE:
            raise SpecloopError(f"{name} runs another model: its logits differ from ours by {errors[name]:.1%}")
    times = interleaved_medians(
        {name: partial(each.append, text[:1]) for name, each in contenders.items()}, _TRIAL_STEPS
    )
    print_table(
        f"{target.name} in {llama_cpp.describe_build()}: medians of {_TRIAL_STEPS} steps at context {len(text)}",
        target.device,
        ["", "tokens/s", "its logits differ from ours by"],
        [[name, f"{1000 / times[name]:.1f}", f"{errors[name]:.2%}"] for name in contenders],
    )
    return min(times, key=times.__getitem__)


@torch.inference_mode()
def step_by_step(target: Target, name: str, theirs: LlamaCpp, text: list[int]) -> None:
    """Single steps in alternation. A shared machine's bandwidth can change faster than a whole answer is decoded."""
    theirs.prefill(text)
    middle = list(islice(cycle(text), len(text) + _PAIRED_STEPS // 2))  # their context grows, and ours stays
    steps = [lambda: theirs.append(text[:1]).argmax(), repeatable_step(target, middle, 1, Sampling(), accepted=0)]
    seconds = [[0.0, 0.0] for _ in range(_PAIRED_STEPS)]
    for index, pair in enumerate(seconds):
        for side in (index % 2, 1 - index % 2):
            started = now()
            steps[side]()
            pair[side] = now() - started
    means = [f"{1000 * sum(side) / _PAIRED_STEPS:.1f}" for side in zip(*seconds, strict=True)]
    title = (
        f"{target.name}: {_PAIRED_STEPS} steps each, in alternation, at context {len(middle)}; 95% interval over pairs"
    )
    header = [f"ms a step: {name}", "plain", "plain's speed ÷ llama.cpp's"]
    print_table(title, target.device, header, [[*means, decodings.rate(seconds, ".2f")]])


def engines_for(model: str, target: Target, options: argparse.Namespace) -> dict[str, Engine]:
    engines = {PLAIN: Engine(target, prefix_cache=False)}
    if model not in options.without_ngram:
        engines[NGRAM] = Engine(target, drafter=NGram(), tree=preset_tree(), prefix_cache=False)
    if head := dict(options.eagle3).get(model):
        engines["`eagle3`"] = Engine(
            target, drafter=Eagle3(checkpoint=head), tree=preset_tree(HEAD_PRESET), prefix_cache=False
        )
    if small := dict(options.draft_model).get(model):
        drafter = DraftModel(MODELS.get(small, small))
        engines["`draft_model`"] = Engine(
            target, drafter=drafter, tree=preset_tree(DRAFT_MODEL_PRESET), prefix_cache=False
        )
    for engine in engines.values():
        engine.generate([WARM_UP], max_new_tokens=8)
    return engines


def report(title: str, engines: Mapping[str, Engine], found: Mapping[str, list[Decoding]], theirs: str) -> None:
    rows = [
        [
            f"{name}, {engines[name].tree!r}" if name not in (theirs, PLAIN) else name,
            speed(runs, prefill=False),
            decodings.acceptance_length(runs),
            speedup(runs, found[theirs], prefill=False),
            speedup(runs, found[PLAIN], prefill=False),
            speedup(runs, found[theirs], prefill=True),
            decodings.equal_outputs(runs, found[PLAIN]),
        ]
        for name, runs in found.items()
    ]
    header = ["method", "tokens/s", "acceptance length", "÷ llama.cpp", "÷ plain", "÷ llama.cpp, with prefill"]
    print_table(title, engines[PLAIN].target.device, [*header, "equal to plain"], rows)


def compare(model: str, folder: Path, options: argparse.Namespace) -> None:
    name = MODELS.get(model, model)
    target = Target.from_pretrained(name, device="cpu", dtype="float32")
    engines = engines_for(model, target, options)
    if options.data:
        prompts = spec_bench(options.data, list(TASKS), limit=options.limit, seed=options.seed)
    else:
        prompts = load_prompts(limit=options.limit * len(TASKS), seed=options.seed)
    requests = engines[PLAIN].make_requests(
        first_turns(target, prompts), max_new_tokens=options.max_new_tokens, sampling=Sampling()
    )
    positions = max(request.limit for request in requests) + _PAIRED_STEPS
    text = list(chain.from_iterable(request.prompt_ids for request in requests))
    text = text[: len(text) // len(requests)]  # of the prompts' mean length, on which attention depends
    with ExitStack() as opened:
        contenders = {
            f"llama.cpp {kind}{', flash attention' * flash}": opened.enter_context(
                closing(LlamaCpp(path, positions=positions, flash_attention=flash))
            )
            for (kind, path), flash in product(gguf_files(name, folder).items(), (False, True))
        }
        theirs = fastest(target, contenders, text)
        step_by_step(target, theirs, contenders[theirs], text)
        if options.steps_only:
            return
        methods: dict[str, Method] = {theirs: partial(contenders[theirs].decode, eos_ids=target.eos_ids)}
        methods |= {label: partial(by_specloop, engine) for label, engine in engines.items()}
        found = in_turns(methods, requests, target.name)
    title = (
        f"{target.name} ({target.execution}), batch 1, greedy, without prefill: {len(requests)} prompts with "
        f"{sum(len(request.prompt_ids) for request in requests)} tokens in all, up to {options.max_new_tokens} new "
        "tokens each; 95% intervals over prompts"
    )
    report(title, engines, found, theirs)


def _pair(text: str) -> tuple[str, str]:
    model, _, drafter = text.partition("=")
    if not (model and drafter):
        raise argparse.ArgumentTypeError(f"expected MODEL=DRAFTER, got {text!r}")
    return model, drafter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="Spec-Bench's question.jsonl; default: as many of the bundled prompts")
    parser.add_argument(
        "--models", nargs="+", default=list(MODELS), help="135M, 360M, 1.7B, a Llama's hub id or folder"
    )
    parser.add_argument("--eagle3", nargs="*", type=_pair, default=[], help="trained heads, each as MODEL=FOLDER")
    parser.add_argument("--draft-model", nargs="*", type=_pair, default=[("1.7B", "135M")], help="each as MODEL=MODEL")
    parser.add_argument("--without-ngram", nargs="*", default=[], help="models for which to save that time")
    parser.add_argument("--limit", type=int, default=2, help="prompts of each of Spec-Bench's six tasks")
    parser.add_argument("--seed", type=int, default=0, help="which prompts")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--steps-only", action="store_true", help="time single steps, and decode no prompt")
    parser.add_argument("--gguf-dir", type=Path, help="keep the GGUF files here, for the next run")
    options = parser.parse_args()
    if stray := [model for model, _ in options.eagle3 if model not in options.models]:
        parser.error(f"--eagle3 names {stray[0]}, which is not one of {', '.join(options.models)}")
    try:
        llama_cpp.bindings()
    except SpecloopError as error:
        parser.error(str(error))
    for model in options.models:
        with TemporaryDirectory() as scratch:
            compare(model, options.gguf_dir or Path(scratch), options)
        gc.collect()  # a model sits in reference cycles


if __name__ == "__main__":
    main()
