"""What one whole engine step costs, by nodes and by sampling: python -m experiments.step_cost"""

import argparse
from collections.abc import Callable, Sequence

import torch

from experiments.common import MODELS, MODELS_HELP, interleaved_medians, print_table
from specloop import Budget, Chain, Drafter, DraftTree, Engine, Match, Sampling, Sequences, Target
from specloop.engine.parts import Parts
from specloop.engine.prefill import Prefill
from specloop.engine.results import RowResult, StepResult
from specloop.engine.step import Stepper
from specloop.engine.stopwatch import Stopwatch

TEXT = "The committee met on Tuesday to go over the plans for the new bridge, and the engineer explained that "
SETTINGS = {
    "greedy": Sampling(),
    "temperature 0.7": Sampling(temperature=0.7),
    "temperature 0.7, top-p 0.9": Sampling(temperature=0.7, top_p=0.9),
}


class Fixed(Drafter):
    """Fills the chain with tokens chosen beforehand, so that drafting costs nothing."""

    def __init__(self, tokens: list[int], device: torch.device) -> None:
        self.guesses = torch.tensor([tokens], dtype=torch.int64, device=device)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        return DraftTree.from_chain(sequences.roots, self.guesses)


def repeatable_step(
    target: Target, prompt: list[int], nodes: int, sampling: Sampling, accepted: int
) -> Callable[[], None]:
    """One step after the prompt, which accepts exactly `accepted` draft tokens and is then undone."""
    limit = len(prompt) + nodes + 2
    drafter = Fixed([0] * (nodes - 1), target.device)
    parts = Parts(drafter if nodes > 1 else None, Chain(max(nodes - 1, 1)), Match(), policy=None)
    stepper = Stepper(
        target, parts, Engine(target, prefix_cache=False).config, Stopwatch(target.device), slots=1, max_length=limit
    )
    sequences = stepper.sequences
    stepper.state.kv.resize(limit)
    sequences.admit([0], [prompt], limits=[limit], samplings=[sampling], streams=[0])
    sequences.bound_lengths(limit)
    stepper.step(sequences, None, [], Prefill.take({0: range(len(prompt))}, len(prompt)).chunks(sequences.tokens))

    def emit() -> list[int]:
        sequences.lengths.fill_(len(prompt) + 1)
        decoded, *_ = StepResult(stepper.step(sequences, stepper.shape, [0]), target.device).wait()
        return RowResult(decoded[0]).emitted

    # The right tokens come from steps of this very shape: another shape rounds differently, and could break a near-tie.
    for depth in range(min(accepted + 1, nodes - 1)):
        drafter.guesses[0, depth] = (emit()[depth] + (depth == accepted)) % target.vocab_size

    def step() -> None:
        if len(emit()) != accepted + 1:
            raise RuntimeError(f"a step of {nodes} nodes did not accept {accepted} tokens")

    return step


@torch.inference_mode()
def print_step_costs(target: Target, prompt: list[int], nodes: Sequence[int], repeats: int) -> None:
    """Every setting at 1 and 8 nodes, and greedy at `nodes` too."""
    cases = [(name, count) for name in SETTINGS for count in (sorted({1, 8, *nodes}) if name == "greedy" else (1, 8))]
    steps = {
        f"{name} {count}": repeatable_step(target, prompt, count, SETTINGS[name], accepted=min(count - 1, 1))
        for name, count in cases
    }
    times = interleaved_medians(steps, repeats)
    rows = []
    for (name, count), time in zip(cases, times.values(), strict=True):
        rows.append(
            [name, count, f"{time:.2f}", f"{time / times['greedy 1']:.2f}", f"{time / times[f'greedy {count}']:.2f}"]
        )
    title = (
        f"One step of {target.name} at batch 1 and context {len(prompt)}, {target.dtype}, matmuls {target.matmul}; "
        f"a draft accepts one token; medians of {repeats}"
    )
    print_table(title, target.device, ["sampling", "nodes", "ms", "÷ greedy, 1 node", "÷ greedy, same nodes"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), help=MODELS_HELP)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--nodes", nargs="+", type=int, default=[2, 4, 16], help="besides 1 and 8")
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--matmul", default="auto")
    options = parser.parse_args()
    for model in options.models:
        target = Target.from_pretrained(MODELS.get(model, model), matmul=options.matmul)
        assert target.tokenizer is not None
        prompt = target.tokenizer.encode(TEXT * options.context, verbose=False)[: options.context]
        print_step_costs(target, prompt, options.nodes, options.repeats)


if __name__ == "__main__":
    main()
