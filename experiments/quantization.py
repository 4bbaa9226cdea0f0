"""How far each quantised type is from the 16-bit model.

    python -m experiments.quantization
    python -m experiments.quantization --model 1.7B model-Q4_0.gguf model-Q4_K_M.gguf

The text is the 16-bit model's own greedy answers to the bundled prompts. Each target reads those answers, and its
next-token distribution is compared with the 16-bit model's at every answer token. GGUF files must be of that model.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from experiments.common import MODELS, MODELS_HELP, first_turns, print_table
from specloop import Engine, Output, SpecloopError, Target
from specloop.data import load_prompts
from specloop.evaluation.likelihood import TeacherForcing
from specloop_kernels.native.blocks import ROUNDED_TYPES


def log_probabilities(target: Target, answers: Sequence[Output]) -> Iterator[Tensor]:
    """[tokens, V] for each answer."""
    for answer in answers:
        forcing = TeacherForcing(target, answer.prompt_ids, len(answer.token_ids))
        yield torch.cat([logits for _, logits in forcing.logits(answer.token_ids)]).log_softmax(1)


def distances(original: Sequence[Tensor], quantised: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
    """For each token, KL(original ‖ quantised) in nats, and whether the two have the same likeliest token."""
    divergences, agreements = [], []
    for log_p, log_q in zip(original, quantised, strict=True):
        if log_p.shape != log_q.shape:
            raise SpecloopError(f"the vocabularies differ: {log_p.shape[1]} and {log_q.shape[1]} tokens")
        divergences.append(torch.where(log_p.isneginf(), 0, log_p.exp() * (log_p - log_q)).sum(1))
        agreements.append(log_p.argmax(1) == log_q.argmax(1))
    return torch.cat(divergences), torch.cat(agreements)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help="GGUF files of the same model")
    parser.add_argument("--model", default="135M", help=MODELS_HELP)
    parser.add_argument("--data", help="a file of prompts, in place of the bundled ones")
    parser.add_argument("--limit", type=int, default=8, help="how many prompts")
    parser.add_argument("--new-tokens", type=int, default=64)
    options = parser.parse_args(arguments)

    name = MODELS.get(options.model, options.model)
    whole = Target.from_pretrained(name, device="cpu")
    prompts = first_turns(whole, load_prompts(options.data, limit=options.limit))
    answers = Engine(whole, batch_size=8).generate(prompts, max_new_tokens=options.new_tokens)
    original = list(log_probabilities(whole, answers))
    del whole

    sources: dict[str, tuple[str, str | None]] = {f"`{kind}`": (name, kind) for kind in ROUNDED_TYPES}
    sources |= {file: (file, None) for file in options.files}
    rows = []
    for label, (source, kind) in sources.items():
        target = Target.from_pretrained(source, device="cpu", quantization=kind)
        divergences, agreements = distances(original, log_probabilities(target, answers))
        figures = f"{divergences.mean():.4f}", f"{divergences.quantile(0.99):.3f}", f"{agreements.float().mean():.1%}"
        rows.append([Path(label).name, target.quantization or "floats", *figures])
    tokens = sum(len(answer.token_ids) for answer in answers)
    print_table(
        f"KL in nats from {name}, over the {tokens} tokens of its greedy answers to {len(answers)} prompts",
        torch.device("cpu"),
        ["target", "holds", "mean KL", "99th percentile", "same likeliest token"],
        rows,
    )


if __name__ == "__main__":
    main()
