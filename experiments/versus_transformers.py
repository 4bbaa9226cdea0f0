"""specloop beside transformers: python -m experiments.versus_transformers --data question.jsonl

Greedy, fp32, batch 1. Every method decodes a prompt's first turn before the next prompt begins, in a rotating order.
"""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from experiments.common import MODELS, MODELS_HELP, SMALL_MODELS, first_turns, now, print_table
from experiments.decodings import (
    NGRAM,
    PLAIN,
    WARM_UP,
    Decoding,
    Method,
    acceptance_length,
    by_specloop,
    in_turns,
    speed,
    speedup,
)
from specloop import Chain, Engine, NGram, Sampling, Target
from specloop.data import load_prompts
from specloop.engine.request import Request
from specloop.evaluation.divergence import find_divergence

GENERATE, LOOKUP = "transformers `generate`", "transformers prompt lookup"


class Arrivals(BaseStreamer):
    """`generate` puts the prompt, and then the tokens of each forward pass."""

    def __init__(self) -> None:
        self.events: list[tuple[int, float]] = []

    def put(self, value: Tensor) -> None:
        self.events.append((value.numel(), now()))

    def end(self) -> None:
        pass


def by_transformers(model: Any, request: Request, **options: int) -> Decoding:
    ids, arrivals = torch.tensor([request.prompt_ids], device=model.device), Arrivals()
    started = now()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=request.limit - ids.shape[1],
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=0,
        streamer=arrivals,
        **options,
    )
    ended = now()
    tokens = output[0, ids.shape[1] :].tolist()
    _, (first_count, first_time), *steps = arrivals.events
    return Decoding(tokens, ended - started, len(tokens) - first_count, ended - first_time, len(steps))


def decode_all(target: Target, requests: Sequence[Request], drafter: NGram, depth: int) -> dict[str, list[Decoding]]:
    methods: dict[str, Method] = {
        GENERATE: partial(by_transformers, target.model),
        LOOKUP: partial(
            by_transformers, target.model, prompt_lookup_num_tokens=depth, max_matching_ngram_size=drafter.max_ngram
        ),
        PLAIN: partial(by_specloop, Engine(target, prefix_cache=False)),
        NGRAM: partial(by_specloop, Engine(target, drafter=drafter, tree=Chain(depth), prefix_cache=False)),
    }
    (warm_up,) = Engine(target, prefix_cache=False).make_requests([WARM_UP], max_new_tokens=8)
    for method in methods.values():
        method(warm_up)
    return in_turns(methods, requests, target.name)


def compared(target: Target, requests: Sequence[Request], ours: Sequence[Decoding], theirs: Sequence[Decoding]) -> str:
    found = [find_divergence(target, r, a.tokens, b.tokens) for r, a, b in zip(requests, ours, theirs, strict=True)]
    kinds = [divergence.kind.replace("_", " ") for divergence in found if divergence]
    return f"{len(found) - len(kinds)} of {len(found)}" + (f" ({', '.join(kinds)})" if kinds else "")


def report(title: str, target: Target, requests: Sequence[Request], decodings: Mapping[str, list[Decoding]]) -> None:
    rows = [
        [
            name,
            sum(len(run.tokens) for run in runs),
            speed(runs, prefill=True),
            speed(runs, prefill=False),
            acceptance_length(runs),
            compared(target, requests, runs, decodings[GENERATE]),
        ]
        for name, runs in decodings.items()
    ]
    header = ["method", "new tokens", "tokens/s", "without prefill", "acceptance length", "equal to `generate`"]
    print_table(title, target.device, header, rows)
    rows = []
    for ours, theirs in ((PLAIN, GENERATE), (NGRAM, LOOKUP), (NGRAM, GENERATE), (NGRAM, PLAIN)):
        ratios = [speedup(decodings[ours], decodings[theirs], prefill=prefill) for prefill in (True, False)]
        rows.append([f"{ours} ÷ {theirs}", *ratios])
    print_table(f"{target.name}: the same runs as ratios", target.device, ["", "speed", "without prefill"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Spec-Bench's question.jsonl, or any prompt file; default: the bundled prompts")
    parser.add_argument("--models", nargs="+", default=SMALL_MODELS, help=MODELS_HELP)
    parser.add_argument("--limit", type=int, default=13, help="prompts, evenly by category; Spec-Bench has 13")
    parser.add_argument("--seed", type=int, default=0, help="which prompts")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--depth", type=int, default=4, help="draft tokens, for both lookups")
    parser.add_argument("--max-ngram", type=int, default=3, help="for both lookups")
    parser.add_argument("--pick", default=NGram().pick, help="for ngram; transformers takes the earliest match")
    parser.add_argument("--compile", action="store_true", help="torch.compile the target's layers")
    options = parser.parse_args()
    drafter = NGram(max_ngram=options.max_ngram, pick=options.pick)
    prompts = load_prompts(options.data, limit=options.limit, seed=options.seed)
    for model in options.models:
        target = Target.from_pretrained(MODELS.get(model, model), dtype="float32", compile=options.compile)
        requests = Engine(target, prefix_cache=False).make_requests(
            first_turns(target, prompts), max_new_tokens=options.max_new_tokens, sampling=Sampling()
        )
        title = (
            f"{target.name} ({target.execution}), fp32, batch 1, greedy: {len(requests)} prompts with "
            f"{sum(len(request.prompt_ids) for request in requests)} tokens in all, up to {options.max_new_tokens} new "
            f"tokens each, drafts of {options.depth}; 95% intervals over prompts"
        )
        report(title, target, requests, decode_all(target, requests, drafter, options.depth))


if __name__ == "__main__":
    main()
