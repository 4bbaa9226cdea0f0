"""Trained heads on Spec-Bench's MT-Bench and math_reasoning rows, greedy, with every turn.

    python -m experiments.learned acceptance --data question.jsonl --heads eagle3=runs/a/drafter mtp=runs/b/drafter
    python -m experiments.learned speed --data question.jsonl --heads eagle3=runs/a/drafter --trees 4,3,2

`acceptance` replays all the rows and times nothing. `speed` decodes a sample at batch 1, each turn by every method
before the next, in a rotating order.
"""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from experiments.common import MODELS, MODELS_HELP, print_table, with_interval
from specloop import MTP, Chain, DFlash, DynamicTree, Eagle3, Engine, Output, Sampling, Target, TrainingData
from specloop.core.sampling import Streams
from specloop.data import Prompt, load_prompts
from specloop.engine.prompts import make_request
from specloop.engine.request import Request
from specloop.evaluation.conversation import Conversation
from specloop.evaluation.intervals import rate_interval, ratio_of_rates_interval
from specloop.evaluation.replay import Recording, replay
from specloop.store import Store
from specloop.training.corpus import Text
from specloop.training.rollouts import roll_out, shard_requests

SETS = {
    "MT-Bench": ["writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"],
    "math_reasoning": ["math_reasoning"],
}
DRAFTERS = {"eagle3": Eagle3, "mtp": MTP, "dflash": DFlash}
TREE_KEYS = ("nodes", "depth", "top_k", "keep_above", "expand_above")
BATCH_SIZE = 40

say = partial(print, file=sys.stderr, flush=True)


def converse(
    target: Target, prompts: Sequence[Prompt], max_new_tokens: int, answer: Callable[[list[Request]], list[list[int]]]
) -> None:
    """Ask all first turns, then all second ones. A request's id is its prompt's index."""
    assert target.tokenizer is not None
    waiting, streams = [Conversation(index, prompt, True) for index, prompt in enumerate(prompts)], Streams()
    ask = partial(make_request, target, max_new_tokens=max_new_tokens, sampling=Sampling(), streams=streams)
    while waiting:
        requests = [ask(each.next_turn(), source=each.source, id=each.index) for each in waiting]
        for conversation, tokens in zip(waiting, answer(requests), strict=True):
            conversation.answers.append(str(target.tokenizer.decode(tokens, skip_special_tokens=True)))
        waiting = [conversation for conversation in waiting if not conversation.finished]


def acceptance_length(outputs: Sequence[Output]) -> str:
    by_prompt: dict[str | int, list[int]] = {}
    for output in outputs:
        by_prompt.setdefault(output.id, []).extend(output.emitted_per_step)
    units = [(sum(steps), len(steps)) for steps in by_prompt.values()]
    emitted, steps = map(sum, zip(*units, strict=True))
    return with_interval(emitted / steps, rate_interval(units))


def acceptance(target: Target, engines: Mapping[str, Engine], options: argparse.Namespace) -> None:
    prompts = [prompt for names in SETS.values() for prompt in load_prompts(options.data, categories=names)]
    taps = {tap for engine in engines.values() if engine.drafter for tap in engine.drafter.taps}
    store, texts = Store(options.cache_dir, target), dict[int, tuple[Request, Text]]()

    def answer(requests: list[Request]) -> list[list[int]]:
        shards = shard_requests(requests, BATCH_SIZE)
        rolled, _ = roll_out(Engine(target), shards, sorted(taps), TrainingData(batch_size=BATCH_SIZE), store, say)
        for shard, group in zip(shards, rolled, strict=True):
            texts.update({each.stream: (each, text) for each, text in zip(shard.requests, group, strict=True)})
        return [texts[each.stream][1].tokens[len(each.prompt_ids) :].tolist() for each in requests]

    converse(target, prompts, options.max_new_tokens, answer)
    rows = []
    for name, engine in engines.items():
        assert engine.drafter is not None
        engine.batch_size = BATCH_SIZE
        recordings = [
            Recording(request, text.tokens, torch.cat(text.features(target, engine.drafter.taps), dim=1))
            for request, text in texts.values()
        ]
        outputs = replay(engine, recordings)
        parts = [[each for each in outputs if prompts[int(each.id)].category in names] for names in SETS.values()]
        rows.append([name, *map(acceptance_length, [*parts, outputs])])
        say(rows[-1])
    title = f"Acceptance length by replay: {len(texts)} turns of up to {options.max_new_tokens} tokens; 95% intervals"
    print_table(title, target.device, ["", *SETS, "both"], rows)


def speed(target: Target, engines: Mapping[str, Engine], options: argparse.Namespace) -> None:
    prompts = [p for names in SETS.values() for p in load_prompts(options.data, categories=names, limit=options.limit)]
    engines = {"plain": Engine(target), **engines}
    for engine in engines.values():
        engine.generate(["one, two, three, one,"], max_new_tokens=12)
    order, runs = list(engines), {name: list[tuple[Output, float]]() for name in engines}

    def answer(requests: list[Request]) -> list[list[int]]:
        for request in requests:
            for name in order:
                run = engines[name]._run([request])
                runs[name].append((run.outputs[0], sum(run.seconds.values())))
            order.append(order.pop(0))
        return [output.token_ids for output, _ in runs["plain"][-len(requests) :]]

    converse(target, prompts, options.max_new_tokens, answer)
    rows = []
    for name, timed in runs.items():
        pairs = list(zip(timed, runs["plain"], strict=True))
        units = [(len(a.token_ids), a_seconds, len(b.token_ids), b_seconds) for (a, a_seconds), (b, b_seconds) in pairs]
        tokens, seconds, plain_tokens, plain_seconds = map(sum, zip(*units, strict=True))
        speedup = with_interval(tokens / seconds * plain_seconds / plain_tokens, ratio_of_rates_interval(units))
        equal = sum(a.token_ids == b.token_ids for (a, _), (b, _) in pairs)
        length = acceptance_length([output for output, _ in timed])
        rows.append([name, length, f"{tokens / seconds:.1f}", speedup, f"{equal} of {len(pairs)}"])
    title = f"Batch 1, prompt pass included: {options.limit} rows of each set, up to {options.max_new_tokens} tokens"
    print_table(title, target.device, ["", "acceptance length", "tokens/s", "speed-up", "equal to plain"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["acceptance", "speed"])
    parser.add_argument("--data", required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--heads", nargs="+", required=True, help="each as eagle3=FOLDER, mtp=FOLDER or dflash=FOLDER")
    parser.add_argument("--trees", nargs="+", default=["16,5,4"], help=f"a chain's depth, or {','.join(TREE_KEYS)}")
    parser.add_argument("--target", default="135M", help=MODELS_HELP)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--limit", type=int, default=8, help="for speed: the rows of each set")
    parser.add_argument("--cache-dir")
    options = parser.parse_args()
    target, engines = Target.from_pretrained(MODELS.get(options.target, options.target)), {}
    for head in options.heads:
        kind, _, folder = head.partition("=")
        drafter = DRAFTERS[kind](checkpoint=folder)
        for tree in options.trees:
            sizes = dict(zip(TREE_KEYS, json.loads(f"[{tree}]"), strict=False))
            shape = DynamicTree(**sizes) if len(sizes) > 1 else Chain(depth=int(tree))
            engines[f"{head}, {shape!r}"] = Engine(target, drafter=drafter, tree=shape)
    {"acceptance": acceptance, "speed": speed}[options.measure](target, engines, options)


if __name__ == "__main__":
    main()
