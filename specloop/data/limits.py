"""How large prompt data may be. All of it is held in memory."""

from specloop.errors import SpecloopError

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_LINE_CHARACTERS = 50_000_000
MAX_PROMPT_CHARACTERS = 10_000_000
MAX_NESTING = 100
MAX_TITLE_LINES = 20

# Text shrinks 3 to 20 times under gzip. Small files are exempt: one prompt repeated shrinks far more.
MAX_EXPANSION = 200
ANY_EXPANSION_BYTES = 2**26


def check_size(name: str, *, size: int = 0, rows: int = 0) -> None:
    if size > MAX_BYTES:
        raise SpecloopError(f"{name}: over the limit of {MAX_BYTES:,} bytes, uncompressed; use a part of the data")
    if rows > MAX_ROWS:
        raise SpecloopError(f"{name}: over the limit of {MAX_ROWS:,} rows; use a part of the data")
