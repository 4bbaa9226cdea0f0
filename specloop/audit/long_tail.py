"""Do these outputs follow a law over hundreds of tokens, most of them rare?

No run could count whole sequences there. So each token is turned into a quantile: line up the vocabulary in some order,
and take a uniform point in the token's own share of p. If every token follows p, given the text before it, the
quantiles are independent and uniform, so their counts in any interval are exactly binomial.
"""

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from specloop.audit.exact import LONG_TAIL, PROMPT, Table, draft_model, probabilities_after, target_model
from specloop.core.sampling import Sampling

_LEVELS = 6  # the unit interval is halved this many times, and every part at every level is tested
_TEXTS_PER_PASS = 256


def long_tail_p_value(outputs: Tensor, sampling: Sampling) -> float:
    """`outputs` [n, length] follow `PROMPT`. 0 if a token is impossible."""
    tokens, p, q = _laws(outputs, sampling)
    if not p.gather(1, tokens).all():
        return 0.0
    return quantile_p_value(quantiles(tokens, p, q, np.random.default_rng(0)))


def quantiles(tokens: Tensor, p: Tensor, q: Tensor, rng: np.random.Generator) -> Table:
    """[n, 1], [n, V] and [n, V] -> [orders, n]. A bias may lie along p, q, the residual or the token ids."""
    found = []
    ids = torch.arange(p.shape[1]).expand_as(p)
    for order in (p, q, p - q, p / (p + q).clamp(min=1e-300), ids):
        own = order.gather(1, tokens)
        before, tied = (p * (order < own)).sum(1).numpy(), (p * (order == own)).sum(1).numpy()
        found.append(before + tied * rng.random(len(tokens)))
    return np.array(found)


def quantile_p_value(quantiles: Table) -> float:
    """Exact binomial tests, joined by Bonferroni's bound."""
    tails = []
    for row in quantiles:
        for parts in 2 ** np.arange(1, _LEVELS + 1):
            counts = np.bincount((row * parts).astype(int).clip(0, parts - 1), minlength=parts)
            tails += [stats.binom.cdf(counts, len(row), 1 / parts), stats.binom.sf(counts - 1, len(row), 1 / parts)]
    every = np.concatenate(tails)
    return float(min(len(every) * every.min(), 1))


@torch.no_grad()
def _laws(outputs: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor]:
    """Every new token [n, 1], with the target's and the audit's draft model's law at its position, [n, V]."""
    texts = torch.cat([torch.tensor([PROMPT] * len(outputs)), outputs], dim=1)
    laws = []
    for model in (target_model(vocab_size=LONG_TAIL), draft_model(vocab_size=LONG_TAIL)):
        parts = texts[:, :-1].split(_TEXTS_PER_PASS)
        logits = torch.cat([model(part, use_cache=False).logits[:, len(PROMPT) - 1 :] for part in parts])
        by_position = [
            probabilities_after(texts[:, : len(PROMPT) + known], logits[:, known], sampling)
            for known in range(outputs.shape[1])
        ]
        laws.append(torch.cat(by_position))
    return outputs.T.reshape(-1, 1), laws[0], laws[1]
