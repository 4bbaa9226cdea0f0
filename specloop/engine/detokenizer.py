"""Text from tokens as they come, in time that is linear in their count."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from tokenizers.decoders import DecodeStream

_UNFINISHED = "\ufffd"  # what a character that is split over tokens decodes to, until its last byte has come


class Detokenizer:
    """Decodes one answer in its context. Alone, a SentencePiece answer would lose its first space.

    Any token with text stands for the prompt, whose own last bytes might join the answer's first.
    """

    _pending: list[int]  # the tokens that have completed no text

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int], *, special_tokens: bool) -> None:
        self._tokenizer, self._skips = tokenizer, not special_tokens
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._context = _anchor(self._tokenizer) if any(self._decode([token]) for token in reversed(prompt_ids)) else []
        self._restart()

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._pending.append(token)
        if self._backend is None:
            text = None if (held := self.held_back()).endswith(_UNFINISHED) else held
        else:
            try:
                text = self._stream.step(self._backend, token)
            except Exception:  # with byte fallback, a stray byte spoils the characters that were given out before it
                text = self.held_back()
                self._restart()
        if text:
            self._context, self._pending = self._context or _anchor(self._tokenizer), []
        return text or ""

    def held_back(self) -> str:
        """The text of the tokens that have completed none."""
        if not self._pending:
            return ""
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _restart(self) -> None:
        self._stream, self._pending = DecodeStream(self._context, skip_special_tokens=self._skips), []

    def _decode(self, token_ids: list[int]) -> str:
        if self._backend is not None:
            return self._backend.decode(token_ids, skip_special_tokens=self._skips)
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._skips, clean_up_tokenization_spaces=False)


@lru_cache(maxsize=4)
def _anchor(tokenizer: Any) -> list[int]:
    """The first token that is a piece of a word. A fallback byte would not do: the answer's bytes would join it."""
    pieces = (tokenizer.convert_ids_to_tokens(token) or "" for token in range(len(tokenizer)))
    return list(islice((token for token, piece in enumerate(pieces) if piece.isascii() and piece.isalnum()), 1))


class AnswerText:
    """An answer's text, which ends before its first stop string. A stop string may spell a special token.

    `special_tokens` keeps those in the text.
    """

    def __init__(
        self, tokenizer: Any, prompt_ids: Sequence[int], stops: Sequence[str], *, special_tokens: bool = False
    ) -> None:
        self._stops, self._longest = stops, max(map(len, stops), default=0)
        self._shown = Detokenizer(tokenizer, prompt_ids, special_tokens=special_tokens)
        self._searched = Detokenizer(tokenizer, prompt_ids, special_tokens=True) if stops else None
        self._given: list[str] = []
        self._unsent = self._tail = ""

    def add(self, token: int) -> bool:
        """Whether this token completes a stop string."""
        self._unsent += self._shown.add(token)
        if self._searched is None:
            return False
        self._tail = self._tail[-self._longest :] + self._searched.add(token)
        text = self._tail + self._searched.held_back()
        return any(stop in text for stop in self._stops)

    def take(self, *, final: bool) -> str:
        """The new text that no later token can change."""
        text = self._unsent + (self._shown.held_back() if final else "")
        ends = [text.index(stop) for stop in self._stops if stop in text]
        if not final:
            begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
            ends.append(len(text) - max(begun, default=0))
        end = min(ends, default=len(text))
        self._given.append(text[:end])
        self._unsent = text[end:]
        return self._given[-1]

    @property
    def taken(self) -> str:
        return "".join(self._given)
