"""The bytes that a token stands for. A token may hold only a part of a character."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes:
    """Called with a token, it gives its bytes in the middle of a text. A special token is spelled out."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._known = tokenizer, dict[int, bytes]()

    def __call__(self, token: int) -> bytes:
        if token not in self._known:
            decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
            self._known[token] = self._spell(token, decode)
        return self._known[token]

    def of_vocabulary(self) -> dict[int, bytes]:
        """The bytes of every token."""
        tokens = sorted(self._tokenizer.get_vocab().values())
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            return {token: self(token) for token in tokens}
        decode = partial(backend.decode, skip_special_tokens=False)  # far faster than transformers' wrapper
        return {token: self._spell(token, decode) for token in tokens}

    def _spell(self, token: int, decode: Callable[[list[int]], str]) -> bytes:
        # Twice, because SentencePiece drops the space that begins a text.
        alone, twice = decode([token]), decode([token, token])
        if "\ufffd" not in alone:
            return twice[len(alone) :].encode()
        piece, alphabet = self._tokenizer.convert_ids_to_tokens(token), _byte_level_alphabet()
        if found := FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(found[1])
        return bytes(alphabet[symbol] for symbol in piece) if set(piece) <= alphabet.keys() else alone.encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    return {symbol: byte for byte, symbol in bytes_to_unicode().items()}
