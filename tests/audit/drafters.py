"""Every kind of drafter, over the audit's four tokens."""

from dataclasses import replace

import torch

from specloop import MTP, DFlash, Drafter, DraftModel, Eagle3, NGram, Proposal
from specloop.audit import draft_model
from tests.models import tiny_model

# Row i is q after token i.
BIGRAMS = torch.tensor([[1, 4, 3, 2], [5, 1, 1, 3], [2, 6, 0, 2], [3, 2, 4, 1]], dtype=torch.float64) / 10


class Bigram(Drafter):
    """Draws with torch's generator, so it shares no sampling code with the built-in drafters."""

    def __init__(self, *, drawn="without_replacement", kept=None):
        self.drawn, self.kept = drawn, None if kept is None else torch.tensor(kept)
        self.generator = torch.Generator().manual_seed(0)

    def propose(self, sequences, budget):
        ids = torch.arange(4) if self.kept is None else self.kept
        log_q = BIGRAMS.log()[:, ids]

        width = budget.shape.width

        def expand(tree, nodes, depth):
            scores = log_q[tree.tokens[:, nodes]]
            if self.drawn == "with_replacement":
                picks = torch.stack([self._noised(scores).argmax(2) for _ in range(width)], dim=2)
            else:
                picks = (scores if self.drawn == "top_k" else self._noised(scores)).topk(width).indices
            return ids[picks], scores.gather(2, picks)

        tree = budget.shape.grow(sequences, expand)
        d2t = None if self.kept is None else ids - torch.arange(len(ids))
        return replace(tree, proposal=Proposal(log_q[tree.tokens], drawn=self.drawn, d2t=d2t))

    def _noised(self, scores):
        return scores - torch.empty_like(scores).exponential_(generator=self.generator).log()


def guesses(history, max_tokens):
    return [history[-3:][:max_tokens], [(history[-1] + 1) % 4, 2, 1, 1][:max_tokens]]


def one_guess(history, max_tokens):
    return guesses(history, max_tokens)[1]


DRAFTERS = {
    "ngram": NGram,
    "one guess": lambda: one_guess,
    "two guesses": lambda: guesses,
    "sampled model": lambda: DraftModel(draft_model()),
    "greedy model": lambda: DraftModel(draft_model(), greedy=True),
    "larger head": lambda: DraftModel(tiny_model(vocab_size=6, num_hidden_layers=1)),
    "smaller head": lambda: DraftModel(tiny_model(vocab_size=3, num_hidden_layers=1)),
    "d2t": lambda: Bigram(kept=[0, 1, 3]),
    "with replacement": lambda: Bigram(drawn="with_replacement"),
    "without replacement": Bigram,
    "eagle3": lambda: Eagle3(load_format="dummy", vocab_size=3),
    "mtp": lambda: MTP(load_format="dummy"),
    "dflash": lambda: DFlash(load_format="dummy"),
}
