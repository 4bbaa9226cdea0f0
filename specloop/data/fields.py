"""A row's fields: how their names compare, and their values as checked types."""

import json
import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from specloop.errors import SpecloopError

Rows = Iterator[tuple[str, Any]]
"""Each row, after the "file:line" that it starts on. One that cannot be parsed is a `SpecloopError`."""

_WORD_BREAK = re.compile(r"[\s-]+")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def without_null_fields(row: dict[str, Any]) -> dict[str, Any]:
    """Drop null fields. Arrow pads each nested object with the others' fields, and a template would print them."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pruned(item) for key, item in value.items() if item is not None}
        return (
            list(map(pruned, value))
            if isinstance(value, list) and value and isinstance(value[0], dict | list)
            else value
        )

    return {column: pruned(value) for column, value in row.items()}


def field_name(name: str) -> str:
    """The spelling under which field names are compared: "Question ID" is `question_id`."""
    return _WORD_BREAK.sub("_", name.strip().casefold())


def filled(fields: dict[str, Any], *names: str) -> list[str]:
    """The `names` whose fields hold a value. Tables write a missing field as null, NaN or an empty cell."""
    return [name for name in names if name in fields and not _is_blank(fields[name])]


def as_fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise SpecloopError(f"{what} must be an object, not {reprlib.repr(value)}")
    fields = {field_name(str(key)): item for key, item in value.items()}
    if len(fields) < len(value):
        raise SpecloopError(f"two of the fields {list(value)} differ only in letter case or spacing")
    return fields


def as_list(value: Any, what: str) -> list[Any]:
    if isinstance(items := parsed(value), list | tuple):
        return list(items)
    raise SpecloopError(f"{what} must be a JSON list, not {reprlib.repr(value)}")


def as_object(value: Any, what: str) -> dict[str, Any]:
    if isinstance(items := parsed(value), Mapping):
        return dict(items)
    raise SpecloopError(f"{what} must be a JSON object, not {reprlib.repr(value)}")


def parsed(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON. Other text is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_text(value: Any, what: str, *, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise SpecloopError(f"{what} must be text, not {reprlib.repr(value)}")
    if not (may_be_empty or value.strip()):
        raise SpecloopError(f"{what} is empty")
    try:
        value.encode()
    except UnicodeEncodeError as error:  # Tokenizers reject these, without saying which prompt it was.
        raise SpecloopError(f"{what} holds half of a surrogate pair, {value[error.start]!a}") from None
    return value


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return (
        math.isnan(value)
        if isinstance(value, float)
        else value is None or (isinstance(value, list | tuple) and not value)
    )
