"""A loss of your own: the reverse KL divergence, which seeks the target's modes.

python -m specloop.train_eval drafter=eagle3 train.loss=examples/reverse_kl.py:loss
"""

from torch import Tensor


def loss(draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """[rows, vocabulary] twice -> [rows]"""
    log_q, log_p = draft_logits.log_softmax(1), target_logits.log_softmax(1)
    return (log_q.exp() * (log_q - log_p)).sum(1)
