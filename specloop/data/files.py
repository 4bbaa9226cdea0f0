"""Open a file and choose its reader. A reader yields each row with the "file:line" that it starts on."""

import gzip
import json
import re
import zlib
from collections import Counter
from pathlib import Path

from specloop.data import limits
from specloop.data.fields import Rows, line_at, without_null_fields
from specloop.data.json_rows import json_rows
from specloop.data.table_rows import FENCE, table_rows, text_rows
from specloop.errors import SpecloopError

_LOOKS_LIKE_JSON = re.compile(r'\s*+[\[{][\s\[{]*+"')
_CHUNK_BYTES = 2**20
_PARQUET_BATCH_ROWS = 64  # Few, because a batch's size is known only once it is in memory.
_OTHER_FILES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive; save or unpack it as CSV or JSONL",
    (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed, but not with gzip; unpack it",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data; run `git lfs pull`",
}


def file_rows(name: str, path: Path, prompt_fields: set[str]) -> Rows:
    """`name` is what messages call the file. A table's header is the line that names one of `prompt_fields`."""
    data = _read_bytes(name, path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return _parquet_rows(name, data)
    for signatures, kind in _OTHER_FILES.items():
        if data.startswith(signatures):
            raise SpecloopError(f"{name}: this is {kind}")
    text = _tidied(name, _decoded(name, data))
    if not text or text.isspace():
        return iter(())
    if suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return json_rows(name, text, prompt_fields)
    if suffix in (".csv", ".tsv"):
        return table_rows(name, text, prompt_fields, "," if suffix == ".csv" else "\t")
    if suffix in (".txt", ".text", ""):
        return text_rows(name, text, prompt_fields)
    raise SpecloopError(f"{name}: unknown file type {suffix}; use .jsonl, .json, .csv, .tsv, .txt or .parquet")


def _read_bytes(name: str, path: Path) -> bytearray:
    data = bytearray()
    try:
        stored = path.stat().st_size  # 0 for a pipe.
        limits.check_size(name, size=stored)
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while chunk := stream.read(_CHUNK_BYTES):
                data += chunk
                limits.check_size(name, size=len(data))
                if stored and len(data) > max(limits.ANY_EXPANSION_BYTES, limits.MAX_EXPANSION * file.tell()):
                    limit = f"{limits.MAX_EXPANSION} times its size"
                    raise SpecloopError(f"{name}: unpacks to over the limit of {limit}; if it is sound, gunzip it")
    except FileNotFoundError:
        hint = "" if path.suffix else "; name a Hugging Face data set as hf://owner/name"
        raise SpecloopError(f"{name}: no such file (looked for {path.absolute()}){hint}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SpecloopError(f"{name}: damaged gzip file: {error}") from None
    except OSError as error:
        raise SpecloopError(f"{name}: cannot be read: {error}") from None
    return data


def _decoded(name: str, data: bytearray) -> str:
    """As `json.loads` decodes: UTF-8, -16 or -32. Libraries that guess from statistics misread some valid files."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise SpecloopError(f"{name}:{line}: not valid {error.encoding} text; save the file as UTF-8") from None


def _tidied(name: str, text: str) -> str:
    """The text, with "\\n" for line ends and no Markdown fence round it. Every line keeps its number."""
    if (position := text.find("\0")) >= 0:
        raise SpecloopError(f"{name}:{line_at(text, position)}: a NUL byte: the file is damaged, or is not text")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` keep their byte-order marks.
    return _unfenced(text.removeprefix("\ufeff").replace("\n\ufeff", "\n"))


def _unfenced(text: str) -> str:
    if not (opening := re.match(rf"\s*+{FENCE.pattern}", text, re.MULTILINE)):
        return text
    body, _, last = text[opening.end() :].rstrip().rpartition("\n")
    return "\n" * opening[0].count("\n") + body if FENCE.match(last) else text


def _parquet_rows(name: str, data: bytearray) -> Rows:
    """The rows of a Parquet file. A row's number, from 1, stands for its line."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise SpecloopError(f"{name}: reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        declared = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        limits.check_size(name, size=declared, rows=file.metadata.num_rows)
        if repeated := [column for column, count in Counter(file.schema_arrow.names).items() if count > 1]:
            raise SpecloopError(f"{name}: the column {repeated[0]!r} appears twice")
        size = number = 0
        for batch in file.iter_batches(batch_size=_PARQUET_BATCH_ROWS, use_threads=False):
            size += batch.nbytes  # The declared size counts a repeated value once.
            limits.check_size(name, size=size)
            for row in batch.to_pylist():
                number += 1
                yield f"{name}:{number}", without_null_fields(row)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SpecloopError(f"{name}: damaged Parquet file: {error}") from None
