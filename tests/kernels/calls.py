"""A valid call of every op, at any size and on any device."""

from functools import partial

import torch

import specloop_kernels as kernels
from specloop_kernels import ancestry
from specloop_kernels.attention.compact import compact_pool
from specloop_kernels.attention.prefill import prefill_attention
from specloop_kernels.attention.tree import pooled_tree_attention
from specloop_kernels.bookkeeping import flatten, ring, step_result, text, validate
from specloop_kernels.drafting import dynamic_tree, levels
from specloop_kernels.layers import convolution, fp8, routed, rowwise, scan


def loss_and_gradient(draft_logits, target_logits, **options):
    result = kernels.distillation_loss(draft_logits, target_logits, **options)
    (gradient,) = torch.autograd.grad(result.loss.sum(), draft_logits)
    return result.loss.detach(), *result[1:], gradient


def pooled_attention_call(device, *, batch, nodes, context, dtype, heads=32, groups=8, sizes=(128, 128), **options):
    """A chain after one cached token. The defaults are Llama 8B's."""

    def floats(*shape):
        return torch.zeros(batch, *shape, dtype=dtype, device=device)

    depths = torch.arange(nodes, device=device).repeat(batch, 1)
    tensors = floats(nodes, heads, sizes[0]), *(floats(nodes, groups, size) for size in sizes)
    tree = depths[:, 0] + 1, depths, depths.new_ones(batch, nodes, -(-nodes // 64))
    pool = tensors[0].new_zeros(groups, (batch + 1) * (context + nodes), sum(sizes))
    offsets = torch.arange(batch, device=device) * (context + nodes)
    return partial(pooled_tree_attention, *tensors, pool, offsets, *tree, **options)


def prefill_call(device, *, batch, nodes, **shape):
    """Chunks of `nodes` tokens, each after one cached token."""
    call = pooled_attention_call(device, batch=batch, nodes=nodes, **shape)
    tokens, bounds = (x.flatten(0, 1) for x in call.args[:3]), torch.arange(batch + 1, device=device) * nodes
    return partial(prefill_attention, *tokens, *call.args[3:6], bounds, **call.keywords)


def layer_calls(device, *, tokens, dtype, hidden=48, heads=3, size=16, inner=80):
    """The ops between a layer's matmuls. They take no float64."""

    def floats(*shape):
        return torch.ones(shape, dtype=torch.float32, device=device)

    dtype = torch.float32 if dtype == torch.float64 else dtype
    state, queries = floats(tokens, 1, hidden).to(dtype), floats(tokens, heads, size).to(dtype)
    gate, up = floats(tokens, 1, 2 * inner).to(dtype).chunk(2, dim=2)
    rotate = partial(rowwise.rotate, queries, floats(2, size).int(), floats(tokens, 2, size))
    layer_norm = rowwise.Norm(floats(1, hidden), floats(1, hidden), 1e-5, True)
    return {
        "normalise": partial(rowwise.normalise, state, layer_norm._replace(bias=None, centred=False)),
        "normalise/centred": partial(rowwise.normalise, state, layer_norm, residual=state),
        "rotate": rotate,
        "rotate/norm": partial(rotate, norm=rowwise.Norm(floats(heads, size), None, 1e-6, False)),
        "activate": partial(rowwise.activate, gate, "silu", up=up),
        "activate/ungated": partial(rowwise.activate, gate, "gelu"),
    }


def quantise_calls(device, *, tokens, hidden=48, inner=80):
    """The inputs of a layer's FP8 matmuls, which are always bf16."""
    state = torch.ones(tokens, 1, hidden, dtype=torch.bfloat16, device=device)
    gate, up = state.new_ones(tokens, 1, 2 * inner).chunk(2, dim=2)
    norm = rowwise.Norm(state.new_ones(1, hidden, dtype=torch.float32), None, 1e-5, False)
    return {
        "quantise/norm": partial(fp8.quantise, state, residual=state, norm=norm),
        "quantise/gated": partial(fp8.quantise, gate, kind="silu", up=up),
    }


def routed_call(device, *, tokens, dtype, experts=4, routes=2, outputs=48, inputs=32, transposed=False):
    def floats(*shape):
        return torch.zeros(shape, dtype=dtype, device=device)

    weights = floats(1, inputs, outputs).mT if transposed else floats(1, outputs, inputs)
    choices = torch.arange(routes, device=device).repeat(tokens, 1)
    tensors = floats(tokens, 1, inputs), weights.expand(experts, -1, -1), choices
    return partial(routed.routed_matmul, *tensors, bias=floats(experts, outputs))


def recurrent_calls(device, *, batch, nodes, dtype, heads=4, groups=2, sizes=(32, 24), channels=40):
    """The ops of convolutions and scans. All inputs are 0, so that a state stays the same at every call."""

    def floats(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, device=device)

    def held(*shape):
        return floats(2, batch, *shape, dtype=torch.promote_types(dtype, torch.float32))

    path = torch.arange(nodes, device=device).repeat(batch, 1)
    visible, count = path[:, :, None] >= path[:, None], path[:, 0] + 1
    windows, inputs = held(3, channels), held(nodes, channels)
    filtered = floats(batch, nodes, channels), floats(channels, 4).T, floats(channels), windows[0]
    states = held(heads, *sizes)
    factors = scan.Factors(held(nodes, groups, sizes[0]), held(nodes, heads, sizes[1]), held(nodes, heads))
    keys, gates = floats(batch, nodes, groups, sizes[0]), floats(batch, nodes, heads)
    scanned = keys, keys, floats(batch, nodes, heads, sizes[1]), gates, gates, states[0]
    tree = partial(scan.tree_scan, *scanned, scan.Factors(*(x[0] for x in factors)), visible)
    delta, mamba2 = {"rule": scan.Rule(True, True, 0.25)}, {"rule": scan.Rule(False), "skip": floats(heads)}
    return {
        "tree_convolution": partial(convolution.tree_convolution, *filtered, inputs[0], visible, silu=True),
        "prefill_convolution": partial(convolution.prefill_convolution, *filtered, count),
        "commit_convolution": partial(convolution.commit_convolution, windows, inputs, path, count),
        "tree_scan/delta": partial(tree, **delta),
        "tree_scan/mamba2": partial(tree, **mamba2),
        "prefill_scan/delta": partial(scan.prefill_scan, *scanned, count, **delta),
        "prefill_scan/mamba2": partial(scan.prefill_scan, *scanned, count, **mamba2),
        "commit_scan": partial(scan.commit_scan, states, factors, path, count),
    }


def bookkeeping_calls(logits, history, parents):
    """The ops around a step's forward pass. Those that write in place write the same at every call."""
    (batch, nodes, vocab), tokens = logits.shape, torch.zeros_like(parents)
    lengths, nobody, path = tokens[:, 0] + 1, tokens[:, 0] > 0, parents + 1
    verdict, visible = (path, tokens, lengths - 1), parents[:, :, None] >= parents[:, None]
    top = partial(levels.top_tokens, logits, tokens, ~nobody)
    order, children = torch.arange(max(nodes, vocab), device=logits.device), tokens[:, :1, None]
    capacity = min(16 * nodes, 4096)
    scores = logits.new_zeros(batch, capacity, dtype=torch.promote_types(logits.dtype, torch.float32))
    search = dynamic_tree.new_candidates(lengths, capacity), scores, children, scores[:, :1, None].clone()
    buffer = history.new_zeros(batch, history.shape[1] + nodes)
    return {
        "tree_mask": partial(ancestry.tree_mask, parents),
        "validate_tree": partial(validate.validate_tree, tokens, parents, lengths, lengths, vocab, covered=tokens == 0),
        "step_bounds": partial(text.step_bounds, history, lengths, lengths, nobody, depth=4),
        "uncached_text": partial(text.uncached_text, history, lengths, lengths - 1, nobody, width=nodes, root=True),
        "commit_tokens": partial(
            text.commit_tokens, buffer, lengths, lengths, lengths - 1, nobody, order[:2], *verdict
        ),
        "pack_result": partial(
            step_result.pack_result, *(tokens, parents) * 2, lengths, path, lengths, *verdict, nobody
        ),
        "store_path": partial(
            ring.store_path, logits.new_zeros(batch, 3, vocab), logits, path, lengths, lengths + 1, most=1
        ),
        "flatten_block": partial(flatten.flatten_block, tokens, lengths, path, visible),
        "top_tokens": partial(top, width=1),
        "top_tokens/normalised": partial(top, width=10, ids=order[:vocab], normalise=True),
        "append_level": partial(levels.append_level, tokens[:, :1], children, order[:nodes] * 0, order[:nodes] * 0),
        "grow_candidates": partial(dynamic_tree.grow_candidates, *search, start=0, expanded=2, nodes=nodes),
    }


def every_op(device, *, batch=2, nodes=5, vocab=37, context=24, dtype=torch.float32):
    """Name -> a call that lacks only `backend`. Optional arguments that select other code get a call of their own."""

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int64, device=device)

    logits = torch.zeros(batch, nodes, vocab, dtype=dtype, device=device)
    tokens, history, lengths = ints(batch, nodes), ints(batch, context), ints(batch) + 1
    path = tokens + torch.arange(nodes, device=device)
    parents = path - 1
    half = lengths.double() / 2
    params = kernels.SamplingParams(half, lengths, half, half, lengths)
    thresholds = tokens.to(torch.promote_types(dtype, torch.float32))
    pool = torch.zeros(2, 3, batch * min(context, 300), 192, dtype=dtype, device=device)
    ngram = partial(kernels.ngram_search, history, lengths, min_ngram=1)
    match = logits, tokens, parents, params, path
    scores = history.to(torch.promote_types(dtype, torch.float32))
    rows = logits[:, 0]
    distil = partial(loss_and_gradient, rows.clone().requires_grad_(), rows)
    attention = dict(batch=batch, nodes=nodes, context=context, dtype=dtype, heads=4, groups=1, sizes=(32, 32))
    return {
        "pooled_tree_attention": pooled_attention_call(device, **attention),
        "prefill_attention": prefill_call(device, **attention),
        **layer_calls(device, tokens=batch, dtype=dtype),
        **quantise_calls(device, tokens=batch),
        "routed_matmul": routed_call(device, tokens=batch, dtype=dtype),
        **recurrent_calls(device, batch=batch, nodes=nodes, dtype=dtype),
        **bookkeeping_calls(logits, history, parents),
        "best_candidates": partial(kernels.best_candidates, scores, nodes),
        "prune_tree": partial(kernels.prune_tree, history, history - 1, scores, nodes),
        "distillation_loss": partial(distil, kind="soft_ce"),
        "distillation_loss/hybrid": partial(distil, kind="lk_hybrid", coverage=scores[:, 0] + 0.5),
        "gumbel_noise": partial(kernels.gumbel_noise, lengths, lengths, vocab),
        "truncation_threshold": partial(kernels.truncation_threshold, logits, params),
        "truncation_threshold/long": partial(
            kernels.truncation_threshold, logits.new_zeros(batch, 1, max(vocab, 4100)), params
        ),
        "truncation_threshold/short": partial(kernels.truncation_threshold, logits[:, :, :2048], params),
        "choose_tokens": partial(kernels.choose_tokens, logits),
        "choose_tokens/sampled": partial(
            kernels.choose_tokens, logits, params, path, thresholds=thresholds, live=tokens == 0
        ),
        "walk_tree": partial(kernels.walk_tree, tokens, tokens, parents),
        "verify_greedy": partial(kernels.verify_greedy, logits, tokens, parents),
        "verify_match": partial(kernels.verify_match, logits, tokens, parents, params, path),
        "verify_match/truncated": partial(
            kernels.verify_match, logits, tokens, parents, params, path, thresholds=thresholds
        ),
        "verify_rejection": partial(kernels.verify_rejection, *match, lengths),
        "verify_block": partial(
            kernels.verify_block, *match, lengths, draft_logits=logits, replacement=True, uniforms=thresholds
        ),
        "verify_traversal": partial(
            kernels.verify_traversal, *match, lengths, thresholds=thresholds, draft_logits=logits
        ),
        "verify_typical": partial(kernels.verify_typical, *match, epsilon=0.09, delta=0.3),
        "verify_relaxed": partial(
            kernels.verify_relaxed, *match, thresholds=thresholds, top_k=10, delta=0.6, enabled=lengths > 0
        ),
        "apply_penalties": partial(
            kernels.apply_penalties, logits, history, lengths, lengths, tokens, parents, half, half, half
        ),
        "ngram_search": partial(ngram, max_ngram=1, depth=1),
        "ngram_search/several": partial(ngram, max_ngram=4, depth=8, matches=64, pick="latest"),
        "compact_pool": partial(compact_pool, pool, lengths - 1, lengths, path, lengths),
    }
