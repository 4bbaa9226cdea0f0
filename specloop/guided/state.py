"""A place in a grammar."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarState:
    """The grammar after some tokens. A state never changes, so to roll back is to keep the accepted path's state.

    allowed  bit t is set if token t may come next. The EOS ids are allowed exactly where the text is complete.
    error    why nothing is allowed, or None.
    """

    def __init__(self, matcher: "LLMatcher", *, text_bits: int, eos_bits: int) -> None:
        self._matcher, self._text_bits, self._eos_bits = matcher, text_bits, eos_bits
        self._children: dict[int, GrammarState] = {}  # the drafter, the target and the commit ask for the same ones
        allowed = int.from_bytes(matcher.compute_bitmask(), "little") & text_bits
        if matcher.is_accepting():
            allowed |= eos_bits
        # A failed matcher offers EOS, which would pass off unfinished text as finished.
        self.allowed = 0 if matcher.is_error() else allowed
        self.error = None if self.allowed else _describe_dead_end(matcher)

    def allows(self, token: int) -> bool:
        return token >= 0 and bool(self.allowed >> token & 1)

    def after(self, token: int) -> "GrammarState | None":
        """None if the token is forbidden or an EOS: nothing that follows it can be part of the output."""
        if token not in self._children:
            if not self.allows(token) or self._eos_bits >> token & 1:
                return None
            # A copy, because a matcher that hits a limit on a branch that is then rejected would never recover.
            matcher = self._matcher.deep_copy()
            matcher.consume_token(token)
            self._children[token] = GrammarState(matcher, text_bits=self._text_bits, eos_bits=self._eos_bits)
        return self._children[token]


def _describe_dead_end(matcher: "LLMatcher") -> str:
    cause = matcher.get_error().partition("<state>")[0].strip()
    return "no token can continue or end the text" if cause in ("", "NoExtensionBias") else cause
