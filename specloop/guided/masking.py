"""Grammar states, and the token mask that each gives its tree node."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specloop.core.tree import EMPTY, DraftTree

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarState(ABC):
    """The grammar after some tokens. A state never changes, so to roll back is to keep the accepted path's state.

    allowed  bit t is set if token t may come next. The EOS ids are allowed exactly where the text is complete.
    error    why nothing is allowed, or None.
    """

    def __init__(self, allowed: int, error: str | None = None) -> None:
        self.allowed, self.error = allowed, error
        self._children: dict[int, GrammarState | None] = {}  # the drafter, the target and the commit ask for the same

    def allows(self, token: int) -> bool:
        return token >= 0 and bool(self.allowed >> token & 1)

    def after(self, token: int) -> "GrammarState | None":
        """The state after `token`. None if the token is forbidden or an EOS, since nothing after it can be output."""
        if token not in self._children:
            self._children[token] = self._advance(token) if self.allows(token) else None
        return self._children[token]

    @abstractmethod
    def _advance(self, token: int) -> "GrammarState | None":
        """The state after an allowed token."""


class MatcherState(GrammarState):
    """A state of llguidance's matcher. `allowed` is given where the mask is already known."""

    def __init__(self, matcher: "LLMatcher", *, text_bits: int, eos_bits: int, allowed: int | None = None) -> None:
        self._matcher, self._text_bits, self._eos_bits = matcher, text_bits, eos_bits
        if allowed is None:
            allowed = int.from_bytes(matcher.compute_bitmask(), "little") & text_bits
            if matcher.is_accepting():
                allowed |= eos_bits
            if matcher.is_error():  # it offers EOS, which would pass off unfinished text as finished
                allowed = 0
        super().__init__(allowed, None if allowed else _describe_dead_end(matcher))

    def afresh(self) -> "MatcherState":
        """The same state, without the states that have followed it."""
        return MatcherState(self._matcher, text_bits=self._text_bits, eos_bits=self._eos_bits, allowed=self.allowed)

    def _advance(self, token: int) -> GrammarState | None:
        if self._eos_bits >> token & 1:
            return None
        # A copy, because a matcher that hits a limit on a branch that is then rejected would never recover.
        matcher = self._matcher.deep_copy()
        matcher.consume_token(token)
        return MatcherState(matcher, text_bits=self._text_bits, eos_bits=self._eos_bits)


def _describe_dead_end(matcher: "LLMatcher") -> str:
    cause = matcher.get_error().partition("<state>")[0].strip()
    return "no token can continue or end the text" if cause in ("", "NoExtensionBias") else cause


def mask_logits(
    roots: Mapping[int, GrammarState],
    vocab_size: int,
    logits: Tensor,
    tree: DraftTree,
    nodes: slice = slice(None),
    d2t: Tensor | None = None,
) -> Tensor:
    """The logits [B, nodes, Vq] after these nodes of `tree`, with -inf for what is forbidden. It reads the tree.

    `roots` holds the state after each guided row's root. Column i is target id i + d2t[i], or i without `d2t`.
    A node that follows a forbidden token or an EOS is left as it is: the former has p = 0 at its parent, and the
    commit cuts at the latter. Removing such nodes from a sampled tree instead would bias rejection sampling.
    """
    rows, count, size = logits.shape
    width = (max(vocab_size, size) + 7) // 8
    packed = bytearray(b"\xff") * (rows * count * width)
    tokens, parents = tree.tokens.tolist(), tree.parents.tolist()
    for row, root in roots.items():
        for index, node in enumerate(range(len(tokens[row]))[nodes], start=row * count):
            if state := _state_at(node, root, tokens[row], parents[row]):
                packed[index * width : (index + 1) * width] = state.allowed.to_bytes(width, "little")

    octets = torch.frombuffer(packed, dtype=torch.uint8).to(logits.device).view(rows, count, width, 1)
    forbidden = (octets & (1 << torch.arange(8, dtype=torch.uint8, device=logits.device)) == 0).flatten(2)
    columns = slice(size) if d2t is None else torch.arange(size, device=logits.device) + d2t
    return logits.masked_fill(forbidden[:, :, columns], -torch.inf)


def _state_at(node: int, root: GrammarState, tokens: list[int], parents: list[int]) -> GrammarState | None:
    if tokens[node] == EMPTY:
        return None
    if node == 0:
        return root
    above = _state_at(parents[node], root, tokens, parents)
    return above and above.after(tokens[node])
