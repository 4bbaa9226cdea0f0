"""Drafts from the counts of a text's runs of tokens: by a trie in C, or by its twin, which scans the text."""

import heapq
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import native

Text = NDArray[np.int64]
END = -1  # between two texts, so that no match or draft crosses into another


class DraftRule(NamedTuple):
    """A match of m tokens drafts at most `factor` * m + `offset` nodes, each with a probability of at least `floor`.

    `nodes`, `depth` and `width` bound the draft, without its root, and each node's children.
    """

    nodes: int
    depth: int
    width: int
    factor: float
    offset: float
    floor: float


class DraftNode(NamedTuple):
    token: int
    parent: int  # 0 is the root
    share: float  # of its parent's occurrences
    probability: float


class Draft(NamedTuple):
    """`score` is its expected tokens, and then the length of its match."""

    score: tuple[float, int] = (0.0, 0)
    nodes: tuple[DraftNode, ...] = ()


class SuffixTrie:
    """No call's time depends on how much text it holds. A match and its draft span at most `max_depth` tokens."""

    def __init__(self, max_depth: int, text: Text | None = None) -> None:
        self._max_depth, self._length = max_depth, 0
        self._trie = native.call("suffix_new", max_depth)
        _require_memory(self._trie != 0)
        weakref.finalize(self, native.call, "suffix_free", self._trie).atexit = False
        if text is not None:
            self.append(text)

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not share the C memory."""
        text = np.empty(self._length, np.int64)
        native.call("suffix_read", self._trie, text.ctypes.data)
        return SuffixTrie, (self._max_depth, text)

    def append(self, tokens: Text) -> None:
        tokens = np.ascontiguousarray(tokens, np.int64)
        _require_memory(native.call("suffix_append", self._trie, tokens.ctypes.data, len(tokens)) == 0)
        self._length += len(tokens)

    def drop(self, count: int) -> None:
        """Forget the oldest `count` tokens."""
        _require_memory(native.call("suffix_drop", self._trie, count) == 0)
        self._length = max(self._length - count, 0)

    def draft(self, tail: Text, rule: DraftRule) -> Draft:
        """The draft with the most expected tokens after any end of `tail`. A tie goes to the longer match."""
        if not (0 <= rule.nodes < 256 and rule.width >= 1):
            raise ValueError(f"a draft has 0 to 255 nodes, and a width of at least 1; got {rule}")
        tail, out = np.ascontiguousarray(tail, np.int64), np.empty((1 + rule.nodes, 4))
        sizes = rule.nodes, rule.depth, min(rule.width, max(rule.nodes, 1))
        numbers = float(rule.factor), float(rule.offset), float(rule.floor)
        count = native.call("suffix_draft", self._trie, tail.ctypes.data, len(tail), *sizes, *numbers, out.ctypes.data)
        _require_memory(count >= 0)
        if not count:
            return Draft()
        (expected, length, _, _), *rows = out[: 1 + count].tolist()
        nodes = (DraftNode(int(token), int(parent), share, probability) for token, parent, share, probability in rows)
        return Draft((expected, int(length)), tuple(nodes))


def _require_memory(has_memory: bool) -> None:
    if not has_memory:
        raise MemoryError("a suffix trie could not allocate its nodes")


class SuffixScan:
    """`SuffixTrie`'s twin, for a machine without a C compiler. A draft takes time in proportion to the text."""

    def __init__(self, max_depth: int) -> None:
        self._max_depth, self._text = max_depth, np.array([END, END])

    def __len__(self) -> int:
        return len(self._text) - 2

    def append(self, tokens: Text) -> None:
        self._text = np.concatenate([self._text[:-1], tokens, [END]])

    def drop(self, count: int) -> None:
        self._text = np.concatenate([[END], self._text[1:-1][count:], [END]])

    def draft(self, tail: Text, rule: DraftRule) -> Draft:
        best, matches = Draft(), self._matches(tail[-(self._max_depth - 1) :])
        for length, ends in enumerate(matches, start=1):
            room = self._max_depth - length
            if length < len(matches) and len(matches[length]) == len(ends) and room > rule.depth:
                continue  # the next length has the same occurrences, and may draft more
            most = int(max(min(rule.nodes, rule.factor * length + rule.offset + 1e-6), 0))
            nodes = self._grow(ends.tolist(), rule._replace(nodes=most, depth=min(rule.depth, room)))
            score = round(sum(node.probability for node in nodes), 9), length
            if nodes and score > best.score:
                best = Draft(score, tuple(nodes))
        return best

    def _matches(self, tail: Text) -> list[Text]:
        """For each length from 1, where that much of the tail's end occurs, by its last token, if any has one after.

        Occurrences at a text's very end are in the lists too, as they count in a suffix tree.
        """
        ends, found = np.flatnonzero(self._text == tail[-1]), list[Text]()
        for back in range(1, len(tail) + 1):
            if not (self._text[ends + 1] != END).any():
                break
            found.append(ends)
            if back < len(tail):
                ends = ends[self._text[ends - back] == tail[-1 - back]]
        return found

    def _grow(self, ends: list[int], rule: DraftRule) -> list[DraftNode]:
        nodes: list[DraftNode] = []
        offered: list[tuple[float, int, int, int, float, list[int]]] = []
        probability, level = 1.0, 0
        while len(nodes) < rule.nodes:
            following = defaultdict(list)
            if level < rule.depth:
                for end, token in zip(ends, self._text[np.add(ends, 1)].tolist(), strict=True):
                    following[token].append(end + 1)
            following.pop(END, None)
            commonest = heapq.nsmallest(rule.width, following.items(), key=lambda child: (-len(child[1]), child[0]))
            for token, later in commonest:
                share = len(later) / len(ends)
                if probability * share >= rule.floor:
                    heapq.heappush(offered, (-probability * share, len(nodes), token, level + 1, share, later))
            if not offered:
                break
            negative, parent, token, level, share, ends = heapq.heappop(offered)
            probability = -negative
            nodes.append(DraftNode(token, parent, share, probability))
        return nodes
