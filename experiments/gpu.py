"""Each kernel beside its torch twin, and the cost of a step, on a Llama with dummy weights: python -m experiments.gpu

It needs no download. `--size small` also runs on a CPU, where Triton is interpreted and its times mean nothing.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import specloop_kernels as kernels
from experiments.common import interleaved_medians, print_table
from experiments.step_cost import print_step_costs
from specloop import Target
from specloop_kernels.backend import HAS_TRITON

FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SIZES = {
    "8b": (128256, 4096, 14336, 32, 32, 8),
    "1b": (128256, 2048, 8192, 16, 32, 8),
    "small": (512, 64, 128, 2, 4, 2),
}
NODES = 8


def kernel_calls(
    config: LlamaConfig, batch: int, context: int, dtype: torch.dtype, device: torch.device
) -> dict[str, Callable[..., Any]]:
    """Calls that lack only `backend`, on a chain of the target's likeliest tokens, so that walks go deep."""
    with device:
        logits = (4 * torch.randn(batch, NODES, config.vocab_size)).to(dtype)
        draft_logits = logits + torch.randn_like(logits)
        tokens = logits.argmax(2).roll(1, dims=1)
        path = torch.arange(NODES).repeat(batch, 1)
        lengths, ones = torch.full((batch,), context), torch.ones(batch, dtype=torch.float64)
        params = kernels.SamplingParams(0.7 * ones, 0 * lengths, 0.9 * ones, 0 * ones, torch.arange(batch))
        history = torch.randint(50, (batch, context))
        heads, head_size = config.num_key_value_heads or 1, config.hidden_size // config.num_attention_heads
        cache = torch.zeros(config.num_hidden_layers, batch, heads, 2 * NODES, 2 * head_size, dtype=dtype)
    parents = path - 1
    sampled = (logits, tokens, parents, params, lengths[:, None] + path)
    ratio_rule = {"draft_logits": draft_logits, "replacement": False, "depth": NODES - 1, "width": 1}
    return {
        "tree_ancestry": partial(kernels.tree_ancestry, parents),
        "ngram_search": partial(kernels.ngram_search, history, lengths, min_ngram=1, max_ngram=3, depth=NODES - 1),
        "compact_kv": partial(kernels.compact_kv, cache, 0 * lengths, 2 * path, 0 * lengths + NODES // 2),
        "apply_penalties": partial(
            kernels.apply_penalties,
            logits.clone(),
            history,
            lengths,
            lengths // 2,
            tokens,
            parents,
            1.1 * ones,
            ones,
            ones,
        ),
        "truncation_threshold": partial(kernels.truncation_threshold, logits, params),
        "verify_greedy": partial(kernels.verify_greedy, logits, tokens, parents),
        "verify_match": partial(kernels.verify_match, *sampled),
        **{
            name: partial(getattr(kernels, name), *sampled, lengths, **ratio_rule)
            for name in ("verify_rejection", "verify_block", "verify_traversal")
        },
        "verify_typical": partial(kernels.verify_typical, *sampled, epsilon=0.09, delta=0.3),
        "verify_relaxed": partial(kernels.verify_relaxed, *sampled, top_k=10, delta=0.6),
    }


@torch.inference_mode()
def print_kernels(
    config: LlamaConfig, batch: int, context: int, dtype: torch.dtype, device: torch.device, repeats: int
) -> None:
    rows = []
    for name, call in kernel_calls(config, batch, context, dtype, device).items():
        times = interleaved_medians(
            {backend: partial(call, backend=backend) for backend in ("triton", "torch")}, repeats
        )
        triton, twin = times.values()
        rows.append([f"`{name}`", f"{1000 * triton:.0f}", f"{1000 * twin:.0f}", f"{twin / triton:.2f}"])
    title = (
        f"Kernels at batch {batch}, {NODES} nodes, vocabulary {config.vocab_size}, context {context}, {dtype}; "
        f"medians of {repeats}, from the call to its result"
    )
    if device.type == "cpu":
        title += ". Triton is INTERPRETED here, so its times mean nothing"
    print_table(title, device, ["op", "Triton, µs", "torch, µs", "torch ÷ Triton"], rows)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8b" if on_gpu else "small")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32] if on_gpu else [2], help="for the kernels")
    parser.add_argument("--context", type=int, default=1024 if on_gpu else 64)
    parser.add_argument("--repeats", type=int, default=50 if on_gpu else 2)
    options = parser.parse_args()
    if not HAS_TRITON:
        parser.error("Triton is not installed")
    torch.manual_seed(0)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    sizes: dict[str, Any] = dict(zip(FIELDS, SIZES[options.size], strict=True))
    config = LlamaConfig(**sizes, max_position_embeddings=options.context + 256)
    for batch in options.batches:
        print_kernels(config, batch, options.context, dtype, device, options.repeats)
    with device:
        target = Target(AutoModelForCausalLM.from_config(config, dtype=dtype))
    target.name = f"a dummy Llama ({options.size})"
    print_step_costs(
        target, torch.randint(config.vocab_size, (options.context,)).tolist(), (4, 16, 64), options.repeats
    )


if __name__ == "__main__":
    main()
