"""Between two tokenizers: the tokens that both have, and the target's text in the draft model's tokens."""

import codecs
import re
from collections.abc import Iterable, Sequence

from transformers import PreTrainedTokenizerBase

from specloop.data.token_bytes import FALLBACK_BYTE, TokenBytes

# New text can change the last tokens, so at least and at most this many are encoded again.
_LEAST_REVISED, _MOST_REVISED = 4, 48
_LEAD = "\ue000"  # a private-use character, which merges with nothing
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")  # as the surrogateescape handler writes them
_CONTINUATION_BYTES = range(0x80, 0xC0)


def have_same_ids(first: PreTrainedTokenizerBase, second: PreTrainedTokenizerBase) -> bool:
    """One may have extra tokens past the other's end, as the sizes of one family often do."""
    fewer, more = sorted([first.get_vocab(), second.get_vocab()], key=len)
    return fewer.items() <= more.items()


class Spelling:
    """A tokenizer as a code for bytes, over the first `size` ids, which its model has.

    ids         the token for each string of bytes that has one.
    added       the special tokens, and the others that are matched before a text is split.
    opening     the tokens that it puts before every text, such as BOS.
    adds_space  whether it puts a space before a text, as SentencePiece does.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._bytes = TokenBytes(tokenizer).of_vocabulary()
        self.added = frozenset(tokenizer.get_added_vocab().values())
        fallbacks = {token for piece, token in tokenizer.get_vocab().items() if FALLBACK_BYTE.fullmatch(piece)}
        self.ids: dict[bytes, int] = {}
        for token in sorted(self._bytes, key=fallbacks.__contains__):  # a model writes "A", and never <0x41>
            if token < size and self._bytes[token]:
                self.ids.setdefault(self._bytes[token], token)
        bare, whole = self._tokens_of("a"), tokenizer.encode("a")
        before = whole[: whole.index(bare[0])] if bare and bare[0] in whole else []
        self.opening = [token for token in before if token < size]
        self.adds_space = self.spell(bare).startswith(b" ")
        self._lead = self._tokens_of(_LEAD)

    def spell(self, tokens: Iterable[int]) -> bytes:
        """The ids that only pad a model's tables have no bytes."""
        return b"".join([self._bytes.get(token, b"") for token in tokens])

    def encode(self, data: bytes, *, begins_text: bool) -> list[int]:
        """`data` need not be valid UTF-8: it may end inside a character."""
        tokens: list[int] = []
        if not data:
            return tokens
        for index, part in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            if index % 2:
                self._add_stray_bytes(tokens, part.encode(errors="surrogateescape"))
            elif begins_text and index == 0:
                # A text that begins inside a character gets the tokenizer's space too.
                tokens += self._tokens_of(part) if part else self._continuation(" " * self.adds_space)
            elif part:
                tokens += self._continuation(part)
        return tokens

    def _continuation(self, text: str) -> list[int]:
        """Encode text without the space that the tokenizer would put at the start of a text."""
        if self.adds_space:
            led = self._tokens_of(_LEAD + text)
            if led[: len(self._lead)] == self._lead:
                return led[len(self._lead) :]
        return self._tokens_of(text)

    def _add_stray_bytes(self, tokens: list[int], stray: bytes) -> None:
        """No tokenizer takes these. Each joins the token before it, if the two make one."""
        for byte in (bytes([value]) for value in stray):
            joined = self.ids.get(self.spell(tokens[-1:]) + byte)
            if tokens and joined is not None:
                tokens[-1] = joined
            elif byte in self.ids:
                tokens.append(self.ids[byte])

    def _tokens_of(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [token for token in tokens if token < self._size]


class Translation:
    """`shared` maps each of the target's tokens, in rising order, to the draft model's token with the same bytes."""

    def __init__(self, target: Spelling, draft: Spelling) -> None:
        self.target, self.draft = target, draft
        pairs = [(token, draft.ids[data]) for data, token in target.ids.items() if data in draft.ids]
        self.shared = dict(sorted(pairs))


class TranslatedText:
    """A growing text in the draft model's `tokens`, without its `opening`. `consumed` counts the target's tokens."""

    def __init__(self, translation: Translation) -> None:
        self._target, self._draft = translation.target, translation.draft
        self.tokens: list[int] = []
        self.consumed = 0
        self._has_bytes = False
        self._unwritten = b""  # the first bytes of a character, if the draft model has no tokens for them

    def extend(self, target_tokens: Sequence[int]) -> int:
        """Append the target's tokens. Returns how many of `tokens` stay as they were."""
        new = self._bytes_of(target_tokens)
        if not new:
            return len(self.tokens)
        restart = self._restart()
        data = self._draft.spell(self.tokens[restart:]) + self._unwritten + new
        self._unwritten = _unfinished_character(data)
        if all(bytes([byte]) in self._draft.ids for byte in self._unwritten):
            self._unwritten = b""
        # Tokens that are revised already spell any space that the tokenizer put before the text.
        revised = self._draft.encode(data.removesuffix(self._unwritten), begins_text=not self.tokens)
        kept = restart
        for old, token in zip(self.tokens[restart:], revised, strict=False):
            if old != token:
                break
            kept += 1
        self.tokens[restart:] = revised
        return kept

    def _bytes_of(self, tokens: Sequence[int]) -> bytes:
        """The tokens' bytes, without whatever the target's tokenizer put before the text."""
        opening = self._target.opening
        has_opening = not self.consumed and list(tokens[: len(opening)]) == opening
        self.consumed += len(tokens)
        data = self._target.spell(tokens[len(opening) :] if has_opening else tokens)
        if not data or self._has_bytes:
            return data
        self._has_bytes = True
        return data.removeprefix(b" ") if self._target.adds_space else data

    def _restart(self) -> int:
        """The token to encode again from: one that begins a word, where tokenizers split, or else a character."""
        restart = count = len(self.tokens)
        for index in reversed(range(max(count - _MOST_REVISED, 0), count)):
            token = self.tokens[index]
            if self._draft.adds_space and token in self._draft.added and index + 1 < count:
                break  # the space that some tokenizers put after it would be added again
            data = self._draft.spell([token])
            if data and data[0] in _CONTINUATION_BYTES:
                continue
            restart = index
            if data.startswith(b" ") and data[1:2].strip() and count - index >= _LEAST_REVISED:
                break
        return restart


def _unfinished_character(data: bytes) -> bytes:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-3:])
    return decoder.getstate()[0]
