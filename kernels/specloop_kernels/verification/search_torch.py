"""The search of rejection.py, vectorised: compute every node's weight, then find where the search would stop.

Unlike the Triton kernels, it holds p as one [B, N, V] tensor.
"""

import torch
from torch import Tensor

from ..ancestry import tree_mask_torch
from ..sampling.choose import choose_torch, max_torch
from ..sampling.noise import ACCEPT_NOISE, RESIDUAL_NOISE, noise_torch, philox_torch, uniform_torch
from ..sampling.params import SamplingParams
from ..sampling.softmax import log_weights_torch
from .walk import emit_torch, last_node_torch, longest_path_torch, matches_torch


def search_torch(
    rule: str,
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    steps: Tensor,
    thresholds: Tensor | None,
    draft_logits: Tensor | None,
    replacement: bool,
    uniforms: Tensor | None,
    most: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """No request has more than `most` draft nodes."""
    batch, nodes, vocab = logits.shape
    node = torch.arange(nodes, device=logits.device)
    stream, step = params.stream[:, None], steps[:, None]
    if uniforms is None:
        uniforms = uniform_torch(philox_torch(stream, node, positions, step, step.new_full((), ACCEPT_NOISE))[0])
    tried = (parents >= 0) & (tokens >= 0) & (tokens < vocab)
    if rule == "block":
        tried = _first_siblings(tried, parents)

    residuals = log_weights_torch(logits, params.temperature, thresholds).softmax(2)
    rounding = uniforms if rule == "rejection" else None
    weights = _weigh_torch(residuals, draft_logits, tokens, parents, tried, most, replacement, rounding)
    # The search finishes at the first such node in post-order: always enter the first subtree that holds one.
    promising = (tree_mask_torch(parents) & (uniforms < weights)[:, :, None]).any(1)
    sampled = params.temperature[:, None] > 0
    argmax = choose_torch(logits, None, None, None)
    right = _first_siblings(promising, parents).where(sampled, matches_torch(argmax, tokens, parents))
    path, count = longest_path_torch(right, tokens, parents)

    last = last_node_torch(path)
    residual = residuals[torch.arange(batch, device=logits.device)[:, None], last]
    noise = noise_torch(stream, positions.gather(1, last), step, step.new_full((), RESIDUAL_NOISE), vocab)
    best, drawn = max_torch(residual.log_().add_(noise))
    bonus = drawn.where(best.isfinite(), -1).where(sampled, argmax.gather(1, last))
    return path, emit_torch(path, bonus, tokens), count


def _first_siblings(among: Tensor, parents: Tensor) -> Tensor:
    """bool [B, N]: the first of each node's children that is `among` these."""
    nodes = parents.shape[1]
    node, parent = torch.arange(nodes, device=parents.device), parents.clamp(min=0)
    candidates = node.where(among & (parents >= 0), nodes)
    return torch.full_like(parents, nodes).scatter_reduce_(1, parent, candidates, "amin").gather(1, parent) == node


def _weigh_torch(
    residuals: Tensor,
    draft_logits: Tensor | None,
    tokens: Tensor,
    parents: Tensor,
    tried: Tensor,
    most: int,
    replacement: bool,
    rounding: Tensor | None,
) -> Tensor:
    """Each node's w [B, N] once all its children have failed. Turns `residuals` from p into the r of that moment.

    Neither depends on what happens in a subtree, so node order serves as well as the search's.
    With `rounding` [B, N], a child starts from 1 if that uniform is below its weight, and from 0 if not.
    """
    batch, nodes, vocab = residuals.shape
    r_rows = residuals.view(-1, vocab)
    weights = residuals.new_zeros(batch, nodes)
    weights[:, 0].fill_(1)
    if draft_logits is not None:
        q_rows = draft_logits.to(residuals.dtype, copy=not replacement).reshape(-1, vocab)
    first_row = torch.arange(batch, device=tokens.device) * nodes
    tokens, parents = tokens.clamp(0, vocab - 1), parents.clamp(min=0)
    for child in tried.argsort(dim=1, descending=True, stable=True)[:, :most, None].unbind(1):
        token, parent = tokens.gather(1, child), parents.gather(1, child)
        row = first_row + parent[:, 0]
        r, w = r_rows.index_select(0, row), weights.gather(1, parent)
        if draft_logits is None:
            q = torch.zeros_like(r).scatter_(1, token, 1)
        else:
            q = q_rows.index_select(0, row).softmax(1)
            if not replacement:
                q_rows.index_put_((row, token[:, 0]), q_rows.new_full((), -torch.inf))
        r_x, q_x = r.gather(1, token), q.gather(1, token)
        judged = tried.gather(1, child) & (q_x > 0) & (r_x >= 0)  # false for the NaN of an invalid row

        w_child = (w * r_x / q_x).clamp_(max=1)
        if rounding is not None:
            w_child = (rounding.gather(1, child) < w_child).to(w.dtype)
        weights.scatter_add_(1, child, w_child.where(judged, 0))

        excess = q.neg_().addcmul_(r, w).clamp_(min=0)
        mass = excess.sum(1, keepdim=True)
        weights.scatter_(1, parent, (mass / (mass + (1 - w))).where(judged & (w < 1), w))
        r_rows.index_copy_(0, row, excess.div_(mass).where(judged & (mass > 0), r))
    return weights
