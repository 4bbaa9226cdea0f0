"""Plain text: one prompt a line."""

import logging
import re
from itertools import islice

from specloop.data import limits
from specloop.data.fields import Rows, field_name
from specloop.data.table_rows import table_rows
from specloop.data.text import FENCE, lines
from specloop.errors import SpecloopError

_WORDS_BETWEEN_SEPARATORS = re.compile(r'[\w"]*+([,;|][\w"]*+)++')

log = logging.getLogger(__name__)


def text_rows(name: str, text: str, prompt_fields: set[str]) -> Rows:
    if any(_is_header(line.strip(), prompt_fields) for line in islice(lines(name, text), limits.MAX_TITLE_LINES + 1)):
        yield from table_rows(name, text, prompt_fields, "\t")  # Spreadsheets save tables as .txt.
        return
    if text.count("\n") >= limits.MAX_ROWS:
        limits.check_size(name, rows=sum(1 for _ in islice(re.finditer(r"\S.*", text), limits.MAX_ROWS + 1)))
    filled = ((number, line) for number, line in enumerate(lines(name, text), 1) if not line.isspace())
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


def _is_header(line: str, prompt_fields: set[str]) -> bool:
    """Prose has commas too, but with spaces after them."""
    if "\t" not in line and not _WORDS_BETWEEN_SEPARATORS.fullmatch(line):
        return False
    cells = line.split("\t") if "\t" in line else re.split("[,;|]", line)
    return any(field_name(cell.strip('"')) in prompt_fields for cell in cells)
