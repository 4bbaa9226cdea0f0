"""A stop rule: end a draft where the head's entropy is high, after SVIP (Zhang et al.).

python -m specloop.train_eval drafter=eagle3 drafter.stop=examples/entropy_stop.py:stop tree.depth=8
"""

import torch
from torch import Tensor

MOST_NATS = 2.5


def stop(logits: Tensor, states: Tensor | None) -> Tensor:
    """[rows, nodes, vocabulary] and [rows, nodes, hidden] -> [rows, nodes]: true where no child is drafted."""
    return torch.special.entr(logits.softmax(-1)).sum(-1) > MOST_NATS
