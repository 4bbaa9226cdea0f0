"""Suffix decoding (Oliaro et al., 2024): draft what most often followed the text's end, here or in earlier outputs."""

import heapq
import math
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specloop import Budget, Drafter, DraftTree, Sequences, Target, TreeShape
from specloop.errors import require_int, require_number

Text = NDArray[np.int64]
_END = -1  # before and after each text, so that no match or draft crosses into another


class _Node(NamedTuple):
    token: int
    parent: int
    share: float  # of its parent's occurrences
    probability: float


class SuffixDecoding(Drafter):
    """Counts continuations in the request's own text, and in the outputs of earlier requests.

    For each length m at which the text's end matches, it grows a draft best first, of at most `max_spec_factor` * m +
    `max_spec_offset` tokens whose estimated probability is at least `min_token_prob`. The draft with the most expected
    tokens wins. A match and its draft span at most `max_depth` tokens. The `tree` bounds nodes, depth and branching.

    The oldest outputs go once they pass `max_cached_tokens`, which take 8 bytes each.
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
        self.forget_requests()

    def attach(self, target: Target, shape: TreeShape) -> None:
        self.forget_requests()

    def forget_requests(self) -> None:
        self._outputs, self._sizes = np.array([_END]), deque[int]()

    def end_request(self, sequences: Sequences, row: int) -> None:
        output = [*sequences.history(row)[int(sequences.prompt_lengths[row]) :], _END]
        self._sizes.append(len(output))
        held, dropped = len(self._outputs) - 1 + len(output), 0
        while held - dropped > self.max_cached_tokens:
            dropped += self._sizes.popleft()
        self._outputs = np.concatenate([self._outputs, output])[dropped:]

    def propose(self, sequences: Sequences, budget: Budget) -> DraftTree:
        texts, trees = sequences.tokens[:, : sequences.longest].cpu().numpy(), []
        rows = zip(texts, sequences.lengths.tolist(), sequences.roots.tolist(), budget.depth.tolist(), strict=True)
        for text, length, root, depth in rows:
            draft = self.draft(text[:length], budget.shape, depth) if depth else []
            trees.append([_Node(root, -1, 1.0, 1.0), *draft])
        width = max(map(len, trees))
        table = torch.tensor(
            [tree + [_Node(-1, -1, 0, 0)] * (width - len(tree)) for tree in trees], dtype=torch.float64
        )
        tokens, parents, shares, _ = table.to(sequences.tokens.device).permute(2, 0, 1).contiguous()
        return DraftTree(tokens.long(), parents.long(), confidence=shares.float())

    def draft(self, text: Text, shape: TreeShape, depth: int) -> list[_Node]:
        """The nodes after the root. A tie goes to the longer match, and then to the request's own text."""
        best: tuple[tuple[float, int], list[_Node]] = (0.0, 0), []
        for source in (np.concatenate([[_END], text, [_END]]), self._outputs):
            matches = _matches(source, text[-(self.max_depth - 1) :])
            for length, ends in enumerate(matches, start=1):
                room = self.max_depth - length
                if length < len(matches) and len(matches[length]) == len(ends) and room > depth:
                    continue  # the next length has the same occurrences, and may draft more
                most = min(shape.nodes - 1, int(self.max_spec_factor * length + self.max_spec_offset + 1e-6))
                nodes = self._grow(source, ends.tolist(), most, min(depth, room), shape.width)
                if (score := (round(sum(node.probability for node in nodes), 9), length)) > best[0] and nodes:
                    best = score, nodes
        return best[1]

    def _grow(self, source: Text, ends: list[int], most: int, depth: int, width: int) -> list[_Node]:
        nodes: list[_Node] = []
        offered: list[tuple[float, int, int, int, float, list[int]]] = []
        probability, level = 1.0, 0
        while len(nodes) < most:
            following = defaultdict(list)
            for end, token in zip(ends, source[np.add(ends, 1)].tolist(), strict=True) if level < depth else ():
                following[token].append(end + 1)
            following.pop(_END, None)
            for token, later in heapq.nsmallest(width, following.items(), key=lambda child: (-len(child[1]), child[0])):
                if probability * (share := len(later) / len(ends)) >= self.min_token_prob:
                    heapq.heappush(offered, (-probability * share, len(nodes), token, level + 1, share, later))
            if not offered:
                break
            negative, parent, token, level, share, ends = heapq.heappop(offered)
            nodes.append(_Node(token, parent, share, probability := -negative))
        return nodes


def _matches(source: Text, tail: Text) -> list[Text]:
    """For each length from 1, where that much of the tail's end occurs with a token after it, by its last token.

    Occurrences at a text's very end are in the lists too, as they count in a suffix tree.
    """
    ends, found = np.flatnonzero(source == tail[-1]), list[Text]()
    for back in range(1, len(tail) + 1):
        if not (source[ends + 1] != _END).any():
            break
        found.append(ends)
        if back < len(tail):
            ends = ends[source[ends - back] == tail[-1 - back]]
    return found
