"""Users' text on one line."""

import json


def printable(value: object, width: int | None = None) -> str:
    """Control characters are spelled out, and the middle is cut to fit `width`. Other values are written as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    if width is None or len(text) <= width:
        return text
    return f"{text[: width // 2]}…{text[-((width - 1) // 2) :]}"
