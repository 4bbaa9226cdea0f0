"""Parquet, through pyarrow. A row's number, from 1, stands for its line."""

from collections import Counter

from specloop.data import limits
from specloop.data.fields import Rows
from specloop.errors import SpecloopError

_BATCH_ROWS = 64  # Few, because a batch's size is known only once it is in memory.


def parquet_rows(name: str, data: bytearray) -> Rows:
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
        for batch in file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False):
            size += batch.nbytes  # The declared size counts a repeated value once.
            limits.check_size(name, size=size)
            for row in batch.to_pylist():
                number += 1
                yield f"{name}:{number}", row
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SpecloopError(f"{name}: damaged Parquet file: {error}") from None
