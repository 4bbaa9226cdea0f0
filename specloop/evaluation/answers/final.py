"""The final answer of a worked solution: a number, or an expression in LaTeX."""

import re
from itertools import islice

from specloop.evaluation.answers import algebra
from specloop.evaluation.answers.numbers import NUMBER, VARIABLES, as_number, without_decoration
from specloop.evaluation.answers.text import (
    LONGEST_ANSWER,
    before_next_question,
    last_box,
    last_tagged,
    without_reasoning,
)

_MOST_MARKS = 200
_MARK = re.compile(r"(?<!#)####(?!#)[ *]{0,8}")
_PICTURE = r"[\u2600-\u27bf\u2b00-\u2bff\ufe0f\U0001f000-\U0001faff]"
_TITLE = re.compile(
    rf"(?:{_PICTURE}{{1,4}}[ *]{{0,4}})?[(\[#]?(\d{{1,2}})(?:\.\d{{1,2}})*"
    r"(?:(?P<stop>[.):\]])(?:[ *]*[^\s*\d\\<.,^/()\[\]+-]|\**  *[^\s<+/^])"
    rf"|[ *|\u2013\u2014-]+[\"\u201c]?[A-Z]| \*\*[a-z]|\ufe0f| {_PICTURE}+ \w|(?:st|nd|rd|th)[ *:,.]+(?!place)\w)"
)
_STATEMENT = re.compile(r"(?i:\banswer(?P<sure> is\b:?)|(?P<final>final )?\banswer\*{0,2}(?::|(?=\n)))|答案[是为]")
_UNLABELLED_QUESTION = re.compile(
    r"\n\n(?!Wait|But|Hmm|Now|Next|Step|Let)[A-Z][^\n?]{0,400}\. (?:How|What)\b.{0,200}\?"
)
_DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<![\\\d])\$(?!\s)((?:\\\$|[^$\n])+?)(?<![\\\s])\$(?!\d)", re.DOTALL
)
_COMMAND = re.compile(r"\\(?:text[a-z]*|math[a-z]*|mbox|begin|end|operatorname)\{[^{}]*\}|\\[A-Za-z]+")
_WORD = re.compile(
    r"(?<![\w^])(?!(?:sqrt|sin|cos|tan|log|exp|percent|hundred|thousand|[mb]illion|trillion)\b)"
    rf"(?!{VARIABLES}|negative \$?\d)"
    r"(?:[A-Za-zÀ-ÖØ-öø-ÿ\u0400-\u04ff]{3,}|(?i:is|so|it|in|of|to|as|at|on|or|we|he|if|by|my|am|pm))(?![\w^])"
    r"|\bI [a-z]|\b[AQ]: |[\u3000-\u9fff\uac00-\ud7af]"
)
_SENTENCE_END = re.compile(r"\n|[.!?]\**(?: |$)|[,;] (?=[A-Za-z]{2})| \(| (?:because|since|as|which)\b")
_NUMBERING = re.compile(
    r"^ *\d{1,2}(?:\.\d)?[.):](?=[ *]+[^\W\d])|\b[Ss]tep \d+"
    r"|####[ *]*[(\[]?\d{1,2}(?:\.\d)?(?:[.):\]](?=[ *]+[^\s*])|(?:st|nd|rd|th)(?= \w))",
    re.MULTILINE,
)
# In "18 (9 eggs at $2)" the brackets explain the answer. In "9 * 2 (which is 18)" they give it.
_REMARK = re.compile(
    r"(?<=\d)(?P<unit>[$%*]{0,3}(?: [a-z]{1,20}){0,3}\*{0,2}) "
    r"\((?!(?:which|that|so|or|i\.e|equals?|total\w*|mak\w+|giv\w+)\b|[=≈])(?P<remark>[^()\n]{1,200})\)[.\s]*$"
)
_OPERAND = re.compile(r"(?:^|(?<=[+=(])|(?<=[+=-] ))[a-z]{3,4}(?= ?\+| - |-\d)|(?:(?<=\+)|(?<=\+ ))[a-z]{3,4}$")
_CONJUNCTION = re.compile(r",? (?:or|and) ")
_NAME = re.compile(r"\\?[A-Za-z ]+(?:_\{?\w+\}?)?'?(?:\([^()]*\))?")
_SYMBOLIC = re.compile(r"\\(?:[dt]?frac|sqrt|pi|infty)|sqrt|[√π^]|\d:\d\d?\b")
_UNIT_IN_TEXT = re.compile(r"(?<=[\d}i)])(?:\\?[ ,;]){0,3}\\(?:text|mbox)\{[A-Za-z ./]+\}(?:\^\{?\d\}?)?$")
_RELATION = re.compile(r"=|\\approx|≈")
_SEVERAL = re.compile(r"[<>;≤≥≠]|\\[lgn]eq?\b|\b(?:or|and)\b|,(?!\d{3})")


def read_final(text: str, *, cut: bool = False) -> str | None:
    """The answer that the text states, else its last number. The last number of a text that was `cut` is no answer."""
    text = without_reasoning(text)
    own = before_next_question(text, _ends_answer)
    unlabelled = _UNLABELLED_QUESTION.search(own)
    if unlabelled and _stated(own[: unlabelled.start()]):
        own = own[: unlabelled.start()]
    if stated := _stated(own):
        return stated
    if cut and own == text:
        return None
    return _whole(own.strip()) or _last_number(own)


def same_value(reference: str, answer: str) -> bool | None:
    """Of two results of `read_final`. None if the answer could not be made out."""
    expected = as_number(_result(reference))
    given = as_number(_result(answer))
    if expected is not None and given is not None and _results_decide(reference, answer):
        return expected.equals(given)
    return reference == answer or algebra.equal(_as_latex(reference), _as_latex(answer))


def _results_decide(reference: str, answer: str) -> bool:
    """The reference x = 5 stands for 5, but x + y = 5 is an equation, whose left side counts too."""
    asked, given = _unknown(reference), _unknown(answer)
    return not asked or asked == given or (not given and not _is_equation(reference))


def _unknown(answer: str) -> str:
    """The left side of an equation, if it has variables. Sums of numbers and labels in words have none."""
    left, *others = _RELATION.split(answer)
    left = re.sub(r"\\(?:times|cdot|div|[dt]?frac|sqrt|left|right)|(?<=\d) x (?=\d)", " ", without_decoration(left))
    has_variables = re.search("[A-Za-z]", _WORD.sub("", _masked(left))) or re.search(r"\\[a-z]|[a-z] ?\+", left)
    return "".join(left.split()) if others and has_variables else ""


def _is_equation(answer: str) -> bool:
    left = _unknown(answer)
    return bool(left) and not _NAME.fullmatch(left)


def _ends_answer(before: str, question: str) -> bool:
    """A new problem brings numbers of its own, which a step such as "Question: how many are left?" does not."""
    return bool(_stated(before) or (re.search(r"\d", question) and re.search(r"\d", before)))


def _stated(text: str) -> str | None:
    if tagged := last_tagged(text):
        return read_final(tagged)
    return _marked(text) or _boxed(text) or _announced(text)


def _boxed(text: str) -> str | None:
    """A box may hold a sentence around one number."""
    box = _without_remark(last_box(text) or "")
    plain = without_decoration(box)
    numbers = [number[0] for number in NUMBER.finditer(plain)]
    is_sentence = _WORD.search(plain) and not re.search(r"[\\^√π<>=+]|sqrt|\b(?:not|than)\b", plain)
    return numbers[0] if is_sentence and len(numbers) == 1 and not _OPERAND.search(plain) else box or None


def _marked(text: str) -> str | None:
    """After GSM8K's ####, which is also a heading in Markdown. The first ends the solution."""
    section = 0
    for mark in islice(_MARK.finditer(text), _MOST_MARKS):
        line = text[mark.end() : mark.end() + LONGEST_ANSWER].partition("\n")[0]
        title = _TITLE.match(line)
        if title and int(title[1]) <= section + (9 if title["stop"] else 1):
            section = int(title[1])
        elif line.strip(" *") == f"{section + 1}." and (section or "#### 2." in text):
            section += 1
        elif answer := _leading(line):
            # A line with prose, such as "#### 16 eggs a day", is a heading if a box follows it.
            return (_boxed(text[mark.end() :]) if _WORD.search(_masked(line)) else None) or answer
    return None


def _announced(text: str) -> str | None:
    """After "the answer is". "Answer:" may also open the working, so it counts only before a value alone."""
    for statement in reversed([*_STATEMENT.finditer(text)][-_MOST_MARKS:]):
        rest = text[statement.end() : statement.end() + LONGEST_ANSWER].lstrip(" \n*:")
        answer = _leading(rest)
        line = rest.partition("\n")[0]
        opens_working = _RELATION.search(line) or len(line.split()) > 3
        if answer and (statement["sure"] or statement["final"] or not opens_working):
            return answer
    return None


def _leading(text: str) -> str | None:
    """The value that a text starts with, or the result of the sum that it starts with."""
    if box := _boxed(text.partition("\n")[0]):
        return box
    if (delimited := _DELIMITED.match(text)) and (contents := _whole(_contents(delimited))):
        return contents
    sentence = _SENTENCE_END.split(text, maxsplit=1)[0]
    if whole := _whole(sentence):
        return whole
    word = _WORD.search(_masked(sentence))
    start = sentence[: word.start()] if word else sentence
    if not re.search(r"\d", start):
        return None
    if "=" in sentence:
        start = sentence.rpartition("=")[2]
    elif re.search(r"\d or \$?\d", sentence):
        return sentence  # a hedge, which equals neither of its numbers
    return _last_number(start) if word is None or "=" in sentence else _whole(start.strip()) or _last_number(start)


def _whole(text: str) -> str | None:
    """The text, if it is a number or a formula with no prose around it."""
    if len(text) > LONGEST_ANSWER or "####" in text:
        return None
    if as_number(text) is not None:
        return text
    text = text.removesuffix(".")
    if delimited := _DELIMITED.fullmatch(text):
        text = _contents(delimited)
    if _is_list(text):
        return text
    if _WORD.search(_OPERAND.sub("x", _masked(text))) or "\n" in text.replace("\\\\\n", ""):
        return None
    has_symbols = re.search(r"[A-Za-z\\^√π(\[,:]|\d!|\d_\d", text)
    return text if has_symbols and re.search(r"[\d\\+\-^=/π]", text) else None


def _is_list(text: str) -> bool:
    """Such as "3 or 5", "1, 2 and 3" or "3 days or 5 days"."""
    items = _CONJUNCTION.split(text)
    if len(items) == 1 or "\n" in text or not all(re.search(r"\d|π|\\pi", item) for item in items):
        return False
    words = {tuple(_WORD.findall(_masked(item))) for item in items}
    return words == {()} or (len(words) == 1 and all(map(as_number, items)))


def _without_remark(text: str) -> str:
    found = _REMARK.search(text, max(len(text) - LONGEST_ANSWER, 0))
    is_prose = found and (_WORD.search(_masked(found["remark"])) or "$" in found["remark"])
    return text[: found.end("unit")] if found and is_prose else text


def _last_number(text: str) -> str | None:
    """With the formula that it is part of. The numbers of steps, headings and a closing remark do not count."""
    text = _without_remark(text)
    digit = re.search(r"[\d¼-¾⅐-⅞π]|ip\\", text[::-1])
    if not digit:
        return None
    end = len(text) - digit.start()
    if re.fullmatch(r"[\d,.]+", text[max(end - LONGEST_ANSWER, 0) : end]) and end >= LONGEST_ANSWER:
        return None
    tail = _NUMBERING.sub(" ", text[max(end - LONGEST_ANSWER, 0) : end + 100])
    formulas = [each for each in _DELIMITED.finditer(tail) if re.search(r"\d|\\pi", each[0])]
    if formulas and not re.search(r"\d", tail[formulas[-1].end() :]):
        formula = _contents(formulas[-1])
        ends_in_a_number = re.search(r"=|\\", formula) and not _SYMBOLIC.search(_result(formula))
        if (_is_equation(formula) or not ends_in_a_number) and (whole := _whole(formula)):
            return whole
    tail = without_decoration(tail)
    token = next((token for token in reversed(tail.split()) if re.search(r"\d|π|\\pi", token)), "")
    token = token.rpartition("=")[2].rstrip(".,;")
    if _SYMBOLIC.search(token):
        return token
    numbers = [number[0] for number in NUMBER.finditer(tail)]
    return numbers[-1] if numbers else None


def _contents(delimited: re.Match[str]) -> str:
    return "".join(delimited.groups("")).strip()


def _masked(text: str) -> str:
    """With LaTeX's commands blanked, so that they are not taken for words."""
    return _COMMAND.sub(lambda command: "\\" * len(command[0]), text)


def _result(answer: str) -> str:
    """The last side of a chain of equations."""
    *working, result = _RELATION.split(answer)
    return answer if _SEVERAL.search("".join(working[1:])) or re.search(r"[<>]$", "".join(working)) else result


def _as_latex(answer: str) -> str:
    answer = re.sub(r"(?<=\d)\\[,; ](?=\d{3}(?!\d))", "", answer.replace("\u2212", "-"))
    answer = _UNIT_IN_TEXT.sub("", answer)
    if not re.search(r"[(\[]|, ", answer):  # where no comma can part the items of a list
        answer = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", answer)
    answer = _CONJUNCTION.sub(", ", answer) if _is_list(answer) and "\\text" not in answer else answer
    answer = re.sub(r"(?:√|(?<!\\)sqrt)(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}", answer)
    return answer.replace("π", r"\pi ").replace("×", r"\times ").replace("**", "^")
