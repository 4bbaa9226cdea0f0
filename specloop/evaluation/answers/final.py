"""The final answer of a worked solution: a number, or an expression in LaTeX."""

import re
from itertools import islice

from specloop.evaluation.answers import algebra
from specloop.evaluation.answers.numbers import NUMBER, as_number, without_decoration
from specloop.evaluation.answers.text import LONGEST_ANSWER, before_next_question, last_box, without_reasoning

_MOST_MARKS = 200
_MARK = re.compile(r"(?<!#)####(?!#)[ *]{0,8}")
_TITLE = re.compile(r"(\d{1,2})(?:\.\d{1,2})*(?:(?P<stop>[.):])(?:[ *]*[^\W\d]| +\d)|[ *-]+[A-Z]| \*\*[a-z]|\ufe0f)")
_STATEMENT = re.compile(r"(?i:\banswer(?P<sure> is\b:?)|(?P<final>final )?\banswer\*{0,2}(?::|(?=\n)))|答案[是为]")
_UNLABELLED_QUESTION = re.compile(
    r"\n\n(?!Wait|But|Hmm|Now|Next|Step|Let)[A-Z][^\n?]{0,400}\. (?:How|What)\b.{0,200}\?"
)
_DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<![\\\d])\$(?!\s)((?:\\\$|[^$\n])+?)(?<![\\\s])\$(?!\d)", re.DOTALL
)
_COMMAND = re.compile(r"\\(?:text[a-z]*|math[a-z]*|mbox|begin|end|operatorname)\{[^{}]*\}|\\[A-Za-z]+")
_WORD = re.compile(
    r"(?<![\w^])(?!(?:sqrt|sin|cos|tan|log|exp|percent|thousand|million|billion)\b)"
    r"(?:[A-Za-zÀ-ÖØ-öø-ÿ\u0400-\u04ff]{3,}|(?i:is|so|it|in|of|to|as|at|on|or|we|he|if|by|my|am|pm))(?![\w^])"
    r"|\bI [a-z]|\b[AQ]: |[\u3000-\u9fff\uac00-\ud7af]"
)
_SENTENCE_END = re.compile(r"\n|[.!?]\**(?: |$)|[,;] (?=[A-Za-z]{2})| \(| (?:because|since|as|which)\b")
_NUMBERING = re.compile(r"(?:####[ *]*|^ *)\d{1,2}(?:\.\d)?[.):](?=[ *]+[^\W\d])|\b[Ss]tep \d+", re.MULTILINE)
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
    if expected is not None and (given := as_number(_result(answer))) is not None:
        return expected.equals(given)
    return reference == answer or algebra.equal(_as_latex(reference), _as_latex(answer))


def _ends_answer(before: str, question: str) -> bool:
    """A new problem brings numbers of its own, which a step such as "Question: how many are left?" does not."""
    return bool(_stated(before) or (re.search(r"\d", question) and re.search(r"\d", before)))


def _stated(text: str) -> str | None:
    return _marked(text) or _boxed(text) or _announced(text)


def _boxed(text: str) -> str | None:
    """A box may hold a sentence around one number."""
    box = last_box(text)
    plain = without_decoration(box or "")
    numbers = [number[0] for number in NUMBER.finditer(plain)]
    is_sentence = _WORD.search(plain) and not re.search(r"[\\^√π<>=+]|sqrt|\b(?:not|than)\b", plain)
    return numbers[0] if is_sentence and len(numbers) == 1 else box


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
            return answer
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
    if _WORD.search(_masked(text)) or "\n" in text.replace("\\\\\n", ""):
        return None
    has_symbols = re.search(r"[A-Za-z\\^√π(\[,:]|\d!|\d_\d", text)
    return text if has_symbols and re.search(r"[\d\\+\-^=/π]", text) else None


def _last_number(text: str) -> str | None:
    """With the formula that it is part of. The numbers of steps and headings do not count."""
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
        if not ends_in_a_number and (whole := _whole(formula)):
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
    answer = re.sub(r"(?:√|(?<!\\)sqrt)(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}", answer)
    return answer.replace("π", r"\pi ").replace("×", r"\times ").replace("**", "^")
