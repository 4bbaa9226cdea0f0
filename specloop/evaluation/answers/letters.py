"""The letter that answers a multiple-choice question."""

import re

from specloop.evaluation.answers.text import before_next_question, last_box, without_reasoning

_MARKUP = re.compile(r"\\(?:text|math)[a-z]{0,4}|\\[()\[\]]|[*_`${}\"\u201c\u201d]")
_LINK = r"(?:because|since|as|is|and|but|which|given|due|based|for|here|with|in|so|not|rather|over|therefore)\b"
# "A" and "I" are words too. They are letters in brackets, before punctuation, or before a word that links.
_LETTER = (
    rf"(?:[(\[](?P<bracketed>[A-Ja-j])[)\]]|(?P<bare>[B-HJ]|[AI](?! (?!{_LINK})[a-z])|(?<=is )A|[a-j](?=[.)]?$))"
    r"(?![A-Za-z0-9'\u2019+#]|-[a-z]|\.[A-Za-z]))"
)
_NOUN = r"(?i:option|choice|answer|letter)"
_STATED = re.compile(
    r"(?:(?i:(?<!wrong )(?<!incorrect )\b(?:answer|option|choice)"
    r"(?:(?: to (?:the|this|your) question)? (?:is|[a-z]{4,6} be|seems to be)\b:?|[ \n]?[:=])"
    r"|(?<!not )(?<!n't )\b(?:choose|pick|select|go with)\b)|答案[是为]?[:\uff1a]?)"
    r"(?:\s{1,3}(?i:therefore|thus|clearly|probably|definitely|most likely|likely|option|choice|the letter|letter))"
    rf"{{0,2}}\s{{0,4}}(?<![A-Za-z]){_LETTER}(?P<hedge>(?: or |/| and )\(?[A-J]\b(?! [a-z]))?",
    re.MULTILINE,
)
_CALLED_RIGHT = re.compile(
    r"(?<![\w-])(?P<hedge>[A-J] or )?(?P<bare>[A-J])\)? "
    r"is (?:(?:the )?(?:correct|right|best)|the answer)\b(?!\?| only| if)"
)
_CALLED_WRONG = re.compile(r"\b[A-J]\)? (?:is (?:wrong|incorrect|false|not)|isn't)|\bnot (?:option )?\(?[A-J]\b")
_LINE_START = re.compile(r"^[ #>-]{0,8}[(\[]?([A-J])(?:[)\]:,]|\.(?![A-Za-z])| [-\u2013\u2014] | {0,4}$)", re.MULTILINE)
_MENTIONED = re.compile(rf"\(([A-J])\)|{_NOUN} ([A-J])\b|\b(?:is|it's|It's) ([A-J])(?:\.|$)", re.MULTILINE)
_ALONE = re.compile(r"[(\[]?([A-Ja-j])[)\]]?[.!]?")


def read_letter(text: str) -> str | None:
    """The boxed letter, else the last that is called the answer, else one that stands out from all others."""
    text = before_next_question(without_reasoning(text), lambda before, _: _letter(before) is not None)
    return _letter(text)


def _letter(text: str) -> str | None:
    box = last_box(text)
    if box and (letter := _unstated(_MARKUP.sub("", box).strip())):
        return letter
    text = _MARKUP.sub("", text).replace("\r", "").strip()
    statements = [*_STATED.finditer(text)] or [*_CALLED_RIGHT.finditer(text)]
    if not statements:
        return _unstated(text)
    last = statements[-1].groupdict()
    return None if last["hedge"] else (last["bare"] or last["bracketed"]).upper()


def _unstated(text: str) -> str | None:
    """A text that lists several options has chosen none."""
    if alone := _ALONE.fullmatch(text):
        return alone[1].upper()
    text = _CALLED_WRONG.sub(" ", text)
    opening, leading = _LINE_START.match(text), _LINE_START.findall(text)
    if opening and leading[:2] != ["A", "B"] and not re.match(r".{1,3}(?:,| or) \(?[A-J]\b", text):
        return opening[1]
    letters = {*leading, *("".join(groups) for groups in _MENTIONED.findall(text))}
    hedged = re.search(r"\b[A-J]\)?(?:,| or) \(?[A-H]\b", text)
    return letters.pop() if len(letters) == 1 and not hedged else None
