"""What a step costs against context, with the KV cache in 32 and in 16 bits: python -m experiments.kv_cache"""

import argparse
from collections.abc import Mapping, Sequence
from itertools import product

import torch

from experiments.common import MODELS, MODELS_HELP, interleaved_medians, print_table
from experiments.step_cost import TEXT, repeatable_step
from specloop import Sampling, Target

KV_DTYPES = ("float32", "float16")


@torch.inference_mode()
def print_costs(targets: Mapping[str, Target], contexts: Sequence[int], nodes: Sequence[int], repeats: int) -> None:
    first = targets[KV_DTYPES[0]]
    assert first.tokenizer is not None
    rows = []
    for context, count in product(contexts, nodes):
        prompt = first.tokenizer.encode(TEXT * context, verbose=False)[:context]
        steps = {name: repeatable_step(each, prompt, count, Sampling(), accepted=0) for name, each in targets.items()}
        wide, narrow = interleaved_medians(steps, repeats).values()
        rows.append([context, count, f"{wide:.2f}", f"{narrow:.2f}", f"{wide / narrow:.2f}"])
    title = f"One step of {first.name} at batch 1, {first.quantization or first.dtype}; medians of {repeats}"
    print_table(title, first.device, ["context", "nodes", "ms, fp32 cache", "ms, fp16 cache", "speed-up"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["135M"], help=MODELS_HELP)
    parser.add_argument("--quantization", help="such as q4_0")
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 512, 2000])
    parser.add_argument("--nodes", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    for model in options.models:
        name = MODELS.get(model, model)
        targets = {
            kv_dtype: Target.from_pretrained(name, device="cpu", quantization=options.quantization, kv_dtype=kv_dtype)
            for kv_dtype in KV_DTYPES
        }
        print_costs(targets, options.contexts, options.nodes, options.repeats)


if __name__ == "__main__":
    main()
