"""Texts, indexed for drafting what most often followed a run of tokens in them."""

from collections import deque

import numpy as np

from specloop.core.shapes import TreeShape
from specloop_kernels import native
from specloop_kernels.drafting.suffix import END, Draft, DraftRule, SuffixScan, SuffixTrie, Text


class SuffixIndex:
    """An index that counts every token sequence of at most `max_depth` tokens in some texts.

    With a C compiler it is a trie, and no call slows down as the texts grow. Without one it scans the texts, and gives
    the same drafts.
    """

    def __init__(self, max_depth: int) -> None:
        self._counts = SuffixTrie(max_depth) if native.available() else SuffixScan(max_depth)
        self._sizes: deque[int] = deque()

    def __len__(self) -> int:
        return len(self._counts)

    def extend(self, tokens: Text) -> None:
        """Append tokens to the index's current text."""
        self._counts.append(tokens)

    def add_text(self, tokens: Text, *, most_tokens: int) -> None:
        """Add a whole text, and drop the oldest texts until at most `most_tokens` tokens are held.

        Each text's end counts as one token.
        """
        self._sizes.append(len(tokens) + 1)
        self._counts.append(np.append(tokens, END))
        while len(self._counts) > most_tokens:
            self._counts.drop(self._sizes.popleft())

    def draft(self, tail: Text, shape: TreeShape, *, depth: int, factor: float, offset: float, floor: float) -> Draft:
        """The best draft to follow any suffix of `tail`. Its `score` is the expected number of accepted tokens.

        A match of m tokens drafts at most `factor` * m + `offset` nodes, each with a probability of at least `floor`.
        """
        return self._counts.draft(tail, DraftRule(shape.nodes - 1, depth, shape.width, factor, offset, floor))
