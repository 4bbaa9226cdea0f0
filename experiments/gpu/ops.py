"""Each op of a step beside its torch twin."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import specloop_kernels as kernels
from experiments.gpu.bench import Bench, Section, microseconds, ratio
from experiments.gpu.verification import sampling_params

NODES = 8


@torch.inference_mode()
def measure_ops(bench: Bench) -> Section:
    size = bench.size
    section = Section(
        f"Ops on a chain of {NODES} nodes, vocabulary {size.vocab}, context {size.prompt}, {bench.dtype}. "
        "Small inputs stay in the GPU's cache"
    )
    copies = 5 if bench.on_gpu else 1  # in one graph, whose launch takes longer than the smallest ops
    for batch in size.op_batches:
        for name, call in _calls(bench, batch).items():
            kernel, twin = (bench.seconds(*copies * [partial(call, backend=each)]) for each in ("triton", "torch"))
            times = {"Triton, µs": microseconds(kernel), "torch, µs": microseconds(twin)}
            section.rows.append({"op": f"`{name}`", "batch": batch, **times, "torch ÷ Triton": ratio(twin, kernel)})
    return section


def _calls(bench: Bench, batch: int) -> dict[str, Callable[..., Any]]:
    """Calls that lack only `backend`, on a chain of the target's likeliest tokens, so that walks go deep."""
    size, context, dtype = bench.size, bench.size.prompt, bench.dtype
    with bench.device:
        logits = (4 * torch.randn(batch, NODES, size.vocab)).to(dtype)
        draft_logits = logits + torch.randn_like(logits)
        tokens = logits.argmax(2).roll(1, dims=1)
        path = torch.arange(NODES).repeat(batch, 1)
        lengths, ones = torch.full((batch,), context), torch.ones(batch, dtype=torch.float64)
        history = torch.randint(50, (batch, context))
        cache = torch.zeros(size.layers, batch, size.kv_heads, 2 * NODES, 2 * size.hidden // size.heads, dtype=dtype)
    parents, params = path - 1, sampling_params(batch, bench.device)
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
