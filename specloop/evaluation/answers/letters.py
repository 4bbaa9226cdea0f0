"""The letter that answers a multiple-choice question."""

import re

from specloop.evaluation.answers.text import before_next_question, last_box, last_tagged, without_reasoning

_MARKUP = re.compile(r"\\(?:text|math)[a-z]{0,4}|\\[()\[\]]|[*_`${}\"\u201c\u201d]")
_LINK = r"(?:because|since|as|is|and|but|which|given|due|based|for|here|with|in|so|not|rather|over|therefore)\b"
# "A" and "I" are words too. They are letters in brackets, before punctuation, or before a word that links.
_LETTER = (
    rf"(?:[(\[](?P<bracketed>[A-Ja-j])[)\]]|(?P<bare>[B-HJ]|[AI](?! (?!{_LINK})[a-z])|(?<=is )A|[a-j](?=[.)]?$))"
    r"(?![A-Za-z0-9'\u2019+#]|-[a-z]|\.[A-Za-z]))"
)
_NOUN = r"(?i:option|choice|answer|letter)"
_AND = r"(?:,? (?:or|and|and/or|&) |, ?| ?/ ?)"
# More letters, unless they open a clause of their own, as in "A, B and C are wrong".
_MORE_LETTERS = rf"(?:{_AND}(?:option )?\(?[A-J]\b\)?){{1,9}}+(?!['\u2019]| (?!because|since|as\b)[a-z])"
_STATED = re.compile(
    r"(?:(?i:(?<!wrong )(?<!incorrect )\b(?:answer|option|choice)"
    r"(?:(?: to (?:the|this|your) question)? (?:is|[a-z]{4,6} be|seems to be)\b:?|[ \n]?[:=])"
    r"|(?<!not )(?<!n't )\b(?:choose|pick|select|go with)\b)|答案[是为]?[:\uff1a]?)"
    r"(?:\s{1,3}(?i:therefore|thus|clearly|probably|definitely|most likely|likely|option|choice|the letter|letter))"
    rf"{{0,2}}\s{{0,4}}(?<![A-Za-z]){_LETTER}(?P<hedge>{_MORE_LETTERS}| or \(?[B-H]\b)?",
    re.MULTILINE,
)
_CALLED_RIGHT = re.compile(
    r"(?<![\w-])(?P<hedge>[A-J] (?:or|and) )?(?P<bare>[A-J])\)? "
    r"is (?:(?:the )?(?:correct|right|best)|the answer)\b(?!\?| only| if)"
)
_CONTEXT = 120  # characters on each side of a statement
_SENTENCE_END = re.compile(r"[.!?;\n]")
_PICKS = re.compile(r"(?i)choose|pick|select|go with")
_OWN_PICK = re.compile(
    r"(?i)(?:\b(?:I|we|let's|should|must|best)\b[\w' \u2019]{0,30}|(?:^|[,:]|\b(?:so|thus|hence|therefore)) *)$"
)
_OTHER_OPTION = re.compile(
    r"(?i)\b(?:another|other|alternative|tempting|common|popular|second|next|worst|naive|mistaken|trap)"
    r"(?:[ -](?:best|possible|likely|plausible|good))? $"
)
_REJECTED = re.compile(
    r"(?i),? (?:by mistake|mistakenly|in error|"
    r"(?:but|which|though|although)(?: it| that| this)?(?: is|'s| would be) "
    r"(?:wrong|incorrect|false|not (?:right|correct)))"
)
_CONDITION = re.compile(r"(?i)\b(?:if|unless|otherwise|suppose|had|were|without)\b")
_SUBJUNCTIVE = re.compile(r"(?i)\b(?:would|could|might)\b|'d\b")
_CALLED_WRONG = re.compile(r"\b[A-J]\)? (?:is (?:wrong|incorrect|false|not)|isn't)|\bnot (?:option )?\(?[A-J]\b")
_LINE_START = re.compile(r"^[ #>-]{0,8}[(\[]?([A-J])(?:[)\]:,]|\.(?![A-Za-z])| [-\u2013\u2014] | {0,4}$)", re.MULTILINE)
_MENTIONED = re.compile(rf"\(([A-J])\)|{_NOUN} ([A-J])\b|\b(?:is|it's|It's) ([A-J])(?:\.|$)", re.MULTILINE)
_ALONE = re.compile(r"[(\[]?([A-Ja-j])[)\]]?[.!]?")


def read_letter(text: str) -> str | None:
    """The boxed letter, else the last that is called the answer, else one that stands out from all others."""
    text = before_next_question(without_reasoning(text), lambda before, _: _letter(before) is not None)
    return _letter(text)


def _letter(text: str) -> str | None:
    text = last_tagged(text) or text
    box = last_box(text)
    if box and (letter := _unstated(_MARKUP.sub("", box).strip())):
        return letter
    text = _MARKUP.sub("", text).replace("\r", "").strip()
    text = _STATED.sub(lambda statement: " " if _is_disowned(statement) else statement[0], text)
    factual = _STATED.sub(lambda statement: " " if _is_hypothetical(statement) else statement[0], text)
    return _concluded(factual) or (None if factual == text or _STATED.search(factual) else _concluded(text))


def _around(statement: re.Match[str]) -> tuple[str, str]:
    """The rest of its sentence, before it and after it."""
    before = statement.string[max(statement.start() - _CONTEXT, 0) : statement.start()]
    after = statement.string[statement.end() : statement.end() + _CONTEXT]
    return _SENTENCE_END.split(before)[-1], _SENTENCE_END.split(after, maxsplit=1)[0]


def _is_disowned(statement: re.Match[str]) -> bool:
    """Such as "many pick C" and "another option is C"."""
    before, after = _around(statement)
    by_others = _PICKS.match(statement[0]) and not _OWN_PICK.search(before)
    return bool(by_others or _OTHER_OPTION.search(before) or _REJECTED.match(after))


def _is_hypothetical(statement: re.Match[str]) -> bool:
    """Such as "if it were colder, the answer would be C", which counts only where nothing else is chosen."""
    before, after = _around(statement)
    return bool(_SUBJUNCTIVE.search(before + statement[0]) and _CONDITION.search(f"{before} {after}"))


def _concluded(text: str) -> str | None:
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
    if opening and leading[:2] != ["A", "B"] and not re.match(r".{1,3}(?:,| or| and) \(?[A-J]\b", text):
        return opening[1]
    letters = {*leading, *("".join(groups) for groups in _MENTIONED.findall(text))}
    hedged = re.search(r"\b[A-J]\)?(?:,| or) \(?[A-H]\b", text)
    return letters.pop() if len(letters) == 1 and not hedged else None
