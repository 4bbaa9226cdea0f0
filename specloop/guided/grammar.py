"""Compiling a request's schema, regex or grammar, and refusing what cannot be enforced. llguidance loads lazily."""

import difflib
import json
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from specloop.core.sampling import Sampling
from specloop.errors import SpecloopError
from specloop.guided.masking import GrammarState
from specloop.target import Target

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Between JSON tokens: one space, or a line break and its indentation. Given more, small models write blanks for ever.
_JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,16}"
_GBNF_ROOT = re.compile(r"(?m)^\s*root\s*::=")
# Comments, strings and regexes are matched first, so that what they contain is passed over.
_LARK_TOKENS = re.compile(
    r"""(?://|\#).*|"(?:\\.|[^"\\\n])*"|/(?:\\.|[^/\\\n])+/"""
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


def start_grammar(target: Target, sampling: Sampling) -> GrammarState | None:
    """The state before a request's first new token, or None if it is not guided. Refuses what cannot be enforced.

    Each call gives a state of its own, so that a run never finds its masks computed by the run it is timed against.
    """
    if sampling.guide is None:
        return None
    kind, text = sampling.guide
    try:
        if target.tokenizer is None:
            raise SpecloopError(f"guided decoding needs a tokenizer, and {target.name} has none")
        vocabulary = _vocabulary(target.tokenizer, len(target.tokenizer), target.eos_ids)
        matcher = _compile(vocabulary, kind, text).deep_copy()
    except ValueError as error:
        raise SpecloopError(f"sampling.{kind}: {error}") from error
    eos_bits = sum(1 << token for token in set(target.eos_ids) if token < target.vocab_size)
    # The head may be padded past the tokenizer, or lack its last tokens.
    text_bits = ((1 << min(target.vocab_size, vocabulary.vocab_size)) - 1) & ~eos_bits
    state = GrammarState(matcher, text_bits=text_bits, eos_bits=eos_bits)
    if state.error:
        raise SpecloopError(f"sampling.{kind} allows no output: {state.error}")
    return state


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, size: int, eos_ids: tuple[int, ...]) -> "LLTokenizer":
    from llguidance.hf import from_tokenizer

    if not (known := [token for token in eos_ids if token < size]):
        raise SpecloopError("a guided output ends with an EOS token; set the model's generation_config.eos_token_id")
    return from_tokenizer(tokenizer, eos_token=known)


@lru_cache(maxsize=256)
def _compile(vocabulary: "LLTokenizer", kind: str, text: str) -> "LLMatcher":
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if kind == "json_schema":
        _check_keywords(schema := json.loads(text))
        options = schema.get("x-guidance")
        # A default pattern would outrank the schema's own choice.
        pattern = None if isinstance(options, dict) and "whitespace_flexible" in options else _JSON_WHITESPACE
        grammar = LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": pattern})
    elif kind == "regex":
        grammar = LLMatcher.grammar_from_regex(text)
    elif _GBNF_ROOT.search(text):  # llguidance's own guess takes `?start:` for GBNF, and `start ::=` for Lark
        try:
            grammar = LLMatcher.grammar_from_lark(gbnf_to_lark(text))
        except Exception as error:  # its parser raises plain ones
            raise SpecloopError(f"invalid GBNF: {error}") from error
    else:
        _check_lark_extensions(text)
        grammar = LLMatcher.grammar_from_lark(text)
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    # A warning means that some part would not be enforced.
    if cause := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise SpecloopError(cause.strip())
    return matcher


def _check_lark_extensions(text: str) -> None:
    for token in _LARK_TOKENS.finditer(text):
        if token["temperature"]:
            raise SpecloopError("a rule's own temperature is not supported; use sampling.temperature")
        if token["json"]:
            _check_keywords(json.JSONDecoder().raw_decode(text, token.end())[0])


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
