"""Verification by matching: choose a token after every node, then follow the children that drafted it."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import native
from ..ancestry import node_block
from ..backend import resolve_backend
from ..checks import check_tree
from ..runtime import contiguous, jit, launch, tl
from ..sampling.choose import check_choice, choose_torch, merge_chunk, merge_slices, split_argmax
from ..sampling.params import SamplingParams
from .walk import empty_verdict, load_tree, matches, walk, walk_torch


def verify_greedy(
    logits: Tensor, tokens: Tensor, parents: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """Verify draft trees, and emit the tokens that greedy decoding would.

    `logits` is [B, N, V]. The results are `walk_tree`'s path, emitted and count.

    Logits at empty slots and of idle requests may hold anything.
    """
    return _verify(logits, tokens, parents, None, None, None, backend)


def verify_match(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    *,
    thresholds: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Verify draft trees, and emit the tokens that plain sampling would with the same noise.

    It is `verify_greedy` with the sampled choices of `choose_tokens`, and is exact for any tree.

    positions   [B, N], the absolute position of the token chosen after each node
    thresholds  [B, N] from `truncation_threshold`. None truncates nothing, whatever the filters in `params`
    """
    if params is None:
        raise TypeError("params must be SamplingParams, got None: verify_greedy takes none")
    return _verify(logits, tokens, parents, params, positions, thresholds, backend)


def _verify(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams | None,
    positions: Tensor | None,
    thresholds: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    check_choice(logits, params, positions, thresholds)
    check_tree(tokens, parents, logits)
    backend = resolve_backend(backend, logits.device)
    if backend == "triton":
        return match_triton(logits, tokens, parents, params, positions, thresholds)
    if backend == "torch" or logits.dtype != torch.float32:
        return walk_torch(choose_torch(logits, params, positions, thresholds), tokens, parents)
    sampling = (None,) * 4 if params is None else (params.temperature, params.stream, positions, thresholds)
    inputs, verdict = map(contiguous, (tokens, parents, *sampling)), empty_verdict(tokens)
    native.call("verify_match", logits, *logits.stride()[:2], *inputs, *verdict, *logits.shape)
    return verdict


def match_triton(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams | None,
    positions: Tensor | None,
    thresholds: Tensor | None,
    tolerated: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Nodes that are `tolerated` [B, N] count as matches."""
    batch, nodes = tokens.shape
    tokens, parents = tokens.contiguous(), parents.contiguous()
    scores, ids = split_argmax(logits, params, positions, thresholds, tokens=tokens)
    verdict = empty_verdict(tokens)
    block = node_block(nodes)
    args = (scores, ids, tokens, parents, tolerated, *verdict, nodes, scores.shape[1])
    # Without maxnreg, ptxas spills on sm_120, to raise an occupancy that so few programs cannot use.
    launch(_merge_and_walk_kernel, (batch,), *args, NODES=block, CHUNK=merge_chunk(scores, block), maxnreg=255)
    return verdict


@jit
def _merge_and_walk_kernel(
    scores: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    tolerated: tl.tensor,
    path: tl.tensor,
    emitted: tl.tensor,
    count: tl.tensor,
    nodes: tl.tensor,
    slices: tl.tensor,
    NODES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    node = tl.arange(0, NODES)
    row = tl.program_id(0).to(tl.int64) * nodes + node
    choice = merge_slices(scores, ids, row, node < nodes, slices, CHUNK)
    token, parent = load_tree(tokens, parents, nodes, NODES)
    right = matches(choice, token, parent)
    if tolerated is not None:
        right |= tl.load(tolerated + row, mask=node < nodes, other=0) != 0
    walk(right, choice, token, parent, path, emitted, count, nodes, NODES)
