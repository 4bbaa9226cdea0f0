"""One request's sampling settings, and the key of its random stream."""

import hashlib
import json
import math
import os
import re
import reprlib
import secrets
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specloop.errors import SpecloopError, require_flag, require_int, require_number

# Dividing by a smaller temperature overflows float32 logits.
_LOWEST_TEMPERATURE = 1e-6
MOST_LOGPROBS = 20
MAX_GUIDE_CHARACTERS = 2**18
_MAX_MARKER_CHARACTERS = 128
# Lark's start rule, with any modifier, priority or attributes; or GBNF's root.
_FIRST_RULE = re.compile(r"(?m)^[ \t]*(?:[?!]*start\s*(?:\.-?\d+\s*)?(?:\[.*\]\s*)?:(?!:)|root\s*::=)")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """One request's sampling, in transformers' order: penalties, grammar, temperature, top-k, top-p, min-p.

    Temperature 0 is greedy. The defaults switch each filter off, and tokens tied at a filter's edge are all kept.
    The repetition penalty is transformers' and counts the prompt; presence and frequency count the output alone.
    The output ends with the token that completes one of the `stop` strings, and its text ends before that string.

    seed         None draws a fresh one at each call, which `Output.seed` records.
    ignore_eos   go on past an EOS, to the length limit.
    logprobs     fill `Output.logprobs`, and `Output.top_logprobs` with this many of the likeliest tokens, at most 20.

    At most one of these guides the output. A file is read at once, and the field then holds its text.
    json_schema  a dict, JSON text, or the path of a .json file.
    regex        matched against the whole output.
    grammar      Lark or GBNF text, or the path of a file that holds it.

    guide_after  the output is free up to this text, such as "</think>", and guided after it. None takes the end of the
                 reasoning that the prompt opens, if it opens any. "" guides from the first token.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = 0
    stop: Sequence[str] = ()
    json_schema: Mapping[str, Any] | str | os.PathLike[str] | None = None
    regex: str | None = None
    grammar: str | os.PathLike[str] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    guide_after: str | None = None

    def __post_init__(self) -> None:
        require_int("sampling.top_k", self.top_k, 0)
        if self.seed is not None:
            require_int("sampling.seed", self.seed, 0)
        require_flag("sampling.ignore_eos", self.ignore_eos)
        if self.logprobs is not None:
            require_int("sampling.logprobs", self.logprobs, 0)
            require_number("sampling.logprobs", self.logprobs, 0, MOST_LOGPROBS, f"at most {MOST_LOGPROBS}")
        if self.temperature != 0:
            require_number(
                "sampling.temperature", self.temperature, _LOWEST_TEMPERATURE, math.inf, "0 (greedy) or positive"
            )
        require_number("sampling.top_p", self.top_p, math.ulp(0), 1, "above 0 and at most 1")
        require_number("sampling.min_p", self.min_p, 0, 1, "between 0 and 1")
        require_number(
            "sampling.repetition_penalty", self.repetition_penalty, math.ulp(0), math.inf, "positive (1 is off)"
        )
        for name in ("presence_penalty", "frequency_penalty"):
            require_number(f"sampling.{name}", getattr(self, name), -math.inf, math.inf, "a finite number (0 is off)")
        object.__setattr__(self, "top_k", min(self.top_k, 2**31 - 1))  # past any vocabulary, and within a kernel's int
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise SpecloopError(f"sampling.stop must be a list of non-empty strings, got {self.stop!r}")
        object.__setattr__(self, "stop", tuple(stop))
        guides = [name for name in _GUIDES if getattr(self, name) is not None]
        if len(guides) > 1:
            raise SpecloopError(f"a request takes at most one of {', '.join(_GUIDES)}; got {' and '.join(guides)}")
        for name in guides:
            if self.ignore_eos:
                raise SpecloopError(f"sampling.ignore_eos cannot go with sampling.{name}, which ends with an EOS")
            object.__setattr__(self, name, _within_limit(name, _GUIDES[name](getattr(self, name))))
        marker = self.guide_after
        if marker is not None and (not isinstance(marker, str) or len(marker) > _MAX_MARKER_CHARACTERS):
            raise SpecloopError(
                f"sampling.guide_after must be text of at most {_MAX_MARKER_CHARACTERS} characters, "
                f"got {reprlib.repr(marker)}"
            )

    def seeded(self) -> "Sampling":
        """These settings with a seed: a copy with a fresh seed if `seed` is None."""
        return replace(self, seed=secrets.randbits(48)) if self.seed is None else self

    @property
    def guide(self) -> tuple[str, str] | None:
        """The name of the field that guides the output, and its text."""
        for name in _GUIDES:
            if (text := getattr(self, name)) is not None:
                return name, text
        return None

    @property
    def truncates(self) -> bool:
        """Whether it samples with top-k, top-p or min-p."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalises(self) -> bool:
        """Whether any penalty is on."""
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


def _within_limit(name: str, text: str) -> str:
    if len(text) > MAX_GUIDE_CHARACTERS:
        raise SpecloopError(f"sampling.{name} has {len(text):,} characters, and the limit is {MAX_GUIDE_CHARACTERS:,}")
    return text


def _schema_text(schema: Any) -> str:
    if isinstance(schema, os.PathLike) or (isinstance(schema, str) and schema.endswith(".json")):
        schema = _read_file("sampling.json_schema", schema)
    expected = "sampling.json_schema must be a dict, the JSON text of one, or the path of a .json file"
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, Mapping):
            return json.dumps(dict(parsed), allow_nan=False)  # unsorted: properties are written in the schema's order
    except RecursionError:
        raise SpecloopError("sampling.json_schema is nested far deeper than its limit") from None
    except (TypeError, ValueError) as error:
        raise SpecloopError(f"{expected}; {reprlib.repr(schema)} is not JSON: {error}") from error
    raise SpecloopError(f"{expected}, got {reprlib.repr(schema)}")


def _regex_text(regex: Any) -> str:
    if not isinstance(regex, str) or not regex:
        raise SpecloopError(f"sampling.regex must be a non-empty string, got {regex!r}")
    return regex


def _grammar_text(grammar: Any) -> str:
    if isinstance(grammar, str):
        _within_limit("grammar", grammar)
    is_name = isinstance(grammar, str) and re.fullmatch(r"[^\s:]+|.*\.(lark|gbnf)", grammar)
    if isinstance(grammar, os.PathLike) or (is_name and not _FIRST_RULE.search(grammar)):
        grammar = _read_file("sampling.grammar", grammar)
    if not isinstance(grammar, str) or not _FIRST_RULE.search(grammar):
        raise SpecloopError(
            "sampling.grammar must be Lark with a rule `start:`, GBNF with a rule `root ::=`, or the path of a file "
            f"that holds one; got {reprlib.repr(grammar)}"
        )
    return grammar


def _read_file(key: str, name: str | os.PathLike[str]) -> str:
    path = Path(name).expanduser()
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SpecloopError(f"{key}: cannot read {path.absolute()}: {getattr(error, 'strerror', error)}") from error


_GUIDES = {"json_schema": _schema_text, "regex": _regex_text, "grammar": _grammar_text}


def noise_stream(seed: int, prompt_ids: Sequence[int], repeat: int) -> int:
    """The Philox key of a request's noise. It does not depend on order, batch size or the other prompts.

    Stored results rely on this hash: never change it.
    """
    stream = hashlib.blake2b(_request_digest(seed, prompt_ids) + struct.pack("<q", repeat), digest_size=8).digest()
    return int.from_bytes(stream, "little", signed=True)


def _request_digest(seed: int, prompt_ids: Sequence[int]) -> bytes:
    return hashlib.blake2b(b"%d:" % seed + struct.pack(f"<{len(prompt_ids)}q", *prompt_ids)).digest()


class Streams:
    """Numbers the repeats of each seed and prompt in one call, from `first`, so that their samples differ."""

    def __init__(self, first: int = 0) -> None:
        self._first, self._repeats = first, Counter[bytes]()

    def next(self, seed: int | None, prompt_ids: Sequence[int]) -> int:
        assert seed is not None, "see Sampling.seeded"
        request = _request_digest(seed, prompt_ids)
        self._repeats[request] += 1
        return noise_stream(seed, prompt_ids, self._first + self._repeats[request] - 1)
