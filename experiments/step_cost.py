"""What one whole engine step costs, by nodes and by sampling: python -m experiments.step_cost"""

import argparse
from collections.abc import Callable

import torch

from experiments.common import MODELS, describe_machine, interleaved_medians
from specloop import Budget, Chain, Drafter, DraftTree, Match, Sampling, Sequences, Target
from specloop.engine.step import Stepper
from specloop.engine.stopwatch import Stopwatch
from specloop_kernels import resolve_backend

TEXT = "The committee met on Tuesday to go over the plans for the new bridge, and the engineer explained that "
SAMPLED = Sampling(temperature=0.7)
FILTERED = Sampling(temperature=0.7, top_p=0.9)


class Fixed(Drafter):
    """Fills the chain with tokens chosen beforehand, so that drafting costs nothing."""

    def __init__(self, tokens: list[int], device: torch.device) -> None:
        self.guesses = torch.tensor([tokens], device=device)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        return DraftTree.from_chain(sequences.roots, self.guesses)


def repeatable_step(
    target: Target, prompt: list[int], nodes: int, sampling: Sampling, accepted: int
) -> Callable[[], None]:
    """One step after the prompt, which accepts exactly `accepted` draft tokens and is then undone."""
    limit = len(prompt) + 64
    sequences = Sequences(
        slots=1,
        max_length=limit,
        eos_ids=[],
        device=target.device,
        backend=resolve_backend("auto", target.device),
        static=target.device.type != "cpu",
    )
    sequences.admit([0], [prompt], limits=[limit], samplings=[sampling], streams=[0])
    sequences.longest = limit
    stepper = Stepper(target, None, Chain(max(nodes - 1, 1)), Match(), sequences, Stopwatch(target.device))
    stepper.read_prompts({0: len(prompt)}, 1024)
    truth = [stepper.step().rows()[0].emitted[0] for _ in range(accepted + 1)]
    if nodes > 1:
        stepper.drafter = Fixed(truth[:-1] + [truth[-1] ^ 1] * (nodes - 1 - accepted), target.device)

    def step() -> None:
        sequences.lengths.fill_(len(prompt) + 1)
        assert stepper.step().rows()[0].accepted == accepted

    return step


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), help="135M, 360M, a hub id, a folder or tiny")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--matmul", default="auto")
    options = parser.parse_args()
    for model in options.models:
        target = Target.from_pretrained(MODELS.get(model, model), matmul=options.matmul)
        assert target.tokenizer is not None
        prompt = target.tokenizer.encode(TEXT * options.context, verbose=False)[: options.context]
        cases = {f"greedy, {nodes} nodes": (nodes, Sampling(), min(nodes - 1, 1)) for nodes in (1, 2, 4, 8, 16)}
        for name, sampling in (("sampled", SAMPLED), ("top-p", FILTERED)):
            cases |= {f"{name}, {nodes} nodes": (nodes, sampling, min(nodes - 1, 1)) for nodes in (1, 8)}
        times = interleaved_medians(
            {name: repeatable_step(target, prompt, *case) for name, case in cases.items()}, options.repeats
        )
        print(f"\n{target.name} on {describe_machine(target.device)}, products {target.matmul}")
        print("| step | ms | ÷ greedy, 1 node | ÷ greedy, same nodes |\n| --- | --- | --- | --- |")
        for name, time in times.items():
            same_nodes = times[f"greedy, {cases[name][0]} nodes"]
            print(f"| {name} | {time:.1f} | {time / times['greedy, 1 nodes']:.2f} | {time / same_nodes:.2f} |")


if __name__ == "__main__":
    main()
