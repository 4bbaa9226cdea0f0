"""Suffix decoding (Oliaro et al., 2024): draft what most often followed the text's end, here or in earlier outputs."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from specloop.core.sequences import Sequences
from specloop.core.shapes import Budget, TreeShape
from specloop.core.suffix_index import SuffixIndex
from specloop.core.tree import DraftTree
from specloop.drafters.base import Drafter
from specloop.errors import require_int, require_number
from specloop.target import Target

Node = tuple[int, int, float, float]  # token, parent, share of its parent's occurrences, and probability
_EMPTY: Node = (-1, -1, 0.0, 0.0)


class SuffixDecoding(Drafter):
    """Suffix decoding: a drafter that counts continuations in the request's own text and in earlier outputs.

    For each length m at which the text's end matches, it grows a draft best first, of at most `max_spec_factor` * m +
    `max_spec_offset` tokens whose estimated probability is at least `min_token_prob`. The draft with the most expected
    tokens wins. A match and its draft span at most `max_depth` tokens. The `tree` bounds nodes, depth and branching.

    The oldest outputs go once they pass `max_cached_tokens`.
    """

    on_host = remembers = True

    def __init__(
        self,
        *,
        max_depth: int = 24,
        max_spec_factor: float = 1.0,
        max_spec_offset: float = 0.0,
        min_token_prob: float = 0.1,
        max_cached_tokens: int = 1_000_000,
    ) -> None:
        require_int("drafter.max_depth", max_depth, 2)
        require_number("drafter.max_spec_factor", max_spec_factor, 0, math.inf, "0 or more")
        require_number("drafter.max_spec_offset", max_spec_offset, -math.inf, math.inf, "a number")
        require_number("drafter.min_token_prob", min_token_prob, 0, 1, "a probability")
        require_int("drafter.max_cached_tokens", max_cached_tokens, 0)
        self.max_depth, self.min_token_prob, self.max_cached_tokens = max_depth, min_token_prob, max_cached_tokens
        self.max_spec_factor, self.max_spec_offset = max_spec_factor, max_spec_offset
        self._texts: dict[int, SuffixIndex] = {}  # each running request's own, by row
        self.forget_requests()

    def attach(self, target: Target, shape: TreeShape) -> None:
        self.forget_requests()

    def forget_requests(self) -> None:
        self._outputs = SuffixIndex(self.max_depth)

    def isolate_requests(self) -> None:
        self.max_cached_tokens, self.remembers = 0, False
        self.forget_requests()

    def start_request(self, sequences: Sequences, row: int) -> None:
        self._texts.pop(row, None)

    def end_request(self, sequences: Sequences, row: int) -> None:
        self._texts.pop(row, None)
        if self.max_cached_tokens:
            output = sequences.tokens[row, int(sequences.prompt_lengths[row]) : int(sequences.lengths[row])]
            self._outputs.add_text(output.cpu().numpy(), most_tokens=self.max_cached_tokens)

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        texts, trees = sequences.tokens[:, : sequences.longest].cpu().numpy(), []
        rows = zip(sequences.lengths.tolist(), sequences.roots.tolist(), budget.depth.tolist(), strict=True)
        for row, (length, root, depth) in enumerate(rows):
            if row not in self._texts:
                self._texts[row] = SuffixIndex(self.max_depth)
            draft = self._draft(self._texts[row], texts[row, :length], budget.shape, depth) if depth else ()
            trees.append([(root, -1, 1.0, 1.0), *draft])
        width = max(map(len, trees))
        table = np.array([tree + [_EMPTY] * (width - len(tree)) for tree in trees]).transpose(2, 0, 1)
        tokens, parents = torch.from_numpy(table[:2].astype(np.int64, order="C")).to(sequences.tokens.device)
        shares = torch.from_numpy(table[2].astype(np.float32, order="C")).to(tokens.device)
        return DraftTree(tokens, parents, confidence=shares)

    def _draft(self, own: SuffixIndex, text: NDArray[np.int64], shape: TreeShape, depth: int) -> tuple[Node, ...]:
        """The nodes after the root. A tie goes to the longer match, and then to the request's own text."""
        own.extend(text[len(own) :])
        tail, factor, offset = text[-(self.max_depth - 1) :], self.max_spec_factor, self.max_spec_offset
        drafts = [
            index.draft(tail, shape, depth=depth, factor=factor, offset=offset, floor=self.min_token_prob)
            for index in (own, self._outputs)
        ]
        return max(drafts, key=lambda draft: draft.score).nodes
