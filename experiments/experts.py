"""What a pass over routed experts costs on a CPU, by tokens: python -m experiments.experts

The model is random, with the sizes of a layer of Qwen3-30B-A3B. Random routers spread tokens more evenly than trained
ones, so a pass reads more experts here. In the row `torch`, the linear layers still run on the native kernels.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from experiments.common import interleaved_medians, print_table
from specloop import Target
from specloop.target import Block
from specloop.target.experts_read import ExpertsCounter

VOCABULARY = 1024
ON_TORCH = "grouped_mm_unpacked"  # a target leaves an implementation that it does not know


def random_targets(sizes: dict[str, Any]) -> dict[str, Target]:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", vocab_size=VOCABULARY, head_dim=128, **sizes)
    ExpertsInterface.register(ON_TORCH, ALL_EXPERTS_FUNCTIONS["grouped_mm"])
    with TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        unpacked = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation=ON_TORCH)
        targets = {"torch, fp32": Target(unpacked)}
        for kind in (None, "q8_0", "q4_0"):
            targets[f"native, {kind or 'bf16'}"] = Target.from_pretrained(folder, device="cpu", quantization=kind)
    return targets


@torch.inference_mode()
def print_passes(targets: dict[str, Target], token_counts: Sequence[int], repeats: int) -> None:
    blocks = [Block.prompt(torch.randint(VOCABULARY, (1, n)), row=0, start=0, score_last=True) for n in token_counts]
    jobs = {}
    for name, target in targets.items():
        cache = target.new_cache(slots=1, positions=max(token_counts))
        for count, block in zip(token_counts, blocks, strict=True):
            jobs[f"{name} {count}"] = partial(target.forward, cache, [block])
    times = interleaved_medians(jobs, repeats)
    rows = [[name, *(f"{times[f'{name} {count}']:.1f}" for count in token_counts)] for name in targets]
    rows.append(["experts read per layer"])
    counter = ExpertsCounter()
    for count in token_counts:
        with counter.counting():
            jobs[f"native, bf16 {count}"]()
        total = counter.take()
        rows[-1].append(f"{total.read / total.matmuls:.1f}")
    title = f"Milliseconds for a pass, by tokens; medians of {repeats}"
    print_table(title, torch.device("cpu"), ["experts", *map(str, token_counts)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1, help="each takes 6 GB over the four targets")
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--routes", type=int, default=8, help="experts for each token")
    parser.add_argument("--hidden-size", type=int, default=2048)
    parser.add_argument("--expert-size", type=int, default=768)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 8, 32, 500])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    sizes = dict(
        num_hidden_layers=options.layers,
        num_experts=options.experts,
        num_experts_per_tok=options.routes,
        hidden_size=options.hidden_size,
        moe_intermediate_size=options.expert_size,
    )
    print_passes(random_targets(sizes), options.tokens, options.repeats)


if __name__ == "__main__":
    main()
