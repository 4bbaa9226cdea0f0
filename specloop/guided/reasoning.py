"""Free text up to a marker such as `</think>`, and a grammar after it."""

from collections.abc import Iterable, Sequence

from specloop.guided.masking import GrammarState

_MOST_LINE_BREAKS = 2  # between the marker and the answer, as templates write them


class Reasoning:
    """Which tokens may come before a grammar starts. `pieces` holds the bytes of each token id.

    The marker is matched by bytes, since a model may spell it with several tokens. A token that runs past its end is
    allowed only if the rest is line breaks, so the grammar always starts at a token.
    """

    def __init__(self, marker: str, pieces: Sequence[bytes], text_bits: int) -> None:
        self.marker, self.pieces = marker.encode(), pieces
        closers = [token for token, piece in enumerate(pieces) if self.marker[-1:] in piece[:-1]]
        self.allowed_after: dict[bytes, int] = {}  # by the start of the marker that the text ends with
        for begun in (self.marker[:length] for length in range(len(self.marker))):
            rests = ((token, (begun + pieces[token]).partition(self.marker)[2]) for token in closers)
            overruns = _bits(token for token, rest in rests if not _is_spacing(rest, _MOST_LINE_BREAKS))
            self.allowed_after[begun] = text_bits & ~overruns
        spaces = [token for token, piece in enumerate(pieces) if piece and _is_spacing(piece, _MOST_LINE_BREAKS)]
        self.spacing_within = [
            text_bits & _bits(token for token in spaces if len(pieces[token]) <= room)
            for room in range(_MOST_LINE_BREAKS + 1)
        ]

    def start(self, answer: GrammarState) -> GrammarState:
        return _Thinking(self, answer, b"")


class _Thinking(GrammarState):
    """The state before the marker. An EOS is forbidden here, so an output that stops has an answer."""

    def __init__(self, reasoning: Reasoning, answer: GrammarState, begun: bytes) -> None:
        super().__init__(reasoning.allowed_after[begun])
        self._reasoning, self._answer, self._begun = reasoning, answer, begun

    def _advance(self, token: int) -> GrammarState:
        reasoning = self._reasoning
        text = self._begun + reasoning.pieces[token]
        _, closed, rest = text.partition(reasoning.marker)
        if closed:
            return _Spacing(reasoning, self._answer, _MOST_LINE_BREAKS - len(rest))
        return _Thinking(reasoning, self._answer, max(filter(text.endswith, reasoning.allowed_after), key=len))


class _Spacing(GrammarState):
    """After the marker: the answer, or up to `room` line breaks first."""

    def __init__(self, reasoning: Reasoning, answer: GrammarState, room: int) -> None:
        super().__init__(answer.allowed | reasoning.spacing_within[room])
        self._reasoning, self._answer, self._room = reasoning, answer, room

    def _advance(self, token: int) -> GrammarState | None:
        if self._answer.allows(token):
            return self._answer.after(token)
        return _Spacing(self._reasoning, self._answer, self._room - len(self._reasoning.pieces[token]))


def _is_spacing(text: bytes, room: int) -> bool:
    return len(text) <= room and not text.strip(b"\n")


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in tokens)
