"""Plain numbers, which most answers are, and which compare exactly without a computer algebra system."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_SCALES: dict[str, Fraction | int] = {
    "%": Fraction(1, 100),
    "percent": Fraction(1, 100),
    "dozen": 12,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_ROUNDING = Fraction(5, 10**6)  # six significant digits
NUMBER = re.compile(
    r"(?P<sign>(?<![A-Za-z\d)%])-)?(?<![A-Za-z\d])"
    r"(?:(?:(?P<whole>\d+) )?(?P<top>\d+)/(?P<bottom>0*[1-9]\d*)(?![.,]?\d)"
    r"|(?P<decimal>(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?))"
    r"(?P<hundred>[ -]hundred\b)?"
    rf"(?: ?(?P<scale>{'|'.join(_SCALES)})(?![a-z]))?"
)
_JOINED_UNIT = "[km]?g|[ckm]m|m[lL]|mph|ft|lbs?|oz|st|nd|rd|th"  # other letters next to a number are variables
_SHORT_UNIT = "[cdkmn]m|[km]g|m[ilos]|[fpq]t|[ghy]r|[kmgt]b|in|yd|lb|oz|[ap]m|sq|c[cu]|wk|kw|hz|rs|ea"
_SHORT_WORD = "o[fnr]|[tsdgn]o|i[stf]|a[stn]|[whb]e|[bm]y|u[ps]"
# Letters that are a product of variables, though they may stand where a unit or a word does.
VARIABLES = rf"(?:(?!{_SHORT_UNIT}|{_SHORT_WORD})[a-z]{{2}}|abcd?|bcd|ijk|pqr|rst|uvw|w?xyz)\b"
_UNIT = re.compile(
    rf"(?![ /]+{VARIABLES})(?:{_JOINED_UNIT})?(?:(?:/| +)(?!pi\b|sqrt|or\b)(?:[^\W\d_]{{2,}}|[gmLsh])\.?)*[ .]*"
)
_CLEANING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[\u2212\u2013](?=[\d$\\.])|\u2212", "-"),
        (r"\\?[$€£¥₹]|\\!|\*\*(?!\d)|(?<![\d)])\*\*|\^\{?\\circ\}?|°[CF]?", ""),
        (r"\{,\}", ","),
        (r"\\%", "%"),
        (r"(?<=\d)(?:\\[,; ]|[~\u2009\u202f\xa0])(?=\d{3}(?!\d))", ","),
        (r"\\(?:text|math)(?:bf|rm|it)?\{([^{}]*)\}", r" \1"),
        (r"\\[,; ]|[~\u2009\u202f\xa0]", " "),
        (r"(?<=[ \d])(?:([ckm]?m|ft|in|yd|units?)(?:\^\{?[23]\}?|[²³]))", r" \1"),
        (r"(?i)(?:\bnegative|^minus|(?<=\bis )minus|(?<== )minus) {1,4}(?=\.?\d)", "-"),
        (r"(?<=\d):00\b", ""),
        (r"[¼-¾⅐-⅞]", lambda part: " " + unicodedata.normalize("NFKC", part[0]).replace("\u2044", "/")),
        (r"(?<=\d)  +(?=\d)|(?<=\d)  +(?=[a-z])", " "),
    )
]


class Number(NamedTuple):
    """`scale` is that of "%" or "million", and otherwise 1."""

    written: Fraction
    scale: Fraction | int = 1

    def equals(self, other: "Number") -> bool:
        """25% is 0.25, and is also 25 where the other side leaves the unit out."""
        if 1 in (self.scale, other.scale) and _close(self.written, other.written):
            return True
        return _close(self.written * self.scale, other.written * other.scale)


def _close(a: Fraction, b: Fraction) -> bool:
    """A fraction whose decimals never end, such as 1/3, may be rounded."""
    if _has_finite_decimals(a) == _has_finite_decimals(b) or 1 in (a.denominator, b.denominator):
        return a == b
    return abs(a - b) <= _ROUNDING * abs(a)


def _has_finite_decimals(value: Fraction) -> bool:
    return pow(10, value.denominator.bit_length(), value.denominator) == 0


def without_decoration(text: str) -> str:
    """Less currency signs, emphasis and LaTeX's spacing, and with one way to write a minus sign and thousands."""
    for pattern, replacement in _CLEANING:
        text = pattern.sub(replacement, text)
    return text.strip()


def as_number(answer: str) -> Number | None:
    """If the answer is one number, with or without a unit."""
    text = without_decoration(answer)
    if re.fullmatch(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?", text):
        text = text.replace(" ", "")
    found = NUMBER.match(text)
    if not found or not _UNIT.fullmatch(text, found.end()):
        return None
    if found["decimal"]:
        value = Fraction(found["decimal"].replace(",", ""))
    else:
        value = int(found["whole"] or 0) + Fraction(int(found["top"]), int(found["bottom"]))
    if found["hundred"]:
        value *= 100
    return Number(-value if found["sign"] else value, _SCALES.get(found["scale"], 1))
