"""Each op of a step beside its torch twin."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import specloop_kernels as kernels
from experiments.gpu.bench import Bench
from experiments.gpu.findings import Findings, Title
from experiments.gpu.verification import sampling_params
from specloop_kernels import ancestry
from specloop_kernels.attention import compact
from specloop_kernels.bookkeeping import flatten, ring, step_result, text, validate
from specloop_kernels.drafting import levels
from specloop_kernels.layers import rowwise

NODES = 8


@torch.inference_mode()
def measure_ops(bench: Bench) -> Findings:
    size = bench.size
    yield Title(
        f"Ops on a chain of {NODES} nodes, vocabulary {size.model.vocab}, context {size.prompt}, {bench.dtype}. "
        "Small inputs stay in the GPU's cache"
    )
    for batch in size.op_batches:
        for name, call in op_calls(bench, batch).items():
            yield {"op": f"`{name}`", "batch": batch, **bench.beside_twin(call, size.copies)}


def op_calls(bench: Bench, batch: int) -> dict[str, Callable[..., Any]]:
    """Calls that lack only `backend`: those of every step first, and then those that a drafter or a verifier adds."""
    return _layer_calls(bench, batch) | _bookkeeping_calls(bench, batch) | _sampling_calls(bench, batch)


def _layer_calls(bench: Bench, batch: int) -> dict[str, Callable[..., Any]]:
    """What a Llama layer computes between its matmuls."""
    size, tokens = bench.size.model, batch * NODES
    head_size = size.head_size
    with bench.device:
        states = torch.randn(tokens, 1, size.hidden, dtype=bench.dtype)
        gate, up = torch.randn(tokens, 1, 2 * size.intermediate, dtype=bench.dtype).chunk(2, dim=2)
        norm = rowwise.Norm(torch.ones(1, size.hidden), None, 1e-5, centred=False)
        column, turns = torch.arange(head_size, dtype=torch.int32), torch.randn(tokens, 2, head_size)
    pairs = torch.stack([column, column.roll(head_size // 2)])
    return {
        "normalise": partial(rowwise.normalise, states, norm),
        "rotate": partial(rowwise.rotate, states.view(tokens, size.heads, head_size), pairs, turns),
        "activate": partial(rowwise.activate, gate, "silu", up=up),
    }


def _bookkeeping_calls(bench: Bench, batch: int) -> dict[str, Callable[..., Any]]:
    """What a step does around the target's pass, when every other node is kept."""
    shape, context = bench.size.model, bench.size.prompt
    # Each timed call of `commit_tokens` appends to the text, and a request that reached its limit would be idle.
    capacity = context + NODES * bench.size.copies * (bench.size.rounds * (bench.repeats + 1) + 4)
    with bench.device:
        depths, rows = torch.arange(NODES).repeat(batch, 1), torch.arange(batch)
        history = torch.randint(shape.vocab, (batch, capacity))
        pool = torch.randn(shape.layers, shape.kv_heads, batch * 2 * NODES, 2 * shape.head_size, dtype=bench.dtype)
        features = torch.randn(batch, NODES, 3 * shape.hidden, dtype=bench.dtype)
    tokens, parents, active = history[:, :NODES].clone(), depths - 1, rows >= 0
    zeros, lengths, count = torch.zeros_like(rows), torch.full_like(rows, context), torch.full_like(rows, NODES // 2)
    limits, path = torch.full_like(rows, capacity - NODES), torch.where(depths < NODES // 2, 2 * depths, -1)
    visible = ancestry.tree_mask(parents)[1]
    verdict = path, tokens, count
    committed = history.clone(), lengths.clone(), limits, zeros.clone(), active.clone(), zeros[:1] + shape.vocab
    backlog = features.new_zeros(batch, 4 * NODES, features.shape[2])
    return {
        "step_bounds": partial(text.step_bounds, history, lengths, limits, active, depth=NODES - 1),
        "validate_tree": partial(validate.validate_tree, tokens, parents, tokens[:, 0].clone(), lengths, shape.vocab),
        "flatten_block": partial(flatten.flatten_block, tokens, lengths, depths, visible),
        "commit_tokens": partial(text.commit_tokens, *committed, *verdict),
        "compact_pool": partial(compact.compact_pool, pool, 2 * NODES * rows, zeros, path, count),
        "pack_result": partial(
            step_result.pack_result, tokens, parents, tokens, parents, zeros - 1, path, count, *verdict, active
        ),
        "store_path": partial(ring.store_path, backlog, features, path, count, lengths, most=NODES),
    }


def _sampling_calls(bench: Bench, batch: int) -> dict[str, Callable[..., Any]]:
    """On a chain of the target's likeliest tokens, so that walks go deep."""
    size, context, dtype = bench.size.model, bench.size.prompt, bench.dtype
    with bench.device:
        logits = (4 * torch.randn(batch, NODES, size.vocab)).to(dtype)
        draft_logits = logits + torch.randn_like(logits)
        tokens = logits.argmax(2).roll(1, dims=1)
        path = torch.arange(NODES).repeat(batch, 1)
        lengths, ones = torch.full((batch,), context), torch.ones(batch, dtype=torch.float64)
        history = torch.randint(50, (batch, context))
    parents, params = path - 1, sampling_params(batch, bench.device)
    sampled = (logits, tokens, parents, params, lengths[:, None] + path)
    ratio_rule: dict[str, Any] = {"draft_logits": draft_logits, "replacement": False, "depth": NODES - 1, "width": 1}
    return {
        "top_tokens": partial(levels.top_tokens, logits[:, :1], tokens[:, :1], lengths > 0, width=1),
        "ngram_search": partial(kernels.ngram_search, history, lengths, min_ngram=1, max_ngram=3, depth=NODES - 1),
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
        "verify_greedy": partial(kernels.verify_greedy, logits, tokens, parents),
        "verify_match": partial(kernels.verify_match, *sampled),
        **{
            f"verify_{rule}": partial(kernels.verify_rejection, *sampled, lengths, rule=rule, **ratio_rule)
            for rule in ("rejection", "block", "traversal")
        },
        "verify_typical": partial(kernels.verify_typical, *sampled, epsilon=0.09, delta=0.3),
        "verify_relaxed": partial(kernels.verify_relaxed, *sampled, top_k=10, delta=0.6),
    }
