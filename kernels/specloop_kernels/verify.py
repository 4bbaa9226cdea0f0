"""Verification by matching: choose a token after every node, then follow the children that guessed it."""

from torch import Tensor

from .backend import resolve_backend
from .checks import check_tree
from .choose import check_choice, choose_torch
from .sampling import SamplingParams
from .walk import walk_torch


def verify_greedy(
    logits: Tensor, tokens: Tensor, parents: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """logits [B, N, V] and a tree -> (path, emitted, count) as in `walk_tree`. Emits what greedy decoding would.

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
    """`verify_greedy` with the sampled choices of `choose_tokens`. Emits what plain sampling would, for any tree.

    positions   [B, N], the absolute position of the token chosen after each node
    thresholds  [B, N] from `truncation_threshold`. None truncates nothing, whatever the filters in `params`
    """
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
    resolve_backend(backend, logits.device)
    return walk_torch(choose_torch(logits, params, positions, thresholds), tokens, parents)
