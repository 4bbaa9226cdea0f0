"""Each op of a step beside its torch twin."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import specloop_kernels as kernels
from experiments.gpu.bench import Bench, Section, microseconds, ratio
from experiments.gpu.verification import sampling_params
from specloop_kernels import layers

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
        for name, call in (_layer_calls(bench, batch) | _calls(bench, batch)).items():
            kernel, twin = (bench.seconds(*copies * [partial(call, backend=each)]) for each in ("triton", "torch"))
            times = {"Triton, µs": microseconds(kernel), "torch, µs": microseconds(twin)}
            section.rows.append({"op": f"`{name}`", "batch": batch, **times, "torch ÷ Triton": ratio(twin, kernel)})
    return section


def _layer_calls(bench: Bench, batch: int) -> dict[str, Callable[..., Any]]:
    """What a Llama layer computes between its matmuls, as calls that lack only `backend`."""
    size, tokens = bench.size, batch * NODES
    head_size = size.hidden // size.heads
    with bench.device:
        states = torch.randn(tokens, 1, size.hidden, dtype=bench.dtype)
        gate, up = torch.randn(tokens, 1, 2 * size.intermediate, dtype=bench.dtype).chunk(2, dim=2)
        norm = layers.Norm(torch.ones(1, size.hidden), None, 1e-5, centred=False)
        column, turns = torch.arange(head_size, dtype=torch.int32), torch.randn(tokens, 2, head_size)
    pairs = torch.stack([column, column.roll(head_size // 2)])
    return {
        "normalise": partial(layers.normalise, states, norm),
        "rotate": partial(layers.rotate, states.view(tokens, size.heads, head_size), pairs, turns),
        "activate": partial(layers.activate, gate, "silu", up=up),
    }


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
        "truncation_threshold(one node)": partial(kernels.truncation_threshold, logits[:, :1], params),
        "choose_tokens": partial(kernels.choose_tokens, logits, params, sampled[-1]),
        "verify_greedy": partial(kernels.verify_greedy, logits, tokens, parents),
        "verify_match": partial(kernels.verify_match, *sampled),
        **{
            name: partial(getattr(kernels, name), *sampled, lengths, **ratio_rule)
            for name in ("verify_rejection", "verify_block", "verify_traversal")
        },
        "verify_typical": partial(kernels.verify_typical, *sampled, epsilon=0.09, delta=0.3),
        "verify_relaxed": partial(kernels.verify_relaxed, *sampled, top_k=10, delta=0.6),
    }
