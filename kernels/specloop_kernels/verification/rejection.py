"""Rejection sampling, block and traversal verification: the lossless rules that use the draft distribution q.

All three are one depth-first search, `visit(root, 1)`:

    visit(n, w):  r = p_n
        for each child c, in node order:
            visit(c, min(1, w r(x_c) / q_c(x_c)))      # returns only if all of c's subtree failed
            e = max(w r - q_c, 0);  S = sum(e);  r = e / S;  w = S / (S + 1 - w)
        if u_n < w: finish with the path to n and a token from r

That is traversal. Block visits first children only. Rejection rounds a child's weight to 1 or 0 by u_c on the way down.
`search_torch` and `search_triton` carry it out.

The output has the target's distribution, but not the tokens that plain sampling draws with the same stream. The ops
cannot check that a child is a true sample of its q. A one-hot q is right for any tree that does not depend on this
step's accept and residual noise, such as top-k picks, pruned trees and n-gram drafts.

A token with p = 0 is never accepted, even if its uniform is 0. A child with q = 0, or whose draft row is invalid, is
skipped and leaves the residual unchanged. If a residual rounds to nothing, the previous residual is kept.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import FLOATS, check, check_tree, check_unit_stride
from ..sampling.choose import check_choice
from ..sampling.params import SamplingParams, check_params
from .search_torch import search_torch
from .search_triton import search_triton

RULES = ("rejection", "block", "traversal")


def verify_rejection(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    params: SamplingParams,
    positions: Tensor,
    steps: Tensor,
    *,
    rule: str = "rejection",
    thresholds: Tensor | None = None,
    draft_logits: Tensor | None = None,
    replacement: bool = False,
    depth: int | None = None,
    width: int | None = None,
    uniforms: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Verify draft trees by rejection sampling, which keeps the target's distribution.

    `logits` is [B, N, V]. The results are `walk_tree`'s path, emitted and count.

    Siblings are tried in node order, each against the residual that the earlier ones left. The output follows the
    target's distribution if each child is a true sample of its q, and was not kept, dropped or moved for its token.

    positions     [B, N], the absolute position of the token chosen after each node
    steps         [B], a number that the request has not used before: with the stream and position it keys the noise
    rule          "rejection", or "block" or "traversal": see `verify_block` and `verify_traversal`
    thresholds    [B, N] from `truncation_threshold`. None truncates nothing, whatever the filters in `params`
    draft_logits  [B, N, V]: row n is log q, plus any constant, of node n's children. None is a one-hot q, which
                  suits any tree. A child with q = 0 is skipped
    replacement   whether siblings were drawn independently. If not, each q leaves out the earlier siblings
    depth, width  upper bounds on a path's draft tokens and a node's children. With both, the torch back end is faster
    uniforms      [B, N] in [0, 1), to replace the draw that decides each node. The root's does not matter

    A request with temperature 0 gets the verdict of `verify_greedy`.
    """
    if rule not in RULES:
        raise ValueError(f"unknown rule {rule!r}: choose one of {', '.join(RULES)}")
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
    args = rule, logits, tokens, parents, params, positions, steps, thresholds, draft_logits, replacement, uniforms
    if resolve_backend(backend, logits.device) == "triton":
        return search_triton(*args)
    most = tokens.shape[1] - 1
    if depth is not None and width is not None:
        most = min(most, sum(width**level for level in range(1, min(depth, most) + 1)))
    return search_torch(*args, most)


def verify_block(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Block verification (Sun et al., 2024), with the arguments of `verify_rejection`.

    A chain is judged as a whole, and on average no less of it is accepted. Of a tree that branches, a sampled request
    tries only the chain of first children.
    """
    return verify_rejection(*arguments, rule="block", **options)


def verify_traversal(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Traversal verification (Weng et al., 2025), with the arguments of `verify_rejection`.

    Whole paths are tried from the leaves up. On a chain it is `verify_block`.
    """
    return verify_rejection(*arguments, rule="traversal", **options)
