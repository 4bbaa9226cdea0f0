"""Copies of what models computed for earlier texts: a radix tree of tokens, with LRU eviction."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Tokens = NDArray[np.int64]

_SEGMENT_TOKENS = 256  # the most in one segment, which bounds what a split copies and what one eviction loses
_Branches = dict[tuple[Hashable, int], "_Segment"]  # by namespace and first token


@dataclass(eq=False)
class _Segment:
    """A run of tokens. `entries` has each pool's [..., tokens, channels], and `snapshot` the state after the last.

    `revision` and `snapshot_revision` are the store's revisions that added the two.
    """

    tokens: Tokens
    entries: list[Tensor]
    revision: int
    snapshot: list[Tensor] = field(default_factory=list)
    snapshot_revision: int = 0
    children: _Branches = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + _nbytes(self.entries) + _nbytes(self.snapshot)

    def copy_of(self, start: int, stop: int) -> tuple[Tokens, list[Tensor]]:
        return self.tokens[start:stop].copy(), _copied(self.entries, start, stop)


class Prefix:
    """The longest beginning of a text that the store holds. It is valid until the store next changes.

    length           its tokens.
    snapshot_length  the last position in it that has a snapshot of recurrent state, or 0.
    """

    def __init__(self, segments: Sequence[_Segment], length: int, revision: int) -> None:
        self._segments = segments
        self.length = length
        self.snapshot_length = 0
        self.snapshot: list[Tensor] = []
        stop = 0
        for segment in segments:
            stop += len(segment.tokens)
            if segment.snapshot and stop <= length and segment.snapshot_revision <= revision:
                self.snapshot_length, self.snapshot = stop, segment.snapshot

    def copy_to(self, entries: Sequence[Tensor], length: int) -> None:
        """Fill the first `length` positions of the first pools' [..., positions, channels]."""
        start = 0
        for segment in self._segments:
            count = min(len(segment.tokens), length - start)
            if count <= 0:
                return
            for destination, source in zip(entries, segment.entries[: len(entries)], strict=True):
                destination.narrow(-2, start, count).copy_(source.narrow(-2, 0, count))
            start += count


class PrefixStore:
    """Texts with a common beginning share its memory. Texts of different namespaces share nothing.

    nbytes    the memory that the store holds.
    revision  the count of texts that have been added.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self.revision = 0
        self._roots: _Branches = {}
        # Each segment's place in the tree, least recently used first. A parent follows its children.
        self._places: OrderedDict[_Segment, tuple[_Branches, Hashable]] = OrderedDict()
        self._signature: object = None

    def find(self, namespace: Hashable, tokens: Tokens) -> Prefix:
        """The stored beginning of `tokens`, which now counts as recently used."""
        path, length = [], 0
        for segment, shared in self._walk(namespace, tokens):
            path.append(segment)
            length += shared
        self._touch(path)
        return Prefix(path, length, self.revision)

    def find_as_of(self, namespace: Hashable, tokens: Tokens, revision: int) -> Prefix:
        """What `find` gave at an earlier revision, less what has been evicted since. It does not count as a use."""
        path, length = [], 0
        for segment, shared in self._walk(namespace, tokens):
            if segment.revision > revision:
                break
            path.append(segment)
            length += shared
        return Prefix(path, length, revision)

    def add(
        self,
        namespace: Hashable,
        tokens: Tokens,
        entries: Sequence[Tensor],
        snapshot: Sequence[Tensor] = (),
        *,
        capacity: int,
    ) -> None:
        """Copy what is new of a text, as far as `capacity` bytes hold it once older texts are evicted.

        `entries` has each pool's [..., positions, channels]. `snapshot` is the recurrent state after the last token.
        """
        self.revision += 1
        path, length = [], 0
        for segment, shared in list(self._walk(namespace, tokens)):
            path.append(segment if shared == len(segment.tokens) else self._split(segment, shared))
            length += shared
        self._touch(path)
        spare = capacity - sum(segment.nbytes for segment in path)
        token_bytes = tokens.itemsize + _nbytes([each.narrow(-2, 0, 1) for each in entries])
        while (count := min(len(tokens) - length, _SEGMENT_TOKENS, spare // token_bytes)) > 0:
            self.shrink(capacity - count * token_bytes)
            stop = length + count
            segment = _Segment(tokens[length:stop].copy(), _copied(entries, length, stop), self.revision)
            self._link(segment, path[-1].children if path else self._roots, namespace)
            path.append(segment)
            self.nbytes += segment.nbytes
            spare -= segment.nbytes
            length = stop
        if snapshot and length == len(tokens) and not path[-1].snapshot and _nbytes(snapshot) <= spare:
            self.shrink(capacity - _nbytes(snapshot))
            path[-1].snapshot = [state.clone() for state in snapshot]
            path[-1].snapshot_revision = self.revision
            self.nbytes += _nbytes(snapshot)
        self._touch(path)

    def shrink(self, capacity: int) -> None:
        """Evict the least recently used segments until at most `capacity` bytes are held."""
        while self._places and self.nbytes > capacity:
            segment, (branches, namespace) = self._places.popitem(last=False)
            del branches[namespace, int(segment.tokens[0])]
            self.nbytes -= segment.nbytes

    def clear(self) -> None:
        self._places.clear()
        self._roots.clear()
        self.nbytes = 0

    def clear_unless_made_by(self, signature: object) -> None:
        """`signature` stands for all that the entries depend on, besides the tokens."""
        if signature != self._signature:
            self.clear()
            self._signature = signature

    def _walk(self, namespace: Hashable, tokens: Tokens) -> Iterator[tuple[_Segment, int]]:
        """The segments along a text, each with the count of its tokens that match."""
        branches, start = self._roots, 0
        while start < len(tokens) and (segment := branches.get((namespace, int(tokens[start])))):
            shared = shared_length(segment.tokens, tokens[start:])
            yield segment, shared
            if shared < len(segment.tokens):
                return
            branches = segment.children
            start += shared

    def _split(self, segment: _Segment, count: int) -> _Segment:
        """Give the segment's first `count` tokens to a new parent. Both get copies: a view would free no memory."""
        branches, namespace = self._places[segment]
        parent = _Segment(*segment.copy_of(0, count), segment.revision)
        segment.tokens, segment.entries = segment.copy_of(count, len(segment.tokens))
        self._link(parent, branches, namespace)
        self._link(segment, parent.children, namespace)
        return parent

    def _link(self, segment: _Segment, branches: _Branches, namespace: Hashable) -> None:
        branches[namespace, int(segment.tokens[0])] = segment
        self._places[segment] = branches, namespace

    def _touch(self, path: Sequence[_Segment]) -> None:
        for segment in reversed(path):
            self._places.move_to_end(segment)


def shared_length(first: Tokens, second: Tokens) -> int:
    """The length of two texts' common beginning."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _copied(entries: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    return [each.narrow(-2, start, stop - start).clone() for each in entries]


def _nbytes(tensors: Sequence[Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)
