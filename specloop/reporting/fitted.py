"""Plain text and tables that fit 80 columns. A long name is wrapped, and never cut."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from specloop.progress import WIDTH

_GAP = "  "
_ROOM_FOR_NAMES = 24
_WIDEST_CELL = 28  # a longer cell wraps at its spaces


def wrapped(text: str, width: int = WIDTH, *, indent: str = _GAP) -> list[str]:
    """The lines of one paragraph. Those after the first begin with `indent`."""
    console = Console(width=width)
    first, *_ = Text(text).wrap(console, width)
    rest = text[len(first.plain) :].lstrip()
    others = list(Text(rest).wrap(console, width - len(indent))) if rest else []
    return [first.plain.rstrip(), *(indent + line.plain.rstrip() for line in others)]


def paragraphs(*texts: str) -> str:
    """Each text wrapped, from a new line."""
    return "\n".join(line for text in texts for line in wrapped(text))


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading, and the first column holds names.

    A name that is too long for its column gets a line of its own. Columns that do not fit go on in a table below.
    """
    names, *columns = zip(*rows, strict=True)
    longest = max(map(cell_len, names))
    room = WIDTH - min(longest, _ROOM_FOR_NAMES)
    blocks: list[list[Sequence[str]]] = [[]]
    for column in columns:
        if _total_width([*blocks[-1], column]) > room:
            blocks.append([])
        blocks[-1].append(column)
    return "\n\n".join("\n".join(_lines(names, block)) for block in blocks)


def _width(column: Sequence[str]) -> int:
    longest_word = max((cell_len(word) for cell in column for word in cell.split()), default=1)
    longest_cell = max(map(cell_len, column))
    return max(min(longest_word, WIDTH - _ROOM_FOR_NAMES - len(_GAP)), min(longest_cell, _WIDEST_CELL))


def _total_width(columns: Sequence[Sequence[str]]) -> int:
    return sum(len(_GAP) + _width(column) for column in columns)


def _lines(names: Sequence[str], columns: Sequence[Sequence[str]]) -> Iterator[str]:
    room = WIDTH - _total_width(columns)
    name_width = max((cell_len(name) for name in names if cell_len(name) <= room), default=1)
    widths = [name_width, *map(_width, columns)]
    for place, (name, *cells) in enumerate(zip(names, *columns, strict=True)):
        if cell_len(name) > name_width:
            yield from wrapped(name)
            name = ""
        pieces = [wrapped(cell, width, indent="") for cell, width in zip([name, *cells], widths, strict=True)]
        for line in zip_longest(*pieces, fillvalue=""):
            yield _GAP.join(map(set_cell_size, line, widths)).rstrip()
        if place == 0:
            yield _GAP.join("-" * width for width in widths)
