"""Reads JSON and JSON Lines alike, as a sequence of values, since each is often saved under the other's suffix."""

import json
import logging
import re
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

from specloop.data import limits
from specloop.data.fields import Rows, field_name, line_at
from specloop.errors import SpecloopError

_WRAPPERS = ("data", "rows", "records", "items", "examples", "prompts", "questions")
_LINE = re.compile(r"\S.*")
_WHOLE_ROW = re.compile(r'^([ \t]*+[\[{].*[\]}]|".*")[ \t]*$', re.MULTILINE)
_SPACE = re.compile(r"[\s\ufeff]*")

log = logging.getLogger(__name__)


def json_rows(name: str, text: str, prompt_fields: set[str]) -> Rows:
    limits.check_size(name, rows=text.count("\n{"))
    line, counted = 1, 0
    for position, row in _Reader(name, text, prompt_fields).rows():
        line, counted = line + text.count("\n", counted, position), position
        yield f"{name}:{line}", row


class _Reader:
    """Parses a row at a time, so that each has its position and a long list is never in memory whole."""

    def __init__(self, name: str, text: str, prompt_fields: set[str]) -> None:
        self._name, self._text, self._prompt_fields = name, text, prompt_fields
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)

    def rows(self) -> Iterator[tuple[int, Any]]:
        start = first = self._skip(0)
        while start < len(self._text):
            try:
                opens_list = self._opens_list_of_rows(start)
                value, end = (None, start) if opens_list else self._value(start)
            except SpecloopError:
                if not self._is_json_lines():
                    raise
                yield from self._line_by_line(start)
                return
            if opens_list:
                end = yield from self._items(start)
            elif start == first and end == len(self._text) and (inner := self._rows_inside(start, value)) is not None:
                yield from self._items(inner)
            else:
                yield start, value
            start = end

    def _is_json_lines(self) -> bool:
        """Whether each line is one row. Only then can a broken row be skipped."""
        whole, lines = (sum(1 for _ in pattern.finditer(self._text)) for pattern in (_WHOLE_ROW, _LINE))
        return 2 * whole >= lines

    def _line_by_line(self, start: int) -> Iterator[tuple[int, Any]]:
        for line in _LINE.finditer(self._text, start):
            try:
                row, end = self._parse(line[0], 0)
                if line[0][end:].strip():
                    raise SpecloopError("invalid JSON: more text follows the row")
            except SpecloopError as error:
                row = error
            yield line.start(), row

    def _opens_list_of_rows(self, start: int) -> bool:
        """Whether a list holds rows. A list of messages is one row, and a list of strings may be one row's turns."""
        if self._text[start] != "[" or not self._text.startswith(("{", "["), inner := self._skip(start + 1)):
            return False
        item, _ = self._value(inner)
        keys = set(map(field_name, item)) if isinstance(item, dict) else set()
        return bool(keys & self._prompt_fields) or not ("role" in keys or keys >= {"from", "value"})

    def _rows_inside(self, start: int, value: Any) -> int | None:
        """Where the list of rows starts in a file's only value; None if that value is itself a row."""
        if isinstance(value, list):
            return None if value and isinstance(value[0], dict) else start
        if not isinstance(value, dict):
            return None
        lists = {key: items for key, items in value.items() if isinstance(items, list)}
        if named := [key for key in value if field_name(key) in self._prompt_fields]:
            prompts = lists.get(named[0], []) if field_name(named[0]) != "turns" else []
            if len(lists) == len(value) and len(prompts) > 1 and isinstance(prompts[0], str):
                cause = f"{named[0]!r} could hold several prompts, or the turns of one"
                raise self._error(start, f'{cause}; name it "prompts" or "turns", or write one object a row')
            return None
        wrappers = [key for key in lists if field_name(key) in _WRAPPERS]
        if len(wrappers) != 1:
            return None
        if "columns" in lists and all(isinstance(row, list) for row in lists[wrappers[0]]):
            raise self._error(start, 'rows are apart from their column names; in pandas, save with orient="records"')
        if others := [key for key in lists if key != wrappers[0] and lists[key]]:
            log.warning("%s: taking the rows from %r, and none from %s", self._name, wrappers[0], others)
        position = self._skip(start + 1)
        for _ in range(2 * list(value).index(wrappers[0]) + 1):  # Keys and values, each followed by ":" or ",".
            position = self._skip(self._value(position)[1] + 1)
        return position

    def _items(self, start: int) -> Generator[tuple[int, Any], None, int]:
        """Yield the items of the list at `start`, and return where the next value starts."""
        position = self._skip(start + 1)
        while not self._text.startswith("]", position):
            item, end = self._value(position)
            if not self._text.startswith((",", "]"), end):
                raise self._error(position, "invalid JSON: neither ',' nor ']' follows this row")
            yield position, item
            position = self._skip(end + 1) if self._text[end] == "," else end
        return self._skip(position + 1)

    def _value(self, start: int) -> tuple[Any, int]:
        """The value at `start`, and where the next thing starts."""
        try:
            value, end = self._parse(self._text, start)
        except SpecloopError as error:
            raise self._error(start, str(error)) from None
        return value, self._skip(end)

    def _parse(self, text: str, start: int) -> tuple[Any, int]:
        try:
            value, end = self._decoder.raw_decode(text, start)
            brackets = text.count("[", start, end) + text.count("{", start, end)
            if brackets <= limits.MAX_NESTING or _depth(value) <= limits.MAX_NESTING:
                return value, end
        except RecursionError:
            pass
        except json.JSONDecodeError as error:
            place = str(error) if text is self._text else f"{error.msg}: column {error.colno}"
            raise SpecloopError(f"invalid JSON: {place}") from None
        except ValueError as error:
            raise SpecloopError(f"invalid JSON: {error}") from None
        raise SpecloopError(f"nested over the limit of {limits.MAX_NESTING} levels")

    def _skip(self, position: int) -> int:
        return match.end() if (match := _SPACE.match(self._text, position)) else position

    def _error(self, position: int, cause: str) -> SpecloopError:
        return SpecloopError(f"{self._name}:{line_at(self._text, position)}: {cause}")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return row
