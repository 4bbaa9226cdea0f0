"""Token Recycling (Luo et al., 2024): draft from the target's own runners-up of earlier steps."""

import torch

from specloop import (
    Budget,
    Drafter,
    DraftTree,
    Level,
    Scores,
    Sequences,
    Target,
    TargetOutput,
    TreeShape,
    Verdict,
    draft_tree,
)
from specloop.errors import require_int


class TokenRecycling(Drafter):
    """A table on the device holds the `top_k` tokens that the target last ranked highest after each token.

    Every scored node updates it, rejected ones too, so it fills fastest under a wide tree. It starts empty, and is
    shared by all requests.
    """

    capturable = reads_logits = remembers = True

    def __init__(self, *, top_k: int = 8) -> None:
        require_int("drafter.top_k", top_k, 1)
        self.top_k = top_k

    def attach(self, target: Target, shape: TreeShape) -> None:
        size = target.vocab_size + 1, min(self.top_k, target.vocab_size)  # the last row takes the writes of padding
        self._ids = torch.full(size, -1, device=target.device)
        self._logits = torch.zeros(size, device=target.device)

    def weights_revision(self) -> object:
        return self._ids.data_ptr()

    def forget_requests(self) -> None:
        self._ids.fill_(-1)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        def score(level: Level) -> Scores:
            tokens = level.tree.tokens[:, level.nodes]
            return Scores(self._logits[tokens], ids=self._ids[tokens])

        # Its logits are from other contexts, so sampling them would only lose acceptance.
        return draft_tree(sequences, budget, score, greedy=True)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        tokens, logits = sequences.tree.tokens, output.logits.flatten(0, 1)
        kept = torch.zeros_like(tokens).scatter_(1, verdict.path.clamp(min=0), 1).flatten()
        # Where several nodes hold one token, an accepted one writes, and then the last. A GPU would pick any.
        rank = torch.arange(len(kept), device=kept.device) + len(kept) * kept
        rows = tokens.flatten() % len(self._ids)
        winners = rank.new_zeros(len(self._ids)).scatter_reduce_(0, rows, rank, "amax")
        rows = rows.where(winners[rows] == rank, len(self._ids) - 1)
        if not sequences.static:
            rows, logits = rows[wanted := rows < len(self._ids) - 1], logits[wanted]
        values, self._ids[rows] = logits.topk(self._ids.shape[1])
        self._logits[rows] = values.float().nan_to_num(0)
