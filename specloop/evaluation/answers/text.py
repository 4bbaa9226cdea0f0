"""The part of a text that answers the prompt, and what every kind of answer is marked with."""

import re
import unicodedata
from collections.abc import Callable

LONGEST_ANSWER = 1000  # characters

_NEXT_QUESTION = re.compile(
    r"(?:^[ #*\[]{0,8}(?:(?:New|Next|Another) )?(?:Question|Problem|Exercise|Q|Human|User)(?: ?\d{1,3})?\*{0,2}[:\]]"
    r"|^#{1,4} (?:Question|Problem|Exercise)\b|\b(?:Question|Q):)(?=\s{0,4}(?P<question>.{0,400}))",
    re.MULTILINE,
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?\{| (?=\w))")
_REASONING = "think|thinking|thought|reasoning|seed:think"
_REASONING_START = re.compile(rf"<(?:{_REASONING})>|\[THINK\]|◁think▷|<\|begin_of_thought\|>", re.IGNORECASE)
_REASONING_END = re.compile(rf"</(?:{_REASONING})>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>", re.IGNORECASE)
_TAGGED = re.compile(rf"<answer>((?:(?!</?answer>).){{1,{LONGEST_ANSWER}}})</answer>", re.IGNORECASE | re.DOTALL)
_BRACE = re.compile(r"\\.|[{}]")
_MOST_BOXES = 20
_MOST_QUESTIONS = 3
_WRAPPERS = [(mark, mark) for mark in ("**", "__", "*", "`", '"', "'")]
_WRAPPERS += [("\u201c", "\u201d"), ("«", "»"), ("「", "」")]
_MOST_WRAPPERS = 5
_FULL_STOPS = " .,;:?\u3002\uff1f"


def without_reasoning(text: str) -> str:
    """What follows the reasoning. Reasoning that never ends leaves nothing."""
    return _REASONING_START.split(_REASONING_END.split(text)[-1], maxsplit=1)[0]


def last_tagged(text: str) -> str | None:
    """The contents of the last <answer></answer> that is not empty."""
    return next(filter(None, map(str.strip, reversed(_TAGGED.findall(text)))), None)


def before_next_question(text: str, ends_answer: Callable[[str, str], bool]) -> str:
    """A model that has answered may go on to a question of its own.

    `ends_answer(before, question)` tells such a question from the prompt's, which a model may restate.
    """
    for _, label in zip(range(_MOST_QUESTIONS), _NEXT_QUESTION.finditer(text), strict=False):
        before = text[: label.start()]
        if ends_answer(before, label["question"]):
            return before
    return text


def last_box(text: str) -> str | None:
    """The contents of the last \\boxed{} that is closed and not empty."""
    starts = [box.end() for box in _BOX.finditer(text)]
    for start in reversed(starts[-_MOST_BOXES:]):
        rest = text[start : start + LONGEST_ANSWER]
        contents = _to_closing_brace(rest) if text[start - 1] == "{" else re.split(r"[\s$]", rest)[0]
        if contents.strip():
            return contents.strip()
    return None


def _to_closing_brace(text: str) -> str:
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()]
    return ""


def read_words(text: str) -> str | None:
    """The whole answer, less letter case, spacing, enclosing quotes or emphasis, and a sentence's final mark."""
    text = before_next_question(without_reasoning(text), lambda before, _: bool(before.strip()))
    text = last_tagged(text) or text
    words = " ".join(unicodedata.normalize("NFC", text.casefold()).replace("\u2019", "'").split())
    words = words.replace("\u2018", "'")
    for _ in range(_MOST_WRAPPERS):
        words = _unwrapped(words).strip() or words
    return words or None


def _unwrapped(words: str) -> str:
    words = words.rstrip(_FULL_STOPS)
    if not words.rstrip("!")[-1:].isdigit():  # 5! is not 5
        words = words.rstrip("!\uff01")
    for opening, closing in _WRAPPERS:
        if words.startswith(opening) and words.endswith(closing):
            return words[len(opening) : -len(closing)]
    return words
