"""Token Recycling (Luo et al., 2024): draft from the target's own runners-up of earlier steps."""

import torch
from torch import Tensor

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.tree import DraftTree
from specloop.core.verdict import Verdict
from specloop.drafters.base import Drafter
from specloop.drafters.picking import Level, Scores, draft_tree
from specloop.errors import require_int
from specloop.target import Target, TargetOutput


class TokenRecycling(Drafter):
    """Token recycling: a drafter that proposes the `top_k` tokens that the target last ranked highest after each token.

    Those tokens are kept in a table on the device. Every scored node updates the table, even a rejected one, so it
    fills fastest under a wide tree. The table starts empty and is shared by all requests. After `isolate_requests`,
    each request has its own.
    """

    capturable = reads_logits = remembers = True

    def __init__(self, *, top_k: int = 8) -> None:
        require_int("drafter.top_k", top_k, 1)
        self.top_k, self._isolated = top_k, False

    def attach(self, target: Target, shape: TreeShape) -> None:
        self._vocab_size, self._device = target.vocab_size, target.device
        self._make_tables(1)
        self._revision = object()

    def _make_tables(self, count: int) -> None:
        size = count * self._vocab_size + 1, min(self.top_k, self._vocab_size)  # the last row takes padding's writes
        with torch.inference_mode(False):
            self._ids = torch.full(size, -1, device=self._device)
            self._logits = torch.zeros(size, device=self._device)

    def weights_revision(self) -> object:
        return self._revision

    def isolate_requests(self) -> None:
        self._isolated, self.remembers, self._revision = True, False, object()

    def allocate(self, sequences: Sequences, shape: TreeShape) -> None:
        if self._isolated:
            self._make_tables(len(sequences))
            self._firsts = torch.arange(len(sequences), device=self._device)[:, None] * self._vocab_size

    def start_request(self, sequences: Sequences, row: int) -> None:
        if self._isolated:
            for table, empty in ((self._ids, -1), (self._logits, 0)):
                table.narrow(0, row * self._vocab_size, self._vocab_size).fill_(empty)

    def _rows_of(self, tokens: Tensor) -> Tensor:
        """[B, n] -> their rows of the table; -1 for an empty node."""
        return (tokens + self._firsts[: len(tokens)]).where(tokens >= 0, -1) if self._isolated else tokens

    def forget_requests(self) -> None:
        self._ids.fill_(-1)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        def score(level: Level) -> Scores:
            rows = self._rows_of(level.tree.tokens[:, level.nodes])
            return Scores(self._logits[rows], ids=self._ids[rows])

        # Its logits are from other contexts, so sampling them would only lose acceptance.
        return draft_tree(sequences, budget, score, greedy=True)

    def observe(self, sequences: Sequences, output: TargetOutput, verdict: Verdict) -> None:
        tokens, logits = sequences.tree.tokens, output.logits.flatten(0, 1)
        kept = torch.zeros_like(tokens).scatter_(1, verdict.path.clamp(min=0), 1).flatten()
        # Where several nodes hold one token, an accepted one writes, and then the last. A GPU would pick any.
        rank = torch.arange(len(kept), device=kept.device) + len(kept) * kept
        rows = self._rows_of(tokens).flatten() % len(self._ids)
        winners = rank.new_zeros(len(self._ids)).scatter_reduce_(0, rows, rank, "amax")
        rows = rows.where(winners[rows] == rank, len(self._ids) - 1)
        if not sequences.static:
            rows, logits = rows[wanted := rows < len(self._ids) - 1], logits[wanted]
        values, self._ids[rows] = logits.topk(self._ids.shape[1])
        self._logits[rows] = values.float().nan_to_num(0)
