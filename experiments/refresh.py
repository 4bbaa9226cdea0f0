"""What it costs to follow a model as it trains: a refresh, the call after it, and the checks for stale weights.

python -m experiments.refresh
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from experiments.common import MODELS, MODELS_HELP, now, print_table
from specloop import Engine, Sampling, Target

PROMPT = list(range(100, 116))
_CHECKS = 50


def milliseconds(job: Callable[[], object]) -> float:
    started = now()
    job()
    return 1000 * (now() - started)


def logprob_error(engine: Engine) -> float:
    """The largest difference between the engine's logprobs and transformers'."""
    (output,) = engine.generate([PROMPT], max_new_tokens=8, sampling=Sampling(logprobs=0))
    tokens = torch.tensor([*PROMPT, *output.token_ids], device=engine.target.device)
    with torch.no_grad():
        logits = engine.target.model(tokens[None]).logits[0, len(PROMPT) - 1 : -1].float()
    expected = -torch.nn.functional.cross_entropy(logits, tokens[len(PROMPT) :], reduction="none")
    return float((expected.cpu() - torch.tensor(output.logprobs)).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="135M", help=MODELS_HELP)
    parser.add_argument("--steps", type=int, default=5, help="optimiser steps")
    arguments = parser.parse_args()

    target = Target.from_pretrained(MODELS.get(arguments.model, arguments.model))
    model = target.model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.tensor([PROMPT], device=target.device)
    engine = Engine(target)
    first_token = partial(engine.generate, [PROMPT[:1]], max_new_tokens=1)
    first_token()

    rows = []
    for step in range(1, arguments.steps + 1):  # the first leaves values that a 16-bit checkpoint's panels cannot hold
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times = [f"{milliseconds(job):.0f}" for job in (engine.refresh_weights, first_token, first_token)]
        rows.append([step, *times, f"{logprob_error(engine):.1e}"])
    header = ["optimiser step", "refresh, ms", "next one-token call, ms", "the call after, ms", "logprob error"]
    print_table(f"Refreshing {target.name}", target.device, header, rows)

    checks: dict[str, Callable[[], bool]] = {
        "start of a call": target.is_stale,
        "between steps": partial(target.is_stale, glance=True),
    }
    medians = {name: median(milliseconds(check) for _ in range(_CHECKS)) for name, check in checks.items()}
    print_table("Checks", target.device, ["when", "ms"], [[name, f"{time:.2f}"] for name, time in medians.items()])


if __name__ == "__main__":
    main()
