"""CSV and TSV (a header, perhaps under a title, then rows), and plain text (one prompt a line)."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from specloop.data import limits
from specloop.data.fields import Rows, field_name, line_at
from specloop.errors import SpecloopError

FENCE = re.compile(r"[ \t]*`{3,}[\w-]*[ \t]*$", re.MULTILINE)

_WORDS_BETWEEN_SEPARATORS = re.compile(r'[\w"]*+([,;|][\w"]*+)++')
_NO_SEPARATOR = "\0"  # Decoded text never holds one.

log = logging.getLogger(__name__)


def text_rows(name: str, text: str, prompt_fields: set[str]) -> Rows:
    if any(_is_header(line.strip(), prompt_fields) for line in islice(_lines(name, text), limits.MAX_TITLE_LINES + 1)):
        yield from table_rows(name, text, prompt_fields, "\t")  # Spreadsheets save tables as .txt.
        return
    if text.count("\n") >= limits.MAX_ROWS:
        limits.check_size(name, rows=sum(1 for _ in islice(re.finditer(r"\S.*", text), limits.MAX_ROWS + 1)))
    filled = ((number, line) for number, line in enumerate(_lines(name, text), 1) if not line.isspace())
    for index, (number, line) in enumerate(filled):
        if FENCE.match(line):
            raise SpecloopError(
                f"{name}:{number}: a Markdown fence, but each line of a text file is one prompt; "
                "remove it, or use JSONL or CSV for prompts of several lines"
            )
        if index == 0 and field_name(line) in prompt_fields:
            log.warning("%s:%d: taking this line as a header, not as a prompt", name, number)
        else:
            yield f"{name}:{number}", line.removesuffix("\n")


def table_rows(name: str, text: str, prompt_fields: set[str], usual_separator: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_BYTES))  # The default is shorter than a long prompt.
    top = list(islice(_lines(name, text), limits.MAX_TITLE_LINES + 1))
    start, separator = _find_header(name, top, prompt_fields, usual_separator)
    _check_header(name, top, start, separator, prompt_fields)
    if separator == _NO_SEPARATOR:
        _check_one_column(name, top, start, usual_separator)
    if any(line.strip() for line in top[:start]):
        log.warning("%s:%d: taking this line as the header, and what is above it as a title", name, start + 1)
    fenced = any(map(FENCE.match, top[:start]))
    # A space after a separator is part of the prompt, unless the header is typed that way too.
    padded = f"{separator} " in top[start]
    reader = csv.reader(
        islice(_lines(name, text), start, None), delimiter=separator, skipinitialspace=padded, strict=True
    )
    source = f"{name}:{start + 1}"
    try:
        header = next(reader)
        if repeated := [column for column, count in Counter(header).items() if count > 1 and column.strip()]:
            raise SpecloopError(f"{source}: the column {repeated[0]!r} appears twice")
        # Unnamed columns at the end must be empty, or they would hide a prompt cut at an unquoted separator.
        width = max((index for index, column in enumerate(header, 1) if column.strip()), default=0)
        while True:
            source = f"{name}:{start + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if not "".join(cells).strip():
                continue
            if fenced and len(cells) == 1 and FENCE.fullmatch(cells[0]):
                raise SpecloopError(f"{source}: a Markdown fence with text outside it; keep only the table")
            if len(cells) == len(header) and all(map(_is_named, cells, header)):
                log.warning("%s: skipping a repeat of the header", source)
            elif len(cells) < width or "".join(cells[width:]).strip():
                advice = f"fill in missing cells, and quote any that hold {separator!r} or a line break"
                yield source, SpecloopError(f"{len(cells)} cells where the header has {width}; {advice}")
            else:
                yield source, {column: cell for column, cell in zip(header, cells, strict=False) if column.strip()}
    except csv.Error as error:
        raise SpecloopError(
            f'{source}: bad quoting; put " round a whole cell that starts with one, and write it as "" inside'
            f" ({str(error).replace(_NO_SEPARATOR, 'end of line')})"
        ) from None


def _find_header(name: str, top: list[str], prompt_fields: set[str], usual_separator: str) -> tuple[int, str]:
    """The header's index and separator. `csv.Sniffer` is no use here: prose and code mislead it."""
    widest: tuple[int, list[str]] = (0, [])
    for index, line in enumerate(top):
        splits = {mark: _cells(line, mark) for mark in usual_separator + ",\t;|"}
        if marks := [mark for mark, cells in splits.items() if prompt_fields & set(map(field_name, cells))]:
            mark = max(marks, key=lambda mark: len(splits[mark]))
            # With one column there is nothing to separate, so a comma is part of the prompt.
            return index, mark if len(splits[mark]) > 1 else _NO_SEPARATOR
        if len(widest[1]) < 2 and len(cells := max(splits.values(), key=len)) > len(widest[1]):
            widest = (index, cells)
    raise SpecloopError(
        f"{name}:{widest[0] + 1}: no header names a prompt column ({', '.join(sorted(prompt_fields))}); "
        f"the columns are {[cell[:40] for cell in widest[1][:30]]}. Set data.column to one, or add a header"
    )


def _check_header(name: str, top: list[str], start: int, separator: str, prompt_fields: set[str]) -> None:
    """Refuse an ambiguous header. A title may be the word "Prompt", and a row may have the category "question"."""
    if separator == _NO_SEPARATOR:
        below = next((index for index in range(start + 1, len(top)) if top[index].strip()), start)
        splits = (_cells(top[below], mark) for mark in ",\t;|")
        rival = below if any(len(row) > 1 and prompt_fields & set(map(field_name, row)) for row in splits) else None
    else:
        header, above = _cells(top[start], separator), top[start - 1] if start else ""
        filled = [cell for cell in _cells(above, separator) if cell.strip()]
        is_prose = f"{separator} " in above and f"{separator} " not in top[start]
        is_certain = {"id", "category"} & set(map(field_name, header))
        rival = start - 1 if len(filled) == len(header) and not is_prose and not is_certain else None
    if rival is not None:
        raise SpecloopError(
            f"{name}:{start + 1}: this line could be the header, or line {rival + 1} could be a header or a row; "
            "start the file with its header, and set data.column if the prompt's column has an unusual name"
        )


def _check_one_column(name: str, top: list[str], start: int, separator: str) -> None:
    """Refuse a one-column table whose rows all look like `a,b`: its header probably lacks a column's name."""
    rows = [line for line in top[start + 1 :] if line.strip()]
    widths = {1 if f"{separator} " in line else len(_cells(line, separator)) for line in rows}
    if len(rows) > 1 and len(widths) == 1 and widths != {1}:
        raise SpecloopError(
            f"{name}:{start + 1}: the header has one column, but the rows seem to have {min(widths)}; "
            f"name every column, or quote prompts that hold {separator!r}"
        )


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _is_named(cell: str, column: str) -> bool:
    return cell.strip().casefold() == column.strip().casefold()


def _is_header(line: str, prompt_fields: set[str]) -> bool:
    """Whether a line is a table's header. Prose has commas too, but with spaces after them."""
    if "\t" not in line and not _WORDS_BETWEEN_SEPARATORS.fullmatch(line):
        return False
    cells = line.split("\t") if "\t" in line else re.split("[,;|]", line)
    return any(field_name(cell.strip('"')) in prompt_fields for cell in cells)


def _lines(name: str, text: str) -> Iterator[str]:
    """Yield lines with their ends. `splitlines` would also break at U+2028 and form feeds."""
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        if end - start - (text[end - 1] == "\n") > limits.MAX_LINE_CHARACTERS:
            limit = f"{limits.MAX_LINE_CHARACTERS:,} characters"
            raise SpecloopError(f"{name}:{line_at(text, start)}: the line is over the limit of {limit}")
        yield text[start:end]
        start = end
