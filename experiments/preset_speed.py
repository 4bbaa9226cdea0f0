"""A preset against plain decoding: python -m experiments.preset_speed experiment=smollm2_1_7b --data question.jsonl

Greedy, at batch 1, with no prefix cache. Both decode a prompt's first turn before the next, in alternating order.
"""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, islice

import torch

import specloop
from experiments import decodings
from experiments.common import first_turns, print_table, spec_bench
from experiments.decodings import PLAIN, WARM_UP, Decoding, Method, by_specloop, in_turns, speed, speedup
from experiments.presets import DRAFT_MODEL_PRESET
from specloop import Engine, Sampling, Target
from specloop.data import Prompt, load_prompts
from specloop.engine.request import Request
from specloop.evaluation.spec_bench import TASKS

# The first four are those most like Spec-Bench's tasks.
_BUNDLED_CATEGORIES = ("chat", "summarising", "maths", "passage_qa", "code", "code_editing")


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="Spec-Bench's question.jsonl; default: as many of the bundled prompts")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--limit", type=int, default=2, help="prompts of each task")
    parser.add_argument("--seed", type=int, default=0, help="which prompts")
    parser.add_argument("--max-new-tokens", type=int, default=64)


def measured_prompts(options: argparse.Namespace) -> list[Prompt]:
    if options.data:
        return spec_bench(options.data, options.tasks, limit=options.limit, seed=options.seed)
    return load_prompts(limit=options.limit * len(options.tasks), seed=options.seed)


def tuning_prompts(count: int) -> list[Prompt]:
    """Bundled prompts, one of each category in turn."""
    by_category = [load_prompts(categories=[name]) for name in _BUNDLED_CATEGORIES]
    return list(islice(chain.from_iterable(zip(*by_category, strict=False)), count))


def greedy_requests(engine: Engine, prompts: Sequence[list[int]], new_tokens: int) -> list[Request]:
    return engine.make_requests(prompts, max_new_tokens=new_tokens, sampling=Sampling())


def engines_for(overrides: Sequence[str]) -> dict[str, Engine]:
    """Plain decoding and the engine of these overrides, on one target."""
    engine = specloop.build_engine(*overrides, "engine.prefix_cache=false", "engine.batch_size=1")
    name = f"`{' '.join(overrides)}`, {engine.tree!r}"
    return {PLAIN: Engine(engine.target, prefix_cache=False), name: engine}


def afresh(engine: Engine, request: Request) -> Decoding:
    """With no help from earlier answers."""
    if engine.drafter is not None:
        engine.drafter.forget_requests()
    return by_specloop(engine, request)


def methods_for(engines: Mapping[str, Engine]) -> dict[str, Method]:
    for engine in engines.values():
        engine.generate([WARM_UP], max_new_tokens=8)
    return {name: partial(afresh, engine) for name, engine in engines.items()}


def describe(target: Target, requests: Sequence[Request], options: argparse.Namespace) -> str:
    return (
        f"{target.name} ({target.execution}), batch 1, greedy: {len(requests)} "
        f"{'Spec-Bench' if options.data else 'bundled'} prompts with "
        f"{sum(len(request.prompt_ids) for request in requests)} tokens in all, up to {options.max_new_tokens} new "
        "tokens each; 95% intervals over prompts"
    )


def report(
    title: str,
    found: Mapping[str, list[Decoding]],
    own_plain: Mapping[str, str],
    reference: tuple[str, Mapping[bool, str]],
) -> None:
    """`own_plain` names the plain decoding of each method's engine.

    `reference` has a heading, and the method that speeds are divided by, without prefill (False) and with it (True).
    """
    heading, references = reference
    rows = [
        [
            name,
            sum(len(run.tokens) for run in runs),
            decodings.acceptance_length(runs),
            speed(runs, prefill=False),
            speedup(runs, found[references[False]], prefill=False),
            speed(runs, prefill=True),
            speedup(runs, found[references[True]], prefill=True),
            decodings.equal_outputs(runs, found[own_plain[name]]),
        ]
        for name, runs in found.items()
    ]
    header = ["method", "new tokens", "acceptance length", "tokens/s", f"÷ {heading}"]
    header += ["tokens/s with prefill", f"÷ {heading}, with prefill", "equal to its own plain decoding"]
    print_table(title, torch.device("cpu"), header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", default=[f"experiment={DRAFT_MODEL_PRESET}"], help="as for train_eval")
    add_prompt_options(parser)
    options = parser.parse_args()
    engines = engines_for([*options.overrides, "target.device=cpu"])
    target = engines[PLAIN].target
    requests = greedy_requests(engines[PLAIN], first_turns(target, measured_prompts(options)), options.max_new_tokens)
    found = in_turns(methods_for(engines), requests, target.name)
    reference = (PLAIN, {False: PLAIN, True: PLAIN})
    report(describe(target, requests, options), found, dict.fromkeys(found, PLAIN), reference)


if __name__ == "__main__":
    main()
