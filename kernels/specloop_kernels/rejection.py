"""The lossless rules that weigh the target's p against the drafter's q: rejection, block and traversal.

All three are one depth-first search, `visit(root, 1)`:

    visit(n, w):  r = p_n
        for each child c, in node order:
            visit(c, min(1, w r(x_c) / q_c(x_c)))      # returns only if all of c's subtree failed
            e = max(w r - q_c, 0);  S = sum(e);  r = e / S;  w = S / (S + 1 - w)
        if u_n < w: finish with the path to n and a token from r

That is traversal. Block visits first children only. Rejection rounds a child's weight to 1 or 0 by u_c on the way down.
"""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from .ancestry import lineage_torch
from .backend import resolve_backend
from .checks import FLOATS, check, check_tree, check_unit_stride
from .choose import check_choice, choose_torch, max_torch
from .noise import noise_torch, philox_torch, uniform_torch
from .sampling import SamplingParams, check_params
from .softmax import log_weights_torch
from .walk import emit_torch, last_node_torch, longest_path_torch, matches_torch

ACCEPT_NOISE, RESIDUAL_NOISE = 1, 2


def verify_rejection(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    steps: Tensor,
    *,
    thresholds: Tensor | None = None,
    draft_logits: Tensor | None = None,
    replacement: bool = False,
    depth: int | None = None,
    width: int | None = None,
    uniforms: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Speculative sampling: logits [B, N, V] and a tree -> (path, emitted, count) as in `walk_tree`.

    Siblings are tried in node order, each against the residual that the earlier ones left. The output follows the
    target's distribution if each child is a true sample of its q, and was not kept, dropped or moved for its token.

    positions     [B, N], the absolute position of the token chosen after each node
    steps         [B], a number that the request has not used before: with the stream and position it keys the noise
    thresholds    [B, N] from `truncation_threshold`. None truncates nothing, whatever the filters in `params`
    draft_logits  [B, N, V]: row n is log q, plus any constant, of node n's children. None is a one-hot q, which
                  suits any tree. A child that its q could not have given is passed over
    replacement   whether siblings were drawn independently. If not, each q leaves out the earlier siblings
    depth, width  upper bounds on a path's draft tokens and a node's children. With both, the torch twin loops less
    uniforms      [B, N] in [0, 1), to replace the draw that decides each node. The root's does not matter

    A request with temperature 0 gets the verdict of `verify_greedy`.
    """
    options = thresholds, draft_logits, replacement, depth, width, uniforms, backend
    return _verify("rejection", logits, tokens, parents, params, positions, steps, *options)


def verify_block(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    steps: Tensor,
    *,
    thresholds: Tensor | None = None,
    draft_logits: Tensor | None = None,
    replacement: bool = False,
    depth: int | None = None,
    width: int | None = None,
    uniforms: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Block verification (Sun et al., 2024), with the arguments of `verify_rejection`.

    A chain is judged as a whole, and on average no less of it is accepted. Of a tree that branches, a sampled request
    tries only the chain of first children.
    """
    options = thresholds, draft_logits, replacement, depth, width, uniforms, backend
    return _verify("block", logits, tokens, parents, params, positions, steps, *options)


def verify_traversal(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    steps: Tensor,
    *,
    thresholds: Tensor | None = None,
    draft_logits: Tensor | None = None,
    replacement: bool = False,
    depth: int | None = None,
    width: int | None = None,
    uniforms: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Traversal verification (Weng et al., 2025), with the arguments of `verify_rejection`.

    Whole paths are tried from the leaves up. On a chain it is `verify_block`.
    """
    options = thresholds, draft_logits, replacement, depth, width, uniforms, backend
    return _verify("traversal", logits, tokens, parents, params, positions, steps, *options)


def _verify(
    rule: Literal["rejection", "block", "traversal"],
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    steps: Tensor,
    thresholds: Tensor | None,
    draft_logits: Tensor | None,
    replacement: bool,
    depth: int | None,
    width: int | None,
    uniforms: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    check_choice(logits, params, positions, thresholds)
    check_params(params, logits)
    check_tree(tokens, parents, logits)
    check("steps", steps, logits.shape[:1], device=logits.device)
    if draft_logits is not None:
        check("draft_logits", draft_logits, logits.shape, FLOATS, logits.device)
        check_unit_stride("draft_logits", draft_logits)
    if uniforms is not None:
        check("uniforms", uniforms, logits.shape[:2], (torch.float32, torch.float64), logits.device)
    for name, bound in (("depth", depth), ("width", width)):
        if bound is not None and bound < 0:
            raise ValueError(f"{name} must be at least 0 or None, got {bound}")
    resolve_backend(backend, logits.device)

    batch, nodes, vocab = logits.shape
    node = torch.arange(nodes, device=logits.device)
    stream, step = params.stream[:, None], steps[:, None]
    if uniforms is None:
        uniforms = uniform_torch(philox_torch(stream, node, positions, step, step.new_full((), ACCEPT_NOISE))[0])
    tried = (parents >= 0) & (tokens >= 0) & (tokens < vocab)
    if rule == "block":
        tried = _first_siblings(tried, parents)
    most = nodes - 1
    if depth is not None and width is not None:
        most = min(most, sum(width**level for level in range(1, min(depth, most) + 1)))

    residuals = log_weights_torch(logits, params.temperature, thresholds).softmax(2)
    rounding = uniforms if rule == "rejection" else None
    weights = _weigh_torch(residuals, draft_logits, tokens, parents, tried, most, replacement, rounding)
    # The search finishes at the first such node in post-order: always enter the first subtree that holds one.
    promising = (lineage_torch(parents) & (uniforms < weights)[:, :, None]).any(1)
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

    Neither depends on what happens in a subtree, so node order serves as well as the search's. A request has at most
    `most` nodes that are `tried`.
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
