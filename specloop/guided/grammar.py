"""Compiling a request's schema, regex or grammar, and refusing what cannot be enforced. llguidance loads lazily."""

import difflib
import json
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from specloop.core.sampling import Sampling
from specloop.errors import SpecloopError
from specloop.guided import limits
from specloop.guided.masking import GrammarState, MatcherState
from specloop.guided.reasoning import Reasoning
from specloop.target import Target

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Between JSON tokens: one space, or a line break and its indentation. Given more, small models write blanks for ever.
_JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,16}"
_GBNF_ROOT = re.compile(r"(?m)^[ \t]*root\s*::=")
# Comments, strings and regexes are matched first, so that what they contain is passed over.
_LARK_TOKENS = re.compile(
    r"""(?://|\#).*|(?P<string>"(?:\\.|[^"\\\n])*+"?)|(?P<regex>/(?:\\.|[^/\\\n])++/?)"""
    r"""|(?P<json>%json\s*(?=\{))|(?P<temperature>\btemperature\s*=)"""
)
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_VALUES = (
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_ANNOTATIONS = (
    *("$schema", "$id", "$anchor", "$comment"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
)
_KNOWN = (*_NAMED_SCHEMAS, *_SCHEMAS, *_VALUES, *_ANNOTATIONS)


class CompiledGrammar:
    """A guide, ready to decode with: its first mask is computed."""

    def __init__(self, root: MatcherState, reasoning: Reasoning | None) -> None:
        self._root, self._reasoning = root, reasoning

    def start(self) -> GrammarState:
        """A fresh start state. Sharing states would let one timed run reuse the masks that the other run computed."""
        root = self._root.afresh()
        return root if self._reasoning is None else self._reasoning.start(root)


def compile_grammar(target: Target, sampling: Sampling) -> CompiledGrammar | None:
    """Compile a request's guide, or return None if it has no guide. A guide that cannot be enforced is refused.

    Any thread may call it, and llguidance releases the GIL while it works. While the result is held, as a `Request`
    holds it, every call for the same guide finds it ready. Nothing else keeps it, so old grammars take no memory.
    """
    if sampling.guide is None:
        return None
    kind, text = sampling.guide
    try:
        return _vocabulary(target).compile(kind, text, sampling.guide_after)
    except ValueError as error:
        raise SpecloopError(f"sampling.{kind}: {error}") from error


def start_grammar(target: Target, sampling: Sampling) -> GrammarState | None:
    """The state before a request's first new token, or None if it is not guided."""
    compiled = compile_grammar(target, sampling)
    return None if compiled is None else compiled.start()


class _Vocabulary:
    """A tokenizer as llguidance reads it, and the grammars over it that are in use."""

    def __init__(self, tokenizer: Any, head_size: int, eos_ids: tuple[int, ...]) -> None:
        from llguidance.hf import from_tokenizer

        self.made_for = len(tokenizer), head_size, eos_ids
        if not (known := [token for token in eos_ids if token < len(tokenizer)]):
            raise SpecloopError(
                "a guided output ends with an EOS token; set the model's generation_config.eos_token_id"
            )
        self._tokens = from_tokenizer(tokenizer, eos_token=known)
        self._eos_bits = sum(1 << token for token in set(eos_ids) if token < head_size)
        # The head may be padded past the tokenizer, or lack its last tokens.
        self._text_bits = ((1 << min(head_size, self._tokens.vocab_size)) - 1) & ~self._eos_bits
        self._grammars = WeakValueDictionary[tuple[str, str, str | None], CompiledGrammar]()
        self._reasonings = WeakValueDictionary[str, Reasoning]()

    def compile(self, kind: str, text: str, marker: str | None) -> CompiledGrammar:
        if (compiled := self._grammars.get((kind, text, marker))) is None:
            matcher = _new_matcher(self._tokens, kind, text)
            root = MatcherState(matcher, text_bits=self._text_bits, eos_bits=self._eos_bits)
            if root.error:
                raise SpecloopError(f"it allows no output: {root.error}")
            compiled = CompiledGrammar(root, self._reasoning(marker) if marker else None)
            self._grammars[kind, text, marker] = compiled
        return compiled

    def _reasoning(self, marker: str) -> Reasoning:
        if (reasoning := self._reasonings.get(marker)) is None:
            reasoning = self._reasonings[marker] = Reasoning(marker, self._pieces, self._text_bits)
        return reasoning

    @cached_property
    def _pieces(self) -> list[bytes]:
        return [self._tokens.decode_bytes([token]) for token in range(self._tokens.vocab_size)]


_vocabularies = WeakKeyDictionary[Target, _Vocabulary]()


def _vocabulary(target: Target) -> _Vocabulary:
    if (tokenizer := target.tokenizer) is None:
        raise SpecloopError(f"guided decoding needs a tokenizer, and {target.name} has none")
    eos_ids = tuple(target.eos_ids)
    known = _vocabularies.get(target)
    if known is None or known.made_for != (len(tokenizer), target.vocab_size, eos_ids):
        known = _vocabularies[target] = _Vocabulary(tokenizer, target.vocab_size, eos_ids)
    return known


def _new_matcher(vocabulary: "LLTokenizer", kind: str, text: str) -> "LLMatcher":
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if kind == "json_schema":
        _check_schema(schema := json.loads(text))
        options = schema.get("x-guidance")
        # A default pattern would outrank the schema's own choice.
        pattern = None if isinstance(options, dict) and "whitespace_flexible" in options else _JSON_WHITESPACE
        grammar = LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": pattern})
    elif kind == "regex":
        limits.check_regex(len(text))
        grammar = LLMatcher.grammar_from_regex(text)
    elif _GBNF_ROOT.search(text):  # llguidance's own guess takes `?start:` for GBNF, and `start ::=` for Lark
        try:
            lark = gbnf_to_lark(text)
        except Exception as error:  # its parser raises plain ones
            raise SpecloopError(f"invalid GBNF: {error}") from error
        _check_lark(lark)
        grammar = LLMatcher.grammar_from_lark(lark)
    else:
        _check_lark(text)
        grammar = LLMatcher.grammar_from_lark(text)
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    # A warning means that some part would not be enforced.
    if cause := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise SpecloopError(cause.strip())
    return matcher


def _check_lark(text: str) -> None:
    skeleton, regex_size, position = [], 0, 0
    while token := _LARK_TOKENS.search(text, position):
        skeleton.append(text[position : token.start()])
        position = token.end()
        if token["temperature"]:
            raise SpecloopError("a rule's own temperature is not supported; use sampling.temperature")
        if token["json"]:
            try:
                schema, position = json.JSONDecoder().raw_decode(text, position)
            except RecursionError:
                raise SpecloopError(f"it is nested deeper than the limit of {limits.MAX_NESTING} levels") from None
            _check_schema(schema)
        if token["string"] or token["regex"]:
            skeleton.append('""')
        regex_size += len(token["regex"] or "")
    limits.check_regex(regex_size)
    limits.check_rules("".join(skeleton) + text[position:])


def _check_schema(schema: object) -> None:
    limits.check_schema(schema)
    _check_keywords(schema)


def _check_keywords(schema: object, where: str = "#") -> None:
    """Refuse each keyword that is neither enforced nor a mere annotation. llguidance checks their values.

    It skips keywords that it does not know, so a misspelt one would constrain nothing.
    """
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            _check_keywords(each, f"{where}/{index}")
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword not in _KNOWN and (where, keyword) != ("#", "x-guidance"):  # llguidance's options, at the top only
            nearest = difflib.get_close_matches(keyword, _KNOWN, n=1, cutoff=0.8)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"the supported ones are {', '.join(_KNOWN)}"
            raise SpecloopError(f"the keyword {keyword!r} at {where} is not supported; {advice}")
        if keyword in _SCHEMAS:
            _check_keywords(value, f"{where}/{keyword}")
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            for name, each in value.items():
                _check_keywords(each, f"{where}/{keyword}/{name}")
