"""specloop beside llama.cpp on the same GGUF files, greedy, at batch 1 on the CPU.

    python -m experiments.versus_llama_cpp passes BUILD 135M-Q4_0.gguf 1.7B-Q4_0.gguf
    python -m experiments.versus_llama_cpp perplexity BUILD 135M-Q4_0.gguf --data question.jsonl
    python -m experiments.versus_llama_cpp answers BUILD 1.7B-Q4_0.gguf --drafters 135M-Q8_0.gguf --data question.jsonl

BUILD is the `bin` folder of a build of the llama.cpp in llama-cpp-python's source distribution, with shared libraries
and `llama-speculative-simple`. That package's `llama_cpp` must be importable. Make the files with its
`convert_hf_to_gguf.py` and `llama-quantize`. For AVX2 alone, give such a build, and set SPECLOOP_CFLAGS=-march=haswell
and ATEN_CPU_CAPABILITY=avx2.

passes      a plain step, a step of 8 nodes, and prefill. A trial picks llama.cpp's fastest settings for each.
perplexity  of the same tokens: the first turns of Spec-Bench's summarisation task, in order.
answers     a preset against llama.cpp, plain and speculative. A search on bundled prompts picks its options.
"""

import argparse
import gc
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from experiments import llama_cpp, llama_passes, preset_speed
from experiments.common import first_turns, print_table
from experiments.decodings import PLAIN, Method, acceptance_length, in_turns, speed, tokens_per_second
from experiments.llama_cpp import LlamaCpp, Settings
from experiments.llama_passes import NODES, PLAIN_STEP, PREFILL, PREFILL_TOKENS, TREE_STEP
from experiments.llama_speculative import PROGRAM, Speculative, search
from experiments.presets import QUANTISED_PRESET
from experiments.step_cost import TEXT
from specloop import Engine, SpecloopError, Target
from specloop.data import Prompt, load_prompts
from specloop.engine.request import Request
from specloop_kernels.native import library

_CPU = torch.device("cpu")
_SPARE_POSITIONS = 32  # for the timed steps
_TRIAL_ROUNDS = 4
_THEIR_PLAIN = "llama.cpp, plain"


def describe_builds(build: Path) -> str:
    return f"our {library.instruction_set()} kernels beside {llama_cpp.describe_build(build)}"


def targets(files: Sequence[Path]) -> Iterator[tuple[Path, Target]]:
    for file in files:
        gc.collect()  # a model sits in reference cycles
        yield file, Target.from_pretrained(str(file), device="cpu")


def passes(options: argparse.Namespace) -> None:
    rounds = {PLAIN_STEP: options.rounds, TREE_STEP: options.rounds, PREFILL: options.prefill_rounds}

    def rows() -> Iterator[list[object]]:
        for file, target in targets(options.files):
            positions = options.context + _SPARE_POSITIONS
            with llama_passes.contenders(options.build, file, options.threads, positions) as models:
                prompt = next(iter(models.values())).tokenize(TEXT * options.context)[: options.context]
                for row in llama_passes.time_rows(target, models, prompt, rounds):
                    yield [file.stem, *row]

    title = (
        f"Milliseconds for a step at context {options.context}, and for a prefill of up to {PREFILL_TOKENS} tokens; "
        f"means of {options.rounds} and {options.prefill_rounds} alternating rounds, with 95% intervals over rounds; "
        f"{describe_builds(options.build)}"
    )
    header = ["file", "pass", "llama.cpp's fastest settings", "llama.cpp", "specloop", "our speed ÷ llama.cpp's"]
    print_table(title, _CPU, header, rows())


def perplexity(options: argparse.Namespace) -> None:
    category = "summarization" if options.data else "summarising"
    text = "\n\n".join(str(prompt.turns[0]) for prompt in load_prompts(options.data, categories=[category]))
    size, settings = options.context, Settings(options.threads[0], flash_attention=False, repacking=True)

    def rows() -> Iterator[list[object]]:
        for file, target in targets(options.files):
            with closing(LlamaCpp(options.build, file, settings, positions=size)) as model:
                tokens = model.tokenize(text)
                if len(tokens) < options.chunks * size:
                    raise SpecloopError(f"the text has {len(tokens)} tokens, too few for {options.chunks} × {size}")
                chunks = [tokens[index * size : (index + 1) * size] for index in range(options.chunks)]
                yield [file.stem, *llama_passes.perplexity_row(target, model, chunks)]

    title = (
        f"Perplexity of the first {options.chunks} chunks of {size} tokens of the `{category}` prompts of "
        f"{Path(options.data).name if options.data else 'the bundled set'}; 95% intervals over chunks; "
        f"{describe_builds(options.build)}"
    )
    print_table(title, _CPU, ["file", "llama.cpp", "specloop", "ours ÷ llama.cpp's"], rows())


def shared_requests(engine: Engine, model: LlamaCpp, prompts: Sequence[Prompt], new_tokens: int) -> list[Request]:
    """llama.cpp's program takes text, so every method gets llama.cpp's tokens for that text."""
    tokenizer = engine.target.tokenizer
    assert tokenizer is not None
    ids = [model.tokenize(str(tokenizer.decode(each))) for each in first_turns(engine.target, prompts)]
    return preset_speed.greedy_requests(engine, ids, new_tokens)


def fastest_plain(options: argparse.Namespace, prompts: Sequence[list[int]]) -> Settings:
    """For steps after a text of the prompts' mean length, on which attention depends."""
    text = list(chain.from_iterable(prompts))
    text = text[: len(text) // len(prompts)]
    with llama_passes.contenders(options.build, options.file, options.threads, len(text) + _SPARE_POSITIONS) as models:
        timings = {each: llama_passes.their_timings(model, text)[PLAIN_STEP] for each, model in models.items()}
        return llama_passes.fastest(timings, _TRIAL_ROUNDS)


def finalists(
    program: Speculative, settings: Settings, trials: list[Request], options: argparse.Namespace
) -> list[str]:
    # A pass of several tokens gains from repacking, even where a plain step does not.
    found = search(program.decode, settings._replace(repacking=True), options.drafters, trials)
    rows = [[f"`{name}`", speed(runs, prefill=False), acceptance_length(runs)] for name, runs in found.items()]
    title = f"The search for `{PROGRAM}`'s options, on {len(trials)} bundled prompts, without prefill"
    print_table(title, _CPU, ["options", "tokens/s", "acceptance length"], rows)
    drafted = next(name for name in found if "draft-simple" in name)  # a lookup's gain varies more with the prompts
    return list(dict.fromkeys([*list(found)[: options.finalists], drafted]))


def answers(options: argparse.Namespace) -> None:
    if not (options.build / PROGRAM).is_file():
        raise SpecloopError(f"{options.build} has no {PROGRAM}")
    engines = preset_speed.engines_for(
        [*options.overrides, f"target.name='{options.file}'", "target.quantization=null"]
    )
    engine = engines[PLAIN]
    target, prompts = engine.target, preset_speed.measured_prompts(options)
    prompt_ids = first_turns(target, prompts)
    settings = fastest_plain(options, prompt_ids)
    program = Speculative(options.build, options.file, target.tokenizer)
    positions = max(map(len, prompt_ids)) + options.max_new_tokens + _SPARE_POSITIONS
    with closing(LlamaCpp(options.build, options.file, settings, positions=positions)) as model:
        requests = shared_requests(engine, model, prompts, options.max_new_tokens)
        trial_prompts = preset_speed.tuning_prompts(options.search_prompts)
        trials = shared_requests(engine, model, trial_prompts, options.search_tokens)
        speculative = options.llama_options or finalists(program, settings, trials, options)
        plain = f"{_THEIR_PLAIN}, `{settings}`"
        theirs: dict[str, Method] = {plain: partial(model.decode, eos_ids=target.eos_ids)}
        theirs |= {f"llama.cpp, `{each}`": partial(program.decode, each) for each in speculative}
        model.prefill(requests[0].prompt_ids[:NODES])  # maps its weights
        found = in_turns(theirs | preset_speed.methods_for(engines), requests, options.file.stem)
    references = {
        prefill: max(theirs, key=lambda name: tokens_per_second(found[name], prefill=prefill))
        for prefill in (False, True)
    }
    own_plain = {name: plain if name in theirs else PLAIN for name in found}
    title = f"{preset_speed.describe(target, requests, options)}; {describe_builds(options.build)}"
    preset_speed.report(title, found, own_plain, ("llama.cpp's best", references))


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("build", type=lambda text: Path(text).absolute(), help="llama.cpp's `bin` folder")
    shared.add_argument(
        "--threads", nargs="+", type=int, default=[torch.get_num_threads()], help="for llama.cpp to try"
    )
    measures = parser.add_subparsers(required=True)
    timing, scoring, answering = (
        measures.add_parser(name, parents=[shared]) for name in ("passes", "perplexity", "answers")
    )

    timing.set_defaults(measure=passes)
    timing.add_argument("files", nargs="+", type=_file)
    # llama.cpp attends over a multiple of 256 entries, so a context just under one pads it least.
    timing.add_argument("--context", type=int, default=240)
    timing.add_argument("--rounds", type=int, default=12, help="of steps")
    timing.add_argument("--prefill-rounds", type=int, default=6)

    scoring.set_defaults(measure=perplexity)
    scoring.add_argument("files", nargs="+", type=_file)
    scoring.add_argument("--data", help="Spec-Bench's question.jsonl; default: the bundled prompts")
    scoring.add_argument("--context", type=int, default=256, help="the tokens of a chunk")
    scoring.add_argument("--chunks", type=int, default=8)

    answering.set_defaults(measure=answers)
    answering.add_argument("file", type=_file, help="the target")
    drafting = answering.add_mutually_exclusive_group(required=True)
    drafting.add_argument("--drafters", nargs="+", type=_file, help="the draft models that llama.cpp's search tries")
    drafting.add_argument(
        "--llama-options", action="append", help="in place of the search: one of its rows; repeatable"
    )
    answering.add_argument("--overrides", nargs="+", default=[f"experiment={QUANTISED_PRESET}"], help="our engine's")
    answering.add_argument("--search-prompts", type=int, default=4)
    answering.add_argument("--search-tokens", type=int, default=48)
    answering.add_argument("--finalists", type=int, default=2, help="how many of the search's best are measured")
    preset_speed.add_prompt_options(answering)

    options = parser.parse_args()
    try:
        llama_cpp.bindings(options.build)
        options.measure(options)
    except SpecloopError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
