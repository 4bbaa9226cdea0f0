"""From a file's bytes to rows, each with the "file:line" that it starts on."""

import csv
import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from specloop.errors import SpecloopError

MAX_BYTES = 2**30
MAX_TITLE_LINES = 20

Rows = Iterator[tuple[str, Any]]

_WRAPPERS = ("data", "rows", "records", "items", "examples", "prompts", "questions")
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep their byte-order marks.
_BETWEEN_CHILDREN = re.compile(r"[\s,:]*")

log = logging.getLogger(__name__)


def field_name(name: str) -> str:
    """The spelling under which field names are compared: "Question ID" is `question_id`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def read_rows(path: Path, prompt_fields: Collection[str]) -> Rows:
    """Yield (source, row) for every row. A table's header is the first line that names one of `prompt_fields`."""
    data = _read_bytes(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return _parquet_rows(path, data)
    text = _decode(path, data)
    names = {field_name(name) for name in prompt_fields}
    if not text.strip():
        return iter(())
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)*\{\s*"', text):
        return _json_rows(path, text, names)
    if suffix in (".csv", ".tsv"):
        return _table_rows(path, text, names)
    if suffix in (".txt", ".text", ""):
        # Not splitlines(), which also breaks at U+2028 and form feeds.
        lines = [(f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        # Spreadsheets save tab-separated tables as .txt.
        if "\t" in lines[0][1] and names & {field_name(cell) for cell in lines[0][1].split("\t")}:
            return _table_rows(path, text, names)
        return iter(lines)
    raise SpecloopError(f"{path}: unknown file type {suffix}; use .jsonl, .json, .csv, .tsv, .txt or .parquet")


def _read_bytes(path: Path) -> bytes:
    try:
        if path.expanduser().is_dir():
            raise SpecloopError(f"{path}: this is a folder; name one prompt file in it")
        with path.expanduser().open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise SpecloopError(f"{path}: no such file (looked for {path.expanduser().absolute()})") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SpecloopError(f"{path}: damaged gzip file: {error}") from None
    except (OSError, RuntimeError) as error:  # The latter: "~name" with no such user.
        raise SpecloopError(f"{path}: cannot be read: {error}") from None
    _check_size(path, len(data))
    return data


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise SpecloopError(f"{path}: over the limit of {MAX_BYTES:,} bytes, uncompressed; split the file")


def _decode(path: Path, data: bytes) -> str:
    if data.startswith(b"PK\x03\x04"):
        raise SpecloopError(f"{path}: this is a workbook or a zip archive; save or unpack it as CSV or JSONL")
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a byte-order mark.
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise SpecloopError(f"{path}:{line}: not valid {error.encoding} text; save the file as UTF-8") from None
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise SpecloopError(f"{path}:{line}: a NUL byte: the file is damaged, or is not text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_rows(path: Path, text: str, names: set[str]) -> Rows:
    """JSON and JSON Lines are one case, a run of values, since each is often saved under the other's suffix."""
    values = _json_values(path, text)
    head = list(itertools.islice(values, 2))
    start = _row_list_start(text, *head[0], names) if len(head) == 1 else None
    line, counted = 1, 0
    for position, row in itertools.chain(head, values) if start is None else _json_children(text, start):
        line, counted = line + text.count("\n", counted, position), position
        yield f"{path}:{line}", row


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    end = 0
    while (start := _skip(_BETWEEN_VALUES, text, end)) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            cause = "nested too deeply" if isinstance(error, RecursionError) else error
            raise SpecloopError(f"{path}:{line}: invalid JSON: {cause}") from None
        yield start, value


def _row_list_start(text: str, start: int, value: Any, names: set[str]) -> int | None:
    """Where the rows start in a file of one value, `[...]` or `{"data": [...]}`; None if that value is itself a row."""
    if isinstance(value, list):
        is_conversation = value and isinstance(value[0], dict) and value[0].keys() == {"role", "content"}
        return None if is_conversation else start
    if isinstance(value, dict) and not names & {field_name(key) for key in value}:
        lists = [i for i, key in enumerate(value) if field_name(key) in _WRAPPERS and isinstance(value[key], list)]
        if len(lists) == 1:
            return [position for position, _ in _json_children(text, start)][2 * lists[0] + 1]
    return None


def _json_children(text: str, start: int) -> Iterator[tuple[int, Any]]:
    """The items (or keys and values, in turn) of the valid container at `start`, with positions that `json` omits."""
    decoder = json.JSONDecoder()
    end = start + 1
    while text[start := _skip(_BETWEEN_CHILDREN, text, end)] not in "]}":
        value, end = decoder.raw_decode(text, start)
        yield start, value


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    return match.end() if (match := pattern.match(text, position)) else position


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return row


def _table_rows(path: Path, text: str, names: set[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # The default is shorter than a long prompt.
    lines = io.StringIO(text).readlines()
    start, separator = _find_header(path, lines, names)
    if any(line.strip() for line in lines[:start]):
        log.warning("%s:%d: taking this line as the header, and what is above it as a title", path, start + 1)
    # A space after a separator is part of the prompt, unless the header is typed that way too.
    padded = f"{separator} " in lines[start]
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=padded, strict=True)
    source = f"{path}:{start + 1}"
    try:
        header = next(reader)
        if repeated := [name for name, count in Counter(header).items() if count > 1 and name.strip()]:
            raise SpecloopError(f"{source}: the column {repeated[0]!r} appears twice")
        # Unnamed columns at the end must be empty, or they would hide a prompt cut at an unquoted separator.
        width = max(index for index, name in enumerate(header, 1) if name.strip())
        while True:
            source = f"{path}:{start + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if not "".join(cells).strip():
                continue
            if cells == header:
                log.warning("%s: skipping a repeat of the header", source)
            elif len(cells) < width or "".join(cells[width:]).strip():
                raise SpecloopError(
                    f"{source}: {len(cells)} cells where the header has {width}; "
                    f"fill in missing cells, and quote any that hold {separator!r} or a line break"
                )
            else:
                yield source, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    except csv.Error as error:
        raise SpecloopError(f'{source}: bad quoting ({error}); inside a quoted cell, write " as ""') from None


def _find_header(path: Path, lines: list[str], names: set[str]) -> tuple[int, str]:
    """The header's index and separator. `csv.Sniffer` is no use here: prose and code mislead it."""
    widest: tuple[int, list[str]] = (0, [])
    separators = ",\t;|" if ".csv" in path.name.lower() else "\t,;|"  # With one column, the first of them wins.
    for index, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in separators}
        if marks := [mark for mark, cells in splits.items() if names & {field_name(cell) for cell in cells}]:
            return index, max(marks, key=lambda mark: len(splits[mark]))
        if len(widest[1]) < 2 and len(cells := max(splits.values(), key=len)) > len(widest[1]):
            widest = (index, cells)
    raise SpecloopError(
        f"{path}:{widest[0] + 1}: no header names a prompt column ({', '.join(sorted(names))}); "
        f"the columns are {[cell[:40] for cell in widest[1][:30]]}. Set data.column to one, or add a header"
    )


def _parquet_rows(path: Path, data: bytes) -> Rows:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise SpecloopError(f"{path}: reading Parquet needs pyarrow: pip install 'specloop[data]'") from None
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        _check_size(path, sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        rows = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}:{number}", row
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SpecloopError(f"{path}: damaged Parquet file: {error}") from None
