"""The accepted path through a tree, given the target's choice after each node."""

import torch
from torch import Tensor

from .ancestry import lineage_torch
from .backend import resolve_backend
from .checks import check, check_tree


def walk_tree(
    choices: Tensor, tokens: Tensor, parents: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """choices, tokens and parents [B, N] -> path [B, N], emitted [B, N] and count [B].

    A node is accepted if its parent is and its token is its parent's choice. The longest accepted path wins, then the
    lowest last node. `path` holds its nodes, root first, and `emitted` the choice after each: the accepted draft tokens
    and one more. Both have `count` entries and are padded with -1. An idle request has count 0. If the last node's
    choice is -1, so is `emitted[count - 1]`: the request has failed.
    """
    check("choices", choices, "BN")
    check_tree(tokens, parents, choices)
    resolve_backend(backend, choices.device)
    return walk_torch(choices, tokens, parents)


def walk_torch(choices: Tensor, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    nodes = tokens.shape[1]
    node = torch.arange(nodes, device=tokens.device)
    wrong = (tokens != choices.gather(1, parents.clamp(min=0))) | (parents < 0)
    wrong = (wrong & (node > 0)) | (tokens < 0)
    lineage = lineage_torch(parents)
    count, last = lineage.sum(2).masked_fill_((lineage & wrong[:, None]).any(2), 0).max(1)
    on_path = lineage.gather(1, last[:, None, None].expand(-1, 1, nodes)).squeeze(1)
    path = on_path.argsort(dim=1, descending=True, stable=True)
    padding = node >= count[:, None]
    emitted = choices.gather(1, path).masked_fill_(padding, -1)
    return path.masked_fill_(padding, -1), emitted, count
