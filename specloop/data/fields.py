"""A row's fields: how their names compare, and their values as checked types."""

import json
import math
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from specloop.errors import SpecloopError

Rows = Iterator[tuple[str, Any]]
"""Each row, after the "file:line" that it starts on."""

_WORD_BREAK = re.compile(r"[\s-]+")


def field_name(name: str) -> str:
    """The spelling under which field names are compared: "Question ID" is `question_id`."""
    return _WORD_BREAK.sub("_", name.strip().casefold())


def filled(fields: dict[str, Any], *names: str) -> list[str]:
    """Those of `names` that hold something: tables spell a missing field as null, NaN or an empty cell."""
    return [name for name in names if name in fields and not _is_blank(fields[name])]


def as_fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SpecloopError(f"{what} must be an object, not {reprlib.repr(value)}")
    fields = {field_name(key): item for key, item in value.items()}
    if len(fields) < len(value):
        raise SpecloopError(f"two of the fields {list(value)} differ only in letter case or spacing")
    return fields


def as_list(value: Any, what: str) -> list[Any]:
    try:
        # A table's cell holds a list as JSON.
        if isinstance(items := json.loads(value) if isinstance(value, str) else value, list):
            return items
    except (ValueError, RecursionError):
        pass
    raise SpecloopError(f"{what} must be a JSON list, not {reprlib.repr(value)}")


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
    return math.isnan(value) if isinstance(value, float) else value in (None, [])
