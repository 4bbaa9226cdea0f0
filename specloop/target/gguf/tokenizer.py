"""The tokenizer that a GGUF file describes, with its chat template.

A file holds the vocabulary, but only a name for the way in which text is split. An unknown name is refused.
"""

from dataclasses import dataclass

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from specloop.target.gguf.file import GgufFile

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "▁"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_UNSUPPORTED = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level vocabulary reads text.

    pattern      what counts as a word; None for GPT-2's rule.
    lone_digits  whether each digit is cut out first.
    whole_words  whether a word that is in the vocabulary skips the merges.
    ends         the tokens that end an answer in this family, though its files name only one.
    """

    pattern: str | None = None
    lone_digits: bool = False
    whole_words: bool = False
    nfc: bool = False
    adds_bos: bool = False
    ends: tuple[str, ...] = ()


_LLAMA3 = _Splitting(
    rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}",
    whole_words=True,
    adds_bos=True,
    ends=("<|end_of_text|>", "<|eom_id|>"),
)
_QWEN2 = _Splitting(rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}", nfc=True, ends=("<|endoftext|>",))
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting(lone_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "tekken": _Splitting(rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}", whole_words=True, adds_bos=True),
}


def read_tokenizer(file: GgufFile) -> PreTrainedTokenizerFast | None:
    """None for a file without a vocabulary."""
    if not file.value(_KEY + "tokens", list, []):
        return None
    splitting = _splitting(file)
    tokens, types = _vocabulary(file)
    backend = _sentencepiece(file, tokens, types) if splitting is None else _byte_level(file, tokens, splitting)
    special = [
        token for token, kind in zip(tokens, types, strict=True) if kind in (TokenType.CONTROL, TokenType.UNKNOWN)
    ]
    backend.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    whole = [token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.USER_DEFINED]
    # Gemma's runs of spaces are found only after the normalizer has respelt the text.
    backend.add_tokens([AddedToken(token, normalized=not token.strip(_SPACE), special=False) for token in whole])
    backend.post_processor = _framing(file, tokens, adds_bos=splitting is None or splitting.adds_bos)
    ids = {role: special_id(file, key) for role, key in _ROLES.items()}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(file),
        clean_up_tokenization_spaces=False,
        name_or_path=file.name,
        **{role: tokens[index] for role, index in ids.items() if index is not None and index < len(tokens)},
    )


def special_id(file: GgufFile, role: str) -> int | None:
    key = f"{_KEY}{role}_token_id"
    if key not in file.metadata:
        return None
    index, tokens = file.value(key, int), file.value(_KEY + "tokens", list, [])
    if index < 0 or (tokens and index >= len(tokens)):
        raise file.refusal(f"its {key} is {index}, and it has {len(tokens)} tokens")
    return index


def end_ids(file: GgufFile) -> list[int]:
    """The ends of a text, of a turn and of a message. It refuses an unknown tokenizer, before any weight is read."""
    ids = [special_id(file, role) for role in ("eos", "eot", "eom")]
    if (tokens := file.value(_KEY + "tokens", list, [])) and (splitting := _splitting(file)):
        ids += [tokens.index(token) for token in splitting.ends if token in tokens]
    return [index for index in dict.fromkeys(ids) if index is not None]


def _splitting(file: GgufFile) -> _Splitting | None:
    """None for SentencePiece, which merges over the whole text."""
    for key in _UNSUPPORTED:
        if file.value(_KEY + key, bool, default=False):
            raise file.refusal(f"it sets {_KEY}{key}, which cannot be reproduced")
    model = file.value(_KEY + "model", str)
    if model == "llama":
        return None
    if model != "gpt2":
        raise file.refusal(f"its tokenizer is of type {model!r}, and only gpt2 and llama can be reproduced")
    name = file.value(_KEY + "pre", str, "default")
    if name not in _SPLITTINGS:
        raise file.refusal(f"its pre-tokenizer is {name!r}, and only {', '.join(_SPLITTINGS)} can be reproduced")
    return _SPLITTINGS[name]


def _vocabulary(file: GgufFile) -> tuple[list[str], list[int]]:
    """The tokens as their tokenizer spells them, and their types. The fillers of a padded embedding are left out."""
    tokens = list(file.value(_KEY + "tokens", list))
    types = _per_token(file, "token_type", np.full(len(tokens), TokenType.NORMAL))
    while len(tokens) > 1 and types[-1] == TokenType.UNUSED:
        del tokens[-1], types[-1]
    if file.value(_KEY + "model", str) == "llama":
        tokens = [token.replace(" ", _SPACE) for token in tokens]
    if len(set(tokens)) < len(tokens):
        raise file.refusal("its vocabulary has a token twice")
    return tokens, types


def _per_token(file: GgufFile, key: str, default: np.ndarray | None = None) -> list:
    values = file.value(_KEY + key, np.ndarray, default)
    if len(values) != (count := len(file.value(_KEY + "tokens", list))):
        raise file.refusal(f"its {_KEY}{key} has {len(values)} entries for {count} tokens")
    return values.tolist()


def _byte_level(file: GgufFile, tokens: list[str], splitting: _Splitting) -> Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    merges = []
    for merge in file.value(_KEY + "merges", list):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise file.refusal(f"its merge {merge!r} does not fit its vocabulary")
        merges.append((left, right))
    backend = Tokenizer(BPE(ids, merges, ignore_merges=splitting.whole_words))
    if file.value(_KEY + "normalizer.nfc", bool, splitting.nfc):
        backend.normalizer = normalizers.NFC()
    steps: list[pre_tokenizers.PreTokenizer] = []
    if splitting.lone_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), behavior="isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting.pattern is None))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(file: GgufFile, tokens: list[str], types: list[int]) -> Tokenizer:
    """SentencePiece joins the pair whose result scores highest, so the scores give the order of the merges."""
    ids = {token: index for index, token in enumerate(tokens)}
    scores = _per_token(file, "scores")
    pieces = {token: scores[index] for token, index in ids.items() if types[index] == TokenType.NORMAL}
    merges = generate_merges({token: ids[token] for token in pieces}, pieces)
    if len(merges) > 1 and len(set(pieces.values())) == 1:
        raise file.refusal("all its tokens have one score, so the order of its tokenizer's merges is lost")
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    backend = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    respell = normalizers.Replace(" ", _SPACE)
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = file.value(_KEY + "metaspace.prepend_scheme", str, "")
    if scheme == "never" or not file.value(_KEY + "add_space_prefix", bool, default=True):
        backend.normalizer = respell
        backend.decoder = decoders.Sequence(decoding)
        return backend
    if scheme in ("first", "always"):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), respell])
    backend.decoder = decoders.Sequence([*decoding, decoders.Strip(" ", left=1)])
    return backend


def _framing(file: GgufFile, tokens: list[str], *, adds_bos: bool) -> processors.TemplateProcessing:
    """The BOS and EOS that plain text gets. `adds_bos` is for a file that does not say."""
    pieces, special = ["$A"], []
    for role, default, place in (("bos", adds_bos, 0), ("eos", False, 2)):
        index = special_id(file, role)
        if index is not None and index < len(tokens) and file.value(f"{_KEY}add_{role}_token", bool, default):
            pieces.insert(place, role)
            special.append({"id": role, "ids": [index], "tokens": [tokens[index]]})
    return processors.TemplateProcessing(single=pieces, pair=[*pieces, "$B:1"], special_tokens=special)


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    """By name if there are several, such as one for tools."""
    prefix = f"{_TEMPLATE}."
    named = {key.removeprefix(prefix): file.value(key, str) for key in file.metadata if key.startswith(prefix)}
    default = file.value(_TEMPLATE, str, "")
    if named and default:
        named["default"] = default
    return named or default or None
