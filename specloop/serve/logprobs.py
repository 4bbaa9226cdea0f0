"""Logprobs in OpenAI's two shapes. A token may hold only a part of a character, so each is known by its bytes."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

from specloop.data.token_bytes import TokenBytes

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Tops = Sequence[Mapping[int, float] | None]


def chat_logprobs(spell: TokenBytes, tokens: Sequence[int], logprobs: Sequence[float], tops: Tops) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = spell(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": list(data)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
        for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
    ]
    return {"content": content}


class CompletionLogprobs:
    """The logprobs of one choice. It follows the choice's text to give each token's offset."""

    def __init__(self, spell: TokenBytes, special_ids: frozenset[int]) -> None:
        self._spell, self._special_ids = spell, special_ids
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(
        self, text: str, tokens: Sequence[int], logprobs: Sequence[float | None], tops: Tops
    ) -> dict[str, Any]:
        """`text` is what is echoed. It may lack a token that the tokenizer added, or the space before the first."""
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            piece = self._decoder.decode(self._spell(token))
            self._offset += next((len(each) for each in (piece, piece[1:]) if text.startswith(each, self._offset)), 0)
        self._offset = len(text)
        self._decoder.reset()
        return self._table(tokens, logprobs, tops, offsets)

    def of_answer(self, tokens: Sequence[int], logprobs: Sequence[float], tops: Tops) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if token not in self._special_ids:
                self._offset += len(self._decoder.decode(self._spell(token)))
        return self._table(tokens, logprobs, tops, offsets)

    def _table(
        self, tokens: Sequence[int], logprobs: Sequence[float | None], tops: Tops, offsets: list[int]
    ) -> dict[str, Any]:
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [None if logprob is None else max(logprob, _LOWEST_LOGPROB) for logprob in logprobs],
            "top_logprobs": list(map(self._alternatives, tokens, logprobs, tops)),
            "text_offset": offsets,
        }

    def _alternatives(
        self, token: int, logprob: float | None, top: Mapping[int, float] | None
    ) -> dict[str, float] | None:
        """The likeliest tokens, and the chosen one. Of two tokens with one text, the likelier stands."""
        if logprob is None:
            return None
        named: dict[str, float] = {}
        for each, value in [*(top or {}).items(), (token, logprob)]:
            named.setdefault(self._name(each), max(value, _LOWEST_LOGPROB))
        return named

    def _name(self, token: int) -> str:
        data = self._spell(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
