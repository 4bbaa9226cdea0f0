"""Open a file and choose its reader. A reader yields each row with the "file:line" that it starts on."""

import gzip
import re
import zlib
from pathlib import Path

from specloop.data import limits
from specloop.data.fields import Rows
from specloop.data.json_rows import json_rows
from specloop.data.parquet_rows import parquet_rows
from specloop.data.table_rows import table_rows
from specloop.data.text import decode
from specloop.data.text_rows import text_rows
from specloop.errors import SpecloopError

_LOOKS_LIKE_JSON = re.compile(r'\s*+[\[{][\s\[{]*+"')
_CHUNK_BYTES = 2**20


def file_rows(name: str, path: Path, prompt_fields: set[str]) -> Rows:
    """`name` is what messages call the file. A table's header is the line that names one of `prompt_fields`."""
    data = _read_bytes(name, path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return parquet_rows(name, data)
    text = decode(name, data)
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
