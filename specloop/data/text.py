"""From a file's bytes to text, and from text to lines."""

import json
import re
from collections.abc import Iterator

from specloop.data import limits
from specloop.errors import SpecloopError

FENCE = re.compile(r"[ \t]*`{3,}[\w-]*[ \t]*$", re.MULTILINE)

_OTHER_FILES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive; save or unpack it as CSV or JSONL",
    (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed, but not with gzip; unpack it",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data; run `git lfs pull`",
}


def decode(name: str, data: bytes | bytearray) -> str:
    """The text, with "\\n" for line ends and no Markdown fence round it. Every line keeps its number."""
    for signatures, kind in _OTHER_FILES.items():
        if data.startswith(signatures):
            raise SpecloopError(f"{name}: this is {kind}")
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a byte-order mark.
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise SpecloopError(f"{name}:{line}: not valid {error.encoding} text; save the file as UTF-8") from None
    if (position := text.find("\0")) >= 0:
        raise SpecloopError(f"{name}:{line_at(text, position)}: a NUL byte: the file is damaged, or is not text")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` keep their byte-order marks.
    return _unfenced(text.removeprefix("\ufeff").replace("\n\ufeff", "\n"))


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def lines(name: str, text: str) -> Iterator[str]:
    """One at a time, with their ends. Not `splitlines`, which also breaks at U+2028 and form feeds."""
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        if end - start - (text[end - 1] == "\n") > limits.MAX_LINE_CHARACTERS:
            limit = f"{limits.MAX_LINE_CHARACTERS:,} characters"
            raise SpecloopError(f"{name}:{line_at(text, start)}: the line is over the limit of {limit}")
        yield text[start:end]
        start = end


def _unfenced(text: str) -> str:
    if not (opening := re.match(rf"\s*+{FENCE.pattern}", text, re.MULTILINE)):
        return text
    body, _, last = text[opening.end() :].rstrip().rpartition("\n")
    return "\n" * opening[0].count("\n") + body if FENCE.match(last) else text
